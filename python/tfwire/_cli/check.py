"""The options of `tfwire check`."""

import argparse
import dataclasses
import json

from tfwire import _check
from tfwire._cli import job_options, transports
from tfwire._library import Error

# The longest timeout that a system call accepts.
_LONGEST_SECONDS = 2_000_000


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--transports", type=transports.parse_names, help="such as shm,tcp; default: all")
    parser.add_argument(
        "--timeout",
        type=job_options.positive,
        default=300,
        metavar="SECONDS",
        help="for each part; default: 300",
    )
    parser.add_argument("--no-tensorflow", action="store_true", help="skip the checks of the TensorFlow ops")
    parser.add_argument("--json", action="store_true", help="print JSON")
    job_options.add_options(parser)


def run(options: argparse.Namespace) -> int:
    if "wire" in (options.transports or ()):
        raise Error("wire picks among the transports: name those, or leave --transports out")
    transports.validate(options.transports or (), must_be_usable=False)
    job = job_options.job(options, [], default_workers=2)
    hosts = job.hosts
    ranks, is_local = sum(host.slots for host in hosts), options.hosts is None and options.hostfile is None
    if ranks < 2:
        raise Error("a check needs at least two ranks")
    passed_on = {
        "-n": [ranks],
        "-H": options.hosts or [],
        "--hostfile": [options.hostfile],
        "-p": [options.ssh_port],
        "-i": [options.ssh_identity_file],
        "--start-timeout": [options.start_timeout],
        "-x": options.exported,
    }
    words = [word for flag, values in passed_on.items() for it in values if it for word in (flag, str(it))]
    plan = _check.Plan(
        ranks,
        0 if is_local else len(hosts),
        words,
        job.variables,
        options.transports,
        not options.no_tensorflow,
        min(options.timeout, _LONGEST_SECONDS),
    )
    rows = _check.run(plan)
    print(
        json.dumps([dataclasses.asdict(it) for it in rows], indent=2)
        if options.json
        else _check.render(plan, rows)
    )
    results = {row.result for row in rows}
    return int(_check.FAILED in results or _check.OK not in results)

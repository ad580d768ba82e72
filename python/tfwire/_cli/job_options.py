"""The options of the commands that start a job: `tfwire run`, and `tfwire bench` on several ranks."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tfwire._launch import hosts, program
from tfwire._launch.connection import Ssh
from tfwire._launch.job import Job
from tfwire._library import Error


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_argument_group("where the tasks run")
    add = where.add_argument
    add(
        "-n",
        "-np",
        "--num-proc",
        dest="workers",
        type=positive,
        metavar="N",
        help="workers; default: all slots",
    )
    either = where.add_mutually_exclusive_group()
    either.add_argument(
        "-H", "--hosts", action="append", metavar="HOST:SLOTS,...", help="default: this machine"
    )
    either.add_argument("--hostfile", "-hostfile", type=Path, metavar="FILE", help="a line for each host")
    add("-p", "--ssh-port", type=positive, metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE", help="ssh's private key")
    add(
        "--start-timeout",
        type=positive,
        default=30,
        metavar="SECONDS",
        help="for hosts to answer; default: 30",
    )
    add(
        "-x",
        dest="exported",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable for all tasks",
    )


def names_ranks(options: argparse.Namespace) -> bool:
    return not (options.workers is None and options.hosts is None and options.hostfile is None)


def job(
    options: argparse.Namespace,
    command: Sequence[str],
    default_workers: int | None = None,
    is_elastic: bool = False,
) -> Job:
    """An elastic job's hosts are in its policy."""
    identity = options.ssh_identity_file
    if identity and not Path(identity).expanduser().is_file():
        raise Error(f"-i {identity}: there is no such file")
    return Job(
        command,
        [] if is_elastic else _hosts(options, default_workers),
        variables=program.exported(options.exported),
        ssh=Ssh(options.ssh_port, identity),
        start_seconds=options.start_timeout,
    )


def listed_hosts(options: argparse.Namespace) -> list[hosts.Host]:
    """The hosts of -H or --hostfile, with all their slots."""
    if options.hosts is not None:
        return hosts.from_list(",".join(options.hosts))
    return [] if options.hostfile is None else hosts.from_file(options.hostfile)


def _hosts(options: argparse.Namespace, default_workers: int | None) -> list[hosts.Host]:
    if listed := listed_hosts(options):
        return hosts.fill(listed, options.workers)
    if not (workers := options.workers or default_workers):
        raise Error("the number of workers is missing: give -n, or hosts with -H or --hostfile")
    return [hosts.Host("localhost", workers)]

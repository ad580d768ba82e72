"""The options of `tfwire run` that make a job elastic, spelled as horovodrun spells them."""

import argparse
import os
import re

from tfwire._cli import job_options
from tfwire._cli.job_options import count, positive
from tfwire._launch import hosts, program
from tfwire._launch.elastic import discovery
from tfwire._launch.elastic.slots import Policy
from tfwire._library import Error

_DEFAULT_TIMEOUT = 600


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("elastic jobs, which go on when workers fail, leave or come").add_argument
    add("--min-np", "--min-num-proc", type=positive, metavar="N", help="wait with fewer workers; default: -n")
    add("--max-np", "--max-num-proc", type=positive, metavar="N", help="start no more workers; default: -n")
    add("--host-discovery-script", metavar="SCRIPT", help="prints a line of HOST:SLOTS for each host")
    add("--slots-per-host", type=positive, metavar="N", help="for the script's hosts that have no number")
    add("--reset-limit", type=count, metavar="K", help="end the job if its workers change more often")
    add(
        "--elastic-timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"to wait for --min-np workers, or for one to leave; default: {_DEFAULT_TIMEOUT}",
    )
    add(
        "--blacklist-cooldown-range",
        type=_seconds,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="fill a failed worker's slot again after so many seconds; default: never",
    )


def policy(options: argparse.Namespace) -> Policy | None:
    """None for a job that is not elastic."""
    script = options.host_discovery_script
    if options.slots_per_host and script is None:
        raise Error("--slots-per-host is for the hosts of a --host-discovery-script, and there is none")
    if not (options.min_np or options.max_np or script is not None):
        for name in ("reset_limit", "elastic_timeout", "blacklist_cooldown_range"):
            if getattr(options, name) is not None:
                raise Error(f"--{name.replace('_', '-')} is for an elastic job: give --min-np too")
        return None
    _refuse_contradictions(options)

    listed = job_options.listed_hosts(options)
    if script is None and not listed:
        if not (options.max_np or options.workers):
            raise Error("the number of workers is missing: give -n, --max-np, -H or --hostfile")
        listed = [hosts.Host("localhost", options.max_np or options.workers)]
    first = options.workers or options.max_np
    if listed:
        slots = sum(host.slots for host in listed)
        for flag, workers in (("-n", options.workers), ("--min-np", options.min_np)):
            if workers and workers > slots:
                raise Error(f"{flag} is {workers}, but the hosts have only {slots} slots")
        first = min(first or slots, slots)
    elif not (options.workers or options.min_np):
        raise Error("--host-discovery-script needs -n or --min-np, to know how many workers to wait for")
    return Policy(
        hosts=listed,
        script=None if script is None else discovery.command(script),
        slots_per_host=options.slots_per_host,
        first_workers=first,
        min_workers=options.min_np or first,
        max_workers=options.max_np or first,
        reset_limit=options.reset_limit,
        timeout_seconds=options.elastic_timeout or _timeout_from_variable(options),
        cooldown_seconds=options.blacklist_cooldown_range,
    )


def _refuse_contradictions(options: argparse.Namespace) -> None:
    if options.ps:
        raise Error("--ps cannot be used in an elastic job, which has only workers")
    if options.host_discovery_script is not None and (options.hosts or options.hostfile):
        other = "-H" if options.hosts else "--hostfile"
        raise Error(f"--host-discovery-script and {other} both give the hosts; use one of them")
    sizes = {"--min-np": options.min_np, "-n": options.workers, "--max-np": options.max_np}
    for low, high in (("--min-np", "--max-np"), ("--min-np", "-n"), ("-n", "--max-np")):
        if sizes[low] and sizes[high] and sizes[low] > sizes[high]:
            raise Error(f"{low} {sizes[low]} is above {high} {sizes[high]}")
    shortest, longest = options.blacklist_cooldown_range or (0, 0)
    if shortest > longest:
        raise Error(
            f"--blacklist-cooldown-range takes MIN and then MAX, but {shortest:g} is above {longest:g}"
        )


def _timeout_from_variable(options: argparse.Namespace) -> float:
    given = {**os.environ, **program.exported(options.exported)}.get("TFWIRE_ELASTIC_TIMEOUT", "").strip()
    try:
        return _seconds(given) if given else _DEFAULT_TIMEOUT
    except argparse.ArgumentTypeError as cause:
        raise Error(f"TFWIRE_ELASTIC_TIMEOUT: {cause}") from None


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text.strip()) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above zero")
    return float(text)

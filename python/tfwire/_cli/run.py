"""`tfwire run`."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import tfwire
from tfwire import _library
from tfwire._cli import elastic_options, job_options, settings, transports
from tfwire._cli.job_options import count
from tfwire._launch import elastic, fixed


def add_options(parser: argparse.ArgumentParser) -> None:
    job_options.add_options(parser)
    parser.add_argument(
        "--ps", type=count, default=0, metavar="M", help="add M parameter servers and a chief"
    )
    parser.add_argument(
        "--transport", type=transports.parse_name, default="wire", help="default: wire, the best one"
    )
    parser.add_argument(
        "--max-restarts", type=count, default=0, metavar="K", help="after failures; default: 0"
    )
    parser.add_argument(
        "--grace", type=count, default=10, metavar="SECONDS", help="from SIGTERM to SIGKILL; default: 10"
    )
    parser.add_argument(
        "--output-filename", type=Path, metavar="FOLDER", help="also keep each task's output there"
    )
    parser.add_argument(
        "--timeline", "--timeline-filename", type=Path, metavar="FILE", help="trace the collectives"
    )
    elastic_options.add_options(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a .py file, or any command")


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if options.module:
        # argparse ends the module's arguments at a "--".
        command = [sys.executable, "-m", *options.module, *options.command]
    if not command:
        raise tfwire.Error("there is no command to run. For example: tfwire run -n 2 train.py")
    if options.transport == "mpi":
        raise tfwire.Error("the tasks of grpc+mpi must be started by mpirun")
    policy = elastic_options.policy(options)
    planned = job_options.job(options, command, is_elastic=policy is not None)
    # This machine may have no task, and so no need of the hardware.
    names_hosts = options.hosts or options.hostfile or options.host_discovery_script
    transports.validate([options.transport], must_be_usable=not names_hosts)
    _warn_of_misspelt_settings({*os.environ, *planned.variables})
    timeline = {"TFWIRE_TIMELINE": str(options.timeline.absolute())} if options.timeline else {}
    planned = dataclasses.replace(
        planned,
        servers=options.ps,
        protocol=f"grpc+{options.transport}",
        variables={**planned.variables, **timeline},
        grace_seconds=options.grace,
        max_restarts=options.max_restarts,
        output_folder=options.output_filename,
    )
    return elastic.run(planned, policy) if policy else fixed.run(planned)


def _warn_of_misspelt_settings(variables: Iterable[str]) -> None:
    known = _library.report("settings")
    for name in settings.unknown(variables, known):
        # Any other may belong to the program, or to a plug-in that only the tasks have.
        if settings.similar(name, known):
            print(f"tfwire: {settings.describe_unknown(name, known)}", file=sys.stderr)

"""`tfwire bench`."""

import argparse
import dataclasses
import json
import os
import re
import sys

import tfwire
from tfwire import _library
from tfwire._bench import pulls
from tfwire._cli import job_options, transports
from tfwire._cli.job_options import positive
from tfwire._launch import fixed


def add_options(parser: argparse.ArgumentParser) -> None:
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--pulls", action="store_true", help="only TensorFlow steps that pull tensors")
    kind.add_argument(
        "--all-reduce", action="store_true", help="only all-reduces and pairs, as with several hosts"
    )
    parser.add_argument(
        "--transports", type=transports.parse_names, help="such as shm,tcp; default: all that are usable"
    )
    parser.add_argument(
        "--sizes", type=_sizes, default="4,4KiB,64KiB,1MiB,16MiB,64MiB", help="default: %(default)s"
    )
    parser.add_argument("--count", type=positive, default=1, help="tensors in a step; default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=30, help="timed steps; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON")
    job_options.add_options(parser)


def run(options: argparse.Namespace) -> int | None:
    if options.pulls and job_options.names_ranks(options):
        raise tfwire.Error("--pulls runs two tasks on this machine, and takes no -n, -H or --hostfile")
    if job_options.names_ranks(options):
        return _start_ranks(options)
    if not options.pulls and _is_rank(options):
        _run_rank(options)
        return None
    if options.all_reduce:
        return _start_ranks(options)
    _run_pulls(options)
    # Without --all-reduce, the JSON output is only the list of pulls. And only mpirun can start ranks on MPI.
    if options.pulls or options.json or "mpi" in (options.transports or ()):
        return None
    print(flush=True)
    return _start_ranks(options)


def _is_rank(options: argparse.Namespace) -> bool:
    if "TFWIRE_LAUNCHER_PID" in os.environ:
        return True
    launcher = _library.report("launcher")
    # A shell in a task's container has its TF_CONFIG too.
    return bool(launcher["size"] > 1 and (options.all_reduce or launcher["name"] != "tf_config"))


def _start_ranks(options: argparse.Namespace) -> int:
    command = [sys.executable, "-m", "tfwire", "bench", "--rounds", str(options.rounds)]
    command += ["--sizes", ",".join(map(str, options.sizes)), *["--json"] * options.json]
    if options.transports:
        command += ["--transports", ",".join(options.transports)]
    planned = job_options.job(options, command, default_workers=2)
    return fixed.run(dataclasses.replace(planned, is_labelled=False))


def _run_rank(options: argparse.Namespace) -> None:
    from tfwire._bench import all_reduce  # It imports NumPy.

    # While one pair is measured, the other ranks wait on purpose.
    os.environ["TFWIRE_STRAGGLER_WARNING"] = "0"
    if options.transports and options.transports != ["wire"]:
        os.environ["TFWIRE_TRANSPORTS"] = ",".join(options.transports)
    if results := all_reduce.measure(options.sizes, options.rounds):
        print(json.dumps(dataclasses.asdict(results)) if options.json else all_reduce.render(results))


def _run_pulls(options: argparse.Namespace) -> None:
    names = options.transports or [name for name, it in transports.between_tasks().items() if it["usable"]]
    transports.prepare(names)
    found = pulls.measure(names, options.sizes, options.count, options.rounds)
    print(
        json.dumps([dataclasses.asdict(it) for it in found], indent=2) if options.json else pulls.table(found)
    )


def _sizes(text: str) -> list[int]:
    def size(word: str) -> int:
        match = re.fullmatch(r"(\d+\.?\d*) *([kmg]?)i?b?", word.strip().lower())
        if not match or float(match[1]) == 0:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 4096, 64KiB or 1.5GiB")
        return max(int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")), 1)

    return sorted({size(word) for word in text.rstrip(", ").split(",")})

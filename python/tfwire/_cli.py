"""The `tfwire` command."""

import argparse
import dataclasses
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import tfwire
from tfwire import _bench, _cli_elastic, _cli_jobs, _demo, _info, _library, _shim
from tfwire._check import command as check_command
from tfwire._cli_jobs import count, positive
from tfwire._launch import elastic, fixed
from tfwire._library import say


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Unwind, so that the tasks of a demo or benchmark are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return options.run(options) or 0
    except tfwire.Error as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tfwire", description="A fast tensor transport for TensorFlow.")
    parser.add_argument("--version", action="version", version=f"tfwire {tfwire.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    info = commands.add_parser("info", help="list the transports, whether each is usable, and the settings")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_run_info)

    check = commands.add_parser("check", help="move known bytes over each transport, GPU path and collective")
    check.add_argument("--transports", type=_transports, help="such as shm,tcp; default: all")
    check_command.add_options(check)
    check.set_defaults(run=_run_check)

    demo = commands.add_parser("demo", help="train in two processes, on gRPC and then on tfwire")
    demo.add_argument("--transport", type=_transport, default="wire", help="default: wire, the best one")
    demo.add_argument("--steps", type=positive, default=150, help="default: %(default)s")
    demo.set_defaults(run=_run_demo)

    bench = commands.add_parser("bench", help="time pulls beside gRPC, all-reduces, and each pair of ranks")
    kind = bench.add_mutually_exclusive_group()
    kind.add_argument("--pulls", action="store_true", help="only TensorFlow steps that pull tensors")
    kind.add_argument(
        "--all-reduce", action="store_true", help="only all-reduces and pairs, as with several hosts"
    )
    bench.add_argument("--transports", type=_transports, help="such as shm,tcp; default: all that are usable")
    bench.add_argument(
        "--sizes", type=_sizes, default="4,4KiB,64KiB,1MiB,16MiB,64MiB", help="default: %(default)s"
    )
    bench.add_argument("--count", type=positive, default=1, help="tensors in a step; default: %(default)s")
    bench.add_argument("--rounds", type=positive, default=30, help="timed steps; default: %(default)s")
    bench.add_argument("--json", action="store_true", help="print JSON")
    _cli_jobs.add_options(bench)
    bench.set_defaults(run=_run_bench)

    run = commands.add_parser("run", help="start the tasks of a job, here or over ssh, with TF_CONFIG set")
    _cli_jobs.add_options(run)
    run.add_argument("--ps", type=count, default=0, metavar="M", help="add M parameter servers and a chief")
    run.add_argument("--transport", type=_transport, default="wire", help="default: wire, the best one")
    run.add_argument("--max-restarts", type=count, default=0, metavar="K", help="after failures; default: 0")
    run.add_argument(
        "--grace", type=count, default=10, metavar="SECONDS", help="from SIGTERM to SIGKILL; default: 10"
    )
    run.add_argument(
        "--output-filename", type=Path, metavar="FOLDER", help="also keep each task's output there"
    )
    run.add_argument(
        "--timeline", "--timeline-filename", type=Path, metavar="FILE", help="trace the collectives"
    )
    _cli_elastic.add_options(run)
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    run.add_argument("command", nargs=argparse.REMAINDER, help="a .py file, or any command")
    run.set_defaults(run=_run_job)

    build = commands.add_parser("build", help="compile the shim for the installed TensorFlow now")
    build.add_argument(
        "--in-package",
        action="store_true",
        help="put it in the tfwire package instead of the cache, for every user of a read-only image",
    )
    build.set_defaults(run=_run_build)
    return parser


def _run_info(options: argparse.Namespace) -> None:
    info = _info.gather()
    print(json.dumps(info, indent=2) if options.json else _info.render(info))


def _run_check(options: argparse.Namespace) -> int:
    if "wire" in (options.transports or ()):
        raise tfwire.Error("wire picks among the transports: name those, or leave --transports out")
    _check(options.transports or (), must_be_usable=False)
    return check_command.run(options)


def _run_demo(options: argparse.Namespace) -> None:
    _prepare([options.transport])
    _demo.run(f"grpc+{options.transport}", options.steps)


def _run_bench(options: argparse.Namespace) -> int | None:
    if options.pulls and _cli_jobs.names_ranks(options):
        raise tfwire.Error("--pulls runs two tasks on this machine, and takes no -n, -H or --hostfile")
    if _cli_jobs.names_ranks(options):
        return _start_bench_ranks(options)
    if not options.pulls and _is_rank(options):
        _run_bench_rank(options)
        return None
    if options.all_reduce:
        return _start_bench_ranks(options)
    _run_bench_pulls(options)
    # One list of pulls is all that JSON has without --all-reduce, and only mpirun can start ranks on MPI.
    if options.pulls or options.json or "mpi" in (options.transports or ()):
        return None
    print(flush=True)
    return _start_bench_ranks(options)


def _is_rank(options: argparse.Namespace) -> bool:
    if "TFWIRE_LAUNCHER_PID" in os.environ:
        return True
    launcher = _library.report("launcher")
    # A shell in a task's container has its TF_CONFIG too.
    return bool(launcher["size"] > 1 and (options.all_reduce or launcher["name"] != "tf_config"))


def _start_bench_ranks(options: argparse.Namespace) -> int:
    command = [sys.executable, "-m", "tfwire", "bench", "--rounds", str(options.rounds)]
    command += ["--sizes", ",".join(map(str, options.sizes)), *["--json"] * options.json]
    if options.transports:
        command += ["--transports", ",".join(options.transports)]
    planned = _cli_jobs.job(options, command, default_workers=2)
    return fixed.run(dataclasses.replace(planned, is_labelled=False))


def _run_bench_rank(options: argparse.Namespace) -> None:
    from tfwire import _bench_group  # It imports NumPy.

    # While one pair is measured, the other ranks wait on purpose.
    os.environ["TFWIRE_STRAGGLER_WARNING"] = "0"
    if options.transports and options.transports != ["wire"]:
        os.environ["TFWIRE_TRANSPORTS"] = ",".join(options.transports)
    if results := _bench_group.measure(options.sizes, options.rounds):
        print(json.dumps(dataclasses.asdict(results)) if options.json else _bench_group.render(results))


def _run_bench_pulls(options: argparse.Namespace) -> None:
    transports = options.transports or [name for name, it in _to_peers().items() if it["usable"]]
    _prepare(transports)
    found = _bench.measure(transports, options.sizes, options.count, options.rounds)
    print(
        json.dumps([dataclasses.asdict(it) for it in found], indent=2)
        if options.json
        else _bench.table(found)
    )


def _run_job(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if options.module:
        # argparse ends the module's arguments at a "--".
        command = [sys.executable, "-m", *options.module, *options.command]
    if not command:
        raise tfwire.Error("run what? For example: tfwire run -n 2 train.py")
    if options.transport == "mpi":
        raise tfwire.Error("the tasks of grpc+mpi must be started by mpirun")
    policy = _cli_elastic.policy(options)
    planned = _cli_jobs.job(options, command, is_elastic=policy is not None)
    # This machine may have no task, and so no need of the hardware.
    names_hosts = options.hosts or options.hostfile or options.host_discovery_script
    _check([options.transport], must_be_usable=not names_hosts)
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


def _run_build(options: argparse.Namespace) -> None:
    tensorflow = _shim.TensorFlow.find()
    print(_shim.build(tensorflow, _shim.SHIPPED) if options.in_package else _shim.provide(tensorflow))


def _prepare(transports: Sequence[str]) -> None:
    """Does here what the tasks would do out of sight, and perhaps only after a long wait."""
    _check(transports)
    _shim.provide(_shim.TensorFlow.find())


def _to_peers() -> dict[str, tfwire.Transport]:
    return {name: it for name, it in tfwire.transports().items() if it["device"] is None}


def _check(transports: Sequence[str], must_be_usable: bool = True) -> None:
    for name in [name for name in transports if name != "wire"]:
        known = _to_peers()
        if name not in known:
            raise tfwire.Error(f"no transport is named {name!r}; there are wire, {', '.join(known)}")
        # The tasks of grpc+mpi are started under mpirun, though this process was not.
        if must_be_usable and not (known[name]["usable"] or (name == "mpi" and known[name]["plugin"])):
            raise tfwire.Error(f"{name} cannot be used: {known[name]['reason']}")


def _transport(text: str) -> str:
    return text.strip().lower().removeprefix("grpc+")


def _transports(text: str) -> list[str]:
    return list(dict.fromkeys(_transport(name) for name in text.split(",") if name.strip()))


def _sizes(text: str) -> list[int]:
    def size(word: str) -> int:
        match = re.fullmatch(r"(\d+\.?\d*) *([kmg]?)i?b?", word.strip().lower())
        if not match or float(match[1]) == 0:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 4096, 64KiB or 1.5GiB")
        return max(int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")), 1)

    return sorted({size(word) for word in text.rstrip(", ").split(",")})

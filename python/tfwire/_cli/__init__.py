"""The `tfwire` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

import tfwire
from tfwire import _demo, _shim
from tfwire._cli import bench, check, info, run, transports
from tfwire._cli.job_options import positive
from tfwire._library import log


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Unwind, so that the tasks of a demo or benchmark are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return options.run(options) or 0
    except tfwire.Error as error:
        log(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tfwire", description="A fast tensor transport for TensorFlow.")
    parser.add_argument("--version", action="version", version=f"tfwire {tfwire.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for name, add_options, action, summary in [
        ("info", info.add_options, info.run, "list the transports, whether each is usable, and the settings"),
        ("check", check.add_options, check.run, "test each transport, GPU path and collective on known data"),
        ("demo", _add_demo_options, _run_demo, "train in two processes, on gRPC and then on tfwire"),
        ("bench", bench.add_options, bench.run, "time pulls (beside gRPC), all-reduces and pairs of ranks"),
        ("run", run.add_options, run.run, "start the tasks of a job, here or over ssh, with TF_CONFIG set"),
        ("build", _add_build_options, _run_build, "compile the shim for the installed TensorFlow now"),
    ]:
        command = commands.add_parser(name, help=summary)
        add_options(command)
        command.set_defaults(run=action)
    return parser


def _add_demo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--transport", type=transports.parse_name, default="wire", help="default: wire, the best one"
    )
    parser.add_argument("--steps", type=positive, default=150, help="default: %(default)s")


def _run_demo(options: argparse.Namespace) -> None:
    transports.prepare([options.transport])
    _demo.run(f"grpc+{options.transport}", options.steps)


def _add_build_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--in-package",
        action="store_true",
        help="put it in the tfwire package instead of the cache, for every user of a read-only image",
    )


def _run_build(options: argparse.Namespace) -> None:
    tensorflow = _shim.TensorFlow.find()
    print(_shim.build(tensorflow, _shim.SHIPPED) if options.in_package else _shim.provide(tensorflow))

"""`tfwire info`: what is installed, which transports work, and every setting."""

import argparse
import json
import os
import textwrap
from typing import Any

import tfwire
from tfwire import _library, _shim
from tfwire._cli import settings


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    info = _gather()
    print(json.dumps(info, indent=2) if options.json else _render(info))


def _gather() -> dict[str, Any]:
    known = _library.report("settings")
    try:
        tensorflow = _shim.TensorFlow.find()
        shim = _shim.find(tensorflow)
        installed = {"version": tensorflow.version, "shim": shim and str(shim)}
    except tfwire.Error:
        installed = None
    return {
        "version": tfwire.__version__,
        "tensorflow": installed,
        "transports": tfwire.transports(),
        "nccl": _library.report("nccl"),
        "settings": known,
        "unknown_settings": settings.unknown(os.environ, known),
    }


def _render(info: dict[str, Any]) -> str:
    lines = [f"tfwire {info['version']}"]
    if tensorflow := info["tensorflow"]:
        shim = tensorflow["shim"] or "not compiled yet; register() or `tfwire build` will do it"
        lines.append(f"TensorFlow {tensorflow['version']}, shim {shim}")
    else:
        lines.append("TensorFlow is not installed")

    for heading, are_devices in (("Transports", False), ("Devices", True)):
        lines += ["", heading]
        lines += [
            f"  {name:<7} " + ("usable" if it["usable"] else f"not usable: {it['reason']}")
            for name, it in info["transports"].items()
            if (it["device"] is not None) == are_devices
        ]

    nccl = info["nccl"]
    lines += ["", "Collectives on GPUs"]
    if nccl["usable"]:
        lines.append(f"  by NCCL {nccl['version']}, if every rank can: {nccl['library']}")
    elif (info["settings"]["TFWIRE_GPU_COLLECTIVES"]["value"] or "").lower() == "nccl":
        lines.append(f"  fail, since TFWIRE_GPU_COLLECTIVES demands NCCL: {nccl['reason']}")
    else:
        lines.append(f"  staged through the host: {nccl['reason']}")

    lines += ["", "Settings"]
    for name, setting in info["settings"].items():
        note = "" if setting["value"] is None else f"   (set; the default is {setting['default'] or 'unset'})"
        lines.append(f"  {name}={setting['value'] or setting['default']}{note}")
        lines += textwrap.wrap(setting["help"], 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    for name in info["unknown_settings"]:
        lines += ["", settings.describe_unknown(name, info["settings"])]
    return "\n".join(lines)

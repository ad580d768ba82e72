"""`tfwire check`: moves known bytes over every path that this machine has, and compares them.

Each part runs as a job of its own, so one that crashes or hangs does not affect the others.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tfwire
from tfwire import _library, _shim, _tasks
from tfwire._library import log

MARK = "tfwire-check "
OK, FAILED, SKIPPED = "ok", "FAILED", "skipped"
_RANK = [sys.executable, "-m", "tfwire._check.rank"]


@dataclass(frozen=True)
class Row:
    part: str
    check: str
    result: str
    detail: str = ""


@dataclass(frozen=True)
class Plan:
    ranks: int
    hosts: int
    """Their number, or 0 for this machine alone."""
    launch_options: Sequence[str]
    """The options to pass to `tfwire run`."""
    variables: Mapping[str, str]
    """The variables of -x, for a job that mpirun starts."""
    transports: Sequence[str] | None
    has_tensorflow: bool
    seconds: int
    """The time limit of each part."""


def run(plan: Plan) -> list[Row]:
    known = tfwire.transports()
    rows = []
    for name in plan.transports or [name for name, it in known.items() if it["device"] is None]:
        rows += _transport(plan, name, known[name])
    # Other hosts may have what this one lacks. Their ranks say so themselves.
    if not known["cuda"]["usable"] and not plan.hosts:
        rows.append(Row("GPU", "all", SKIPPED, known["cuda"]["reason"] or ""))
    else:
        for path in ("nccl", "staged"):
            rows += _job(plan, f"GPU, {path}", ["gpu"], {"TFWIRE_GPU_COLLECTIVES": path})
    return rows + _tensorflow(plan) if plan.has_tensorflow else rows


def _transport(plan: Plan, name: str, found: tfwire.Transport) -> list[Row]:
    variables = {"TFWIRE_TRANSPORTS": name}
    if name == "mpi" and found["plugin"] and shutil.which("mpirun") and not plan.hosts:
        command = _tasks.under_mpirun([[*_RANK, "transport", name]] * plan.ranks)
        return _run(plan, name, command, {**plan.variables, **variables})
    if name == "shm" and plan.hosts > 1:
        return [Row(name, "all", SKIPPED, "the ranks are on several hosts")]
    if not found["usable"]:
        return [Row(name, "all", SKIPPED, found["reason"] or "")]
    return _job(plan, name, ["transport", name], variables)


def _tensorflow(plan: Plan) -> list[Row]:
    try:
        tensorflow = _shim.TensorFlow.find()
    except tfwire.Error:
        return [Row("TensorFlow", "all", SKIPPED, "it is not installed")]
    try:
        _shim.provide(tensorflow)
    except tfwire.Error as error:
        return [Row("TensorFlow", "the shim", FAILED, str(error))]
    return _job(plan, "TensorFlow", ["tensorflow"], {})


def _job(plan: Plan, part: str, arguments: Sequence[str], variables: Mapping[str, str]) -> list[Row]:
    exports = [word for name, value in variables.items() for word in ("-x", f"{name}={value}")]
    launcher = [sys.executable, "-m", "tfwire", "run", *plan.launch_options, *exports, "--grace", "2"]
    return _run(plan, part, [*launcher, *_RANK[1:], *arguments], {})


def _run(plan: Plan, part: str, command: Sequence[str], variables: Mapping[str, str]) -> list[Row]:
    log(f"checking {part}")
    problem = None
    # A pipe would stay open for as long as any rank that has outlived its launcher.
    with tempfile.TemporaryFile("a+", errors="replace") as file:
        environment = {**os.environ, **variables}
        job = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        try:
            job.wait(plan.seconds)
        except subprocess.TimeoutExpired:
            problem = f"it took more than {plan.seconds} s"
        finally:
            _tasks.end_launcher(job)
        file.seek(0)
        output = file.read()
    rows = list(_merge(plan, part, output))
    if problem is None and (job.returncode != 0 or not rows):
        causes = re.findall(r"\w*Error: (.+)", output)
        problem = ": ".join([f"it ended with status {job.returncode}", *causes[:1]])
    if problem is not None:
        rows.append(Row(part, "the job", FAILED, problem))
    if any(row.result == FAILED for row in rows):
        others = [line for line in output.splitlines() if MARK not in line]
        log("\n".join([f"{part} has failed. Its last output:", *others[-30:]]))
    return rows


def _merge(plan: Plan, part: str, output: str) -> Iterator[Row]:
    """A check has passed only if every rank says so."""
    reports: dict[str, list[dict[str, str]]] = {}
    for line in output.splitlines():
        if MARK in line:
            report = json.JSONDecoder().raw_decode(line.partition(MARK)[2])[0]
            reports.setdefault(report["check"], []).append(report)
    for check, found in reports.items():
        if failures := [it for it in found if it["result"] == FAILED]:
            yield Row(part, check, FAILED, f"rank {failures[0]['rank']}: {failures[0]['detail']}")
        elif len(found) < plan.ranks:
            yield Row(part, check, FAILED, f"only {len(found)} of {plan.ranks} ranks finished it")
        else:
            result = OK if all(it["result"] == OK for it in found) else SKIPPED
            yield Row(part, check, result, "; ".join(sorted({it["detail"] for it in found} - {""})))


def render(plan: Plan, rows: Sequence[Row]) -> str:
    """A table in Markdown, under what a bug report needs to say of the machine."""
    nccl = _library.report("nccl")
    facts = [f"tfwire {tfwire.__version__}", f"Python {platform.python_version()}"]
    facts += [f"Linux {platform.release()} on {platform.machine()}"]
    facts += [f"NCCL {nccl['version']}"] if nccl["usable"] else []
    facts += [f"{plan.ranks} ranks on {plan.hosts if plan.hosts > 1 else 'one'} host{'s' * (plan.hosts > 1)}"]
    cells = [("Part", "Check", "Result", "Detail")]
    cells += [(it.part, it.check, it.result, " ".join(it.detail.replace("|", "/").split())) for it in rows]
    widths = [*(max(len(row[column]) for row in cells) for column in range(3)), len("Detail")]
    cells.insert(1, ("-" * widths[0], "-" * widths[1], "-" * widths[2], "-" * widths[3]))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
    counts = (
        f"{sum(it.result == result for it in rows)} {result.lower()}" for result in (OK, FAILED, SKIPPED)
    )
    return "\n".join([", ".join(facts), "", *lines, "", ", ".join(counts)])

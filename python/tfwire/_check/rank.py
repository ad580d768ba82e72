"""One rank of one part of `tfwire check`. It prints a line for each check."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable

import numpy as np

import tfwire
from tfwire import _job, _library
from tfwire._check import FAILED, MARK, OK, SKIPPED, cuda
from tfwire._check.cases import OPERATIONS, cases, compare
from tfwire._check.transfers import HOST, Ring
from tfwire._library import Error


class Rank:
    def __init__(self) -> None:
        self.group = tfwire.Group()
        place = _job.place()
        assert place is not None
        self.local_rank, self.local_size = int(place.local_rank), int(place.local_size)

    def report(self, check: str, result: str, detail: str) -> None:
        line = {"rank": self.group.rank, "check": check, "result": result, "detail": detail}
        print(f"{MARK}{json.dumps(line)}\n", end="", flush=True)

    def attempt(self, check: str, action: Callable[[], str]) -> None:
        """After a failure the ranks are out of step, so it ends the job."""
        try:
            self.report(check, OK, action())
        except Exception as error:
            self.report(check, FAILED, str(error)[:500])
            raise

    def find_gpu(self) -> cuda.Gpu | None:
        """There is none unless every rank has one."""
        gpu = None
        with contextlib.suppress(Error):
            gpu = cuda.Gpu(self.local_rank)
        if gpu is not None:
            self.share_gpus(gpu.count)
        return gpu if self.group.all_reduce(np.array(gpu is not None), op="min") else None

    def share_gpus(self, count: int) -> None:
        if self.local_size > count:
            os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")

    def check_transport(self, name: str) -> None:
        gpu = self.find_gpu()
        ring = Ring(self.group, name, gpu)
        routes = {"host to host": (HOST, HOST)}
        if gpu is not None:
            routes |= {f"GPU to GPU, {it}": (it, it) for it in cuda.ALLOCATORS}
            routes |= {"host to GPU": (HOST, "cuMemCreate"), "GPU to host": ("cuMemCreate", HOST)}
        with contextlib.closing(ring):
            for check, (source, target) in routes.items():
                self.attempt(check, functools.partial(ring.move, source, target))
        self.attempt("collectives", self._run_on_host)

    def check_gpu(self) -> None:
        gpu, nccl = self.find_gpu(), _library.report("nccl")
        if gpu is None:
            return self.report("all", SKIPPED, "a rank has no GPU")
        needs_nccl = os.environ["TFWIRE_GPU_COLLECTIVES"] == "nccl"
        if needs_nccl and not self.group.all_reduce(np.array(nccl["usable"]), op="min"):
            return self.report("all", SKIPPED, nccl["reason"] or "")
        self.report("driver", OK, gpu.name)
        for operation in OPERATIONS:
            self.attempt(operation, functools.partial(self._run_on_gpu, gpu, operation))
        return None

    def _run_on_host(self) -> str:
        for operation in OPERATIONS:
            for case in cases(operation, self.group.rank, self.group.size):
                compare(getattr(self.group, operation)(case.x, **case.options), case.expected)
        return ""

    def _run_on_gpu(self, gpu: cuda.Gpu, operation: str) -> str:
        before = gpu_bytes()
        for case in cases(operation, self.group.rank, self.group.size):
            x, out = cuda.Array(gpu, case.x), cuda.Array(gpu, np.full_like(case.expected, 99))
            getattr(self.group, operation)(x, out, **case.options)
            compare(out.numpy(), case.expected)
            compare(x.numpy(), case.x)
            x.free()
            out.free()
        return gpu_path_since(before)


def gpu_bytes() -> tuple[int, int]:
    counts = tfwire.stats()["collectives"]
    return counts["device_bytes_direct"], counts["device_bytes_staged"]


def gpu_path_since(before: tuple[int, int]) -> str:
    """How most of the bytes on GPUs have moved since `before`."""
    direct, staged = (now - then for now, then in zip(gpu_bytes(), before, strict=True))
    return "by NCCL" if direct > staged else "staged" if staged else ""


def main(part: str, *arguments: str) -> None:
    os.environ["TFWIRE_STRAGGLER_WARNING"] = "0"
    rank = Rank()
    if part == "transport":
        rank.check_transport(*arguments)
    elif part == "gpu":
        rank.check_gpu()
    else:
        from tfwire._check import ops

        ops.check(rank)


if __name__ == "__main__":
    main(*sys.argv[1:])

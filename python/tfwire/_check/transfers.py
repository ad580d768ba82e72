"""Each rank fetches from the next, through the C ABI as the shim does."""

import ctypes
import json
import os
import queue
from ctypes import byref, c_char_p, c_uint64, c_void_p
from typing import Any

import numpy as np

import tfwire
from tfwire import _bindings
from tfwire._check import cuda
from tfwire._check.cases import compare, noise
from tfwire._library import Error, as_bytes, lib

HOST = "host"
# One small enough to be sent inline, one of a single chunk, and one of several chunks with a partial last
# one.
_SIZES = (1001, 300_007, (9 << 20) + 3)
_TIMEOUT_MS = 60_000


def _segment(array: np.ndarray | cuda.Array) -> Any:
    if isinstance(array, cuda.Array):
        address, kind = array.address, _bindings.TFWIRE_MEMORY_CUDA
    else:
        address, kind = array.ctypes.data, _bindings.TFWIRE_MEMORY_HOST
    return _bindings.tfwire_segment(data=address, len=array.nbytes, kind=kind)


class Ring:
    def __init__(self, group: tfwire.Group, transport: str, gpu: cuda.Gpu | None) -> None:
        self._group, self._transport, self._gpu = group, transport, gpu
        self._served = _bindings.tfwire_segment()
        self._results: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._on_request = _bindings.tfwire_serve(self._serve)
        self._on_result = _bindings.tfwire_done(self._finish)
        self._endpoint, self._peer, ticket = c_void_p(), c_void_p(), c_char_p()
        names = (f"check {group.rank}".encode(), _own_host().encode(), transport.encode())
        lib.tfwire_endpoint_open(*names, self._on_request, None, byref(self._endpoint))
        lib.tfwire_endpoint_ticket(self._endpoint, byref(ticket))
        tickets = (
            group.all_gather(np.frombuffer((ticket.value or b"") + b"\n", np.uint8)).tobytes().split(b"\n")
        )
        self._next = (group.rank + 1) % group.size
        lib.tfwire_endpoint_connect(self._endpoint, b"next", tickets[self._next], byref(self._peer))

    def move(self, source: str, target: str) -> str:
        """Fetches tensors of each size, and returns whether the largest was "staged" or "direct".

        `source` and `target` are `HOST` or the name of a GPU allocator.
        """
        for size in _SIZES:
            sent = self._place(noise(self._group.rank, size), source)
            received = self._place(np.zeros(size, np.uint8), target)
            self._served, before = _segment(sent), self._staged_bytes()
            self._group.barrier()
            try:
                self._fetch(received)
            finally:
                self._group.barrier()
            compare(
                received.numpy() if isinstance(received, cuda.Array) else received, noise(self._next, size)
            )
            for array in (sent, received):
                if isinstance(array, cuda.Array):
                    array.free()
        return "" if source == target == HOST else "staged" if self._staged_bytes() > before else "direct"

    def close(self) -> None:
        lib.tfwire_peer_free(self._peer)
        lib.tfwire_endpoint_free(self._endpoint)

    def _place(self, values: np.ndarray, where: str) -> np.ndarray | cuda.Array:
        return values if where == HOST or self._gpu is None else cuda.Array(self._gpu, values, where)

    def _staged_bytes(self) -> int:
        counts = tfwire.stats().get(self._transport)
        return counts["device_bytes_staged"] if counts else 0

    def _fetch(self, received: np.ndarray | cuda.Array) -> None:
        key, memory, fetch_id = as_bytes(b""), _segment(received), c_uint64()
        lib.tfwire_peer_fetch_to(self._peer, key, memory, _TIMEOUT_MS, self._on_result, None, byref(fetch_id))
        if problem := self._results.get():
            raise Error(problem)

    def _serve(self, _context: int, request: int, _key: Any) -> None:
        no_release = _bindings.tfwire_release()
        lib.tfwire_request_reply_from(request, as_bytes(b""), self._served, no_release, None)

    def _finish(self, _context: int, result: Any) -> None:
        status, message = result.contents.status, result.contents.message
        self._results.put(ctypes.string_at(message.data, message.len).decode() if status else None)


def _own_host() -> str:
    if "TF_CONFIG" not in os.environ:
        return "127.0.0.1"
    config = json.loads(os.environ["TF_CONFIG"])
    address: str = config["cluster"][config["task"]["type"]][config["task"]["index"]]
    return address.rpartition(":")[0].strip("[]")

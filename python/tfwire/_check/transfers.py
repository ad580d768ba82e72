"""Each rank fetches from the next, through the C ABI as the shim does."""

import ctypes
import json
import os
import queue
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

import tfwire
from tfwire import _library
from tfwire._check import cuda
from tfwire._check.cases import compare, noise
from tfwire._library import Error, check

HOST = "host"
# One that rides in a batch, one chunk, and several with an odd end.
_SIZES = (1001, 300_007, (9 << 20) + 3)
_TIMEOUT_MS = 60_000


class _Bytes(Structure):
    _fields_ = (("data", c_void_p), ("len", c_size_t))


class _Segment(Structure):
    _fields_ = (("data", c_void_p), ("len", c_size_t), ("kind", c_uint32))


class _Result(Structure):
    """The first fields of a `tfwire_result`."""

    _fields_ = (("status", c_uint32), ("message", _Bytes))


def _segment(array: np.ndarray | cuda.Array) -> _Segment:
    if isinstance(array, cuda.Array):
        return _Segment(array.address, array.nbytes, 1)
    return _Segment(array.ctypes.data, array.nbytes, 0)


class Ring:
    def __init__(self, group: tfwire.Group, transport: str, gpu: cuda.Gpu | None) -> None:
        self._group, self._transport, self._gpu = group, transport, gpu
        self._library, self._served = _library.load(), _Segment()
        self._results: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._on_request = CFUNCTYPE(None, c_void_p, c_void_p, _Bytes)(self._serve)
        self._on_result = CFUNCTYPE(None, c_void_p, POINTER(_Result))(self._finish)
        self._endpoint, self._peer, ticket = c_void_p(), c_void_p(), c_char_p()
        words = (f"check {group.rank}".encode(), _own_host().encode(), transport.encode())
        check(self._library.tfwire_endpoint_open(*words, self._on_request, None, byref(self._endpoint)))
        check(self._library.tfwire_endpoint_ticket(self._endpoint, byref(ticket)))
        tickets = (
            group.all_gather(np.frombuffer((ticket.value or b"") + b"\n", np.uint8)).tobytes().split(b"\n")
        )
        self._next = (group.rank + 1) % group.size
        check(
            self._library.tfwire_endpoint_connect(
                self._endpoint, b"next", tickets[self._next], byref(self._peer)
            )
        )

    def move(self, source: str, target: str) -> str:
        """From and to `HOST` or memory from an allocator of the GPU. It says which way the largest took."""
        for size in _SIZES:
            sent = self._place(noise(self._group.rank, size), source)
            landing = self._place(np.zeros(size, np.uint8), target)
            self._served, before = _segment(sent), self._staged_bytes()
            self._group.barrier()
            try:
                self._fetch(landing)
            finally:
                self._group.barrier()
            compare(landing.numpy() if isinstance(landing, cuda.Array) else landing, noise(self._next, size))
            for array in (sent, landing):
                if isinstance(array, cuda.Array):
                    array.free()
        return "" if source == target == HOST else "staged" if self._staged_bytes() > before else "direct"

    def close(self) -> None:
        self._library.tfwire_peer_free(self._peer)
        self._library.tfwire_endpoint_free(self._endpoint)

    def _place(self, values: np.ndarray, where: str) -> np.ndarray | cuda.Array:
        return values if where == HOST or self._gpu is None else cuda.Array(self._gpu, values, where)

    def _staged_bytes(self) -> int:
        counts = tfwire.stats().get(self._transport)
        return counts["device_bytes_staged"] if counts else 0

    def _fetch(self, landing: np.ndarray | cuda.Array) -> None:
        arguments = (
            _Bytes(),
            _segment(landing),
            c_uint64(_TIMEOUT_MS),
            self._on_result,
            None,
            byref(c_uint64()),
        )
        check(self._library.tfwire_peer_fetch_to(self._peer, *arguments))
        if problem := self._results.get():
            raise Error(problem)

    def _serve(self, _context: int, request: int, _key: _Bytes) -> None:
        self._library.tfwire_request_reply_from(c_void_p(request), _Bytes(), self._served, None, None)

    def _finish(self, _context: int, result: "ctypes._Pointer[_Result]") -> None:
        status, message = result.contents.status, result.contents.message
        self._results.put(ctypes.string_at(message.data, message.len).decode() if status else None)


def _own_host() -> str:
    if "TF_CONFIG" not in os.environ:
        return "127.0.0.1"
    config = json.loads(os.environ["TF_CONFIG"])
    address: str = config["cluster"][config["task"]["type"]][config["task"]["index"]]
    return address.rpartition(":")[0].strip("[]")

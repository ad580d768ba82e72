"""The other side of a stream, in a process of its own that never imports TensorFlow."""

import atexit
import contextlib
import functools
import json
import os
import signal
import sys
import threading

import msgpack
import msgpack_numpy
import numpy as np
import zmq

import tfwire
from tfwire import _tasks

# Seconds after which a wait counts as a hang.
TIMEOUT = 60
ANYWHERE = "wire://127.0.0.1:0"
_idle = []


class Remote:
    """An object in another process. Its methods return when they have there."""

    def __init__(self, task):
        self.task, self.is_alive = task, True

    def __getattr__(self, method):
        return lambda *arguments: self.task.call(_invoke, method, arguments)

    def run(self, function, *arguments):
        """Has a thread there call a function of this module with the object."""
        self.task.call(_run, function, arguments)

    def kill(self):
        self.is_alive = False
        os.kill(self.task.pid, signal.SIGKILL)


@contextlib.contextmanager
def elsewhere(make, *arguments, **options):
    """Processes are used again, unless a test has failed with them."""
    with contextlib.ExitStack() as process:
        kept, task = _idle.pop() if _idle else (None, process.enter_context(_tasks.launch([{}]))[0])
        if kept:
            process.push(kept)
        task.call(_make, functools.partial(make, *arguments, **options))
        remote = Remote(task)
        yield remote
        # libzmq may abort a process some time after a subscriber has left in mid-message.
        if remote.is_alive and "pub" not in str(arguments).lower():
            task.call(_dispose)
            _idle.append((process.pop_all(), task))


atexit.register(lambda: [kept.close() for kept, _ in _idle])


def free_address():
    return _tasks.local_cluster(peer=1)["peer"][0]


@contextlib.contextmanager
def carried_by(transport):
    """Asserts that this transport, and no other, delivers to this process meanwhile."""
    before = tfwire.stats()
    yield
    counts = {name: it["bytes_received"] for name, it in tfwire.stats().items()}
    assert [name for name in counts if counts[name] > before.get(name, {}).get("bytes_received", 0)] == [
        transport
    ]


def assert_same(got, expected):
    """In structure, dtypes, shapes and items."""
    if isinstance(expected, dict):
        assert sorted(got) == sorted(expected)
        got, expected = ([it[key] for key in expected] for it in (got, expected))
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        expected = np.asarray(expected)
        np.testing.assert_array_equal(got, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


# The rest runs in the other process.

_here = {}


def _make(make):
    _here.update(object=make(), threads=[], is_over=threading.Event())


def _invoke(method, arguments):
    return getattr(_here["object"], method)(*arguments)


def _run(function, arguments):
    _here["threads"].append(threading.Thread(target=function, args=(_here["object"], *arguments)))
    _here["threads"][-1].start()


def _dispose():
    _here["is_over"].set()
    for thread in _here["threads"]:
        thread.join()
    made = _here.pop("object")
    if isinstance(made, tfwire.Publisher):
        made.__exit__(None, KeyboardInterrupt(), None)
    elif getattr(made, "socket", True) is not None:
        made.close()
    assert "tensorflow" not in sys.modules


def send_each(sender, elements):
    for element in elements:
        sender.send(element)


def send_all(sender, elements):
    send_each(sender, elements)
    sender.close()


def repeat(sender, element):
    """For a broadcast, which drops what it sends before a reader has subscribed."""
    while not _here["is_over"].wait(0.01):
        sender.send(element)


class Socket:
    """A plain socket of pyzmq's, whose messages are lists of frames."""

    def __init__(self, kind, endpoint, bind=False, **options):
        self.socket = zmq.Context().socket(getattr(zmq, kind))
        for name, value in {"linger": 0, "rcvtimeo": TIMEOUT * 1000, **options}.items():
            setattr(self.socket, name, value)
        (self.socket.bind if bind else self.socket.connect)(endpoint)
        self.send, self.recv = self.socket.send_multipart, self.socket.recv_multipart

    def close(self):
        """A socket closes in the background. Only the end of its context waits until its port is free."""
        self.socket.context.destroy()


# Each format as its own senders write it and its own readers read it.


def numpy_frames(element, **options):
    return [msgpack.packb(element, default=msgpack_numpy.encode, **options)]


def from_numpy_frames(frames):
    return msgpack.unpackb(*frames, object_hook=msgpack_numpy.decode)


def nvzmq_frames(arrays, in_parts=False, **options):
    parts = [array.tobytes() for array in arrays]
    payloads = [{"_part": 1 + at} if in_parts else {"_data": part} for at, part in enumerate(parts)]
    maps = [
        {"_shape": it.shape, "_dtype": str(it.dtype)} | payload
        for it, payload in zip(arrays, payloads, strict=True)
    ]
    return [msgpack.packb(maps, **options), *(parts if in_parts else [])]


def from_nvzmq_frames(frames):
    return [np.frombuffer(it["_data"], it["_dtype"]).reshape(it["_shape"]) for it in msgpack.unpackb(*frames)]


def json_frames(arrays):
    headers = [{"shape": array.shape, "sent": 1.5, "dtype": str(array.dtype)} for array in arrays]
    return [json.dumps(headers if len(arrays) > 1 else headers[0]).encode(), *(it.tobytes() for it in arrays)]


def from_json_frames(frames):
    headers = json.loads(frames[0])
    pairs = zip(headers if len(frames) > 2 else [headers], frames[1:], strict=True)
    return [np.frombuffer(data, header["dtype"]).reshape(header["shape"]) for header, data in pairs]

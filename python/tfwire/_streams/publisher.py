import contextlib
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t
from types import TracebackType
from typing import Any, cast

from tfwire._library import Error, StreamStats, log
from tfwire._streams import abi
from tfwire._streams.abi import lib
from tfwire._streams.outgoing import Components
from tfwire._streams.reserved import Reserved

_LINGER_SECONDS = 5


class Publisher:
    """Sends elements to a `tfwire.data.StreamDataset`, a `tfwire.Subscriber` or any ZeroMQ reader.

    It may be used from several threads, and needs no TensorFlow. Use it in a `with`, or call `close`: on
    wire:// that ends the stream. If a publisher exits without closing, its readers get an error.

    Args:
        urls: one URL or several, such as "wire://trainer:7880" or "zpush://trainer{0..3}:7880". Each element
            goes to one of the readers. With zpub it goes to all of them.
        format: over ZeroMQ, "tenbin" (the default), "tenbin-single", "nvzmq", "zmq-ops", "msgpack-numpy",
            "json" or "wire".
        bind: whether to listen, where the URL does not say. The default is to connect.
        buffer_bytes: the most memory for elements that are waiting to be sent; 64 MiB by default.
        readers: on wire://, how many readers must have connected before `close` returns; by default one for
            each URL.
        timeout: the seconds that a call may wait, unless it is given its own.
        equal_shares: on wire://, whether all readers get the same number of elements in each epoch, give or
            take one. Otherwise each takes what it has room for.
        epochs: says from the start that `end_epoch` will be called. Readers otherwise learn it then.

    Raises:
        ValueError: if a URL or an option is wrong.
        tfwire.Error: if it cannot listen. All errors of this class's methods, except TypeError, are instances
            of it too.
    """

    def __init__(
        self,
        urls: abi.Urls,
        *,
        format: str | None = None,
        bind: bool | None = None,
        buffer_bytes: int | None = None,
        readers: int | None = None,
        timeout: float | None = None,
        equal_shares: bool = False,
        epochs: bool = False,
    ) -> None:
        abi.seconds(timeout)
        self._timeout, self._handle = timeout, abi.Handle(lib.tfwire_publisher_free)
        options = abi.options(
            urls,
            bind,
            format=format,
            buffer_bytes=buffer_bytes,
            readers=readers,
            equal_shares=equal_shares,
            epochs=epochs,
        )
        lib.tfwire_publisher_open(options.encode(), byref(self._handle))
        self._leave = weakref.finalize(self, _leave, self._handle)
        self._is_wire = self.urls[0].startswith("wire")

    @property
    def stats(self) -> StreamStats:
        """What it has sent, and how long it has waited for room."""
        return cast(StreamStats, abi.report(lib.tfwire_publisher_stats, self._handle))

    @property
    def urls(self) -> list[str]:
        """The URLs, expanded. A port of 0 is the one that the system picked."""
        return list(abi.report(lib.tfwire_publisher_urls, self._handle))

    def send(self, arrays: Any, timeout: float | None = None) -> None:
        """Waits for room in the buffer, and queues a copy of one element. Its arrays may be reused at once.

        Args:
            arrays: an array, or lists, tuples and dicts of them. An array is NumPy's, with any strides, or
                anything in host memory that supports DLPack, or Python's own numbers and strings. A sparse
                tensor is `(indices, values, dense_shape)` and a ragged one `(values, row_splits)`;
                TensorFlow's and SciPy's own types are converted to those forms.
            timeout: in seconds.

        Raises:
            TypeError, ValueError: if the format cannot carry it.
            TimeoutError: if there was no room in time.
            ConnectionError: if there is no timeout, and the last reader on wire:// left long ago.
                After any error nothing has been sent, and the publisher still works.
        """
        components = Components(arrays, may_omit=self._is_wire)
        self._wait(lib.tfwire_publisher_send, timeout, *components.arguments)

    @contextlib.contextmanager
    def reserve(self, layout: Any, timeout: float | None = None) -> Iterator[Any]:
        """Waits for room in the buffer, and gives arrays to fill in place.

        They are sent when the `with` ends without an error.

        If the reader is on this host, they become its tensors with no copy. They are not initialized, and are
        read-only after the `with`. If a view of one is still alive then, such as the variable of a loop over
        its rows, a copy is sent, since the view could change the reader's tensor.

        Args:
            layout: a `(shape, dtype)`, or anything that has a `shape` and a `dtype`, or lists, tuples and
                dicts of those. The arrays come in the same structure.
            timeout: in seconds. It raises as `send` does.
        """
        reserved = Reserved(self._handle, layout, self._timeout if timeout is None else timeout)
        try:
            yield reserved.arrays
            if reserved.freeze():
                lib.tfwire_publisher_commit(self._handle, reserved.handle)
                return
        finally:
            reserved.abandon()
        self.send(reserved.arrays, timeout)

    def end_epoch(self) -> None:
        """Marks the end of an epoch, without waiting. It works only on wire://.

        A reader's epoch ends when all its publishers have done this. Until then, the elements of the next
        epoch wait in this publisher's buffer.
        """
        lib.tfwire_publisher_end_epoch(self._handle)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every queued element has been sent. It raises as `send` does."""
        self._wait(lib.tfwire_publisher_flush, timeout)

    def close(self, timeout: float | None = None) -> None:
        """Waits until the readers have every element, and ends the stream. It raises as `send` does."""
        self._wait(lib.tfwire_publisher_close, timeout)

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Closes, unless the block has failed: then its readers must not take the stream for complete."""
        try:
            if error is None:
                self.close()
            elif not isinstance(error, KeyboardInterrupt | abi.TimedOutError | abi.PeerLostError):
                self._leave()
        finally:
            _abort(self._handle)

    def _wait(self, function: Callable[..., None], timeout: float | None, *arguments: Any) -> None:
        timeout = self._timeout if timeout is None else timeout
        abi.wait(timeout, lambda wait: function(self._handle, *arguments, wait))


def _leave(handle: abi.Handle) -> None:
    """Tries briefly to send the queued elements, and then stops without marking the stream as complete."""
    with contextlib.suppress(Error):
        abi.wait(_LINGER_SECONDS, lambda wait: lib.tfwire_publisher_flush(handle, wait))
    _abort(handle)


def _abort(handle: abi.Handle) -> None:
    unsent = c_size_t()
    lib.tfwire_publisher_abort(handle, byref(unsent))
    if unsent:
        log(f"a publisher has gone without closing, and {unsent.value} element(s) were not sent")

from ctypes import byref, c_void_p
from typing import Any, Literal, cast

from tfwire._library import StreamStats
from tfwire._streams import abi, incoming
from tfwire._streams.abi import lib


class Stream:
    """A subscriber's handle, with its options checked.

    It opens no socket itself, but keeps alive those that a dataset's op opens under the same name.
    """

    def __init__(self, options: str) -> None:
        self.handle = abi.Handle(lib.tfwire_subscriber_free)
        lib.tfwire_subscriber_new(options.encode(), byref(self.handle))

    def report(self, subject: Literal["skipped", "urls", "has_ended", "stats"]) -> Any:
        return abi.report(lib.tfwire_subscriber_report, self.handle)[subject]


class Subscriber:
    """Reads a stream as NumPy arrays, up to its end. It may be used from several threads.

    The arguments are those of `tfwire.data.StreamDataset`, without the signature. It listens or starts to
    connect at once. If the stream has epochs, each `for` over it reads one.

    Raises:
        ValueError: if a URL or an option is wrong.
        tfwire.Error: if it cannot listen. All errors of this class's methods are instances of it too.
    """

    def __init__(
        self,
        urls: abi.Urls,
        *,
        format: str | None = None,
        bind: bool | None = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        buffer_bytes: int | None = None,
        max_message_bytes: int | None = None,
        producers: int | None = None,
        on_lost: Literal["raise", "skip"] = "raise",
    ) -> None:
        abi.seconds(timeout)
        sizes = {"buffer_bytes": buffer_bytes, "max_message_bytes": max_message_bytes, "producers": producers}
        self._timeout = timeout
        self._stream = Stream(
            abi.options(urls, bind, format=format, on_error=on_error, on_lost=on_lost, **sizes)
        )
        lib.tfwire_subscriber_start(self._stream.handle)

    @property
    def urls(self) -> list[str]:
        """The URLs, expanded. A port of 0 is the one that the system picked."""
        return list(self._stream.report("urls"))

    @property
    def skipped(self) -> int:
        """How many bad messages have been skipped."""
        return int(self._stream.report("skipped"))

    @property
    def has_ended(self) -> bool:
        """Whether it has read the end of the stream, and not only that of an epoch."""
        return bool(self._stream.report("has_ended"))

    @property
    def stats(self) -> StreamStats:
        """What it has read, and how long it and its publishers have waited for each other."""
        return cast(StreamStats, self._stream.report("stats"))

    def recv(self, timeout: float | None = None) -> Any:
        """Waits for the next element: a list of arrays or, if they were sent with keys, a dict.

        The arrays are the caller's own, and may be changed. Strings are `bytes` in an array of objects.

        Raises:
            EOFError: once at the end of an epoch, and always from the end of the stream on. After any
                other error the stream goes on.
            ValueError: if the message is bad.
            TimeoutError: if none has come in `timeout` seconds, or else in the subscriber's own.
            ConnectionError: if a publisher on wire:// has gone without closing.
        """
        element, handle = c_void_p(), self._stream.handle
        abi.wait(
            self._timeout if timeout is None else timeout,
            lambda wait: lib.tfwire_subscriber_recv(handle, None, wait, byref(element)),
        )
        if not element:
            if self.has_ended:
                raise abi.EndOfStreamError("the stream has ended")
            lib.tfwire_subscriber_next_epoch(handle)
            raise abi.EndOfStreamError("the epoch has ended")
        return incoming.unpack(element)

    def close(self) -> None:
        """Frees the addresses, drops what has not been read, and fails any `recv` that is waiting."""
        lib.tfwire_subscriber_close(self._stream.handle)

    def __iter__(self) -> "Subscriber":
        lib.tfwire_subscriber_next_epoch(self._stream.handle)
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except EOFError:
            raise StopIteration from None

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

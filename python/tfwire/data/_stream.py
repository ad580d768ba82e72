import atexit
import uuid
import weakref
from ctypes import byref, c_void_p
from typing import Any, Literal, cast

import tensorflow as tf

from tfwire import _interrupts, _private, _shim
from tfwire._library import StreamStats
from tfwire._streams import abi
from tfwire._streams.subscriber import Stream
from tfwire.data import _signature

_streams = weakref.WeakSet[Stream]()


@atexit.register
def _close_streams_with_epochs() -> None:
    """Has them log what `fit` has left of its last epoch, which no later iterator will find."""
    for stream in list(_streams):
        if stream.report("stats")["epochs"]:
            abi.lib.tfwire_subscriber_close(stream.handle)


@_private.overrides("_inputs")
class StreamDataset(tf.data.Dataset):  # type: ignore[misc]
    """A dataset of the elements that other processes send. They are received without running any Python.

    It listens or connects when it is first iterated, and keeps its connections for as long as it lives. A new
    iterator continues where the last one stopped, or waits for a new stream if the last one has ended. If the
    publishers call `end_epoch`, each iterator reads one epoch instead.

    Args:
        urls: one URL or several, such as "wire://0.0.0.0:7880" or "zsub://loader{0..3}:7880".
        output_signature: `tf.TensorSpec`s, `tf.SparseTensorSpec`s and `tf.RaggedTensorSpec`s, in tuples and
            dicts. A dict takes a message's tensors by key or, if that has none, in the order written here.
        format: over ZeroMQ, "tenbin", "nvzmq", "zmq-ops", "msgpack-numpy", "json" or "wire". By default the
            format of each message is detected.
        bind: whether to listen, where the URL does not say. The default is to listen.
        timeout: the seconds to wait for an element before `tf.errors.DeadlineExceededError`.
        on_error: whether a bad message is raised, or is skipped and counted. The stream goes on either way.
        buffer_bytes: the most memory in messages that have not been read; 64 MiB by default.
        max_message_bytes: a larger message counts as bad, and is not stored; 1 GiB by default.
        producers: on wire://, how many publishers must have closed before the stream ends; by default one for
            each URL. It never ends while one is connected. The first epoch also waits for this many
            publishers.
        on_lost: on wire://, whether a publisher that exits without closing causes an error, or is only
            counted.

    Raises:
        TypeError, ValueError: if an argument is wrong.
    """

    def __init__(
        self,
        urls: abi.Urls,
        output_signature: Any,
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
        options = abi.options(
            urls,
            bind,
            format=format,
            on_error=on_error,
            buffer_bytes=buffer_bytes,
            max_message_bytes=max_message_bytes,
            producers=producers,
            on_lost=on_lost,
            shared_as=uuid.uuid4().hex,
        )
        self._stream = Stream(options)
        _streams.add(self._stream)
        _interrupts.prepare()
        source = _Source(options, _signature.normalize(output_signature), abi.seconds(timeout))

        pipeline = tf.data.Options()
        # The stream has its own buffer. A prefetch behind it would lose elements whenever an iterator is
        # dropped.
        pipeline.experimental_optimization.inject_prefetch = False
        # Each worker has its own stream, and sharding would discard most of its elements.
        pipeline.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        self._input = source.with_options(pipeline)
        super().__init__(_private.variant_of(self._input))

    @property
    def element_spec(self) -> Any:
        return self._input.element_spec

    @property
    def skipped(self) -> int:
        """How many bad messages this process has skipped."""
        return int(self._stream.report("skipped"))

    @property
    def stats(self) -> StreamStats:
        """What this process has read, and how long it and its publishers have waited for each other."""
        return cast(StreamStats, self._stream.report("stats"))

    @property
    def urls(self) -> list[str]:
        """The URLs, expanded. Once it has been iterated, a port of 0 is the one that the system picked."""
        return list(self._stream.report("urls"))

    def _inputs(self) -> list[Any]:
        return [self._input]


@_private.overrides("_inputs")
class _Source(tf.data.Dataset):  # type: ignore[misc]
    def __init__(self, options: str, signature: Any, timeout: float) -> None:
        self._signature, attributes = signature, _signature.attributes(signature)
        # The signature is checked now, because in a graph the op would check it only when it runs.
        checked = c_void_p()
        abi.lib.tfwire_signature_new(attributes["signature"].encode(), byref(checked))
        abi.lib.tfwire_signature_free(checked)
        make = _shim.load().tfwire_stream_dataset
        super().__init__(
            make(options=options, timeout=timeout, **attributes, **_private.flat_structure(self))
        )

    @property
    def element_spec(self) -> Any:
        return self._signature

    def _inputs(self) -> list[Any]:
        return []

"""Collectives on arrays, for programs without TensorFlow."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tfwire import _dlpack, _gpu_arrays
from tfwire._library import Error
from tfwire._ranks import ArgumentError, Ranks

Array: TypeAlias = Any
Reduction: TypeAlias = Literal["sum", "average", "min", "max", "product"]

# The arrays of these packages must not be written, and DLPack does not say so. They may share memory with
# constants and variables.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")
# Reduced in place of a call that has a wrong argument, so that the other ranks get an error too.
_PLACEHOLDER = np.empty((0, 0, 0), bool)


class Group(Ranks):
    """Collectives among all the ranks of this job.

    Making a group waits for the other ranks, which are found in the same way as by `tfwire.collectives.init`.

    A method takes a NumPy array, or any array in host memory that supports DLPack, and returns its result:
    `out` if that is given, and else a new NumPy array. `out` may be `x`. The ranks' calls are matched by
    their order. Calls from several threads must be matched by `name` instead. A call releases the GIL while
    it waits, and Ctrl-C ends it.

    An array on an NVIDIA GPU stays there, and needs an `out` on that GPU. Both are touched only after the
    work on `stream`, which is the number of a CUDA stream. The result is complete when the call returns.

    Raises:
        Error: at all ranks, if any rank has given a wrong argument, if the ranks' calls do not match, or if a
            rank has gone. The group can still be used, unless a rank has gone.
    """

    def all_reduce(
        self,
        x: Array,
        out: Array = None,
        op: Reduction = "sum",
        *,
        name: str | None = None,
        stream: int | None = None,
    ) -> Array:
        """Reduces the ranks' arrays, element by element. Every rank gets the same bits."""
        try:
            if name is None and stream is None and self._group.all_reduce_into(x, out, op):
                return out
        except ArgumentError:
            pass  # `_run` reports it.
        return self._run("allreduce", x, out, name, stream=stream, reduction=op)

    def reduce_scatter(
        self,
        x: Array,
        out: Array = None,
        op: Reduction = "sum",
        *,
        name: str | None = None,
        stream: int | None = None,
    ) -> Array:
        """As `all_reduce`, but each rank gets one block of the result's rows.

        If the rows do not divide evenly, the first ranks get one more.
        """
        return self._run("reducescatter", x, out, name, stream=stream, reduction=op)

    def all_gather(
        self, x: Array, out: Array = None, *, name: str | None = None, stream: int | None = None
    ) -> Array:
        """Concatenates the ranks' arrays along the first dimension, in which they may differ."""
        return self._run("allgather", x, out, name, stream=stream)

    def broadcast(
        self,
        x: Array,
        out: Array = None,
        root: int = 0,
        *,
        name: str | None = None,
        stream: int | None = None,
    ) -> Array:
        """The array of rank `root`. The others give one of the same type and shape."""
        return self._run("broadcast", x, out, name, stream=stream, arguments=("root", [root]))

    def all_to_all(
        self,
        x: Array,
        out: Array = None,
        splits: Iterable[int] | None = None,
        *,
        name: str | None = None,
        stream: int | None = None,
    ) -> Array:
        """Sends a block of rows to each rank, and concatenates the blocks that the ranks send to this one.

        `splits` gives the number of rows for each rank. By default the blocks are equal.
        """
        return self._run(
            "alltoall", x, out, name, stream=stream, arguments=None if splits is None else ("splits", splits)
        )

    def barrier(self, *, name: str | None = None) -> None:
        """Waits for the other ranks."""
        self._run("barrier", np.empty(0, "float32"), None, name)

    def __repr__(self) -> str:
        return f"<tfwire.Group: rank {self._rank} of {self._size}>"

    def _run(self, operation: str, x: Array, out: Array, name: str | None, **options: Any) -> Array:
        try:
            return self._start_and_wait(operation, x, out, name, **options)
        except ArgumentError as error:
            message = str(error)
        # Without this, the other ranks' calls would be matched with this rank's next call.
        with contextlib.suppress(Error, ArgumentError):
            self._start_and_wait("allreduce", _PLACEHOLDER, None, name, "max")
        raise Error(message)

    def _start_and_wait(
        self,
        operation: str,
        x: Array,
        out: Array,
        name: str | None,
        reduction: str = "",
        arguments: tuple[str, Any] | None = None,
        stream: int | None = None,
    ) -> Array:
        if not isinstance(reduction, str) or "\0" in reduction:
            raise ArgumentError(
                f'op must be "sum", "average", "min", "max" or "product", and not {reduction!r}'
            )
        if not isinstance(name, str | None):
            raise ArgumentError(f"name must be a str, and not {name!r}")
        name = name and name.encode(errors="backslashreplace").decode()
        call = (operation, reduction, [] if arguments is None else _integers(*arguments))
        if _is_on_gpu(x) or _is_on_gpu(out):
            return self._run_on_gpu(call, x, out, name, stream)
        if stream is not None:
            raise ArgumentError("stream is for arrays on a GPU, and x is not on one")
        source, dtype = _view("x", x)
        source = _contiguous(source)
        target = None if out is None else _output(out, dtype)
        result_type = _numpy_type(source, dtype) if target is None else target.dtype
        # Any other output is filled by a copy afterwards.
        is_direct = target is not None and target.flags.carray and target.dtype.isnative
        if target is not None and operation in ("allreduce", "broadcast"):
            _check_shape(target.shape, source.shape, ArgumentError)

        (outcome,) = self._group.run(call, (name, ()), [(source, dtype)], target if is_direct else None)
        if target is not None:
            _check_shape(target.shape, tuple(outcome.shape), Error)
        if is_direct:
            return out
        result = outcome.bytes().view(result_type.newbyteorder("=")).reshape(outcome.shape)
        if target is None:
            return result
        target[...] = result
        return out

    def _run_on_gpu(
        self, call: tuple[str, str, list[int]], x: Array, out: Array, name: str | None, stream: int | None
    ) -> Array:
        if not (_is_on_gpu(x) and _is_on_gpu(out)):
            raise ArgumentError("if x or out is on a GPU, both must be. out may be x")
        if stream is not None:
            if not isinstance(stream, int) or not 0 <= stream < 1 << 64:
                raise ArgumentError(f"stream must be the number of a CUDA stream, and not {stream!r}")
            stream = stream or _gpu_arrays.LEGACY_STREAM
        source, target = _gpu_array("x", x, stream), _gpu_array("out", out, stream)
        _check_output(out, target.dtype, source.dtype, target.is_writable)
        if call[0] in ("allreduce", "broadcast"):
            _check_shape(target.shape, source.shape, ArgumentError)
        streams = {stream} if stream else {it.stream for it in (source, target) if it.stream}
        if len(streams) > 1:
            raise ArgumentError(
                "x and out are in use on different streams: give a stream that waits for both"
            )
        tensor, memory = (source.dtype, source.shape), (source.memory, target.memory)
        outcome = self._group.run_on_gpu(call, name, tensor, memory, min(streams, default=0))
        _check_shape(target.shape, tuple(outcome.shape), Error)
        return out


def subset(ranks: Sequence[int]) -> Group:
    """The group of these ranks, which are in ascending order and include this one."""
    group = Group()
    group._open(ranks)
    return group


def _view(argument: str, value: Array, *, is_written: bool = False) -> tuple[np.ndarray, str]:
    """Its memory, and the name of its dtype."""
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            array = np.asarray(value)
            return array, array.dtype.name
        return _dlpack.view(value, is_written=is_written)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise ArgumentError(f"cannot take {argument} as an array: {cause}") from None


def _is_on_gpu(value: Array) -> bool:
    if value is None or isinstance(value, np.ndarray):
        return False
    try:
        return _gpu_arrays.is_on_gpu(value)
    except (BufferError, RuntimeError, TypeError, ValueError):
        # Reading the array will fail too, with a better message.
        return not hasattr(value, "__dlpack_device__")


def _gpu_array(argument: str, value: Array, stream: int | None) -> _gpu_arrays.GpuArray:
    try:
        return _gpu_arrays.describe(value, stream)
    except KeyError as key:
        raise ArgumentError(f"the __cuda_array_interface__ of {argument} has no {key}") from None
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise ArgumentError(f"cannot take {argument} as an array: {cause}") from None


def _contiguous(array: np.ndarray) -> np.ndarray:
    if array.dtype.hasobject:
        raise ArgumentError(f"collectives do not carry {array.dtype}")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _output(out: Array, dtype: str) -> np.ndarray:
    if not hasattr(out, "__dlpack__"):
        raise ArgumentError(f"out must be an array of NumPy or DLPack, and its type is {type(out).__name__}")
    target, found = _view("out", out, is_written=True)
    _check_output(out, found, dtype, target.flags.writeable)
    return target


def _check_output(out: Array, found: str, dtype: str, is_writable: bool) -> None:
    if found != dtype:
        raise ArgumentError(f"out is of {found}, and x of {dtype}")
    if not is_writable or type(out).__module__.partition(".")[0] in _IMMUTABLE:
        raise ArgumentError("out is read-only")


def _check_shape(found: tuple[int, ...], shape: tuple[int, ...], kind: type[Exception]) -> None:
    if found != shape:
        raise kind(f"out has the shape {found}, and the result {shape}")


def _numpy_type(source: np.ndarray, dtype: str) -> np.dtype[Any]:
    if source.dtype.name == dtype:
        return source.dtype
    try:
        return np.dtype(dtype)
    except TypeError:
        raise ArgumentError(f"NumPy has no {dtype} for the result: give out, or import ml_dtypes") from None


def _integers(argument: str, values: Any) -> list[int]:
    try:
        integers = [int(np.int64(operator.index(value))) for value in values]
    except (OverflowError, TypeError) as cause:
        raise ArgumentError(f"{argument} is wrong: {cause}") from None
    if not integers:
        raise ArgumentError(f"{argument} is empty")
    return integers

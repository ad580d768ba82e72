"""An array on an NVIDIA GPU, by DLPack or by CUDA's array interface."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfwire import _dlpack

# DLPack's numbers for a GPU's own memory, and for unified memory.
_CUDA_DEVICES = (2, 13)
# The number of CUDA's legacy default stream, in both protocols and in the driver. The protocols forbid 0,
# which would be ambiguous.
LEGACY_STREAM = 1


@dataclass(frozen=True)
class GpuArray:
    address: int
    shape: tuple[int, ...]
    dtype: str
    item_size: int
    is_writable: bool
    stream: int | None
    """The stream that the array is in use on, if the caller has to wait for that itself."""
    owner: object

    @property
    def memory(self) -> tuple[int, int]:
        return self.address, math.prod(self.shape) * self.item_size


def is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _CUDA_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def describe(value: Any, stream: int | None) -> GpuArray:
    """With DLPack, the array's library has `stream` wait for the work that makes the array."""
    if hasattr(value, "__dlpack__"):
        capsule = value.__dlpack__() if stream is None else value.__dlpack__(stream=stream)
        address, shape, strides, dtype, item_size = _dlpack.read(capsule)
        array = GpuArray(address, shape, dtype, item_size, True, None, capsule)
    else:
        interface = value.__cuda_array_interface__
        (address, is_read_only), kind = interface["data"], np.dtype(interface["typestr"])
        if interface.get("mask") is not None or not kind.isnative:
            raise ValueError("it has a mask, or another byte order")
        shape, strides, own = tuple(interface["shape"]), interface.get("strides"), interface.get("stream")
        array = GpuArray(address or 0, shape, kind.name, kind.itemsize, not is_read_only, own, value)
    if strides is not None and 0 not in shape:
        dense = [array.item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if any(
            size > 1 and found != wanted for size, found, wanted in zip(shape, strides, dense, strict=True)
        ):
            raise ValueError("on a GPU it must be contiguous, in row-major order")
    return array

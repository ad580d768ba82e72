"""An array on an NVIDIA GPU, by DLPack or by CUDA's array interface."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfwire import _dlpack

# DLPack's numbers for a GPU's own memory, and for unified memory.
_CUDA_DEVICES = (2, 13)
# In both protocols, as in the driver. Zero would be ambiguous, so they forbid it.
LEGACY_STREAM = 1


@dataclass(frozen=True)
class GpuArray:
    address: int
    shape: tuple[int, ...]
    dtype: str
    item_size: int
    is_writable: bool
    stream: int | None
    """The one that its work is on, if that is not the one that was asked for."""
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
        if any(size > 1 and found != due for size, found, due in zip(shape, strides, dense, strict=True)):
            raise ValueError("on a GPU it must be contiguous, in row-major order")
    return array

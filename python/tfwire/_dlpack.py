"""A DLPack tensor's memory as a NumPy array. `np.from_dlpack` would refuse bfloat16."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np

# DLPack's device types for ordinary host memory, and for memory that CUDA and ROCm have pinned.
_HOST_DEVICES = (1, 3, 11)
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = (6, 8)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(POINTER(_Tensor), py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(capsule: object) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, str, int]:
    """Its address, shape, strides in bytes, the name of its dtype, and the size of an item.

    The tensor is only borrowed, so the capsule keeps its name, and frees the tensor when it goes.
    """
    tensor = _open_capsule(capsule, b"dltensor").contents
    is_bool = (tensor.kind, tensor.bits) == _BOOL
    if tensor.lanes != 1 or tensor.bits % 8 or not (is_bool or tensor.kind in _KINDS):
        raise ValueError(
            f"DLPack's type {tensor.kind} of {tensor.lanes} x {tensor.bits} bits is not supported"
        )
    size, shape = tensor.bits // 8, tuple(tensor.shape[: tensor.rank])
    strides = tuple(size * step for step in tensor.strides[: tensor.rank]) if tensor.strides else None
    dtype = "bool" if is_bool else f"{_KINDS[tensor.kind]}{tensor.bits}"
    return (tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, size


def view(source: Any, *, is_written: bool = False) -> tuple[np.ndarray, str]:
    """The items as opaque bytes, and the name of their dtype."""
    if source.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise ValueError("it is on a device; copy it to the host first")
    capsule = source.__dlpack__()
    address, shape, strides, dtype, size = read(capsule)
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "shape": shape,
        "strides": strides,
        "data": (address, not is_written),
    }
    owner = SimpleNamespace(__array_interface__=interface, capsule=capsule)
    return np.empty(shape, f"V{size}") if 0 in shape else np.asarray(owner), dtype

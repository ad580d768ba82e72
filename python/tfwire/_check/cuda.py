"""GPU memory as an application gets it: from the driver, and not through tfwire."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from tfwire._library import Error

ALLOCATORS = ("cuMemAlloc", "cuMemCreate")
_PINNED = _DEVICE = _BY_DESCRIPTOR = 1
_READ_WRITE = 3


class Gpu:
    """One of the host's GPUs, whose context is current on the thread that makes this."""

    def __init__(self, local_rank: int) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise Error("there is no NVIDIA driver") from None
        count, device, context, version = c_int(), c_int(), c_void_p(), c_int()
        name = ctypes.create_string_buffer(256)
        self.call("cuInit", 0)
        self.call("cuDeviceGetCount", byref(count))
        self.count, self.ordinal = count.value, local_rank % max(count.value, 1)
        self.call("cuDeviceGet", byref(device), self.ordinal)
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxPushCurrent_v2", context)
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDriverGetVersion", byref(version))
        self.name = f"{name.value.decode()}, CUDA {version.value // 1000}.{version.value % 1000 // 10}"

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise Error(f"{function} has failed with CUDA's error {status}")


class Array:
    """A copy of a NumPy array on a GPU."""

    def __init__(self, gpu: Gpu, values: np.ndarray, allocator: str = "cuMemCreate") -> None:
        self._gpu, self._is_mapped = gpu, allocator == "cuMemCreate"
        self._address, self._room = c_uint64(), c_size_t(max(values.nbytes, 1))
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        if self._is_mapped:
            self._create()
        else:
            gpu.call("cuMemAlloc_v2", byref(self._address), self._room)
        if self.nbytes:
            gpu.call("cuMemcpyHtoD_v2", self._address, values.tobytes(), c_size_t(self.nbytes))
            # The copy may return before its bytes are there.
            gpu.call("cuCtxSynchronize")

    @property
    def address(self) -> int:
        return self._address.value

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False)}

    def numpy(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        if self.nbytes:
            self._gpu.call(
                "cuMemcpyDtoH_v2", c_void_p(values.ctypes.data), self._address, c_size_t(self.nbytes)
            )
        return values

    def free(self) -> None:
        if self._is_mapped:
            self._gpu.call("cuMemUnmap", self._address, self._room)
            self._gpu.call("cuMemAddressFree", self._address, self._room)
        else:
            self._gpu.call("cuMemFree_v2", self._address)

    def _create(self) -> None:
        call, ordinal, zero = self._gpu.call, self._gpu.ordinal, c_uint64()
        # A CUmemAllocationProp, and a CUmemAccessDesc.
        properties = (c_int * 8)(_PINNED, _BY_DESCRIPTOR, _DEVICE, ordinal)
        access = (c_int * 3)(_DEVICE, ordinal, _READ_WRITE)
        page, handle = c_size_t(), c_uint64()
        call("cuMemGetAllocationGranularity", byref(page), properties, 0)
        self._room.value += -self._room.value % page.value
        call("cuMemCreate", byref(handle), self._room, properties, zero)
        call("cuMemAddressReserve", byref(self._address), self._room, zero, zero, zero)
        call("cuMemMap", self._address, self._room, zero, handle, zero)
        call("cuMemSetAccess", self._address, self._room, access, c_size_t(1))
        call("cuMemRelease", handle)

"""Loading libcuda, and the questions that need no context."""

import ctypes
import functools
import glob
import os
from collections.abc import Container
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from ..errors import Error

STUB_LIBRARY = 34
NO_DEVICE = 100
INVALID_CONTEXT = 201
NOT_READY = 600
CAPTURE_IMPLICIT = 906
_POINTER_DEVICE = 9

_handle = c_void_p
_new = POINTER(c_void_p)

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_char_p, c_int),
    "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_new, c_int),
    "cuCtxGetDevice": (POINTER(c_int),),
    "cuCtxSynchronize": (),
    "cuCtxSetCurrent": (_handle,),
    "cuCtxPushCurrent_v2": (_handle,),
    "cuCtxPopCurrent_v2": (_new,),
    "cuPointerGetAttribute": (POINTER(c_int), c_int, c_void_p),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (_new, c_size_t),
    "cuMemFree_v2": (c_void_p,),
    "cuMemHostAlloc": (_new, c_size_t, c_uint),
    "cuMemsetD8Async": (c_void_p, c_ubyte, c_size_t, _handle),
    "cuMemcpyHtoDAsync_v2": (c_void_p, c_char_p, c_size_t, _handle),
    "cuMemcpyDtoHAsync_v2": (c_char_p, c_void_p, c_size_t, _handle),
    "cuStreamCreate": (_new, c_uint),
    "cuStreamDestroy_v2": (_handle,),
    "cuStreamSynchronize": (_handle,),
    "cuStreamWaitEvent": (_handle, _handle, c_uint),
    "cuStreamIsCapturing": (_handle, POINTER(c_int)),
    "cuStreamGetCaptureInfo_v2": (_handle, POINTER(c_int), POINTER(c_uint64), _new, POINTER(_new), POINTER(c_size_t)),
    "cuStreamUpdateCaptureDependencies": (_handle, _new, c_size_t, c_uint),
    "cuStreamBeginCapture_v2": (_handle, c_int),
    "cuStreamEndCapture": (_handle, _new),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuEventCreate": (_new, c_uint),
    "cuEventRecord": (_handle, _handle),
    "cuEventRecordWithFlags": (_handle, _handle, c_uint),
    "cuEventElapsedTime": (POINTER(c_float), _handle, _handle),
    "cuEventQuery": (_handle,),
    "cuEventDestroy_v2": (_handle,),
    "cuGraphInstantiateWithFlags": (_new, _handle, c_uint64),
    "cuGraphAddDependencies": (_handle, _new, _new, c_size_t),
    "cuGraphRemoveDependencies": (_handle, _new, _new, c_size_t),
    "cuGraphRetainUserObject": (_handle, _handle, c_uint, c_uint),
    "cuUserObjectCreate": (_new, c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphLaunch": (_handle, _handle),
    "cuGraphExecDestroy": (_handle,),
    "cuGraphDestroy": (_handle,),
    "cuModuleLoadData": (_new, c_char_p),
    "cuModuleGetFunction": (_new, _handle, c_char_p),
}


@functools.cache
def _function(name: str) -> Any:
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.argtypes = SIGNATURES[name]
    return function


@functools.cache
def bare(name: str) -> Any:
    """The function with no conversion of arguments and no check of its result, for a path that must be quick."""
    return ctypes.CDLL("libcuda.so.1")[name]


def call(name: str, *arguments: object, allow: Container[int] = ()) -> int:
    """Call the driver, and raise unless the result is success or in `allow`."""
    return check(name, _function(name)(*arguments), allow)


def check(name: str, code: int, allow: Container[int] = ()) -> int:
    if code and code not in allow:
        text = c_char_p()
        _function("cuGetErrorName")(code, text)
        raise Error(f"{name}: {(text.value or b'unknown CUDA error').decode()} ({code})")
    return code


def create(name: str, *arguments: object) -> int:
    """Call a function that writes a new handle to its first argument."""
    handle = c_void_p()
    call(name, handle, *arguments)
    return handle.value or 0


def device_count() -> int:
    """How many GPUs this process sees. A GPU whose driver fails is an error, not a count of 0."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    try:
        if call("cuInit", 0, allow=(NO_DEVICE,) if _has_gpu() else (NO_DEVICE, STUB_LIBRARY)):
            return 0
    except (OSError, Error) as error:
        if isinstance(error, OSError) and not _has_gpu():
            return 0
        raise Error(
            f"the NVIDIA driver does not start: {error}. It also fails in a process forked from one that "
            "had used CUDA. To run without the GPU, choose the device 'cpu'."
        ) from None
    count = c_int()
    call("cuDeviceGetCount", count)
    return count.value


def version() -> int:
    """The newest CUDA that the driver runs, such as 12040 for 12.4."""
    call("cuDriverGetVersion", number := c_int())
    return number.value


def uuid_of(index: int) -> str:
    """In hex. That of a MIG slice is the slice's own."""
    call("cuDeviceGetUuid_v2", data := ctypes.create_string_buffer(16), index)
    return data.raw.hex()


def _has_gpu() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*"))


def current_device() -> int | None:
    """The calling thread's GPU, or None if it has not used one."""
    index = c_int()
    return None if call("cuCtxGetDevice", index, allow=(INVALID_CONTEXT,)) else index.value


def device_of(pointer: int) -> int | None:
    """The GPU that holds this address, or None if CUDA does not know it."""
    index = c_int()
    try:
        call("cuPointerGetAttribute", index, _POINTER_DEVICE, pointer)
    except (OSError, Error):
        return None
    return index.value

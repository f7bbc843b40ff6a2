"""Reading what an array exports through DLPack."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from .device import HOST

_HOST_TYPES = (1, 3)  # plain and pinned
_CUDA_TYPES = (2, 13)  # plain and managed
_READ_ONLY, _COPIED = 1, 2
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}


class _Tensor(Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, because ctypes.pythonapi's are shared with every other library in the process.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Exported(NamedTuple):
    """An array's memory, as its DLPack capsule describes it."""

    pointer: int
    dtype: tuple[str, int]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements
    device: int
    writable: bool


def inspect(x: Any, stream_on: Callable[[int], int]) -> Exported:
    """Describe x's memory, which stays x's own. On a GPU, x makes its contents ready on the stream `stream_on(gpu)`."""
    device_type, device_id = x.__dlpack_device__()
    if device_type not in _HOST_TYPES + _CUDA_TYPES:
        raise BufferError(f"DLPack device type {device_type} is neither CUDA nor host memory")
    on_host = device_type in _HOST_TYPES
    stream = None if on_host else stream_on(device_id)
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = x.__dlpack__(stream=stream)
    # The capsule is not marked as used, so it frees the description when this function returns.
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_open(capsule, b"dltensor_versioned"))
        if managed.major != 1 or managed.flags & _COPIED:
            raise BufferError("it exported a copy, or a DLPack version other than 1")
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(_open(capsule, b"dltensor")), True
    return Exported(
        (tensor.data or 0) + tensor.byte_offset,
        _dtype(tensor.code, tensor.bits, tensor.lanes),
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        HOST if on_host else device_id,
        writable,
    )


def _dtype(code: int, bits: int, lanes: int) -> tuple[str, int]:
    if bits * lanes % 8:
        raise BufferError(f"its elements have {bits * lanes} bits, not a whole number of bytes")
    name = f"{_FAMILIES[code]}{bits}" if code in _FAMILIES else _NAMES.get(code, f"dlpack_type_{code}")
    return name if lanes == 1 else f"{name}_x{lanes}", bits * lanes // 8

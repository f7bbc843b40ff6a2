"""Any array as a pointer and a layout."""

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ... import cuda
from ...errors import ArgumentError, DeviceError
from . import dlpack
from .device import HOST, device_at
from .streams import switched_stream

Array = TypeVar("Array")
Shape = tuple[int, ...]
# All that the checks depend on, in a form that is quick to make and to hash:
# the array's library, that library's own dtype, the shape, the GPU's index or HOST, and whether it may be written.
Layout = tuple["ArrayLibrary", Any, Shape, int, bool]
Reader = Callable[[Any], tuple[int, Layout]]  # gives the address too

ANY_GPU = -2  # the device of an array that has no elements, and so no address to ask about

_HIGH_ADDRESS = 1 << 40
_LEGACY_STREAM = 1  # CUDA's default stream, as the exchange protocols spell it


class UnusableArray(Exception):
    """The array cannot be sent as it is. The message continues a sentence that begins with its name."""


class ArrayLibrary(ABC):
    """What differs between torch, CuPy, NumPy and the rest."""

    @abstractmethod
    def dtype(self, own: Any) -> tuple[str, int]:
        """The name, as NumPy and torch spell it, and the size of an element."""

    @abstractmethod
    def empty(self, like: Any, shape: Shape) -> Any:
        """A new array with the dtype and device of `like`."""

    def stream_reader(self, device: int) -> Callable[[], int]:
        """A function that gives the library's current stream in the calling thread."""
        return lambda: 0


def _not_contiguous(shape: Any, strides: Any, remedy: str) -> UnusableArray:
    return UnusableArray(f"has strides {tuple(strides)} for shape {tuple(shape)}, expected contiguous; use {remedy}")


class _Torch(ArrayLibrary):
    """Tensors, on the CPU or a GPU."""

    def dtype(self, own: Any) -> tuple[str, int]:
        name = str(own).removeprefix("torch.")
        if name.startswith(("qint", "quint")):
            raise UnusableArray(f"is quantized ({name}), and its scale would stay behind; use .int_repr()")
        return name, own.itemsize

    def empty(self, like: Any, shape: Shape) -> Any:
        return like.new_empty(shape)

    def stream_reader(self, device: int) -> Callable[[], int]:
        if device == HOST:
            return super().stream_reader(device)
        # Private, but torch.cuda.current_stream() costs more than the whole of a call.
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device)  # noqa: SLF001


def _read_torch(x: Any) -> tuple[int, Layout]:
    try:
        pointer = x.data_ptr()
        # The pointer of a view whose storage was freed is its bare offset, so a low one gets a second look.
        has_memory = pointer > _HIGH_ADDRESS or not x.numel() or pointer not in (0, x.storage_offset() * x.itemsize)
        if has_memory and x.is_contiguous():
            return pointer, (TORCH, x.dtype, x.shape, x.get_device(), True)
    except RuntimeError:
        raise UnusableArray(f"is a {type(x).__name__} with layout {x.layout}, expected a plain dense one") from None
    if not has_memory:
        raise UnusableArray(f"has no memory of its own (a {type(x).__name__} on {x.device})")
    raise _not_contiguous(x.shape, x.stride(), ".contiguous()")


def _torch_cache_key(x: Any) -> Hashable:
    return x.data_ptr(), x.dtype, x.shape, x.get_device(), x.is_contiguous()


def may_be_lazy(buffer: "Buffer") -> bool:
    """Whether `is_lazy` is worth its cost, a fifth of a call.

    torch conjugates complex tensors by a flag, and negates their imaginary parts by another.
    Those parts are strided, and so refused already, unless they have one element.
    """
    return buffer.library is TORCH and (buffer.dtype.startswith("complex") or buffer.size == 1)


def is_lazy(x: Any) -> bool:
    return hasattr(x, "is_neg") and (x.is_conj() or x.is_neg())


class _NumPy(ArrayLibrary):
    """NumPy's arrays, with ml_dtypes' types too."""

    def dtype(self, own: Any) -> tuple[str, int]:
        if own.hasobject:
            raise UnusableArray(f"has dtype {own}, expected one that holds no Python objects")
        return str(own), own.itemsize

    def empty(self, like: Any, shape: Shape) -> Any:
        return sys.modules["numpy"].empty(shape, like.dtype)


def _read_numpy(x: Any) -> tuple[int, Layout]:
    flags = x.flags
    if not flags.c_contiguous:
        raise _not_contiguous(x.shape, x.strides, "numpy.ascontiguousarray")
    return x.ctypes.data, (NUMPY, x.dtype, x.shape, HOST, flags.writeable)


def _read_masked(x: Any) -> tuple[int, Layout]:
    raise UnusableArray("has a mask, which would stay behind")


class _CuPy(_NumPy):
    """CuPy's arrays, which have NumPy's dtypes."""

    def empty(self, like: Any, shape: Shape) -> Any:
        cupy = sys.modules["cupy"]
        with like.device:  # through a pointer, since cupy.empty refuses the dtypes it cannot compute with
            return cupy.ndarray(shape, like.dtype, cupy.cuda.alloc(math.prod(shape) * like.dtype.itemsize))

    def stream_reader(self, device: int) -> Callable[[], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: current(device).ptr


def _read_cupy(x: Any) -> tuple[int, Layout]:
    # Private, but x.flags builds an object on every call.
    if not x._c_contiguous:  # noqa: SLF001
        raise _not_contiguous(x.shape, x.strides, "cupy.ascontiguousarray")
    data = x.data
    return data.ptr, (CUPY, x.dtype, x.shape, data.device_id, True)


def _cupy_cache_key(x: Any) -> Hashable:
    data = x.data
    return data.ptr, x.dtype, x.shape, data.device_id, x._c_contiguous  # noqa: SLF001


@dataclass(frozen=True)
class ExchangeProtocol(ArrayLibrary):
    """An array known only through `__cuda_array_interface__` or DLPack. Its contents are ready on `stream`."""

    stream: int

    def dtype(self, own: tuple[str, int]) -> tuple[str, int]:
        return own

    def empty(self, like: Any, shape: Shape) -> Any:
        if hasattr(like, "__array_namespace__"):
            made = like.__array_namespace__().empty(shape, dtype=like.dtype, device=like.device)
            *_, device, writable = read(made)[1]
            # Nothing has seen a new immutable array yet. On a GPU its library would not wait for it to be filled.
            if writable or (device == HOST and is_immutable(made)):
                return made
        raise UnusableArray(f"is a {type(like).__name__}, which gives no way to make a writable result; pass out=")

    def stream_reader(self, device: int) -> Callable[[], int]:
        return lambda: self.stream


def _require_contiguous(shape: Shape, strides: Shape | None, step: int) -> None:
    if strides is None or 0 in shape:
        return
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            raise _not_contiguous(shape, strides, "a contiguous copy")
        step *= length


def _ambient_stream(device: int) -> int:
    """For an array that names no stream: the one that torch or CuPy was switched to, perhaps to capture it."""
    if device == ANY_GPU:
        device = cuda.current_device() or 0
    return switched_stream(device) or _LEGACY_STREAM


def _read_foreign(x: Any) -> tuple[int, Layout]:
    try:
        if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
            return _read_interface(interface)
        if hasattr(x, "__dlpack__"):
            tensor = dlpack.inspect(x, _ambient_stream)
            _require_contiguous(tensor.shape, tensor.strides, 1)
            library = ExchangeProtocol(0 if tensor.device == HOST else _ambient_stream(tensor.device))
            return tensor.pointer, (library, tensor.dtype, tensor.shape, tensor.device, tensor.writable)
    except (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UnusableArray(f"is a {type(x).__name__} that does not export its memory: {error!r}") from None
    raise UnusableArray(
        f"is a {type(x).__name__}, expected a torch, CuPy or NumPy array, "
        "or one with __cuda_array_interface__ or __dlpack__"
    )


def _read_immutable(x: Any) -> tuple[int, Layout]:
    """For libraries whose arrays never change, and whose DLPack capsule is too old to have a flag for that."""
    pointer, (library, dtype, shape, device, _) = _read_foreign(x)
    if hasattr(x, "block_until_ready"):  # JAX computes on a stream that its CUDA array interface does not name
        x.block_until_ready()
    return pointer, (library, dtype, shape, device, False)


def is_immutable(x: Any) -> bool:
    return _reader_for(x) is _read_immutable


def _read_interface(interface: dict[str, Any]) -> tuple[int, Layout]:
    import numpy

    pointer, read_only = interface["data"]
    shape = tuple(interface["shape"])
    name, itemsize = NUMPY.dtype(numpy.dtype(interface["typestr"]))
    _require_contiguous(shape, interface.get("strides"), itemsize)
    if interface.get("mask") is not None:
        return _read_masked(interface)
    device = cuda.device_of(pointer) if math.prod(shape) else ANY_GPU
    if device is None:
        raise UnusableArray(f"points at {pointer:#x}, which is not CUDA memory")
    library = ExchangeProtocol(interface.get("stream") or _ambient_stream(device))
    return pointer or 0, (library, (name, itemsize), shape, device, not read_only)


TORCH, NUMPY, CUPY = _Torch(), _NumPy(), _CuPy()

# By exact type, filled in by `read`. None stands for an array that a call does without.
_READERS: dict[type, Reader] = {type(None): lambda _: (0, None)}  # type: ignore[dict-item,return-value]
# Likewise: the quickest way to a value that is equal for two arrays only if `read` would say the same of both.
CACHE_KEYS: dict[type, Callable[[Any], Hashable]] = dict(_READERS)
_QUICKER_KEYS: dict[Reader, Callable[[Any], Hashable]] = {_read_torch: _torch_cache_key, _read_cupy: _cupy_cache_key}
_LIBRARIES = (
    ("torch", "Tensor", _read_torch),
    ("cupy", "ndarray", _read_cupy),
    ("numpy.ma", "MaskedArray", _read_masked),
    ("numpy", "ndarray", _read_numpy),
    ("jax", "Array", _read_immutable),
    ("tensorflow", "Tensor", _read_immutable),
    ("pyarrow", "Array", _read_immutable),
)


def read(x: Any) -> tuple[int, Layout]:
    """The array's address and layout. Raises UnusableArray for what NCCL could not be given as it is."""
    if type(x) not in _READERS:
        reader = _reader_for(x)
        CACHE_KEYS[type(x)] = _QUICKER_KEYS.get(reader, reader)
        _READERS[type(x)] = reader
    return _READERS[type(x)](x)


def _reader_for(x: Any) -> Reader:
    for module, class_name, reader in _LIBRARIES:
        array_class = getattr(sys.modules.get(module), class_name, None)
        if array_class is not None and isinstance(x, array_class):
            return reader
    return _read_foreign


class Buffer(NamedTuple):
    """A layout, spelt out for the checks and their messages. `name` is that of the argument."""

    name: str
    library: ArrayLibrary
    dtype: str
    itemsize: int
    shape: Shape
    device: int
    writable: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


def read_argument(name: str, array: Any) -> tuple[int, Layout]:
    """`read`, for an argument of this name."""
    try:
        return read(array)
    except UnusableArray as problem:
        raise ArgumentError(f"{name} {problem}") from None


def row_stride(name: str, array: Any) -> int:
    """The bytes from one row of this argument to the next. Each row must be contiguous, though the whole need not."""
    reader = _reader_for(array)
    if reader in (_read_foreign, _read_immutable):
        raise ArgumentError(f"{name} is a {type(array).__name__}, expected a torch, CuPy or NumPy array")
    if not array.ndim:
        raise ArgumentError(f"{name} has no dimensions, expected a first one that counts its rows")
    if reader is _read_torch and (array.is_nested or str(array.layout) != "torch.strided"):
        raise ArgumentError(f"{name} is nested or sparse, expected a plain dense tensor")
    strides = [step * array.itemsize for step in array.stride()] if reader is _read_torch else array.strides
    try:
        _require_contiguous((min(1, len(array)), *array.shape[1:]), tuple(strides), array.itemsize)
    except UnusableArray:
        raise ArgumentError(
            f"{name} has strides of {tuple(strides)} bytes for shape {tuple(array.shape)}, expected each row to be "
            "contiguous; pass each part of a row as an array of its own, or undo a permutation"
        ) from None
    return int(strides[0])


def checked_buffer(name: str, layout: Layout | None, device: int) -> Buffer | None:
    """The argument of this name, which must be on `device` if it was given at all."""
    if layout is None:
        return None
    library, dtype, shape, own_device, writable = layout
    try:
        dtype_name, itemsize = library.dtype(dtype)
    except UnusableArray as problem:
        raise ArgumentError(f"{name} {problem}") from None
    if own_device != device and not (own_device == ANY_GPU and device != HOST):
        actual = "a GPU" if own_device == ANY_GPU else device_at(own_device)
        raise DeviceError(f"{name} is on {actual}, expected {device_at(device)} (the communicator's device)")
    return Buffer(name, library, dtype_name, itemsize, tuple(shape), own_device, writable)

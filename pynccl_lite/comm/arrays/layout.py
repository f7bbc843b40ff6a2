"""Any array as a pointer and a layout. No array library is imported here before the user has imported it."""

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ... import cuda
from . import dlpack
from .device import HOST
from .streams import current_streams

Array = TypeVar("Array")
Shape = tuple[int, ...]
# All that the checks depend on, in a form that is quick to make and to hash:
# the kind, the library's own dtype, the shape, the GPU's index or HOST, and whether it may be written.
Layout = tuple["Kind", Any, Shape, int, bool]
Reader = Callable[[Any], tuple[int, Layout]]

_HIGH_ADDRESS = 1 << 40
_LEGACY_STREAM = 1  # CUDA's default stream, as the exchange protocols spell it


class Unusable(Exception):
    """The array cannot be sent as it is. The message continues a sentence that begins with its name."""


class Kind(ABC):
    """One array library."""

    @abstractmethod
    def dtype(self, own: Any) -> tuple[str, int]:
        """The name, as NumPy and torch spell it, and the size of an element."""

    @abstractmethod
    def empty(self, like: Any, shape: Shape) -> Any: ...

    def stream_reader(self, device: int) -> Callable[[], int]:
        """A function that gives the library's current stream in the calling thread."""
        return lambda: 0


def _strided(shape: Any, strides: Any, remedy: str) -> Unusable:
    return Unusable(f"has strides {tuple(strides)} for shape {tuple(shape)}, expected contiguous; use {remedy}")


class _Torch(Kind):
    def dtype(self, own: Any) -> tuple[str, int]:
        name = str(own).removeprefix("torch.")
        if name.startswith(("qint", "quint")):
            raise Unusable(f"is quantized ({name}), and its scale would stay behind; use .int_repr()")
        return name, own.itemsize

    def empty(self, like: Any, shape: Shape) -> Any:
        return like.new_empty(shape)

    def stream_reader(self, device: int) -> Callable[[], int]:
        if device == HOST:
            return super().stream_reader(device)
        # Private, but torch.cuda.current_stream() costs more than the whole of a call.
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device)


def _read_torch(x: Any) -> tuple[int, Layout]:
    try:
        pointer = x.data_ptr()
        # The pointer of a view whose storage was freed is its bare offset, so a low one gets a second look.
        has_memory = pointer > _HIGH_ADDRESS or not x.numel() or pointer not in (0, x.storage_offset() * x.itemsize)
        if has_memory and x.is_contiguous():
            return pointer, (TORCH, x.dtype, x.shape, x.get_device(), True)
    except RuntimeError:
        raise Unusable(f"is a {type(x).__name__} with layout {x.layout}, expected a plain dense one") from None
    if not has_memory:
        raise Unusable(f"has no memory of its own (a {type(x).__name__} on {x.device})")
    raise _strided(x.shape, x.stride(), ".contiguous()")


def _glance_at_torch(x: Any) -> Hashable:
    return x.data_ptr(), x.dtype, x.shape, x.get_device(), x.is_contiguous()


def may_be_lazy(buffer: "Buffer") -> bool:
    """Whether `is_lazy` is worth its cost, a fifth of a call.

    torch conjugates complex tensors by a flag, and negates their imaginary parts by another.
    Those parts are strided, and so refused already, unless they have one element.
    """
    return buffer.kind is TORCH and (buffer.dtype.startswith("complex") or buffer.size == 1)


def is_lazy(x: Any) -> bool:
    return hasattr(x, "is_neg") and (x.is_conj() or x.is_neg())


class _NumPy(Kind):
    def dtype(self, own: Any) -> tuple[str, int]:
        if own.hasobject:
            raise Unusable(f"has dtype {own}, expected one that holds no Python objects")
        return str(own), own.itemsize

    def empty(self, like: Any, shape: Shape) -> Any:
        return sys.modules["numpy"].empty(shape, like.dtype)


def _read_numpy(x: Any) -> tuple[int, Layout]:
    flags = x.flags
    if not flags.c_contiguous:
        raise _strided(x.shape, x.strides, "numpy.ascontiguousarray")
    return x.ctypes.data, (NUMPY, x.dtype, x.shape, HOST, flags.writeable)


def _read_masked(x: Any) -> tuple[int, Layout]:
    raise Unusable("has a mask, which would stay behind")


class _CuPy(_NumPy):
    def empty(self, like: Any, shape: Shape) -> Any:
        cupy = sys.modules["cupy"]
        with like.device:  # through a pointer, since cupy.empty refuses the dtypes it cannot compute with
            return cupy.ndarray(shape, like.dtype, cupy.cuda.alloc(math.prod(shape) * like.dtype.itemsize))

    def stream_reader(self, device: int) -> Callable[[], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: current(device).ptr


def _read_cupy(x: Any) -> tuple[int, Layout]:
    if not x._c_contiguous:  # private, but x.flags builds an object on every call
        raise _strided(x.shape, x.strides, "cupy.ascontiguousarray")
    data = x.data
    return data.ptr, (CUPY, x.dtype, x.shape, data.device_id, True)


@dataclass(frozen=True)
class Foreign(Kind):
    """An array known only through an exchange protocol. Its contents are ready on `stream`."""

    stream: int

    def dtype(self, own: tuple[str, int]) -> tuple[str, int]:
        return own

    def empty(self, like: Any, shape: Shape) -> Any:
        if hasattr(like, "__array_namespace__"):
            made = like.__array_namespace__().empty(shape, dtype=like.dtype, device=like.device)
            *_, writable = read(made)[1]
            if writable:
                return made
        raise Unusable(f"is a {type(like).__name__}, which gives no way to make a writable result; pass out=")

    def stream_reader(self, device: int) -> Callable[[], int]:
        return lambda: self.stream


def _require_dense(shape: Shape, strides: Shape | None, step: int) -> None:
    if strides is None or 0 in shape:
        return
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            raise _strided(shape, strides, "a contiguous copy")
        step *= length


def _ambient_stream(device: int) -> int:
    """For an array that names no stream: the one that torch or CuPy was switched to, perhaps to capture it."""
    return next(filter(None, current_streams(device if device >= 0 else cuda.current_device() or 0)), _LEGACY_STREAM)


def _read_foreign(x: Any) -> tuple[int, Layout]:
    try:
        if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
            return _read_interface(interface)
        if hasattr(x, "__dlpack__"):
            tensor = dlpack.inspect(x, _ambient_stream)
            _require_dense(tensor.shape, tensor.strides, 1)
            kind = Foreign(0 if tensor.device == HOST else _ambient_stream(tensor.device))
            return tensor.pointer, (kind, tensor.dtype, tensor.shape, tensor.device, tensor.writable)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Unusable(f"is a {type(x).__name__} that does not export its memory: {error!r}") from None
    raise Unusable(
        f"is a {type(x).__name__}, expected a torch, CuPy or NumPy array, "
        "or one with __cuda_array_interface__ or __dlpack__"
    )


def _read_interface(interface: dict[str, Any]) -> tuple[int, Layout]:
    import numpy

    pointer, read_only = interface["data"]
    shape = tuple(interface["shape"])
    name, itemsize = NUMPY.dtype(numpy.dtype(interface["typestr"]))
    _require_dense(shape, interface.get("strides"), itemsize)
    if interface.get("mask") is not None:
        return _read_masked(interface)
    # An empty array has no address to ask about, and suits any GPU.
    device = cuda.device_of(pointer) if math.prod(shape) else ANY_GPU
    if device is None:
        raise Unusable(f"points at {pointer:#x}, which is not CUDA memory")
    kind = Foreign(interface.get("stream") or _ambient_stream(device))
    return pointer or 0, (kind, (name, itemsize), shape, device, not read_only)


ANY_GPU = -2
TORCH, NUMPY, CUPY = _Torch(), _NumPy(), _CuPy()

# By exact type, filled in by `read`. None stands for an array that a call does without.
_READERS: dict[type, Reader] = {type(None): lambda _: (0, None)}  # type: ignore[dict-item,return-value]
# The quickest way to a value that is equal for two arrays only if `read` would say the same of both.
GLANCES: dict[type, Callable[[Any], Hashable]] = dict(_READERS)
_LIBRARIES = (
    ("torch", "Tensor", _read_torch),
    ("cupy", "ndarray", _read_cupy),
    ("numpy.ma", "MaskedArray", _read_masked),
    ("numpy", "ndarray", _read_numpy),
)


def read(x: Any) -> tuple[int, Layout]:
    if type(x) not in _READERS:
        readers = (
            each for module, name, each in _LIBRARIES if isinstance(x, getattr(sys.modules.get(module), name, ()))
        )
        reader = next(readers, _read_foreign)
        GLANCES[type(x)] = _glance_at_torch if reader is _read_torch else reader
        _READERS[type(x)] = reader
    return _READERS[type(x)](x)


class Buffer(NamedTuple):
    """A layout in the terms of the checks. `name` is the argument's."""

    name: str
    kind: Kind
    dtype: str
    itemsize: int
    shape: Shape
    device: int
    writable: bool

    @classmethod
    def of(cls, name: str, layout: Layout) -> "Buffer":
        kind, dtype, shape, device, writable = layout
        return cls(name, kind, *kind.dtype(dtype), tuple(shape), device, writable)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

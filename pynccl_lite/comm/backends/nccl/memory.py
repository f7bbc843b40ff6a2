"""Arrays in memory from NCCL's own allocator."""

import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_void_p
from typing import Any

from ....cuda import Gpu
from ....errors import ArgumentError
from ....nccl import Library, abi
from ...arguments import integer
from ...arrays.streams import torch_with_cuda

WINDOW_ALIGNMENT = 4096

_live: dict[int, int] = {}  # the size at each address
_dropped: dict[int, list[tuple[Library, int]]] = defaultdict(list)  # by GPU


class _Block:
    """It lives as long as any array on it. The garbage collector may run in a capture, so it frees nothing itself."""

    def __init__(self, library: Library, gpu: Gpu, nbytes: int) -> None:
        library.require(abi.SIGNATURES["ncclMemAlloc"].since, "empty", ArgumentError)
        address = c_void_p()
        with gpu.entered():
            library.ncclMemAlloc(address, max(nbytes, 1))
        self.address = address.value or 0
        self.__cuda_array_interface__ = {
            "shape": (max(nbytes, 1),),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }
        _live[self.address] = nbytes
        weakref.finalize(self, _dropped[gpu.index].append, (library, self.address)).atexit = False


def any_dropped(gpu: Gpu) -> bool:
    return bool(_dropped[gpu.index])


def free_dropped(gpu: Gpu) -> None:
    """Like cudaFree, it first waits for the whole GPU: any stream may still use the memory. Call it `entered`."""
    dropped, taken = _dropped[gpu.index], []
    with suppress(IndexError):  # other threads append and pop too
        while True:
            taken.append(dropped.pop())
    if taken:
        gpu.synchronize()
    for library, address in taken:
        del _live[address]
        library.ncclMemFree(address)


def offset_in_block(address: int, nbytes: int) -> int | None:
    """How far into memory of `empty` the range begins, if it lies in such."""
    blocks = list(_live.items())
    return next((address - start for start, size in blocks if start <= address <= start + size - nbytes), None)


def empty(shape: object, dtype: Any, place: tuple[Library, Gpu] | None) -> Any:
    """A torch tensor for a torch dtype, and a CuPy or NumPy array for any other. `place` is None on the CPU."""
    lengths = tuple(map(integer, shape if isinstance(shape, Sequence) else [shape]))
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"empty: shape is {shape!r}, expected a length or a sequence of them, none negative")
    torch = sys.modules.get("torch")
    if not (torch and isinstance(dtype, torch.dtype)):
        return _ndarray(lengths, dtype, place)
    if place is None:
        return torch.empty(lengths, dtype=dtype, device="cpu")
    if not torch_with_cuda():
        raise ArgumentError(f"empty: dtype is {dtype}, but torch {torch.__version__} cannot use the GPU")
    nbytes = math.prod(lengths) * dtype.itemsize
    return torch.as_tensor(_Block(*place, nbytes), device=f"cuda:{place[1].index}")[:nbytes].view(dtype).view(lengths)


def _ndarray(lengths: tuple[int, ...], dtype: Any, place: tuple[Library, Gpu] | None) -> Any:
    import ml_dtypes  # noqa: F401  # it teaches NumPy "bfloat16"
    import numpy

    try:
        if dtype is None or (own := numpy.dtype(dtype)).hasobject:
            raise TypeError
    except (TypeError, ValueError):
        raise ArgumentError(f"empty: dtype is {dtype!r}, expected torch's or NumPy's for numbers") from None
    if place is None:
        return numpy.empty(lengths, own)
    try:
        import cupy
    except ImportError:
        raise ArgumentError(f"empty: dtype is {dtype!r}, which needs CuPy; a torch dtype gives a tensor") from None
    nbytes = math.prod(lengths) * own.itemsize
    block = _Block(*place, nbytes)
    memory = cupy.cuda.UnownedMemory(block.address, nbytes, block, place[1].index)
    return cupy.ndarray(lengths, own, cupy.cuda.MemoryPointer(memory, 0))

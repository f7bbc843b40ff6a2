"""Laying tensors out in a buffer of bounded size, a batch at a time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # the widest element

Shape = tuple[int, ...]
Specs = tuple[tuple[str, torch.dtype, Shape], ...]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COPYABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128, *_INTEGERS.values()}


class Piece(NamedTuple):
    """A box of a tensor, and its place in the buffer in elements."""

    name: str
    starts: Shape | None  # None for the whole tensor
    shape: Shape
    strides: Shape
    offset: int


class Batch(NamedTuple):
    nbytes: int
    pieces: dict[torch.dtype, list[Piece]]  # by the dtype that they are copied as


def as_copyable(x: Tensor) -> Tensor:
    """torch has no kernels that copy the rarer dtypes, so those go as integers."""
    return x if x.dtype in _COPYABLE else x.view(_INTEGERS[x.itemsize])


def bytes_of(x: Tensor) -> Tensor:
    """Its elements in order. `view` alone refuses one element that has a stride."""
    return x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)


@functools.lru_cache(4)
def lay_out(specs: Specs, limit: int) -> list[Batch]:
    """`limit` is a multiple of the alignment."""
    batches: list[Batch] = []
    for name, dtype, whole in specs:
        dtype = dtype if dtype in _COPYABLE else _INTEGERS[dtype.itemsize]
        for starts, shape in _cut((0,) * len(whole), tuple(whole), 0, limit // dtype.itemsize):
            nbytes = math.prod(shape) * dtype.itemsize
            if not batches or batches[-1].nbytes + nbytes > limit:
                batches.append(Batch(0, {}))
            used, pieces = batches[-1]
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            piece = Piece(name, None if shape == whole else starts, shape, strides, used // dtype.itemsize)
            pieces.setdefault(dtype, []).append(piece)
            batches[-1] = Batch(used + nbytes + -nbytes % ALIGNMENT, pieces)
    return batches


def _cut(starts: Shape, shape: Shape, dim: int, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Along the outermost dimensions, into boxes of at most that many elements."""
    if (size := math.prod(shape)) > most:
        step = max(1, most // (size // shape[dim]))
        for at in range(0, shape[dim], step):
            yield from _cut(_put(starts, dim, at), _put(shape, dim, min(step, shape[dim] - at)), dim + 1, most)
    elif size:
        yield starts, shape


def _put(values: Shape, index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])

"""Packing tensors into a buffer of bounded size, a batch at a time."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.arguments import integer
from ..errors import ArgumentError

ALIGNMENT = 16  # bytes: the widest element

Shape = tuple[int, ...]
TensorSpecs = tuple[tuple[str, torch.dtype, Shape], ...]  # the name, dtype and shape of each tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COPYABLE = {*_FLOATS, torch.complex128, *_INTEGERS.values()}


class PackedSlice(NamedTuple):
    """A rectangular slice of a tensor, and where it lies in the buffer."""

    name: str
    starts: Shape | None  # in the tensor; None if the slice is all of it
    shape: Shape
    strides: Shape  # in the buffer
    offset: int  # in the buffer, in elements


class PackedBatch(NamedTuple):
    """The slices that fill the buffer once."""

    nbytes: int
    slices: dict[torch.dtype, list[PackedSlice]]  # by the dtype that they are copied as


def as_copyable(x: Tensor) -> Tensor:
    """View a tensor of a rare dtype as integers, because torch has no kernels that copy those dtypes."""
    return x if x.dtype in _COPYABLE else x.view(_INTEGERS[x.itemsize])


def checked_buffer_bytes(buffer_bytes: int) -> int:
    """The argument of that name, rounded down to the alignment."""
    if integer(buffer_bytes) < ALIGNMENT:
        raise ArgumentError(f"buffer_bytes is {buffer_bytes!r}, expected at least {ALIGNMENT}")
    return integer(buffer_bytes) // ALIGNMENT * ALIGNMENT


def checked_cast(name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """The argument `name`, which says what to cast weights to."""
    if dtype not in (None, *_FLOATS, torch.float8_e4m3fn, torch.float8_e5m2):
        raise ArgumentError(f"{name} is {dtype!r}, expected None or a floating-point type such as torch.bfloat16")
    return dtype


def cast_dtype(own: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """What a tensor becomes when weights are cast to `wanted`. Integers and quantized floats stay as they are."""
    return wanted if wanted and own in _FLOATS else own


def bytes_of(x: Tensor) -> Tensor:
    """A tensor's elements in order, as a vector of bytes."""
    # With `view` in the place of `as_strided`, a tensor of one element and a stride other than 1 would be refused.
    return x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)


def contiguous_strides(shape: Shape) -> Shape:
    """The strides of a row-major tensor of this shape."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def with_item(values: Shape, index: int, value: int) -> Shape:
    """A copy of a shape or an index, with one item replaced."""
    return (*values[:index], value, *values[index + 1 :])


@functools.lru_cache(4)
def pack(specs: TensorSpecs, buffer_bytes: int) -> list[PackedBatch]:
    """Plan the batches that carry these tensors. `buffer_bytes` is a multiple of the alignment."""
    batches: list[PackedBatch] = []
    for name, dtype, full_shape in specs:
        if dtype not in _COPYABLE:
            dtype = _INTEGERS[dtype.itemsize]
        origin = (0,) * len(full_shape)
        for starts, shape in cut(origin, tuple(full_shape), buffer_bytes // dtype.itemsize):
            nbytes = math.prod(shape) * dtype.itemsize
            if not batches or batches[-1].nbytes + nbytes > buffer_bytes:
                batches.append(PackedBatch(0, {}))
            used, slices = batches[-1]
            slice_starts = None if shape == full_shape else starts
            packed = PackedSlice(name, slice_starts, shape, contiguous_strides(shape), used // dtype.itemsize)
            slices.setdefault(dtype, []).append(packed)
            padding = -nbytes % ALIGNMENT
            batches[-1] = PackedBatch(used + nbytes + padding, slices)
    return batches


def cut(starts: Shape, shape: Shape, max_numel: int, dim: int = 0) -> Iterator[tuple[Shape, Shape]]:
    """Cut a slice along its outermost dimensions into slices of at most `max_numel`. Yield their starts and shapes."""
    numel = math.prod(shape)
    if numel > max_numel:
        step = max(1, max_numel // (numel // shape[dim]))
        for start in range(0, shape[dim], step):
            length = min(step, shape[dim] - start)
            part = with_item(starts, dim, starts[dim] + start), with_item(shape, dim, length)
            yield from cut(*part, max_numel, dim + 1)
    elif numel:
        yield starts, shape

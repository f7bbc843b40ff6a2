"""The elements that two parts of one tensor have in common, as strided views of each."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..sharding.layout import Place

Index = tuple[int, ...]


class Window(NamedTuple):
    """On a part's elements, laid flat: the arguments of `as_strided`."""

    shape: Index
    strides: Index
    offset: int

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class Box(NamedTuple):
    corner: Index  # in the whole tensor
    window: Window

    def within(self, corner: Index, shape: Index) -> Window:
        _, strides, offset = self.window
        moved = sum((new - old) * step for new, old, step in zip(corner, self.corner, strides, strict=True))
        return Window(shape, strides, offset + moved)


def _cover(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """A flat range as corners and shapes: the end of a row, whole rows, and the beginning of one."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row  # of the whole rows
    if first < last:
        yield (first, *[0] * len(shape[1:])), (last - first, *shape[1:])
    for index in sorted({start // row, (stop - 1) // row}):
        if not first <= index < last:
            for corner, inner in _cover(shape[1:], max(start - index * row, 0), min(stop - index * row, row)):
                yield (index, *corner), (1, *inner)


def _put(values: Index, dim: int, value: int) -> Index:
    return (*values[:dim], value, *values[dim + 1 :])


def boxes(place: Place) -> list[Box]:
    local, share = place.shape, place.share
    if share:
        local = _put(local, share.dim, sum(high - low for low, high in share.ranges))
    strides = tuple(math.prod(local[dim + 1 :]) for dim in range(len(local)))
    part = Box((0,) * len(local), Window(local, strides, -place.start))
    found = []
    for corner, shape in _cover(local, place.start, place.stop):
        if share is None:
            found.append(Box(corner, part.within(corner, shape)))
            continue
        dim, held = share.dim, 0
        for low, high in share.ranges:
            begin, end = max(corner[dim], held), min(corner[dim] + shape[dim], held + high - low)
            if begin < end:
                window = part.within(_put(corner, dim, begin), _put(shape, dim, end - begin))
                found.append(Box(_put(corner, dim, low + begin - held), window))
            held += high - low
    return found


def in_common(ones: list[Box], others: list[Box]) -> Iterator[tuple[Window, Window]]:
    for one in ones:
        for other in others:
            corner = tuple(map(max, one.corner, other.corner))
            ends = [map(sum, zip(box.corner, box.window.shape, strict=True)) for box in (one, other)]
            shape = tuple(min(a, b) - at for a, b, at in zip(*ends, corner, strict=True))
            if all(n > 0 for n in shape):
                yield one.within(corner, shape), other.within(corner, shape)

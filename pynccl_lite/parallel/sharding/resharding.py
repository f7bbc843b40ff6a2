"""The elements that two shards of one tensor have in common, as strided views of each.

A shard is a flat range of a tensor-parallel shard, so it is not rectangular. It is first cut into subarrays that are.
"""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..packing import Shape, contiguous_strides, with_item
from .layout import ShardSpec

Index = tuple[int, ...]
Rectangle = tuple[Index, Shape]  # its first element in the full tensor, and its shape


class StridedView(NamedTuple):
    """Some elements of a flat shard, as the arguments of `as_strided`."""

    shape: Shape
    strides: Shape
    offset: int

    @property
    def end(self) -> int:
        """The position in the shard just after the last of these elements."""
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return last + 1


class Subarray(NamedTuple):
    """A rectangular part of a tensor that lies wholly in one shard."""

    origin: Index  # of its first element, in the full tensor
    view: StridedView  # where the shard has its elements

    @property
    def rectangle(self) -> Rectangle:
        """Its place in the full tensor."""
        return self.origin, self.view.shape

    def view_of(self, origin: Index, shape: Shape) -> StridedView:
        """Where the shard has a smaller rectangle inside this one."""
        strides = self.view.strides
        distance = sum((new - old) * stride for new, old, stride in zip(origin, self.origin, strides, strict=True))
        return StridedView(shape, strides, self.view.offset + distance)


def _rectangles(shape: Shape, start: int, stop: int) -> Iterator[Rectangle]:
    """Cut a flat range of a tensor into rectangles, and yield the origin and shape of each.

    The full rows are one rectangle. A partial row at either end is cut in the same way, one dimension further in.
    """
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_shape = shape[1:]
    row_numel = math.prod(row_shape)
    full_rows = range((start + row_numel - 1) // row_numel, stop // row_numel)
    if full_rows:
        yield (full_rows.start,) + (0,) * len(row_shape), (len(full_rows), *row_shape)
    for row in sorted({start // row_numel, (stop - 1) // row_numel}):
        if row not in full_rows:
            row_start = row * row_numel
            for origin, inner in _rectangles(row_shape, max(start - row_start, 0), min(stop - row_start, row_numel)):
                yield (row, *origin), (1, *inner)


def subarrays_of(spec: ShardSpec) -> list[Subarray]:
    """Cut a shard into subarrays of the full tensor."""
    tp_shard = spec.tp_shard
    local_shape = spec.full_shape  # of the tensor-parallel shard
    if tp_shard:
        local_shape = with_item(local_shape, tp_shard.dim, sum(stop - start for start, stop in tp_shard.ranges))
    # The shard begins at element `spec.start` of the tensor-parallel shard, so that begins before it.
    local = Subarray((0,) * len(local_shape), StridedView(local_shape, contiguous_strides(local_shape), -spec.start))
    subarrays = []
    for origin, shape in _rectangles(local_shape, spec.start, spec.stop):
        if tp_shard is None:
            subarrays.append(Subarray(origin, local.view_of(origin, shape)))
            continue
        # Each of the ranges lies elsewhere in the full tensor, so the rectangle is cut where they meet.
        dim = tp_shard.dim
        local_start = 0
        for full_start, full_stop in tp_shard.ranges:
            local_stop = local_start + full_stop - full_start
            low, high = max(origin[dim], local_start), min(origin[dim] + shape[dim], local_stop)
            if low < high:
                view = local.view_of(with_item(origin, dim, low), with_item(shape, dim, high - low))
                subarrays.append(Subarray(with_item(origin, dim, full_start + low - local_start), view))
            local_start = local_stop
    return subarrays


def intersection(first: Rectangle, second: Rectangle) -> Rectangle | None:
    """The elements that two rectangles have in common, if there are any."""
    origin = tuple(map(max, first[0], second[0]))
    stops = map(min, _stops(first), _stops(second))
    shape = tuple(map(operator.sub, stops, origin))
    return (origin, shape) if all(size > 0 for size in shape) else None


def _stops(rectangle: Rectangle) -> Index:
    return tuple(map(operator.add, *rectangle))


def overlaps(firsts: list[Subarray], seconds: list[Subarray]) -> Iterator[tuple[StridedView, StridedView]]:
    """Yield each rectangle that two shards have in common, as a view of the first and a view of the second."""
    for first in firsts:
        for second in seconds:
            if common := intersection(first.rectangle, second.rectangle):
                yield first.view_of(*common), second.view_of(*common)


def without_overlaps(rectangles: Iterable[Rectangle]) -> Iterator[tuple[Rectangle, Rectangle]]:
    """Yield parts of these rectangles that have each of their elements once: a rectangle, and then a part of it."""
    earlier: list[Rectangle] = []
    for rectangle in sorted(rectangles):
        # They come by their first row, so one that ends before this row overlaps none of the rest.
        earlier = [other for other in earlier if _stops(other)[:1] > rectangle[0][:1]]
        parts = [rectangle]
        for other in earlier:
            parts = [rest for part in parts for rest in _difference(part, other)]
        earlier.append(rectangle)
        for part in parts:
            yield rectangle, part


def _difference(rectangle: Rectangle, other: Rectangle) -> Iterator[Rectangle]:
    """Yield the parts of a rectangle that lie outside another: in each dimension, those before and after it."""
    common = intersection(rectangle, other)
    if common is None:
        yield rectangle
        return
    origin, shape = rectangle
    for dim, (start, size) in enumerate(zip(*common, strict=True)):
        for low, high in (origin[dim], start), (start + size, origin[dim] + shape[dim]):
            if low < high:
                yield with_item(origin, dim, low), with_item(shape, dim, high - low)
        origin, shape = with_item(origin, dim, start), with_item(shape, dim, size)

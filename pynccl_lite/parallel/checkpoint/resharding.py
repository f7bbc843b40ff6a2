"""The elements that two shards of one tensor have in common, as strided views of each.

A shard is a flat range of a tensor-parallel shard, so it is not rectangular. It is first cut into subarrays that are.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..packing import Shape, contiguous_strides, with_item
from ..sharding.layout import ShardSpec

Index = tuple[int, ...]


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

    def view_of(self, origin: Index, shape: Shape) -> StridedView:
        """Where the shard has a smaller rectangle inside this one."""
        strides = self.view.strides
        distance = sum((new - old) * stride for new, old, stride in zip(origin, self.origin, strides, strict=True))
        return StridedView(shape, strides, self.view.offset + distance)


def _rectangles(shape: Shape, start: int, stop: int) -> Iterator[tuple[Index, Shape]]:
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


def overlaps(firsts: list[Subarray], seconds: list[Subarray]) -> Iterator[tuple[StridedView, StridedView]]:
    """Yield each rectangle that two shards have in common, as a view of the first and a view of the second."""
    for first in firsts:
        for second in seconds:
            origin = tuple(map(max, first.origin, second.origin))
            stops = map(min, _stops(first), _stops(second))
            shape = tuple(stop - start for start, stop in zip(origin, stops, strict=True))
            if all(size > 0 for size in shape):
                yield first.view_of(origin, shape), second.view_of(origin, shape)


def _stops(subarray: Subarray) -> list[int]:
    return [start + size for start, size in zip(subarray.origin, subarray.view.shape, strict=True)]

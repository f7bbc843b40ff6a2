"""Where parameters lie in a flat buffer that is cut into equal shards."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from ..packing import contiguous_strides

ViewArgs = tuple[tuple[int, ...], tuple[int, ...], int]  # the shape, strides and offset for `as_strided`


def make_views(flat: Tensor, view_args: Sequence[ViewArgs], offset: int = 0) -> list[Tensor]:
    """Views of a vector, with offsets that count from its element `offset`."""
    start = int(flat.storage_offset()) + offset
    if start:
        view_args = [(shape, strides, start + own_offset) for shape, strides, own_offset in view_args]
    return list(itertools.starmap(flat.as_strided, view_args))


def contiguous_view_args(shape: tuple[int, ...], offset: int) -> ViewArgs:
    return shape, contiguous_strides(shape), offset


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


class FlatLayout:
    """Tensors end to end. Each of them, and each rank's shard, begins at a multiple of `alignment` elements.

    Attributes:
        shard_numel: The number of elements of each rank's shard.
        padded_numel: That of the whole buffer.
        local_range: Where this rank's shard lies in it.
        unsharded_view_args: Where each tensor lies in it.
        sharded_view_args: Where this rank's part of each lies in its shard.
        local_parts: Which elements of each flattened tensor those are: the start and the stop.
    """

    def __init__(self, shapes: list[tuple[int, ...]], alignment: int, rank: int, world_size: int, is_cut: bool) -> None:
        self.unsharded_view_args: list[ViewArgs] = []
        end = 0
        for shape in shapes:
            self.unsharded_view_args.append(contiguous_view_args(shape, end))
            end += _ceil_div(math.prod(shape), alignment) * alignment
        self.shard_numel = max(1, _ceil_div(end, world_size * alignment)) * alignment
        self.padded_numel = self.shard_numel * world_size
        local_start, local_stop = rank * self.shard_numel, (rank + 1) * self.shard_numel
        self.local_range = slice(local_start, local_stop)

        self.sharded_view_args: list[ViewArgs] = []
        self.local_parts: list[tuple[int, int]] = []
        for shape, _, offset in self.unsharded_view_args:
            numel = math.prod(shape)
            start = min(max(local_start - offset, 0), numel)
            stop = min(max(local_stop - offset, 0), numel)
            self.local_parts.append((start, stop))
            # A shard has as many dimensions as the full parameter, because rules for weight decay count them.
            shard_shape = (stop - start,) + (1,) * (len(shape) - 1) if is_cut else shape
            shard_offset = offset + start - local_start if stop > start else 0
            self.sharded_view_args.append(contiguous_view_args(shard_shape, shard_offset))

    def sizes_by_rank(self, start: int, stop: int) -> list[int]:
        """How many of the buffer's elements from `start` to `stop` each rank holds."""
        edges = [min(max(edge, start), stop) for edge in range(0, self.padded_numel + 1, self.shard_numel)]
        return [high - low for low, high in itertools.pairwise(edges)]


def occupies(x: Tensor, view: Tensor) -> bool:
    """Whether x's elements lie where those of a view from `make_views` do. A transpose has the same address."""
    return x.data_ptr() == view.data_ptr() and x.is_contiguous()

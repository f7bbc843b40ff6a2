"""Which part of a full tensor a tensor-parallel rank holds."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

Ranges = tuple[tuple[int, int], ...]  # the start and stop of each

# The modules that `tensor_parallel` has split, by their id. They tell which tensors of a mapping are shards.
split_modules: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class TPShard(NamedTuple):
    """A rank's tensor-parallel shard: some ranges of one dimension of the full tensor, concatenated.

    There are several ranges if the tensor packs several projections, such as queries, keys and values. A key-value
    head may be replicated: its range is then that of several neighbouring ranks, of which the first is its owner.
    """

    full_shape: tuple[int, ...]
    dim: int
    ranges: Ranges
    replicas: tuple[int, ...] = ()  # how many ranks hold each range, or nothing if no range is replicated

    @property
    def lengths(self) -> list[int]:
        """The length of each range."""
        return [stop - start for start, stop in self.ranges]

    def owned_ranges(self, rank: int) -> Ranges:
        """The ranges that no earlier rank holds too, given the rank whose shard this is."""
        replicas = self.replicas or (1,) * len(self.ranges)
        return tuple(each for each, count in zip(self.ranges, replicas, strict=True) if rank % count == 0)

    def copy_from(self, full: Tensor) -> Tensor:
        """Cut the shard out of the full tensor. The result is a copy, so it does not keep that alive."""
        parts = [full.narrow(self.dim, start, stop - start) for start, stop in self.ranges]
        return torch.cat(parts, self.dim).contiguous()


def split_sizes(total: int, world_size: int) -> tuple[int, ...]:
    """Each rank's number of `total` items, as even as can be. The first ranks get the remainder."""
    size, remainder = divmod(total, world_size)
    return tuple(size + 1 if rank < remainder else size for rank in range(world_size))


def local_ranges(widths: Sequence[int], rank: int, world_size: int, replicas: Sequence[int] = ()) -> Ranges:
    """A rank's range in each of several projections of these widths, which are packed one after another.

    `replicas` is as in `TPShard`.
    """
    ranges = []
    for index, width in enumerate(widths):
        count = replicas[index] if replicas else 1
        sizes, place = split_sizes(width, world_size // count), rank // count
        start = sum(widths[:index]) + sum(sizes[:place])
        ranges.append((start, start + sizes[place]))
    return tuple(ranges)


def tp_shards_of(model: nn.Module) -> dict[Tensor, TPShard]:
    """The shard of each parameter that tensor parallelism has made smaller.

    Shards are noted on modules, because a parameter object is replaced when it leaves the meta device.
    """
    found = {
        getattr(module, name): shard
        for module in model.modules()
        for name, shard in vars(module).get("tp_shards", {}).items()
    }
    return {parameter: shard for parameter, shard in found.items() if parameter.shape != shard.full_shape}

"""Which part of a full tensor a tensor-parallel rank holds."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

# The models that `tensor_parallel` has split, by their id. They tell which tensors of a mapping are shards.
split_models: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class TPShard(NamedTuple):
    """A rank's tensor-parallel shard: some ranges of one dimension of the full tensor, concatenated.

    There are several ranges if the tensor packs several projections, such as queries, keys and values.
    """

    full_shape: tuple[int, ...]
    dim: int
    ranges: tuple[tuple[int, int], ...]  # the start and stop of each

    def copy_from(self, full: Tensor) -> Tensor:
        """Cut the shard out of the full tensor. The result is a copy, so it does not keep that alive."""
        parts = [full.narrow(self.dim, start, stop - start) for start, stop in self.ranges]
        return torch.cat(parts, self.dim).contiguous()


def split_sizes(total: int, world_size: int) -> tuple[int, ...]:
    """Each rank's number of `total` items, as even as can be. The first ranks get the remainder."""
    size, remainder = divmod(total, world_size)
    return tuple(size + 1 if rank < remainder else size for rank in range(world_size))


def local_ranges(widths: Sequence[int], rank: int, world_size: int) -> tuple[tuple[int, int], ...]:
    """A rank's range in each of several projections of these widths, which are packed one after another."""
    ranges = []
    for index, width in enumerate(widths):
        sizes = split_sizes(width, world_size)
        start = sum(widths[:index]) + sum(sizes[:rank])
        ranges.append((start, start + sizes[rank]))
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

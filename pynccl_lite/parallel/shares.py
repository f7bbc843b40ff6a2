"""Where a rank's share of a tensor lies in the whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Share(NamedTuple):
    """These ranges of one dimension, laid end to end."""

    shape: tuple[int, ...]  # of the whole
    dim: int
    ranges: tuple[tuple[int, int], ...]  # start and stop

    def of(self, whole: Tensor) -> Tensor:
        """A copy, which does not keep the whole alive."""
        parts = [whole.narrow(self.dim, start, stop - start) for start, stop in self.ranges]
        return torch.cat(parts, self.dim).contiguous()


def lengths(total: int, ranks: int) -> tuple[int, ...]:
    """As even as can be, the longer ones first."""
    return tuple(total // ranks + (rank < total % ranks) for rank in range(ranks))


def own_ranges(parts: Sequence[int], rank: int, ranks: int) -> tuple[tuple[int, int], ...]:
    """A rank's range in each of some parts that are laid end to end."""
    ranges = []
    for index, part in enumerate(parts):
        start = sum(parts[:index]) + sum(lengths(part, ranks)[:rank])
        ranges.append((start, start + lengths(part, ranks)[rank]))
    return tuple(ranges)


def shares_of(model: nn.Module) -> dict[Tensor, Share]:
    """Of the parameters that are less than their whole.

    Shares are kept on modules, since parameters are replaced on their way from the meta device.
    """
    found = {
        getattr(module, name): share
        for module in model.modules()
        for name, share in vars(module).get("tp_shares", {}).items()
    }
    return {parameter: share for parameter, share in found.items() if parameter.shape != share.shape}

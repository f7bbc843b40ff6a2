"""Which part of each whole parameter this rank holds, and who holds the rest."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ...comm import Communicator
from ..ops import current_stream
from ..tp_shard import TPShard


class Place(NamedTuple):
    """A range of the flattened tensor, or of the flattened tensor-parallel share of it."""

    shape: tuple[int, ...]  # of the whole
    share: TPShard | None
    start: int
    stop: int

    @classmethod
    def of(cls, x: Tensor, share: TPShard | None = None) -> "Place":
        return cls(share.full_shape if share else tuple(x.shape), share, 0, x.numel())

    def piece_of(self, whole: Tensor) -> Tensor:
        return (self.share.copy_from(whole) if self.share else whole).reshape(-1)[self.start : self.stop]


class Layout(NamedTuple):
    places: dict[Tensor, Place]  # by parameter
    world: Communicator | None = None
    shard: Communicator | None = None
    replicate: Communicator | None = None
    tp: Communicator | None = None
    pp: Communicator | None = None

    def counts(self, place: Place) -> bool:
        """Of the tensor-parallel ranks that hold the same values, one stands for all."""
        return bool(place.share or self.tp is None or self.tp.rank == 0)

    def norm(self, norm_type: float) -> Tensor:
        """Of all gradients together. It never waits for the GPU, so it can be captured."""
        grads = _gradients(parameter for parameter, place in self.places.items() if self.counts(place))
        exact = any(parameter.dtype == torch.float64 for parameter in self.places)
        dtype, device = torch.float64 if exact else torch.float32, next(iter(self.places), torch.empty(0)).device
        norm = torch.nn.utils.get_total_norm(grads or [torch.zeros(1, device=device)], norm_type).to(dtype)
        for comm in (self.shard, self.tp, self.pp):
            if comm and comm.world_size > 1:  # gathered, since NCCL's "max" would drop a NaN
                norm = torch.linalg.vector_norm(comm.all_gather(norm, stream=current_stream(comm)), norm_type)
        return norm

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        norm = self.norm(norm_type)
        torch.nn.utils.clip_grads_with_norm_(list(self.places), max_norm, norm)
        return norm

    def share_overflow(self) -> None:
        """Make all gradients NaN if any is not finite, so that every rank's `GradScaler` skips the step."""
        self.clip(math.inf, 2.0)


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None and grad.numel()]

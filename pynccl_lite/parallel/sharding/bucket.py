"""Parameters of one kind, laid end to end and cut into an equal range for each rank."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .. import private_api
from ..ops import current_stream
from ..packing import ALIGNMENT
from ..tp_shard import TPShard
from .lane import Lane, Ticket
from .layout import Place
from .settings import Axes

Slot = tuple[dict[str, Any], str]  # a module's parameters, and a name among them
View = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Kind(NamedTuple):
    master: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    trainable: bool
    split: bool  # kept apart, so that what tensor parallelism replicates is laid out, and so rounded, alike


class Member(NamedTuple):
    name: str
    parameter: nn.Parameter
    slots: list[Slot]  # several, if it is tied
    shape: tuple[int, ...]  # before sharding
    share: TPShard | None


def _view(shape: tuple[int, ...], offset: int) -> View:
    return shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), offset


def views(flat: Tensor, layout: Sequence[View]) -> list[Tensor]:
    if start := int(flat.storage_offset()):
        layout = [(shape, strides, start + offset) for shape, strides, offset in layout]
    return list(itertools.starmap(flat.as_strided, layout))


class Bucket:
    """At rest each parameter is its piece of `master`. While its unit runs, a view of `full` takes its place."""

    def __init__(self, number: int, kind: Kind, members: list[Member], stage: int, axes: Axes, lane: Lane) -> None:
        self.number, self.kind, self.members = number, kind, members
        self.parameters = [member.parameter for member in members]
        self._comm, self._lane, self._transient = axes.shard, lane, stage == 3
        self._lay_out(ALIGNMENT // min(dtype.itemsize for dtype in kind[:3]))
        self._take_first_ranks_values(axes)
        self._ticket: Ticket = None
        self.filled = False  # or being filled
        self.renew_weights()
        self.release()

    def _lay_out(self, step: int) -> None:
        rank, ranks = (self._comm.rank, self._comm.world_size) if self._comm else (0, 1)
        self.wholes: list[View] = []  # in the full buffer
        end = 0
        for member in self.members:
            self.wholes.append(_view(member.shape, end))
            end += -(-math.prod(member.shape) // step) * step
        self.length = max(1, -(-end // (ranks * step))) * step  # of a shard
        self.size, self.own = self.length * ranks, slice(rank * self.length, (rank + 1) * self.length)
        self.pieces: list[View] = []  # in a shard
        self.places: list[Place] = []
        for member, (shape, _, offset) in zip(self.members, self.wholes, strict=True):
            start, stop = (min(max(at - offset, 0), math.prod(shape)) for at in (self.own.start, self.own.stop))
            self.places.append(Place(member.share.full_shape if member.share else shape, member.share, start, stop))
            # As many dimensions as the whole, since rules for weight decay count them.
            piece = (stop - start, *[1] * (len(shape) - 1)) if self._comm else shape
            self.pieces.append(_view(piece, offset + start - self.own.start if stop > start else 0))

    def _take_first_ranks_values(self, axes: Axes) -> None:
        master, compute = self.kind.master, self.kind.compute
        flat = torch.zeros(self.size, dtype=master, device=self._lane.device)
        for whole, parameter in zip(views(flat, self.wholes), self.parameters, strict=True):
            whole.copy_(parameter.detach())
        axes.dp.broadcast(flat, stream=current_stream(axes.dp))
        self.within = master == compute and not self._transient  # the master is a part of the full buffer
        self.master = flat[self.own] if self.within else flat[self.own].clone()
        self.full = flat if self.within else torch.empty_like(flat, dtype=compute)
        self._own_slot = self.full.data[self.own]  # writing through `.data` leaves the weights' version alone
        self._storage, self._nbytes = self.full.untyped_storage(), self.full.nbytes
        self._watched = self.full.data  # shares its version with the weights
        self._views = views(self._watched, self.wholes)
        for parameter, piece in zip(self.parameters, views(self.master, self.pieces), strict=True):
            parameter.grad, parameter.data = None, piece
        self._addresses = list(map(Tensor.data_ptr, self.parameters))
        self._at_rest = self._assignments(self.parameters)

    def _assignments(self, tensors: Sequence[Tensor]) -> list[tuple[dict[str, Any], str, Tensor]]:
        return [(*slot, x) for member, x in zip(self.members, tensors, strict=True) for slot in member.slots]

    def stand_ins(self, wholes: list[Tensor]) -> list[nn.Parameter]:
        weights = [nn.Parameter(whole, self.kind.trainable) for whole in wholes]
        for weight, member in zip(weights, self.members, strict=True):
            vars(weight)["stands_in_for"] = member.name
        return weights

    def renew_weights(self) -> None:
        """Autograd ties a leaf to the stream of its first use, for as long as any graph of it lives."""
        self.weights = self.stand_ins(self._views)
        self._in_use = self._assignments(self.weights)

    def require_unchanged(self) -> None:
        """peft freezes its adapters for a pass without them, which does no harm where there are no gradients."""
        training, parameters = torch.is_grad_enabled(), self.parameters
        if (
            list(map(Tensor.data_ptr, parameters)) == self._addresses
            and (not training or set(map(_REQUIRES_GRAD, parameters)) == {self.kind.trainable})
            and not [name for slots, name, x in self._at_rest if slots.get(name) is not x]
        ):
            return
        for (name, x, slots, _, _), address in zip(self.members, self._addresses, strict=True):
            if x.data_ptr() != address or any(own.get(key) is not x for own, key in slots):
                raise ArgumentError(f"{name} has been moved, cast or replaced since shard(); do that before")
            if training and x.requires_grad != self.kind.trainable:
                raise ArgumentError(f"{name} has had requires_grad changed since shard(); do that before")

    def install(self, tensors: Sequence[Tensor] | None = None) -> None:
        for slots, name, x in self._in_use if tensors is None else self._assignments(tensors):
            slots[name] = x

    def uninstall(self) -> None:
        for slots, name, x in self._at_rest:
            slots[name] = x

    def gather(self) -> None:
        """Start filling the full buffer. Its memory may have just been freed, so the lane waits for that use."""
        self.filled = True
        if self._comm is None:
            if not self.within:
                self._own_slot.copy_(self.master)
            return
        if self._transient:
            self._storage.resize_(self._nbytes)
        with self._lane:
            if not self.within:
                self._own_slot.copy_(self.master)
            self._comm.all_gather(self._own_slot, out=self.full, stream=current_stream(self._comm))
        self._ticket = self._lane.ticket
        self._lane.trail.append(f"gather {self.number}")

    def wait(self) -> None:
        """The computing stream may read the weights after this."""
        self._lane.wait(self._ticket)
        self._ticket = None
        if self._transient:
            private_api.set_version(self._watched, 0)

    def release(self) -> None:
        """Free the memory but keep the storage, to which the views that autograd has saved refer."""
        if self._transient:
            self._lane.wait(self._ticket)  # of a prefetch that nobody used
            self._ticket, self.filled = None, False
            self._storage.resize_(0)
            private_api.set_version(self._watched, 1)  # so that autograd raises, where it would read freed memory

    def holds(self, x: Tensor) -> bool:
        return x.layout is torch.strided and x.untyped_storage() is self._storage

    def gather_copy(self, dtype: torch.dtype) -> Tensor:
        """A full buffer of the caller's own, on the current stream."""
        flat = self.master.new_empty(self.size, dtype=dtype)
        flat[self.own].copy_(self.master)
        if self._comm:
            self._comm.all_gather(flat[self.own], out=flat, stream=current_stream(self._comm))
        return flat

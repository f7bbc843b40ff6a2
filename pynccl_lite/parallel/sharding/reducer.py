"""From the gradients of a unit's whole weights to their average, in the `.grad` of each rank's pieces."""

import warnings
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ...comm import Communicator
from ...errors import ArgumentError
from .. import private_api
from ..ops import current_stream
from .bucket import Bucket, views
from .lane import Lane, Ticket
from .settings import Axes, Settings

Copies = tuple[list[Tensor], list[Tensor]]  # targets and sources


class _Flight(NamedTuple):
    bucket: Bucket
    ticket: Ticket
    shard: Tensor
    inputs: object  # which the lane reads until the ticket


class _Held(NamedTuple):
    """Gradients summed on this rank alone."""

    flat: Tensor
    shown: list[Tensor]  # its pieces, which stand in as `.grad` where there was none, so that `zero_grad` is noticed
    versions: list[int]  # of each `.grad`


def _average(comm: Communicator) -> str:
    return "avg" if comm.world_size > 1 else "sum"  # or NCCL runs a kernel that multiplies by 1


def _gradient_versions(parameters: Iterable[Tensor]) -> list[int]:
    return [-1 if (grad := parameter.grad) is None else private_api.version_of(grad) for parameter in parameters]


class Reducer:
    def __init__(self, buckets: list[Bucket], settings: Settings, axes: Axes, lane: Lane) -> None:
        self._buckets = [bucket for bucket in buckets if bucket.kind.trainable]
        self._settings, self._axes, self._lane = settings, axes, lane
        self.sync = True
        self.held: dict[Bucket, _Held] = {}
        self._flights: deque[_Flight] = deque()
        self._most_flights = 1 if settings.stage >= 2 else 2  # each has a unit's whole gradient
        self._used: set[Tensor] = set()  # parameters that have had a gradient here since the last reduction
        self._new: list[Tensor] = []  # those that have just been given a `.grad`
        self._warned = False

    @property
    def deferring(self) -> bool:
        """From stage 2 there is no room for whole gradients, so they are reduced under `no_sync` too."""
        return not self.sync and self._settings.stage < 2

    def take(self, bucket: Bucket) -> None:
        """Move the gradients off the weights, and start to reduce them."""
        there, sources = [], []
        for index, weight in enumerate(bucket.weights if bucket.kind.trainable else ()):
            if (grad := weight.grad) is not None:
                weight.grad = None
                there.append(index)
                sources.append(grad)
        find_unused = self._settings.find_unused
        if not (there or (find_unused and bucket.kind.trainable)):
            return
        if find_unused:
            self._used.update(bucket.parameters[index] for index in there)
        elif len(there) < len(bucket.members) and not (self._warned or self.deferring or bucket in self.held):
            self._warn(next(member.name for index, member in enumerate(bucket.members) if index not in there))
        # With find_unused, ranks may run different units. Reducing them all at the end keeps one order.
        if self.deferring or bucket in self.held or (find_unused and self._settings.stage < 2):
            self._hold(bucket, there, sources)
            if self.sync and not find_unused:
                self._reduce_held(bucket)
        else:
            self._land(self._most_flights - 1)
            self._reduce(bucket, *self._staging(bucket, there, sources, bucket.kind.reduce))

    def _warn(self, name: str) -> None:
        self._warned = True
        warnings.warn(
            f"shard: {name} got no gradient, which counts as zeros, so weight decay still moves it. "
            "With find_unused=True, one that no rank uses keeps None.",
            RuntimeWarning,
            stacklevel=1,
        )

    def _staging(
        self, bucket: Bucket, there: list[int], grads: list[Tensor], dtype: torch.dtype
    ) -> tuple[Tensor, Copies]:
        """A flat buffer, and the copies that fill it. The padding is left as it comes: nothing reads its sum."""
        if len(there) < len(bucket.members):
            flat, layout = bucket.master.new_zeros(bucket.size, dtype=dtype), [bucket.wholes[at] for at in there]
            return flat, (views(flat, layout), grads)
        # A lone gradient will do if it is only read: its memory may also be that of an activation's gradient.
        only = grads[0]
        if self._is_apart(bucket) and only.numel() == bucket.size and only.dtype == dtype and only.is_contiguous():
            return only.view(-1), ([], [])
        flat = bucket.master.new_empty(bucket.size, dtype=dtype)
        return flat, (views(flat, bucket.wholes), grads)

    def _is_apart(self, bucket: Bucket) -> bool:
        """Whether the reduced shard has memory of its own, so that the whole can be freed."""
        return self._settings.stage >= 2 and bucket.length < bucket.size

    def _reduce(self, bucket: Bucket, staging: Tensor, copies: Copies = ([], [])) -> None:
        """The lane waits for the gradients. The result is allocated first, so on the computing stream."""
        lane, shards, replicas = self._lane, self._axes.shard, self._axes.replicate
        if self._is_apart(bucket):
            shard = staging.new_empty(bucket.length)
        else:
            shard = staging if bucket.length == bucket.size else staging[bucket.own]
        with lane:
            private_api.copy_all(*copies)
            if shards:
                shards.reduce_scatter(staging, op=_average(shards), out=shard, stream=current_stream(shards))
            if replicas:
                replicas.all_reduce(shard, op=_average(replicas), stream=current_stream(replicas))
        lane.trail.append(f"reduce {bucket.number}")
        self._flights.append(_Flight(bucket, lane.ticket, shard, (staging, copies[1])))

    def _land(self, leaving: int = 0) -> None:
        """The computing stream waits for the oldest reductions, adds them to `.grad`, and only then frees them."""
        while len(self._flights) > leaving:
            bucket, ticket, shard, _ = self._flights.popleft()
            self._lane.wait(ticket)
            sums, terms = [], []
            pieces = views(shard if shard.dtype == bucket.kind.master else shard.to(bucket.kind.master), bucket.pieces)
            for parameter, piece in zip(bucket.parameters, pieces, strict=True):
                if (grad := parameter.grad) is None:
                    parameter.grad = piece
                    self._new.append(parameter)
                else:
                    sums.append(grad)
                    terms.append(piece)
            private_api.add_all(sums, terms)

    def _hold(self, bucket: Bucket, there: list[int], grads: list[Tensor]) -> None:
        if bucket in self.held:
            flat, shown, _ = self._still_held(bucket)
            private_api.add_all(views(flat, [bucket.wholes[index] for index in there]), grads)
        else:
            flat, copies = self._staging(bucket, there, grads, bucket.kind.master)
            private_api.copy_all(*copies)
            shown = views(flat[bucket.own], bucket.pieces)
        for parameter, piece in zip(bucket.parameters, shown, strict=True):
            if parameter.grad is None:
                parameter.grad = piece
        self.held[bucket] = _Held(flat, shown, _gradient_versions(bucket.parameters))

    def _still_held(self, bucket: Bucket) -> _Held:
        """Less what `zero_grad` has dropped."""
        held, now = self.held[bucket], _gradient_versions(bucket.parameters)
        if now != held.versions:
            for member, version, before in zip(bucket.members, now, held.versions, strict=True):
                if version not in (before, -1):
                    raise ArgumentError(
                        f"the gradient of {member.name} was changed after no_sync() and before it was averaged. "
                        "To drop it, call zero_grad() with set_to_none=True"
                    )
            for whole, version in zip(views(held.flat, bucket.wholes), now, strict=True):
                if version == -1:
                    whole.zero_()
        return held

    def forget_dropped(self) -> None:
        for bucket in [bucket for bucket in self.held if max(_gradient_versions(bucket.parameters)) == -1]:
            del self.held[bucket]
            self._used.difference_update(bucket.parameters)

    def _reduce_held(self, bucket: Bucket) -> None:
        flat, shown, _ = self._still_held(bucket)
        del self.held[bucket]
        for parameter, piece in zip(bucket.parameters, shown, strict=True):
            if parameter.grad is piece:
                parameter.grad = None
        self._reduce(bucket, flat.to(bucket.kind.reduce))

    def finish(self) -> None:
        """At the end of a backward pass that is not deferring."""
        all_of_them = self._settings.find_unused and self._settings.stage < 2
        for bucket in reversed(self._buckets) if self.held or all_of_them else ():
            if all_of_them and bucket not in self.held:
                self._hold(bucket, [], [])
            if bucket in self.held:
                self._reduce_held(bucket)
        self._lane.compare_trails()  # before anything waits for calls that may not match
        self._land()
        if self._settings.find_unused and self._buckets:
            self._clear_unused()
        self._new.clear()

    def _clear_unused(self) -> None:
        parameters, dp = [parameter for bucket in self._buckets for parameter in bucket.parameters], self._axes.dp
        used = torch.tensor([each in self._used for each in parameters], dtype=torch.uint8, device=self._lane.device)
        dp.all_reduce(used, op="max", stream=current_stream(dp))
        dp.synchronize()
        new = set(self._new)
        for parameter, by_any in zip(parameters, used.tolist(), strict=True):
            if not by_any and parameter in new:
                parameter.grad = None
        self._used.clear()

    def reset(self) -> None:
        """After a backward pass that failed: what it had not yet put into `.grad` is dropped."""
        while self._flights:
            self._lane.wait(self._flights.popleft().ticket)
        self._new.clear()
        for bucket in self._buckets:
            for weight in bucket.weights:
                weight.grad = None

    def require_finished(self, doing: str) -> None:
        self.forget_dropped()
        if self.held:
            raise ArgumentError(f"{doing}: the gradients are not averaged yet; run the last backward outside no_sync()")
        for bucket in self._buckets:
            for member, weight in zip(bucket.members, bucket.weights, strict=True):
                if weight.grad is not None:
                    weight.grad = None
                    raise ArgumentError(
                        f"{doing}: the gradient of {member.name} was not averaged. Either the backward pass failed, "
                        "or the loss came from no tensor that the model returned"
                    )

"""Averaging gradients: from the `.grad` of the unsharded parameters to that of each rank's sharded ones."""

import warnings
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ...comm import Communicator
from ...errors import ArgumentError
from .. import private_api
from ..ops import ordered_stream
from .bucket import Bucket
from .comm_stream import CommStream, PendingWork
from .flat_layout import ViewArgs, contiguous_view_args, make_views
from .joining import Joiner
from .settings import MeshComms, ShardSettings
from .shard_tensor import grad_of, set_grad

_NO_GRAD = -1  # stands for the version of a `.grad` that is None


class _Gradients(NamedTuple):
    """A bucket's gradients on this rank."""

    tensors: list[Tensor]
    view_args: list[ViewArgs]  # where each belongs in the flat buffer
    is_complete: bool  # if not, the rest of the buffer must be zeros
    is_ours: bool = False  # whether they may be written. Autograd's may also be the gradients of activations.

    @classmethod
    def of(cls, bucket: Bucket, indices: list[int], grads: list[Tensor]) -> "_Gradients":
        view_args = bucket.layout.unsharded_view_args
        if len(grads) == len(view_args):
            return cls(grads, view_args, True)
        return cls(grads, [view_args[index] for index in indices], False)


class _PendingReduce(NamedTuple):
    """A reduction that is on the comm stream, and that the compute stream has not yet waited for."""

    run: list[Bucket]
    work: PendingWork
    shard: Tensor  # the result: this rank's shard of each bucket, end to end


class _LocalGradients(NamedTuple):
    """A bucket's unsharded gradients that are summed on this rank alone, and not yet reduced."""

    flat: Tensor
    # Views of `flat`, one for each sharded parameter. One is put into each `.grad` that was None, so that a
    # `zero_grad` can be noticed.
    placeholders: list[Tensor]
    grad_versions: list[int]  # of each sharded parameter's `.grad`, after the last addition


def _average_op(comm: Communicator) -> str:
    return "avg" if comm.world_size > 1 else "sum"  # for "avg" at one rank, NCCL runs a kernel that multiplies by 1


def _grad_versions(parameters: Iterable[Tensor]) -> list[int]:
    with private_api.plain_tensors():
        return [_NO_GRAD if grad is None else private_api.version_of(grad) for grad in map(grad_of, parameters)]


def _flatten(
    run: list[Bucket], gradients: list[_Gradients], dtype: torch.dtype, *, only_read: bool = False
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """A buffer for the buckets' gradients, and the targets and sources of the copies that will fill it.

    Its padding may hold anything. A gradient that fills it is the buffer itself, if it is ours or is `only_read`.
    """
    numel = sum(bucket.layout.padded_numel for bucket in run)
    first = gradients[0]
    if first.is_complete and (only_read or first.is_ours):
        x = first.tensors[0]
        if x.numel() == numel and x.dtype == dtype and x.is_contiguous():
            return x.view(-1), [], []
    master = run[0].sharded.master
    allocate = master.new_empty if all(each.is_complete for each in gradients) else master.new_zeros
    flat = allocate(numel, dtype=dtype)
    targets, sources, offset = [], [], 0
    for bucket, each in zip(run, gradients, strict=True):
        targets += make_views(flat, each.view_args, offset)
        sources += each.tensors
        offset += bucket.layout.padded_numel
    return flat, targets, sources


class Reducer:
    """Reduces each bucket's gradients as soon as the backward pass has left its unit, or else accumulates them.

    Small buckets wait for others, to share a collective. The engine calls it under `plain_tensors`.

    Attributes:
        sync: False inside `no_sync`.
        has_new_gradients: Whether a backward pass has given any since an optimizer's last step.
        local_gradients: By bucket, what has been accumulated and not yet reduced.
    """

    def __init__(
        self, buckets: list[Bucket], settings: ShardSettings, comms: MeshComms, comm_stream: CommStream
    ) -> None:
        self._buckets = [bucket for bucket in buckets if bucket.key.trainable]
        self._settings = settings
        self._comms = comms
        self._comm_stream = comm_stream
        self.sync = True
        self.has_new_gradients = False
        self.local_gradients: dict[Bucket, _LocalGradients] = {}
        self._joiner = Joiner(settings.most_joined_bytes)
        self._waiting: dict[Bucket, deque[_Gradients]] = defaultdict(deque)  # two, if its unit ran twice
        self._pending: deque[_PendingReduce] = deque()
        self._max_pending = 1 if settings.stage >= 2 else 2  # each holds a bucket's unsharded gradients
        # With find_unused at these stages, ranks may run different units. They keep to one order of collectives by
        # reducing all buckets at the end of the pass.
        self._reduces_at_end = settings.find_unused and settings.stage < 2
        self._used: set[Tensor] = set()  # with find_unused: what has had a gradient here since the last reduction
        self._given_grad: list[Tensor] = []  # the parameters whose `.grad` was None before this pass
        self._has_warned = False

    @property
    def is_deferring(self) -> bool:
        """Whether `no_sync` puts reductions off. From stage 2 it cannot: there is no room for unsharded gradients."""
        return not self.sync and self._settings.stage < 2

    def post_backward(self, bucket: Bucket) -> None:
        """Take the gradients off a bucket's unsharded parameters, and start to reduce them or accumulate them."""
        if not bucket.key.trainable:
            return
        indices = []  # of the parameters that got a gradient
        grads = []
        for index, parameter in enumerate(bucket.unsharded_params):
            grad = parameter.grad
            if grad is not None:
                parameter.grad = None
                indices.append(index)
                grads.append(grad)
        find_unused = self._settings.find_unused
        if grads:
            self.has_new_gradients = True
        elif not find_unused:
            return

        accumulates = self.is_deferring or bucket in self.local_gradients or self._reduces_at_end
        if find_unused:
            self._used.update(bucket.sharded_params[index] for index in indices)
        elif len(grads) < len(bucket.infos) and not (accumulates or self._has_warned):
            self._warn_of_missing_gradient(bucket, indices)

        if accumulates:
            self._accumulate(bucket, indices, grads)
            if self.sync and not find_unused:
                self._reduce_accumulated(bucket)
        else:
            self._enqueue(bucket, _Gradients.of(bucket, indices, grads))

    def _warn_of_missing_gradient(self, bucket: Bucket, indices: list[int]) -> None:
        self._has_warned = True
        name = next(info.name for index, info in enumerate(bucket.infos) if index not in indices)
        warnings.warn(
            f"shard: {name} got no gradient, which counts as zeros, so weight decay still moves it. "
            "With find_unused=True, one that no rank uses keeps None.",
            RuntimeWarning,
            stacklevel=1,
        )

    # Reducing

    def _enqueue(self, bucket: Bucket, gradients: _Gradients) -> None:
        self._waiting[bucket].append(gradients)
        if run := self._joiner.add(bucket, bucket.gradient_bytes):
            self._reduce(run)

    def _reduce(self, run: list[Bucket]) -> None:
        """Start the copies and the collectives on the comm stream. All buffers are allocated on the compute stream."""
        self._wait_for_reduces(leave_pending=self._max_pending - 1)
        comm_stream = self._comm_stream
        shard_comm, replicate_comm = self._comms.shard, self._comms.replicate
        rank, world_size = (shard_comm.rank, shard_comm.world_size) if shard_comm else (0, 1)
        # From stage 2 the result gets memory of its own, so that the flat buffer can be freed.
        in_place = self._settings.stage < 2 or world_size == 1
        gradients = [self._waiting[bucket].popleft() for bucket in run]
        flat, targets, sources = _flatten(run, gradients, run[0].key.reduce_dtype, only_read=not in_place)
        by_rank = torch.empty_like(flat) if len(run) > 1 and world_size > 1 else flat
        if world_size == 1:
            shard = flat
        elif in_place:
            shard = by_rank.view(world_size, -1)[rank]
        else:
            shard = flat.new_empty(len(flat) // world_size)
        with comm_stream:
            private_api.copy_all(targets, sources)
            if by_rank is not flat:
                parts = flat.split_with_sizes([bucket.layout.padded_numel for bucket in run])
                torch.cat([part.view(world_size, -1) for part in parts], 1, out=by_rank.view(world_size, -1))
            if shard_comm:
                op = _average_op(shard_comm)
                shard_comm.reduce_scatter(by_rank, op=op, out=shard, stream=ordered_stream(shard_comm))
            if replicate_comm:
                replicate_comm.all_reduce(shard, op=_average_op(replicate_comm), stream=ordered_stream(replicate_comm))
        comm_stream.op_log.entries += [f"reduce {bucket.index}" for bucket in run]
        self._pending.append(_PendingReduce(run, PendingWork(comm_stream, (flat, by_rank, sources)), shard))

    def _wait_for_reduces(self, leave_pending: int = 0) -> None:
        """Make the compute stream wait for the oldest reductions, and add their results to `.grad`."""
        while len(self._pending) > leave_pending:
            run, work, shard = self._pending.popleft()
            work.wait()
            master_dtype = run[0].key.master_dtype
            result = shard if shard.dtype == master_dtype else shard.to(master_dtype)
            offset = 0
            for bucket in run:
                self._add_to_grads(bucket, make_views(result, bucket.layout.sharded_view_args, offset))
                offset += bucket.layout.shard_numel

    def _add_to_grads(self, bucket: Bucket, shards: list[Tensor]) -> None:
        targets, sources = [], []
        for parameter, reduced in zip(bucket.sharded_params, shards, strict=True):
            grad = grad_of(parameter)
            if grad is None:
                set_grad(parameter, reduced)
                self._given_grad.append(parameter)
            else:
                targets.append(grad)
                sources.append(reduced)
        private_api.add_all(targets, sources)

    # Accumulating without reducing

    def _accumulate(self, bucket: Bucket, indices: list[int], grads: list[Tensor]) -> None:
        if bucket in self.local_gradients:
            flat, placeholders, _ = self._apply_zero_grad(bucket)
            view_args = [bucket.layout.unsharded_view_args[index] for index in indices]
            private_api.add_all(make_views(flat, view_args), grads)
        else:
            flat, targets, sources = _flatten(
                [bucket], [_Gradients.of(bucket, indices, grads)], bucket.key.master_dtype
            )
            private_api.copy_all(targets, sources)
            placeholders = make_views(flat[bucket.layout.local_range], bucket.layout.sharded_view_args)
        for parameter, placeholder in zip(bucket.sharded_params, placeholders, strict=True):
            if parameter.grad is None:
                parameter.grad = placeholder
        self.local_gradients[bucket] = _LocalGradients(flat, placeholders, _grad_versions(bucket.sharded_params))

    def _apply_zero_grad(self, bucket: Bucket) -> _LocalGradients:
        """Return a bucket's accumulated gradients, with zeros for each parameter whose `.grad` was set to None."""
        local = self.local_gradients[bucket]
        versions = _grad_versions(bucket.sharded_params)
        if versions != local.grad_versions:
            for info, version, expected in zip(bucket.infos, versions, local.grad_versions, strict=True):
                if version not in (expected, _NO_GRAD):
                    raise ArgumentError(
                        f"the gradient of {info.name} was changed after no_sync() and before it was averaged. "
                        "To drop it, call zero_grad() with set_to_none=True"
                    )
            for view, version in zip(make_views(local.flat, bucket.layout.unsharded_view_args), versions, strict=True):
                if version == _NO_GRAD:
                    view.zero_()
        return local

    def free_dropped_gradients(self) -> None:
        """Free what has been accumulated for each bucket whose every `.grad` has since been set to None."""
        dropped = [bucket for bucket in self.local_gradients if max(_grad_versions(bucket.sharded_params)) == _NO_GRAD]
        for bucket in dropped:
            del self.local_gradients[bucket]
            self._used.difference_update(bucket.sharded_params)

    def _reduce_accumulated(self, bucket: Bucket) -> None:
        flat, placeholders, _ = self._apply_zero_grad(bucket)
        del self.local_gradients[bucket]
        for parameter, placeholder in zip(bucket.sharded_params, placeholders, strict=True):
            if parameter.grad is placeholder:
                parameter.grad = None
        self._enqueue(bucket, _Gradients([flat], [contiguous_view_args((len(flat),), 0)], True, is_ours=True))

    # The end of a backward pass

    def finish(self) -> None:
        """End a backward pass that is not deferring: reduce what is left, and put all results into `.grad`."""
        if self.local_gradients or self._reduces_at_end:
            for bucket in reversed(self._buckets):
                if self._reduces_at_end and bucket not in self.local_gradients:
                    self._accumulate(bucket, [], [])  # this rank skipped the unit, and contributes zeros
                if bucket in self.local_gradients:
                    self._reduce_accumulated(bucket)
        for run in self._joiner.take_open_runs():
            self._reduce(run)
        self._comm_stream.op_log.compare()  # before anything waits for calls that may not match
        self._wait_for_reduces()
        if self._settings.find_unused and self._buckets:
            self._clear_unused()
        self._given_grad.clear()

    def _clear_unused(self) -> None:
        """Set `.grad` back to None for each parameter that no rank has used."""
        dp = self._comms.dp
        parameters = [parameter for bucket in self._buckets for parameter in bucket.sharded_params]
        used_here = [parameter in self._used for parameter in parameters]
        used = torch.tensor(used_here, dtype=torch.uint8, device=self._comm_stream.device)
        dp.all_reduce(used, op="max", stream=ordered_stream(dp))
        dp.synchronize()
        given_grad = set(self._given_grad)
        for parameter, used_anywhere in zip(parameters, used.tolist(), strict=True):
            if not used_anywhere and parameter in given_grad:
                parameter.grad = None
        self._used.clear()

    def reset(self) -> None:
        """After a backward pass that failed, drop what it had not yet put into `.grad`."""
        while self._pending:
            self._pending.popleft().work.wait()
        self._joiner.take_open_runs()
        self._waiting.clear()
        self._given_grad.clear()
        with private_api.plain_tensors():
            for bucket in self._buckets:
                for parameter in bucket.unsharded_params:
                    parameter.grad = None

    def require_finished(self, op_name: str) -> None:
        """Raise an ArgumentError if any gradient has not been averaged."""
        self.free_dropped_gradients()
        if self.local_gradients:
            raise ArgumentError(
                f"{op_name}: the gradients are not averaged yet; run the last backward outside no_sync()"
            )
        with private_api.plain_tensors():
            for bucket in self._buckets:
                for info, parameter in zip(bucket.infos, bucket.unsharded_params, strict=True):
                    if parameter.grad is not None:
                        parameter.grad = None
                        raise ArgumentError(
                            f"{op_name}: the gradient of {info.name} was not averaged. Either the backward pass "
                            "failed, or the loss came from no tensor that a unit returned"
                        )

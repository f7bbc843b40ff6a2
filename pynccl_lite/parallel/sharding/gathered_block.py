"""`gathered`: a block in which a sharded model has whole weights, to read and to write."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...comm import Communicator, internal
from ...errors import ArgumentError
from .. import private_api
from ..ops import ordered_stream
from ..packing import bytes_of
from .bucket import Bucket
from .engine import ShardingEngine
from .flat_layout import make_views, occupies
from .gathered_tensor import FormerWeight, StandIn, WholeWeight, is_in_a_flat_buffer
from .moved_weights import kept_view_problem
from .registry import required_engine
from .sharded_params import MOVE_REMEDY


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """A block in which the model has unsharded weights, and makes no data-parallel collective. Every rank enters it.

    It is for evaluating, exporting and editing, not for backward. The weights are in `param_dtype`. At its end the
    ranks wait for each other, and all take what any has written. Blocks may nest.

    Args:
        model: The model that was given to `shard`.

    Returns:
        A context manager.

    Raises:
        ArgumentError: The model is not sharded, or the block has removed or reshaped a parameter, or put it on
            another's memory, which is undone.
        MismatchError: The ranks ran different units in the last pass.
    """
    engine = required_engine(model, "gathered")
    if engine.in_gathered:
        yield
        return
    engine.ensure_idle("gathered")
    engine.comm_stream.op_log.require_in_step()
    engine.warn_of_moved()
    engine.unsharder.invalidate()
    with torch.inference_mode(False), torch.no_grad():
        if engine.settings.stage < 3:
            engine.unsharder.gather(engine.buckets)
        buckets = [_GatheredBucket(bucket, engine.settings.stage) for bucket in engine.buckets]
    engine.in_gathered = True
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        engine.in_gathered = False
        with torch.no_grad(), private_api.plain_tensors():
            problems = _end_block(engine, buckets, has_failed)
    rejected = [name for bucket in buckets for name in bucket.rejected]
    if rejected:
        raise ArgumentError(
            f"gathered: {rejected[0]} was removed, reshaped or put on a weight's memory, which has been undone. "
            f"{MOVE_REMEDY}"
        )
    unseen = [name for bucket in buckets for name in bucket.unseen]
    if unseen:
        problems.append(
            f"this rank's shard of {unseen[0]} was written. That is kept, but inside the block the model still had "
            "the old weight. Write to shards before the block"
        )
    untied = [name for bucket in buckets for name in bucket.untied]
    if untied:
        problems.append(
            f"{untied[0]} was given one of a sharded model's parameters, and took only its present values. "
            "Tie weights before shard(), and keep a clone() of one that you will put back"
        )
    problems += [kept_view_problem(name) for bucket in buckets for name in bucket.with_kept_views][:1]
    if problems:
        engine.warner.warn(f"gathered: {'. Also, '.join(problems)}")


class _GatheredBucket:
    """Gives a bucket's modules whole weights, each with a version counter of its own, and takes their changes back."""

    def __init__(self, bucket: Bucket, stage: int) -> None:
        self.bucket = bucket
        self.rejected: list[str] = []  # the names of the parameters that were removed, reshaped or moved
        self.untied: list[str] = []  # of those whose module was given another weight's Parameter
        self.with_kept_views: list[str] = []  # of those that were assigned while a view of the old values lived
        self.unseen: list[str] = []  # and of those whose shard was written, which the whole weight does not show
        if stage == 3:  # the bucket's own buffer would be freed under any views that the caller keeps
            self.flat = bucket.gather_copy(bucket.key.compute_dtype)
        else:
            bucket.wait_for_gather()
            self.flat = bucket.unsharded.data
        self.views = make_views(self.flat, bucket.layout.unsharded_view_args)
        self._own = self.flat[bucket.layout.local_range]
        self._before = None if bucket.master_is_view else self._own.clone()
        self._sums = self._sum_each()
        self._shard_versions = bucket.sharded.versions()
        self._weights = [WholeWeight.at(view, bucket.key.trainable) for view in self.views]
        for weight, info in zip(self._weights, bucket.infos, strict=True):
            weight.__dict__ = vars(info.parameter)
            info.parameter.__class__ = StandIn
            vars(info.parameter)["whole"] = weight
        bucket.use_unsharded_params(self._weights)

    def _sum_each(self) -> Tensor:
        """These show most of the writes that torch does not count, such as NumPy's. As bytes, NaN equals NaN."""
        views = self.views if self.flat.itemsize > 1 else [bytes_of(view) for view in self.views]  # float8 has no sum
        dtype = torch.promote_types(views[0].dtype, torch.float32)
        return bytes_of(torch.stack([view.sum(dtype=dtype) for view in views])).view(len(views), -1)

    def replacements(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each weight whose module was given another parameter of its shape, and the values of that."""
        for info, weight in zip(self.bucket.infos, self._weights, strict=True):
            for parameters, key in info.slots:
                x = parameters.get(key)
                x = x.whole if isinstance(x, StandIn) else x
                if x is None or x.shape != info.shape:
                    self.rejected.append(info.name)
                elif x is not weight:
                    if isinstance(x, WholeWeight):
                        self.untied.append(info.name)
                    yield weight, weight.safe_from_overwriting(x)

    def close(self) -> list[int]:
        """Put the sharded parameters back. Return the indices of the weights that the block wrote or assigned."""
        bucket, written = self.bucket, []
        has_other_sum = (self._sum_each() != self._sums).any(1).tolist()
        shard_versions = bucket.sharded.versions()
        for index, (info, view, weight) in enumerate(zip(bucket.infos, self.views, self._weights, strict=True)):
            del vars(info.parameter)["whole"]
            has_moved = not occupies(weight, view)  # by `.data`, or by `set_`, as cuDNN's RNNs and compiled code do
            if info.name in self.rejected or (has_moved and is_in_a_flat_buffer(weight)):
                self.rejected.append(info.name)
                continue
            if has_moved:
                if weight.has_kept_view():
                    self.with_kept_views.append(info.name)
                weight.move_back()
            wrote_shard = shard_versions[index] != self._shard_versions[index]
            if wrote_shard and (bucket.is_cut or not bucket.master_is_view):
                self.unseen.append(info.name)
            if private_api.version_of(weight) or (has_other_sum[index] and not wrote_shard):
                written.append(index)
        for weight in self._weights:
            weight.__class__ = FormerWeight
        bucket.sharded.track()
        bucket.use_sharded_params()
        return written

    def store(self) -> None:
        """Write this rank's part of the changes to its shard."""
        if self._before is not None:
            self.bucket.sharded.store_changes(self._own, self._before)


def _end_block(engine: ShardingEngine, buckets: list[_GatheredBucket], has_failed: bool) -> list[str]:
    """Return what to warn of."""
    replacements = [pair for bucket in buckets for pair in bucket.replacements()]  # all are read first, for a swap
    for weight, values in replacements:
        weight.data = values
    written = [[number, index] for number, bucket in enumerate(buckets) for index in bucket.close()]
    problems = []
    try:
        if not has_failed:  # or else the other ranks may never come
            problems = _share_writes(engine, buckets, written)
    finally:
        for bucket in buckets:
            bucket.store()
        engine.unsharder.invalidate(frozen_too=True)
    return problems


def _share_writes(engine: ShardingEngine, buckets: list[_GatheredBucket], written: list[list[int]]) -> list[str]:
    """Give all data-parallel ranks each weight as the first rank that wrote it has it. Return what to warn of."""
    dp, tp = engine.comms.dp, engine.comms.tp
    first_writer: dict[tuple[int, int], int] = {}
    for rank, theirs in enumerate(_gather_without_deadline(dp, written)):
        for number, index in theirs:
            first_writer.setdefault((number, index), rank)
    own = {(number, index) for number, index in written}
    names, overruled, rounded = [], [], []
    for (number, index), root in sorted(first_writer.items()):
        bucket, view = buckets[number].bucket, buckets[number].views[index]
        names.append(bucket.infos[index].name)
        if dp.world_size > 1:
            received = dp.broadcast(view.clone(), root, stream=ordered_stream(dp))
            if (number, index) in own and not torch.equal(bytes_of(received.view(-1)), bytes_of(view.view(-1))):
                overruled.append(f"the ranks wrote different values to {names[-1]}, and all now have rank {root}'s")
            view.copy_(received)
        if bucket.key.rounds_masters:
            rounded.append(
                f"{names[-1]} was written in {bucket.key.compute_dtype}, which has rounded its master of "
                f"{bucket.key.master_dtype}. To swap weights exactly, use full_state_dict and load_state_dict, or copy "
                "the shards outside the block"
            )
    problems = overruled[:1] + rounded[:1]
    if tp and any(theirs != names for theirs in _gather_without_deadline(tp, names)):
        problems.append("only some tensor-parallel ranks wrote, each to its own part of a weight. Write on every rank")
    return problems


def _gather_without_deadline(comm: Communicator, value: object) -> list[Any]:
    """One rank may evaluate or export for longer than any timeout. A control channel still tells if it dies."""
    if comm.world_size == 1:
        return [value]
    return comm.all_gather_json(value, timeout=math.inf if internal.names_ranks(comm) else None)

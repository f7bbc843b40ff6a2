"""`gathered`: a block in which a sharded model has whole weights, to read and to write."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...comm import Communicator, internal
from ...errors import ArgumentError
from .. import private_api
from ..ops import ordered_stream
from ..packing import bytes_of
from .engine import ShardingEngine
from .gathered_bucket import GatheredBucket
from .registry import required_engine
from .replicas import differing_buffer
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
        MismatchError: The ranks ran different units in the last pass, or only some have loaded a state since.
    """
    engine = required_engine(model, "gathered")
    if engine.in_gathered:
        yield
        return
    engine.ensure_idle("gathered")
    engine.check_before_gather()
    engine.unsharder.invalidate()
    with torch.inference_mode(False), torch.no_grad():
        if engine.settings.stage < 3:
            engine.unsharder.gather(engine.buckets)
        buckets = [GatheredBucket(bucket, engine.settings.stage) for bucket in engine.buckets]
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
    first_names: dict[str, str] = {}
    for message, name in (problem for bucket in buckets for problem in bucket.problems):
        first_names.setdefault(message, name)
    problems += [message.format(name) for message, name in first_names.items()]
    if problems:
        engine.warner.warn(f"gathered: {'. Also, '.join(problems)}")


def _end_block(engine: ShardingEngine, buckets: list[GatheredBucket], has_failed: bool) -> list[str]:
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


def _share_writes(engine: ShardingEngine, buckets: list[GatheredBucket], written: list[list[int]]) -> list[str]:
    """Give all data-parallel ranks each weight as the first rank that wrote it has it. Return what to warn of."""
    dp, tp = engine.comms.dp, engine.comms.tp
    first_writer: dict[tuple[int, int], int] = {}
    written_by_rank = _gather_without_deadline(dp, written)
    for rank, theirs in enumerate(written_by_rank):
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
    only_some_wrote = any(written_by_rank) and not all(written_by_rank)
    if only_some_wrote and engine.settings.broadcast_buffers and (name := differing_buffer(engine.model, dp)):
        problems.append(f"all ranks now have the weights that some wrote, but not their {name}. Write on every rank")
    if tp and any(theirs != names for theirs in _gather_without_deadline(tp, names)):
        problems.append("only some tensor-parallel ranks wrote, each to its own part of a weight. Write on every rank")
    return problems


def _gather_without_deadline(comm: Communicator, value: object) -> list[Any]:
    """One rank may evaluate or export for longer than any timeout. A control channel still tells if it dies."""
    if comm.world_size == 1:
        return [value]
    return comm.all_gather_json(value, timeout=math.inf if internal.names_ranks(comm) else None)

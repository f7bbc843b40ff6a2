"""Reaching a sharded model's whole weights, and what it holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...comm import Communicator
from ...errors import ArgumentError
from ..ops import current_stream
from ..tp_shard import TPShard
from .bucket import Bucket, views
from .guards import engine_of, layout_of, required_engine


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """At stages 0 and 1, backward passes in the block only add up gradients, and the next one after it averages all."""
    reducer = required_engine(model, "no_sync").reducer
    before, reducer.sync = reducer.sync, False
    try:
        yield
    finally:
        reducer.sync = before


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Like torch's, for a sharded or tensor-parallel model. Every rank calls it, and gets the norm before clipping."""
    if not all(isinstance(number, Real) and float(number) > 0 for number in (max_norm, norm_type)):
        raise ArgumentError(f"clip_grad_norm_: got {max_norm!r} and {norm_type!r}, expected two positive numbers")
    layout = layout_of(model, "clip_grad_norm_")
    if engine := engine_of(model, "clip_grad_norm_"):
        engine.reducer.require_finished("clip_grad_norm_")
    return layout.clip(float(max_norm), float(norm_type))


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """In the block the model has whole weights, and makes no data-parallel collective. Every rank enters it.

    It is for evaluation, not for backward. What all ranks write to the weights is kept.
    """
    engine = required_engine(model, "gathered")
    if engine.whole:
        yield
        return
    engine.require_at_rest("gathered")
    engine.weights.invalidate()
    with torch.inference_mode(False), torch.no_grad():
        flats = {bucket: _whole(bucket, engine.settings.stage) for bucket in engine.buckets}
        weights = {bucket: bucket.stand_ins(views(flat, bucket.wholes)) for bucket, flat in flats.items()}
        for bucket, own in weights.items():
            for weight in own if bucket.kind.trainable else ():
                weight.register_hook(_refuse_backward)
            bucket.install(own)
    engine.whole = True
    try:
        yield
    finally:
        engine.whole = False
        with torch.no_grad():
            misfits = [name for bucket, flat in flats.items() for name in _write_back(bucket, flat)]
        engine.weights.invalidate(frozen_too=True)
    if misfits:
        raise ArgumentError(f"gathered: {misfits[0]} was removed or given another shape, which has been undone")


def _write_back(bucket: Bucket, flat: Tensor) -> list[str]:
    """Put the pieces back, with what was written or assigned. Return the names of what cannot be taken."""
    misfits = []
    for member, whole in zip(bucket.members, views(flat, bucket.wholes), strict=True):
        now = [slots.get(name) for slots, name in member.slots]
        if any(x is None or x.shape != whole.shape for x in now):
            misfits.append(member.name)
        else:
            for x in now:
                if x is not None and x.data_ptr() != whole.data_ptr():
                    whole.copy_(x)
    bucket.uninstall()
    if not bucket.within:  # what was not written keeps the master's precision
        own, master = flat[bucket.own], bucket.master
        master.copy_(own if own.dtype == master.dtype else torch.where(own == master.to(own), master, own))
    return misfits


def _whole(bucket: Bucket, stage: int) -> Tensor:
    if stage == 3:  # not its own buffer, whose memory is freed under the views that the caller may keep
        return bucket.gather_copy(bucket.kind.compute)
    bucket.gather()
    bucket.wait()
    return bucket.full.data


def _refuse_backward(grad: Tensor) -> NoReturn:
    raise ArgumentError("backward cannot go through a forward pass that was inside gathered()")


def own_state(model: nn.Module, doing: str) -> dict[str, Any]:
    """`state_dict(keep_vars=True)`, with this rank's pieces."""
    if (engine := engine_of(model, doing)) is None:
        return model.state_dict(keep_vars=True)
    engine.pieces_wanted = True
    try:
        return model.state_dict(keep_vars=True)
    finally:
        engine.pieces_wanted = False


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The `state_dict()` that the model would have in one process, copied to the CPU. Every rank calls it."""
    layout, engine = layout_of(model, "full_state_dict"), engine_of(model, "full_state_dict")
    wholes = {}
    for parameter, x in _unsharded(engine.buckets) if engine else ((x, x) for x in layout.places):
        if (share := layout.places[parameter].share) and layout.tp:
            x = _joined(x, share, layout.tp)
        if layout.world:
            (engine.axes.dp if engine else layout.world).synchronize()  # under a deadline, which a copy has not
        wholes[parameter] = x.detach().to("cpu", copy=True)
    return {
        name: (wholes[x] if x in wholes else x.detach().to("cpu", copy=True)) if isinstance(x, Tensor) else x
        for name, x in own_state(model, "full_state_dict").items()
    }


def _unsharded(buckets: list[Bucket]) -> Iterator[tuple[Tensor, Tensor]]:
    for bucket in buckets:
        yield from zip(bucket.parameters, views(bucket.gather_copy(bucket.kind.master), bucket.wholes), strict=True)


def _joined(x: Tensor, share: TPShard, comm: Communicator) -> Tensor:
    everyones = comm.all_gather_json(share.ranges)
    sizes = [sum(stop - start for start, stop in ranges) for ranges in everyones]
    rows = comm.all_gather(x.movedim(share.dim, 0).contiguous(), sizes=sizes, stream=current_stream(comm))
    order = torch.cat([torch.arange(start, stop) for ranges in everyones for start, stop in ranges])
    return rows[order.argsort()].movedim(0, share.dim).contiguous()


def state_bytes(model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, int]:
    """What this rank has allocated now for "parameters", "gradients" and "optimizer", from the real storages."""
    engine = engine_of(model, "state_bytes")
    buckets, held = (engine.buckets, engine.reducer.held.values()) if engine else ((), ())
    states = optimizer.state.values() if optimizer else ()
    return {
        "parameters": _nbytes([*model.parameters(), *(x for each in buckets for x in (each.master, each.full))]),
        "gradients": _nbytes([*(x.grad for x in model.parameters()), *(each.flat for each in held)]),
        "optimizer": _nbytes(x for state in states for x in state.values()),
    }


def _nbytes(values: Iterable[object]) -> int:
    storages = [x.untyped_storage() for x in values if isinstance(x, Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}.values())

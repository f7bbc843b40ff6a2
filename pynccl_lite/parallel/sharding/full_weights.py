"""Reaching a sharded model's full weights: `gathered`, `full_parameters` and `full_state_dict`."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...comm import Communicator
from ...errors import ArgumentError
from .. import private_api
from ..ops import ordered_stream
from ..packing import cast_dtype, checked_cast
from ..tp_shard import TPShard
from .bucket import Bucket, make_views
from .engine import ShardingEngine
from .layout import ModelLayout
from .registry import engine_of, engines_of, layout_of, required_engine
from .units import Unit


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """A block in which the model has unsharded weights, and makes no data-parallel collective. Every rank enters it.

    It is for evaluating, exporting and editing, not for backward. The weights are in `param_dtype`, and what all ranks
    write to them is kept. Blocks may nest.

    Args:
        model: The model that was given to `shard`.

    Returns:
        A context manager.

    Raises:
        ArgumentError: The model is not sharded, or the block has removed or reshaped a parameter, which is undone.
    """
    engine = required_engine(model, "gathered")
    if engine.in_gathered:
        yield
        return
    engine.ensure_idle("gathered")
    engine.unsharder.invalidate()
    with torch.inference_mode(False), torch.no_grad():
        flats = {bucket: _gather(bucket, engine.settings.stage) for bucket in engine.buckets}
        for bucket, flat in flats.items():
            parameters = bucket.make_unsharded_params(make_views(flat, bucket.unsharded_view_args))
            if bucket.key.trainable:
                for parameter in parameters:
                    parameter.register_hook(_refuse_backward)
            bucket.use_unsharded_params(parameters)
    engine.in_gathered = True
    try:
        yield
    finally:
        engine.in_gathered = False
        rejected = []
        with torch.no_grad():
            for bucket, flat in flats.items():
                rejected += _write_back(bucket, flat)
        engine.unsharder.invalidate(frozen_too=True)
    if rejected:
        raise ArgumentError(f"gathered: {rejected[0]} was removed or given another shape, which has been undone")


def _gather(bucket: Bucket, stage: int) -> Tensor:
    if stage == 3:  # the bucket's own buffer would be freed under any views that the caller keeps
        return bucket.gather_copy(bucket.key.compute_dtype)
    bucket.start_gather()
    bucket.wait_for_gather()
    return bucket.unsharded.data


def _write_back(bucket: Bucket, flat: Tensor) -> list[str]:
    """Put the sharded parameters back, with what the block wrote or assigned. Return the names of those that misfit."""
    rejected = []
    for info, view in zip(bucket.infos, make_views(flat, bucket.unsharded_view_args), strict=True):
        in_modules: list[Any] = [parameters.get(key) for parameters, key in info.slots]
        if any(x is None or x.shape != view.shape for x in in_modules):
            rejected.append(info.name)
            continue
        for x in in_modules:
            if x.data_ptr() != view.data_ptr():  # it was assigned, and not written in place
                view.copy_(x)
    bucket.use_sharded_params()
    if not bucket.master_is_view:
        values, master = flat[bucket.local_range], bucket.master
        if values.dtype != master.dtype:  # elements that were not written keep the master's precision
            values = torch.where(values == master.to(values), master, values)
        master.copy_(values)
    return rejected


def _refuse_backward(grad: Tensor) -> NoReturn:
    raise ArgumentError("backward cannot go through a forward pass that was inside gathered()")


def local_state_dict(module: nn.Module) -> dict[str, Any]:
    """`state_dict(keep_vars=True)`, with this rank's shards. On a sharded model the plain call would raise."""
    engines = engines_of(module.parameters())
    for engine in engines:
        engine.allows_sharded_state_dict = True
    try:
        return module.state_dict(keep_vars=True)
    finally:
        for engine in engines:
            engine.allows_sharded_state_dict = False


def full_parameters(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield what `named_parameters()` would in one process, gathering one unit at a time. Every rank iterates it all.

    Args:
        model: A model that is sharded, tensor-parallel, both or neither.
        dtype: What to cast floating-point parameters to. None keeps the precision that the optimizer updates them in.

    Returns:
        An iterator of names and whole tensors, on the model's device. They are copies, and may be kept. One that is
        kept also keeps its unit's memory.

    Raises:
        ArgumentError: It is only a part of the model that was given to `shard`, `dtype` is no floating-point type, or
            the call is inside `gathered`.
    """
    layout, engine = layout_of(model, "full_parameters"), engine_of(model, "full_parameters")
    dtype = checked_cast("full_parameters: dtype", dtype)
    names: dict[Tensor, str] = {x: private_api.plain_name(name) for name, x in model.named_parameters()}
    return (
        (names[parameter], (full.detach().clone() if full is parameter else full).contiguous())
        for parameter, full in _gather_parameters(list(names), layout, engine, dtype)
    )


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Gather the `state_dict()` that the model would have in one process. Every rank calls it, and gets it.

    Args:
        model: A model that is sharded, tensor-parallel, both or neither.

    Returns:
        Copies of the full tensors on the CPU. The parameters have the precision that the optimizer updates them in.

    Raises:
        ArgumentError: It is only a part of the model that was given to `shard`, or the call is inside `gathered`.
    """
    layout, engine = layout_of(model, "full_state_dict"), engine_of(model, "full_state_dict")
    gathering = _gather_parameters(list(model.parameters()), layout, engine, None)
    on_cpu = {parameter: _copy_to_cpu(full) for parameter, full in gathering}

    state = {}
    for name, value in local_state_dict(model).items():
        if not isinstance(value, Tensor):
            state[name] = value
        elif value in on_cpu:
            state[name] = on_cpu[value]
        else:
            state[name] = _copy_to_cpu(value)
    return state


def _copy_to_cpu(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True)


@torch.no_grad()
def _gather_parameters(
    parameters: list[Tensor], layout: ModelLayout, engine: ShardingEngine | None, dtype: torch.dtype | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each parameter and its full tensor, which is the parameter itself if that needs no gather and no cast."""
    specs = layout.shard_specs  # which lack a parameter that was added after `shard`
    tp_shards = [specs[parameter].tp_shard if parameter in specs else None for parameter in parameters]
    own_ranges = [tp_shard and tp_shard.ranges for tp_shard in tp_shards]
    ranges_by_rank = layout.tp.all_gather_json(own_ranges) if layout.tp else []
    unsharded = _unshard_by_unit(parameters, engine, dtype)
    for index, (parameter, tp_shard) in enumerate(zip(parameters, tp_shards, strict=True)):
        full = next(unsharded)
        if tp_shard and layout.tp:
            full = _gather_tp_shards(full, tp_shard, [ranges[index] for ranges in ranges_by_rank], layout.tp)
        yield parameter, full
        del full  # or it would keep its unit alive while the next is gathered


def _unshard_by_unit(
    parameters: list[Tensor], engine: ShardingEngine | None, dtype: torch.dtype | None
) -> Iterator[Tensor]:
    """Yield each parameter's values from all data-parallel ranks.

    A unit's parameters need not be neighbours: the root has the embedding and the head. Each run is gathered apart.
    """
    unit_of: dict[Tensor, Unit] = {}
    if engine:
        unit_of = {x: unit for unit in engine.units for bucket in unit.buckets for x in bucket.sharded_params}
    for unit, neighbours in itertools.groupby(parameters, unit_of.get):
        if engine is None or unit is None:
            yield from (x.to(cast_dtype(x.dtype, dtype)) for x in neighbours)
            continue
        run = list(neighbours)
        copies: dict[Tensor, Tensor] = {}
        for bucket in unit.buckets:
            copies |= bucket.gather_parameters(run, cast_dtype(bucket.key.master_dtype, dtype))
        engine.comms.dp.synchronize()  # so that what a failed gather has left is never yielded
        for parameter in run:
            yield copies.pop(parameter)


def _gather_tp_shards(x: Tensor, tp_shard: TPShard, ranges_by_rank: list[Any], comm: Communicator) -> Tensor:
    sizes = [sum(stop - start for start, stop in ranges) for ranges in ranges_by_rank]
    rows = comm.all_gather(x.movedim(tp_shard.dim, 0).contiguous(), sizes=sizes, stream=ordered_stream(comm))
    # The rows come rank by rank, which is not their order in a packed projection, and replicated heads come twice.
    ranges = list(itertools.chain.from_iterable(ranges_by_rank))
    full = x.new_empty(tp_shard.full_shape)
    for (start, stop), part in zip(ranges, rows.split([stop - start for start, stop in ranges]), strict=True):
        full.movedim(tp_shard.dim, 0)[start:stop] = part
    comm.synchronize()
    return full

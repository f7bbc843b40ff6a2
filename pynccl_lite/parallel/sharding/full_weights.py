"""Reaching a sharded model's full weights: `full_parameters` and `full_state_dict`."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...comm import Communicator
from .. import private_api
from ..ops import ordered_stream
from ..packing import cast_dtype, checked_cast
from ..tp_shard import TPShard
from .engine import ShardingEngine
from .layout import ModelLayout
from .registry import engine_of, engines_of, layout_of
from .units import Unit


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
    if engine:
        engine.check_before_gather()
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

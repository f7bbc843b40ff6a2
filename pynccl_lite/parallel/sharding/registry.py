"""Finding the engine and the layout of a model. `shard` leaves the model's class alone, so they are kept here."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from ...comm import Communicator
from ...errors import ArgumentError
from ..tp_shard import tp_shards_of
from .engine import ShardingEngine
from .layout import ModelLayout, ShardSpec

engines: "weakref.WeakSet[ShardingEngine]" = weakref.WeakSet()  # a model's hooks keep its engine alive


def engines_of(parameters: Iterable[Tensor]) -> list[ShardingEngine]:
    """The engines that have sharded any of these parameters."""
    listed = list(parameters)
    return [engine for engine in engines if not engine.parameter_ids.isdisjoint(map(id, listed))]


def engine_of(model: nn.Module, op_name: str) -> ShardingEngine | None:
    """A model's engine, or None if it is not sharded.

    Raises:
        ArgumentError: It is no module, or it is a part or a wrapper of the module that was sharded.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{op_name}: got a {type(model).__name__}, expected the model")
    for engine in engines:
        if engine.model is model or engine.model is getattr(model, "_orig_mod", None):
            return engine
    others = engines_of(model.parameters())
    if others:
        expected = f"the {type(others[0].model).__name__} that was given to shard()"
        raise ArgumentError(f"{op_name}: got a {type(model).__name__}, expected {expected}")
    return None


def required_engine(model: nn.Module, op_name: str) -> ShardingEngine:
    """Like `engine_of`, but a model that is not sharded is an ArgumentError too."""
    engine = engine_of(model, op_name)
    if engine is None:
        raise ArgumentError(f"{op_name}: the model is not sharded; call shard(model, mesh) first")
    return engine


def layout_of(model: nn.Module, op_name: str) -> ModelLayout:
    """The layout of any model: sharded, only tensor-parallel, or neither. A sharded one is made idle first."""
    engine = engine_of(model, op_name)
    if engine:
        engine.ensure_idle(op_name)
        return engine.layout
    tp_shards, tp = tp_shards_of(model), tp_comm_of(model)
    return ModelLayout({x: ShardSpec.of(x, tp_shards.get(x)) for x in model.parameters()}, world=tp, tp=tp)


def shard_specs_of(module: nn.Module) -> dict[Tensor, ShardSpec]:
    """Where each sharded or tensor-parallel parameter lies in the full one. It takes a model, or any part of one."""
    specs = {x: ShardSpec.of(x, tp_shard) for x, tp_shard in tp_shards_of(module).items()}
    for engine in engines_of(module.parameters()):
        specs |= engine.layout.shard_specs
    return specs


def tp_comm_of(model: nn.Module) -> Communicator | None:
    """The communicator that `tensor_parallel` has split the model over, if it has."""
    return next((vars(module)["tp_comm"] for module in model.modules() if "tp_comm" in vars(module)), None)

"""Errors in the place of what would silently go wrong on a sharded model, and finding a model's engine."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...errors import ArgumentError
from ..tp_shard import tp_shards_of
from .engine import Engine
from .layout import Layout, Place

# They work on rows, columns or norms of a whole matrix, or on all parameters at once.
_NOT_ELEMENTWISE = {"adafactor", "lamb", "lars", "lbfgs", "muon", "shampoo", "soap"}

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def engines_of(parameters: Iterable[Tensor]) -> list[Engine]:
    listed = list(parameters)
    return [engine for engine in _engines if not engine.ids.isdisjoint(map(id, listed))]


def engine_of(model: nn.Module, doing: str) -> Engine | None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{doing}: got a {type(model).__name__}, expected the model")
    for engine in _engines:
        if engine.model is model or engine.model is getattr(model, "_orig_mod", None):
            return engine
    if others := engines_of(model.parameters()):
        expected = f"the {type(others[0].model).__name__} that was given to shard()"
        raise ArgumentError(f"{doing}: got a {type(model).__name__}, expected {expected}")
    return None


def required_engine(model: nn.Module, doing: str) -> Engine:
    if (engine := engine_of(model, doing)) is None:
        raise ArgumentError(f"{doing}: the model is not sharded; call shard(model, mesh) first")
    return engine


def layout_of(model: nn.Module, doing: str) -> Layout:
    """Also of a model that is only tensor-parallel, or neither."""
    if engine := engine_of(model, doing):
        engine.require_at_rest(doing)
        return engine.layout
    shares, tp = tp_shards_of(model), tp_comm_of(model)
    return Layout({x: Place.of(x, shares.get(x)) for x in model.parameters()}, world=tp, tp=tp)


def places_of(module: nn.Module) -> dict[Tensor, Place]:
    """Of the parameters that may be less than their whole, in a model or any part of one."""
    places = {x: Place.of(x, share) for x, share in tp_shards_of(module).items()}
    for engine in engines_of(module.parameters()):
        places |= engine.layout.places
    return places


def tp_comm_of(model: nn.Module) -> Any:
    return next((vars(module)["tp_comm"] for module in model.modules() if "tp_comm" in vars(module)), None)


def guard(engine: Engine) -> None:
    _watch_optimizers()
    _engines.add(engine)
    for module in engine.model.modules():
        if next(module.parameters(recurse=False), None) is not None and engine.settings.stage:
            module.register_state_dict_pre_hook(functools.partial(_before_state_dict, engine))
            module.register_load_state_dict_pre_hook(functools.partial(_before_load, engine))
        if isinstance(module, nn.RNNBase):  # cuDNN would move the weights out of our buffer
            vars(module)["flatten_parameters"] = _nothing
    for bucket in engine.buckets:
        for member in bucket.members if bucket.kind.trainable else ():
            member.parameter.register_hook(functools.partial(_used_outside, member.name))


def _nothing() -> None:
    pass


def _used_outside(name: str, grad: Tensor) -> NoReturn:
    raise ArgumentError(
        f"{name} was used outside the forward pass of its unit, where its gradient cannot be averaged. "
        "Move that use into the model's forward, and choose units= so that the weight and its use are in one"
    )


def _before_state_dict(engine: Engine, *_: Any) -> None:
    if not (engine.whole or engine.pieces_wanted):
        raise ArgumentError(
            "state_dict: a sharded model holds only this rank's pieces. On every rank, call full_state_dict(model) "
            "or save_checkpoint(path, model, optimizer), or do this inside `with gathered(model):`"
        )


def _before_load(engine: Engine, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Take this rank's pieces of whole tensors."""
    for name, parameter in () if engine.whole else module.named_parameters(recurse=False):
        if isinstance(x := state.get(prefix + name), Tensor):
            place = engine.layout.places[parameter]
            if tuple(x.shape) != (shape := place.shape):
                raise ArgumentError(f"load_state_dict: {prefix}{name} is {tuple(x.shape)}, expected the whole {shape}")
            state[prefix + name] = place.piece_of(x).view(parameter.shape)


@functools.cache
def _watch_optimizers() -> None:
    """An optimizer is made without us, and a fused one leaves no trace of its step on the parameters."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _stepped_by(optimizer: Optimizer) -> list[Engine]:
    return engines_of(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups if _engines else ():
        if name := next((x.stands_in_for for x in group["params"] if hasattr(x, "stands_in_for")), None):
            raise ArgumentError(
                f"optimizer.step: it has a gathered copy of {name}, since it was made inside gathered(), or just "
                "after a pass that failed. Make it right after shard()"
            )
    for engine in _stepped_by(optimizer):
        engine.require_at_rest("optimizer.step")
        kind = type(optimizer)
        if engine.settings.stage and any(each.__name__.lower() in _NOT_ELEMENTWISE for each in kind.__mro__):
            raise ArgumentError(
                f"{kind.__name__} needs whole parameters, and would be wrong on this rank's pieces. "
                "Use stage=0, or an optimizer that treats each element alone, such as AdamW or SGD"
            )
        engine.reducer.require_finished("optimizer.step")
        if hasattr(optimizer, "found_inf") and not engine.half and (engine.settings.stage or engine.axes.tp):
            raise ArgumentError("ranks share overflows only under fp16; at other dtypes, use GradScaler(enabled=False)")


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for engine in _stepped_by(optimizer):
        engine.weights.invalidate()
        engine.lane.trail.append("step")

"""The hooks around every optimizer's `step`. They do nothing unless it has parameters of a sharded model."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import ArgumentError
from .. import private_api
from . import muon, registry
from .engine import ShardingEngine
from .gathered_tensor import FormerWeight, WholeWeight
from .optimizer_state import has_step_from, mark_state, parameters_of, require_own_state
from .shard_tensor import Shard
from .unsharded_tensor import FreedParameter, UnshardedParameter

# These work on rows, columns or norms of a full matrix, or on all parameters at once. Others that do so get a warning.
_NOT_ELEMENTWISE = {"adafactor", "lamb", "lars", "lbfgs", "muon", "shampoo", "soap"}
_GATHERED_COPIES = frozenset((UnshardedParameter, FreedParameter, WholeWeight, FormerWeight))


@dataclass
class _Step:
    """What the hooks of one step hand on to each other."""

    parameters: list[Tensor]
    engines: list[ShardingEngine]
    states: int  # how many parameters had state before it
    plain_state: list[Tensor] = field(default_factory=list)  # Shards, but for the step
    hidden_gradients: dict[Tensor, Tensor | None] = field(default_factory=dict)  # so that torch's Muon skips these


_steps: "weakref.WeakKeyDictionary[Optimizer, _Step]" = weakref.WeakKeyDictionary()
# How many parameters each optimizer had when `_warn_of_unaveraged` last looked. `add_param_group` may add more.
_checked_counts: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


@functools.cache
def hook_all_optimizers() -> None:
    """This hook is global, because we never see an optimizer being made."""
    register_optimizer_step_pre_hook(_check_step)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check_step(optimizer: Optimizer, *_: Any) -> None:
    """Runs before the optimizer's own hooks."""
    if not registry.engines:
        return
    parameters = parameters_of(optimizer)
    if not _GATHERED_COPIES.isdisjoint(map(type, parameters)):
        name = next(vars(x)["shard_origin"].name for x in parameters if type(x) in _GATHERED_COPIES)
        raise ArgumentError(
            f"optimizer.step: it has a gathered copy of {name}, since it was made inside gathered(), "
            "or just after a pass that failed. Make it right after shard()"
        )
    engines = registry.engines_of(parameters)
    if _checked_counts.get(optimizer) != len(parameters):
        _warn_of_unaveraged(parameters, engines)
        _checked_counts[optimizer] = len(parameters)
    if not engines:
        return
    for engine in engines:
        engine.ensure_idle("optimizer.step")
        _refuse_misuse(optimizer, engine)
    require_own_state(optimizer)
    _steps[optimizer] = _Step(parameters, engines, len(optimizer.state))
    # The program's hooks may clip gradients or rescale weights, so they must find shards as they always are.
    private_api.set_innermost_step_hooks(optimizer, _before_step, _after_step)


def _warn_of_unaveraged(parameters: list[Tensor], engines: list[ShardingEngine]) -> None:
    """Of parameters that `shard` never saw, if they are in a sharded model or share an optimizer with one."""
    unseen = {x for x in parameters if "shard_origin" not in vars(x) and x.requires_grad}
    for engine in list(registry.engines) if unseen else ():
        added = next((name for name, x in engine.model.named_parameters() if x in unseen), None)
        if engine.comms.dp.world_size > 1 and (added or engine in engines):
            what = f"{added} was added after shard()" if added else "the optimizer has a parameter of no sharded model"
            engine.warner.warn(
                f"{what}, so its gradient is not averaged, and each rank trains its own. "
                "Make it a part of the model before shard()"
            )


def _refuse_misuse(optimizer: Optimizer, engine: ShardingEngine) -> None:
    is_sharded = engine.settings.stage > 0
    if is_sharded and _needs_whole_parameters(optimizer):
        raise ArgumentError(
            f"{type(optimizer).__name__} needs whole parameters, and would be wrong on this rank's shards. "
            "Use stage=0, torch.optim.Muon, or an optimizer that treats each element alone, such as AdamW or SGD"
        )
    # A GradScaler sets `found_inf` on a fused optimizer, from this rank's gradients alone.
    if hasattr(optimizer, "found_inf") and not engine.uses_fp16 and (is_sharded or engine.comms.tp):
        raise ArgumentError("ranks share overflows only under fp16; at other dtypes, use GradScaler(enabled=False)")


def _is_torchs_muon(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.Muon) and has_step_from(optimizer, "torch")


def _needs_whole_parameters(optimizer: Optimizer) -> bool:
    names = (cls.__name__.lower() for cls in type(optimizer).__mro__)
    return not (_NOT_ELEMENTWISE.isdisjoint(names) or _is_torchs_muon(optimizer))


def _is_right_on_shards(optimizer: Optimizer) -> bool:
    """Any other optimizer gets the parameters as they are, and so is warned if it does more than elementwise work."""
    is_known = has_step_from(optimizer, "torch") or has_step_from(optimizer, "torchao")
    return is_known and not _needs_whole_parameters(optimizer)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    step = _steps.get(optimizer)
    if step is None:
        return None
    is_right = _is_right_on_shards(optimizer)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if is_right and closure:
        args, kwargs = (optimizer, _run_now(closure)), {}
    for engine in step.engines:
        engine.reducer.require_finished("optimizer.step")
    if is_right:
        _make_plain(optimizer, step)
    if _is_torchs_muon(optimizer):
        step.hidden_gradients = {x: x.grad for engine in step.engines for x in muon.step(optimizer, engine)}
        for x in step.hidden_gradients:
            x.grad = None
    return args, kwargs


def _run_now(closure: Callable[[], Any]) -> Callable[[], Any]:
    """Run a step's closure, so that what follows has its gradients. Return one that only gives its result."""
    with torch.enable_grad():
        loss = closure()
    return lambda: loss


def _make_plain(optimizer: Optimizer, step: _Step) -> None:
    for engine in step.engines:
        engine.make_parameters_plain()
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    step.plain_state = [x for state in states for x in state.values() if type(x) is Shard]
    for x in step.plain_state:
        x.__class__ = Tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    step = _steps.pop(optimizer, None)
    if step is None:  # the step of a base class has been here, which this one's called
        return
    for x, grad in step.hidden_gradients.items():
        x.grad = grad
    for x in step.plain_state:
        x.__class__ = Shard
    with private_api.plain_tensors():
        if not step.plain_state or len(optimizer.state) != step.states:
            mark_state(optimizer)
        torch.autograd.graph.increment_version([x for x in step.parameters if x.requires_grad])  # a fused step does not
    for engine in step.engines:
        engine.track_parameters()
        engine.end_step()

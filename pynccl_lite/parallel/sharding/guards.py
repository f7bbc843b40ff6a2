"""Hooks that raise an error where a use of a sharded model would silently go wrong."""

import functools
import itertools
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...errors import ArgumentError
from . import registry
from .engine import ShardingEngine

# These optimizers work on rows, columns or norms of a full matrix, or on all parameters at once.
_NOT_ELEMENTWISE = {"adafactor", "lamb", "lars", "lbfgs", "muon", "shampoo", "soap"}


def install_guards(engine: ShardingEngine) -> None:
    """Hook the `state_dict` methods and the parameters of a newly sharded model, and all optimizers."""
    _hook_all_optimizers()
    for module in engine.model.modules():
        has_parameters = next(module.parameters(recurse=False), None) is not None
        if has_parameters and engine.settings.stage > 0:
            module.register_state_dict_pre_hook(functools.partial(_before_state_dict, engine))
            module.register_load_state_dict_pre_hook(functools.partial(_before_load_state_dict, engine))
        if isinstance(module, nn.RNNBase):  # cuDNN would move the weights out of our buffer
            vars(module)["flatten_parameters"] = _do_nothing
    # Only unsharded parameters take part in a unit's forward pass, so autograd should never reach a sharded one.
    for bucket in engine.buckets:
        if bucket.key.trainable:
            for info in bucket.infos:
                info.parameter.register_hook(functools.partial(_refuse_use_outside_unit, info.name))


def _do_nothing() -> None:
    pass


def _refuse_use_outside_unit(name: str, grad: Tensor) -> NoReturn:
    raise ArgumentError(
        f"{name} was used outside the forward pass of its unit, where its gradient cannot be averaged. "
        "Move that use into the model's forward, and choose units= so that the weight and its use are in one"
    )


def _before_state_dict(engine: ShardingEngine, *_: Any) -> None:
    if not (engine.in_gathered or engine.allows_sharded_state_dict):
        raise ArgumentError(
            "state_dict: a sharded model holds only this rank's shards. On every rank, call full_state_dict(model) "
            "or save_checkpoint(path, model, optimizer), or do this inside `with gathered(model):`"
        )


def _before_load_state_dict(
    engine: ShardingEngine, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Replace the full tensors in `state` by this rank's shards of them."""
    if engine.in_gathered:
        return
    for name, parameter in module.named_parameters(recurse=False):
        full = state.get(prefix + name)
        if isinstance(full, Tensor):
            spec = engine.layout.shard_specs[parameter]
            if tuple(full.shape) != spec.full_shape:
                raise ArgumentError(
                    f"load_state_dict: {prefix}{name} is {tuple(full.shape)}, expected the whole {spec.full_shape}"
                )
            state[prefix + name] = spec.shard_of(full).view(parameter.shape)


@functools.cache
def _hook_all_optimizers() -> None:
    """The hooks are global, because we never see an optimizer being made. Nor does a fused step change any version."""
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(_after_optimizer_step)


def _engines_stepped_by(optimizer: Optimizer) -> list[ShardingEngine]:
    return registry.engines_of(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _before_optimizer_step(optimizer: Optimizer, *_: Any) -> None:
    if not registry.engines:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if hasattr(parameter, "unsharded_copy_of"):
                raise ArgumentError(
                    f"optimizer.step: it has a gathered copy of {parameter.unsharded_copy_of}, since it was made "
                    "inside gathered(), or just after a pass that failed. Make it right after shard()"
                )
    for engine in _engines_stepped_by(optimizer):
        engine.ensure_idle("optimizer.step")
        is_sharded = engine.settings.stage > 0
        if is_sharded and any(cls.__name__.lower() in _NOT_ELEMENTWISE for cls in type(optimizer).__mro__):
            raise ArgumentError(
                f"{type(optimizer).__name__} needs whole parameters, and would be wrong on this rank's shards. "
                "Use stage=0, or an optimizer that treats each element alone, such as AdamW or SGD"
            )
        engine.reducer.require_finished("optimizer.step")
        # A GradScaler sets `found_inf` on a fused optimizer, from this rank's gradients alone.
        if hasattr(optimizer, "found_inf") and not engine.uses_fp16 and (is_sharded or engine.comms.tp):
            raise ArgumentError("ranks share overflows only under fp16; at other dtypes, use GradScaler(enabled=False)")


def _after_optimizer_step(optimizer: Optimizer, *_: Any) -> None:
    for engine in _engines_stepped_by(optimizer):
        engine.unsharder.invalidate()
        engine.comm_stream.op_log.append("step")

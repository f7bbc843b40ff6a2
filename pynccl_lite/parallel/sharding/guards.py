"""Hooks that raise an error where a use of a sharded model would silently go wrong."""

import functools
from typing import Any, NoReturn

from torch import Tensor, nn

from ...errors import ArgumentError
from .. import private_api
from .engine import ShardingEngine
from .optimizers import hook_all_optimizers
from .shard_tensor import warn_of_hook


def install_guards(engine: ShardingEngine) -> None:
    """Hook the `state_dict` methods and the parameters of a newly sharded model, and all optimizers."""
    hook_all_optimizers()
    # The engine refuses to be pickled, and names the remedy. It comes first, because the hooks fail less clearly.
    engine.model.__dict__ = {"_sharding_engine": engine} | vars(engine.model)
    for module in engine.model.modules():
        has_parameters = next(module.parameters(recurse=False), None) is not None
        if has_parameters:
            module.register_state_dict_pre_hook(functools.partial(_before_state_dict, engine))
        if has_parameters and engine.settings.stage > 0:
            module.register_load_state_dict_pre_hook(functools.partial(_before_load_state_dict, engine))
        if isinstance(module, nn.RNNBase):  # cuDNN would move the weights out of our buffer
            vars(module)["flatten_parameters"] = _do_nothing
    # Only unsharded parameters take part in a unit's forward pass, so autograd should never reach a sharded one.
    with private_api.plain_tensors():
        hooked = [x for x in engine.bucket_of if private_api.has_hooks(x)]
        for parameter, bucket in engine.bucket_of.items():
            if bucket.key.trainable:
                name = vars(parameter)["shard_origin"].name
                Tensor.register_hook(parameter, functools.partial(_refuse_use_outside_unit, name))  # type: ignore[no-untyped-call]
    if hooked:
        warn_of_hook(vars(hooked[0])["shard_origin"])


def _do_nothing() -> None:
    pass


def _refuse_use_outside_unit(name: str, grad: Tensor) -> NoReturn:
    raise ArgumentError(
        f"{name} was used outside the forward pass of its unit, where its gradient cannot be averaged. "
        "Move that use into the model's forward, and choose units= so that the weight and its use are in one"
    )


def _before_state_dict(engine: ShardingEngine, *_: Any) -> None:
    engine.comm_stream.op_log.require_in_step()
    if engine.settings.stage > 0 and not (engine.in_gathered or engine.allows_sharded_state_dict):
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
    log = engine.comm_stream.op_log
    for name, parameter in module.named_parameters(recurse=False):
        full = state.get(prefix + name)
        spec = engine.layout.shard_specs.get(parameter)  # inside a pass the module has unsharded parameters
        if spec and isinstance(full, Tensor):
            if tuple(full.shape) != spec.full_shape:
                raise ArgumentError(
                    f"load_state_dict: {prefix}{name} is {tuple(full.shape)}, expected the whole {spec.full_shape}"
                )
            state[prefix + name] = spec.shard_of(full).view(parameter.shape)
            log.entries.append("load")  # a rank that loads alone would change only its part of each weight
            log.has_new_load = True

"""Turning a model into a sharded one."""

import functools
import hashlib
import itertools
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...comm import Communicator, Mesh, agreement
from ...errors import ArgumentError, MismatchError
from .. import private_api
from ..tp_shard import TPShard, tp_shards_of
from . import buffers, guards
from .bucket import Bucket, Kind, Member, Slot
from .engine import Engine
from .lane import Lane
from .meta import InitFn, Initializer
from .settings import Axes, Settings
from .tape import Unit
from .units import Units, find_units, members, owned_parameters

Model = TypeVar("Model", bound=nn.Module)
Plan = dict[nn.Module, dict[Kind, list[Member]]]  # the buckets of each unit


def shard(
    model: Model, mesh: Mesh | Communicator, *, stage: int = 3, units: Units = None,
    param_dtype: torch.dtype | None = None, reduce_dtype: torch.dtype | None = None, init_fn: InitFn | None = None,
    find_unused: bool = False, reshard_after_forward: bool = True, prefetch: str = "pre",
) -> Model:  # fmt: skip
    """Train a model on all data-parallel ranks, in place: backward now averages its gradients over them.

    Stage 0 replicates it, 1 shards optimizer state, 2 gradients too, and 3 parameters too. It moves to the
    communicator's device, and takes the first rank's weights, or on the meta device those that `init_fn(module)` sets.
    """
    if not (isinstance(model, nn.Module) and isinstance(mesh, Mesh | Communicator)):
        got = f"a {type(model).__name__} and a {type(mesh).__name__}"
        raise ArgumentError(f"shard: got {got}, expected a torch module and a Mesh or Communicator")
    axes = Axes(mesh, stage)
    lane, shares = Lane(axes.dp), tp_shards_of(model)
    with agreement.local_checks(axes.world, "shard"):
        settings = Settings(stage, param_dtype, reduce_dtype, find_unused, reshard_after_forward, prefetch)
        _check_model(model, axes, init_fn)
        chosen = find_units(model, units, reshard_after_forward)
        plan = _plan(model, chosen, settings, shares)
        everyone = [member for kinds in plan.values() for member in _members_in(kinds)]
        initializer = Initializer(model, init_fn, everyone, lane.device)
    # Pipeline stages hold different models, and may shard them differently.
    agreement.require_same(axes.world, "shard", "" if axes.pp else str(settings))
    _require_same_model(axes, _describe(model, plan, chosen))
    numbers, by_module = itertools.count(), {}
    with initializer.running(axes.world):
        for module, kinds in plan.items():
            initializer.fill(members(module, plan), _members_in(kinds))
            buckets = [Bucket(next(numbers), kind, own, stage, axes, lane) for kind, own in kinds.items()]
            by_module[module] = Unit(buckets, chosen[module])
    for buffer in model.buffers():
        buffer.data = buffer.to(lane.device)
    buffers.take_first_ranks(buffers.names_in(model), axes.dp)
    engine = Engine(model, list(by_module.values()), settings, axes, lane)
    _hook(engine, by_module)
    guards.guard(engine)
    return model


def _check_model(model: nn.Module, axes: Axes, init_fn: object) -> None:
    if guards.engines_of(model.parameters()):
        raise ArgumentError("the model is sharded already, or a part of it; shard the whole once, and name its units=")
    if next(model.parameters(), None) is None:
        raise ArgumentError("the model has no parameters")
    if init_fn is not None and not callable(init_fn):
        raise ArgumentError(f"init_fn is {init_fn!r}, expected a function of a module")
    if (tp := guards.tp_comm_of(model)) and tp.world_size > 1 and tp is not axes.tp:
        raise ArgumentError("the model is tensor-parallel, expected the Mesh that was given to tensor_parallel")
    for name, x in model.named_parameters():
        if type(x) is not nn.Parameter or x.layout is not torch.strided or x.is_quantized:
            raise ArgumentError(f"{name} is lazy, sparse, quantized or of a subclass, expected a plain Parameter")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
            raise ArgumentError(f"{name} has sparse=True or max_norm, expected an embedding with neither")


def _plan(model: nn.Module, units: dict[nn.Module, bool], settings: Settings, shares: dict[Tensor, TPShard]) -> Plan:
    names = {x: name for name, x in model.named_parameters()}
    slots: dict[Tensor, list[Slot]] = defaultdict(list)
    uncast = set()
    for module in model.modules():
        for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
            slots[x].append((private_api.parameter_dict(module), name))
            if getattr(module, "running_mean", None) is not None:  # a norm's weights must be like its statistics
                uncast.add(x)
    plan: Plan = {}
    for unit, parameters in owned_parameters(model, units).items():
        plan[unit] = defaultdict(list)
        for x in parameters:
            cast = settings.param_dtype if x.is_floating_point() and x not in uncast else None
            wide = torch.promote_types(x.dtype, torch.float32) if x.requires_grad else x.dtype
            reduce = settings.reduce_dtype if x.requires_grad and x.is_floating_point() else None
            kind = Kind(wide if cast else x.dtype, cast or x.dtype, reduce or wide, x.requires_grad, x in shares)
            plan[unit][kind].append(Member(names[x], x, slots[x], tuple(x.shape), shares.get(x)))
    return plan


def _describe(model: nn.Module, plan: Plan, units: dict[nn.Module, bool]) -> dict[str, str]:
    described = {name: f"a buffer of {tuple(x.shape)}, {x.dtype}" for name, x in model.named_buffers()}
    for number, (unit, buckets) in enumerate(plan.items()):
        for kind, own in buckets.items():
            for member in own:
                state = "trainable" if kind.trainable else "frozen"
                where = f"unit {number}{'' if units[unit] else ', which is kept'}"
                meta = ", meta" * member.parameter.is_meta
                described[member.name] = f"{member.shape}, {kind.master}{meta}, {state}, in {where}"
    return described


def _require_same_model(axes: Axes, tensors: dict[str, str]) -> None:
    """Raise on all ranks, unless the replicas of each part of the model describe its tensors alike."""
    world, dp = axes.world, axes.dp
    problem = ""
    if len(set(dp.all_gather_json(hashlib.sha256(repr(tensors).encode()).hexdigest()))) > 1:
        firsts = dp.broadcast_json(tensors)
        if name := next((name for name in (*tensors, *firsts) if tensors.get(name) != firsts.get(name)), None):
            problem = f"{name} is {tensors.get(name, 'missing')}; on the first it is {firsts.get(name, 'missing')}"
        elif list(tensors) != list(firsts):
            problem = "the parameters stand in another order than on the first"
    if problems := {rank: text for rank, text in enumerate(world.all_gather_json(problem)) if text}:
        raise MismatchError(f"shard: the models differ: on rank {min(problems)}, {problems[min(problems)]}", problems)


def _members_in(kinds: dict[Kind, list[Member]]) -> list[Member]:
    return [member for own in kinds.values() for member in own]


def _hook(engine: Engine, units: dict[nn.Module, Unit]) -> None:
    model = engine.model
    after = torch.compiler.disable(engine.after)
    model.register_forward_pre_hook(torch.compiler.disable(engine.before_root), prepend=True, with_kwargs=True)
    model.register_forward_hook(after, always_call=True)
    for module, unit in list(units.items())[1:]:
        module.register_forward_pre_hook(torch.compiler.disable(functools.partial(engine.before, unit)), prepend=True)
        module.register_forward_hook(after, always_call=True)
    # `generate`, and a caller of `model.lm_head`, go round the root's own hooks.
    before = functools.partial(engine.before, units[model])
    for module in members(model, units)[:-1]:
        if next(module.parameters(), None) is not None:
            module.register_forward_pre_hook(functools.partial(_unless_compiling, before), prepend=True)
            module.register_forward_hook(functools.partial(_unless_compiling, engine.after), always_call=True)


def _unless_compiling(hook: Any, *args: Any) -> Any:
    return None if torch.compiler.is_compiling() else hook(*args)

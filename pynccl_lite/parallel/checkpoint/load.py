"""Loading: every rank verifies what it needs, all agree, and only then is anything written."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import ArgumentError, CheckpointError
from .files import Reader, locked
from .holdings import Holdings
from .schema import Stored, without_pairs

# How an optimizer computes, which is for the machine that loads it to say.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
_MOST_SHOWN = 6


def load_checkpoint(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Load into a model on any mesh, or into a plain one, and return the checkpoint's `extra`. Every rank calls it.

    If a file is damaged or does not fit, all ranks raise, and neither model nor optimizer has changed.
    """
    own = Holdings(model, "load_checkpoint")

    def verify() -> tuple[Reader, dict[Tensor, Callable[[Tensor], Tensor]], dict[str, Any] | None]:
        own.survey(path, optimizer)
        with locked(own.folder, writing=False):  # what is open then outlives a later save
            reader = Reader(own.folder)
            reader.require_files(list(reader.manifest.files)[own.rank :: own.world_size])
            names = _saved_names(own, reader)
            copies = {x: reader.part(reader.manifest.tensors[name], own.place_of(x)) for x, name in names.items()}
            return reader, copies, _optimizer_state(optimizer, own, reader, names) if optimizer else None

    reader, copies, state = own.together(verify)
    if len(set(map(str, own.everyones(sorted(reader.manifest.files)[:1])))) > 1:
        raise CheckpointError("load_checkpoint: the ranks have read different checkpoints")

    def write() -> None:
        if own.engine:
            own.engine.weights.invalidate(frozen_too=True)
        if optimizer and state:
            _load_state(optimizer, state, own)
        with torch.no_grad():
            for x, copy_into in copies.items():
                copy_into(x)

    own.together(write)  # also so that no rank saves over files that another is reading
    return without_pairs(reader.manifest.extra)


def _load_state(optimizer: Optimizer, state: dict[str, Any], own: Holdings) -> None:
    """Only the optimizer knows which entries it needs, and it looks after it has taken them."""
    before = optimizer.state, optimizer.param_groups
    try:
        optimizer.load_state_dict(state)
    except (KeyError, TypeError, ValueError) as error:
        optimizer.state, optimizer.param_groups = before
        name = type(optimizer).__name__
        raise CheckpointError(f"{name} cannot use its state in {own.folder}: {error!r}") from None


def _saved_names(own: Holdings, reader: Reader) -> dict[Tensor, str]:
    tensors, aliases = reader.manifest.tensors, reader.manifest.aliases
    found, problems = {}, []
    for x, names in own.names.items():
        saved = sorted({aliases.get(name, name) for name in names} & tensors.keys())
        if not saved:
            problems.append(f"{names[0]} is not in it")
        elif len(saved) > 1:
            problems.append(f"{' and '.join(saved)} are tied in the model, and not in it")
        elif problem := _misfit(tensors[saved[0]], own.place_of(x).shape, x.dtype):
            problems.append(f"{names[0]} {problem}")
        else:
            found[x] = saved[0]
    known = {aliases.get(name, name) for names in own.names.values() for name in names}
    problems += [f"{name} is not in the model" for name in tensors if name not in known]
    if problems:
        more = [f"and {len(problems) - _MOST_SHOWN} more"] * (len(problems) > _MOST_SHOWN)
        raise ArgumentError(f"{own.folder} does not fit the model: {'; '.join(problems[:_MOST_SHOWN] + more)}")
    return found


def _misfit(stored: Stored, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    castable = dtype == stored.torch_dtype or (dtype.is_floating_point and stored.torch_dtype.is_floating_point)
    if tuple(stored.shape) == shape and castable:
        return ""
    return f"is {shape} of {dtype}, and in it {tuple(stored.shape)} of {stored.torch_dtype}"


def _optimizer_state(optimizer: Optimizer, own: Holdings, reader: Reader, names: dict[Tensor, str]) -> dict[str, Any]:
    """For `load_state_dict`, which numbers the parameters."""
    if (saved := reader.manifest.optimizer) is None:
        raise ArgumentError(f"{own.folder} was saved without an optimizer; load it without one")
    if saved.kind != type(optimizer).__name__:
        raise ArgumentError(
            f"{own.folder} has the state of {saved.kind}, and the optimizer is {type(optimizer).__name__}"
        )
    groups = optimizer.param_groups
    if [{names[x] for x in group["params"]} for group in groups] != [set(group.parameters) for group in saved.groups]:
        counts = [len(group["params"]) for group in groups], [len(group.parameters) for group in saved.groups]
        raise ArgumentError(f"the optimizer has groups of {counts[0]} parameters, and {own.folder} others: {counts[1]}")
    result: dict[str, Any] = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}
    for group, numbered, saved_group in zip(groups, result["param_groups"], saved.groups, strict=True):
        for key, value in saved_group.options.items():
            if key not in (*_IMPLEMENTATION, "params"):
                numbered[key] = _like(group.get(key), without_pairs(value))
        for x, number in zip(group["params"], numbered["params"], strict=True):
            if state := saved.state.get(names[x]):
                values = {key: without_pairs(value) for key, value in state.plain.items()}
                values |= {key: reader.whole(stored) for key, stored in state.whole.items()}
                for key, stored in state.elementwise.items():
                    target = torch.empty(x.shape, dtype=stored.torch_dtype, device=x.device)
                    values[key] = reader.part(stored, own.place_of(x))(target)
                result["state"][number] = values
    return result


def _like(present: object, value: Any) -> object:
    """JSON has neither tuples nor tensors."""
    if isinstance(present, tuple) and isinstance(value, list) and len(present) == len(value):
        return tuple(map(_like, present, value))
    return torch.full_like(present, value) if isinstance(present, Tensor) else value

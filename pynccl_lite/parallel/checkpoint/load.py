"""`load_checkpoint`: every rank verifies what it needs, all agree, and only then is anything written."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import ArgumentError, CheckpointError
from .files import CheckpointReader, locked
from .local_state import CheckpointGroup, LocalState
from .schema import ParameterState, StoredTensor, without_pairs

# These options say how an optimizer computes, which is for the machine that loads it to decide.
_IMPLEMENTATION_OPTIONS = ("fused", "foreach", "capturable", "differentiable")
_MAX_SHOWN = 6


class _VerifiedLoad(NamedTuple):
    """All that a rank will write into its model and optimizer."""

    reader: CheckpointReader
    copy_functions: dict[Tensor, Callable[[Tensor], Tensor]]  # by parameter or buffer
    optimizer_state: dict[str, Any] | None  # for `load_state_dict`


def load_checkpoint(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Load a checkpoint in place, whatever world size, stage and mesh it was saved at. Every rank calls it.

    An error is raised on all ranks. If a file is damaged or does not fit, neither model nor optimizer has changed.

    Args:
        path: The folder that `save_checkpoint` wrote.
        model: A model that is sharded, tensor-parallel, both or neither, with the saved names and full shapes.
        optimizer: An optimizer of the saved class and with the saved groups, or None to load the model alone.

    Returns:
        The `extra` that was saved.

    Raises:
        CheckpointError: A file is missing, cut or altered, or the ranks have read different checkpoints.
        ArgumentError: The model or the optimizer does not fit the checkpoint, or the mesh has pipeline stages.
    """
    group = CheckpointGroup(model, "load_checkpoint")
    verified = group.run_on_all(lambda: _verify(group, path, model, optimizer))
    manifest = verified.reader.manifest
    first_files = group.all_gather(sorted(manifest.files)[:1])  # each save gives its files a new random token
    if any(each != first_files[0] for each in first_files):
        raise CheckpointError("load_checkpoint: the ranks have read different checkpoints")
    # The ranks wait for each other here too, so that none saves over files that another is still reading.
    group.run_on_all(lambda: _write(group, verified, optimizer))
    return without_pairs(manifest.extra)


def _verify(group: CheckpointGroup, path: object, model: nn.Module, optimizer: Optimizer | None) -> _VerifiedLoad:
    local = LocalState(group, path, model, optimizer)
    with locked(local.folder, writing=False):
        reader = CheckpointReader(local.folder)
        # Between them the ranks open every file, even one that none of them needs.
        reader.open_files(list(reader.manifest.files)[group.rank :: group.world_size])
        saved_names = _match_names(local, reader)
        copy_functions = {
            x: reader.verify_shard(reader.manifest.tensors[name], local.shard_spec(x))
            for x, name in saved_names.items()
        }
        optimizer_state = _read_optimizer_state(optimizer, local, reader, saved_names) if optimizer else None
    return _VerifiedLoad(reader, copy_functions, optimizer_state)


def _write(group: CheckpointGroup, verified: _VerifiedLoad, optimizer: Optimizer | None) -> None:
    if group.engine:
        group.engine.unsharder.invalidate(frozen_too=True)
    if optimizer and verified.optimizer_state:
        _load_optimizer_state(optimizer, verified.optimizer_state, verified.reader.folder)
    with torch.no_grad():
        for x, copy_into in verified.copy_functions.items():
            copy_into(x)


def _load_optimizer_state(optimizer: Optimizer, state: dict[str, Any], folder: Path) -> None:
    """Only the optimizer knows which entries it needs. It looks only after it has taken them, so that is undone."""
    old_state, old_groups = optimizer.state, optimizer.param_groups
    try:
        optimizer.load_state_dict(state)
    except (KeyError, TypeError, ValueError) as error:
        optimizer.state, optimizer.param_groups = old_state, old_groups
        raise CheckpointError(f"{type(optimizer).__name__} cannot use its state in {folder}: {error!r}") from None


def _match_names(local: LocalState, reader: CheckpointReader) -> dict[Tensor, str]:
    """The name under which each of the model's tensors is stored. Raise unless the two sets of tensors fit."""
    tensors, aliases = reader.manifest.tensors, reader.manifest.aliases
    saved_names = {}
    problems = []
    for x, names in local.names.items():
        matches = sorted({aliases.get(name, name) for name in names} & tensors.keys())
        shape = local.shard_spec(x).full_shape
        if not matches:
            problems.append(f"{names[0]} is not in it")
        elif len(matches) > 1:
            problems.append(f"{' and '.join(matches)} are tied in the model, and not in it")
        elif _fits(tensors[matches[0]], shape, x.dtype):
            saved_names[x] = matches[0]
        else:
            stored = tensors[matches[0]]
            problems.append(
                f"{names[0]} is {shape} of {x.dtype}, and in it {tuple(stored.shape)} of {stored.torch_dtype}"
            )
    in_model = {aliases.get(name, name) for names in local.names.values() for name in names}
    problems += [f"{name} is not in the model" for name in tensors if name not in in_model]
    if problems:
        shown = problems[:_MAX_SHOWN]
        if len(problems) > _MAX_SHOWN:
            shown.append(f"and {len(problems) - _MAX_SHOWN} more")
        raise ArgumentError(f"{local.folder} does not fit the model: {'; '.join(shown)}")
    return saved_names


def _fits(stored: StoredTensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    castable = dtype == stored.torch_dtype or (dtype.is_floating_point and stored.torch_dtype.is_floating_point)
    return castable and tuple(stored.shape) == shape


def _read_optimizer_state(
    optimizer: Optimizer, local: LocalState, reader: CheckpointReader, saved_names: dict[Tensor, str]
) -> dict[str, Any]:
    """This rank's part of the saved state, in the form of `optimizer.state_dict()`, which numbers the parameters."""
    saved = reader.manifest.optimizer
    if saved is None:
        raise ArgumentError(f"{local.folder} was saved without an optimizer; load it without one")
    if saved.kind != type(optimizer).__name__:
        raise ArgumentError(
            f"{local.folder} has the state of {saved.kind}, and the optimizer is {type(optimizer).__name__}"
        )
    groups = optimizer.param_groups
    names_by_group = [{saved_names[x] for x in group["params"]} for group in groups]
    if names_by_group != [set(group.parameters) for group in saved.groups]:
        sizes = [len(group["params"]) for group in groups]
        saved_sizes = [len(group.parameters) for group in saved.groups]
        raise ArgumentError(f"the optimizer has groups of {sizes} parameters, and {local.folder} others: {saved_sizes}")

    numbered_groups = optimizer.state_dict()["param_groups"]
    states = {}
    for group, numbered_group, saved_group in zip(groups, numbered_groups, saved.groups, strict=True):
        for key, value in saved_group.options.items():
            if key not in (*_IMPLEMENTATION_OPTIONS, "params"):
                numbered_group[key] = _with_type_of(group.get(key), without_pairs(value))
        for x, number in zip(group["params"], numbered_group["params"], strict=True):
            state = saved.state.get(saved_names[x])
            if state:
                states[number] = _read_parameter_state(state, x, local, reader)
    return {"state": states, "param_groups": numbered_groups}


def _read_parameter_state(
    state: ParameterState, parameter: Tensor, local: LocalState, reader: CheckpointReader
) -> dict[str, Any]:
    values = {key: without_pairs(value) for key, value in state.plain.items()}
    values |= {key: reader.read_full(stored) for key, stored in state.whole.items()}
    for key, stored in state.elementwise.items():
        target = torch.empty(parameter.shape, dtype=stored.torch_dtype, device=parameter.device)
        copy_into = reader.verify_shard(stored, local.shard_spec(parameter))
        values[key] = copy_into(target)
    return values


def _with_type_of(current: object, saved: Any) -> object:
    """JSON has neither tuples nor tensors, so a saved option becomes one where the optimizer has one now."""
    if isinstance(current, tuple) and isinstance(saved, list) and len(current) == len(saved):
        return tuple(map(_with_type_of, current, saved))
    return torch.full_like(current, saved) if isinstance(current, Tensor) else saved

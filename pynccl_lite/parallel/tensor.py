"""Splitting a model's layers among the ranks."""

import warnings
from typing import TypeVar

from torch import Tensor, nn

from ..comm import Communicator, Mesh
from ..errors import ArgumentError
from . import layers
from .plans import Plan, plan_for, styles_by_path
from .shares import Share, shares_of
from .styles import Change, Style
from .weights import broadcast_weights

Model = TypeVar("Model", bound=nn.Module)


def tensor_parallel(model: Model, mesh: Mesh | Communicator, plan: Plan | None = None, *, sync: bool = True) -> Model:
    """Keep this rank's share of the modules that the plan names, in place. With no plan, `plan_for` gives one.

    The model then takes and returns what it did, given the same input on all ranks of `mesh["tp"]`. With `sync`, those
    ranks first take the weights of the first of them. If anything is refused, nothing has changed.
    """
    comm = mesh["tp"] if isinstance(mesh, Mesh) else mesh
    try:
        if not (isinstance(model, nn.Module) and isinstance(comm, Communicator)):
            got = f"a {type(model).__name__} and a {type(mesh).__name__}"
            raise ArgumentError(f"got {got}, expected a torch module and a Mesh or Communicator")
        styles = styles_by_path(model, plan_for(model) if plan is None else plan)
        changes = {path: _change(model, path, style, comm) for path, style in styles.items()}
        shares = _shares_by_parameter(model, changes)
    except ArgumentError as error:
        raise ArgumentError(f"tensor_parallel: {error}") from None
    if sync and comm.world_size > 1:
        broadcast_weights(_whole_tensors(model), comm)
    for parameter, share in shares.items():  # the same objects, so that ties hold
        parameter.grad, parameter.data = None, share.of(parameter.data)
    for path, change in changes.items():
        _apply(model, path, change, styles[path], comm)
    for warning in {change.warning for change in changes.values()} - {""}:
        warnings.warn(f"tensor_parallel: {warning}", RuntimeWarning, stacklevel=2)
    return model


def _whole_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those that have values, and that no earlier call has split."""
    split = shares_of(model)
    tensors = model.state_dict(keep_vars=True).items()
    return {name: x for name, x in tensors if isinstance(x, Tensor) and not x.is_meta and name not in split}


def _parent(model: nn.Module, path: str) -> nn.Module | None:
    return model.get_submodule(path.rpartition(".")[0]) if path else None


def _change(model: nn.Module, path: str, style: Style, comm: Communicator) -> Change:
    module, parent = model.get_submodule(path), _parent(model, path)
    try:
        if isinstance(module, layers.Split):
            raise ArgumentError("is split already")
        if "forward" in vars(module):
            raise ArgumentError("has had its forward replaced, which would bypass ours; do that after the split")
        if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
            raise ArgumentError(f"is in a {type(parent).__name__}, which uses its weights without calling it")
        change = style.change(module, parent, comm.rank, comm.world_size)
        if missing := change.shares.keys() - dict(module.named_parameters(recurse=False)).keys():
            raise ArgumentError(f"computes its {min(missing)}, expected a plain parameter")
    except ArgumentError as error:
        raise ArgumentError(f"{path or 'the model'} {error}") from None
    return change


def _shares_by_parameter(model: nn.Module, changes: dict[str, Change]) -> dict[nn.Parameter, Share]:
    first: dict[nn.Parameter, tuple[str, Share | None]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, own = name.rpartition(".")
        share = changes[path].shares.get(own) if path in changes else None
        other, its_share = first.setdefault(parameter, (name, share))
        if share != its_share:
            raise ArgumentError(
                f"{name} is tied to {other}, expected the plan to split both alike or neither. "
                "For a head tied to an embedding, that is 'colwise_gather_output' and 'embedding'."
            )
    return {parameter: share for parameter, (_, share) in first.items() if share}


def _apply(model: nn.Module, path: str, change: Change, style: Style, comm: Communicator) -> None:
    module = model.get_submodule(path)
    if not isinstance(module, layers.Split):  # it may stand in the model twice
        change.mixin.mix_into(module)
    vars(module).update(change.attributes, tp_comm=comm, tp_shares=change.shares, tp_style=style)
    for name, value in change.of_parent.items():
        setattr(_parent(model, path), name, value)

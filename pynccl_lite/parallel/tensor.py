"""Splitting a model's layers among the ranks."""

import hashlib
import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..comm import Communicator, Mesh, agreement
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
    ranks first compare plans and take the first one's weights. If anything is refused, nothing has changed.
    """
    comm = mesh["tp"] if isinstance(mesh, Mesh) else mesh
    if not (isinstance(model, nn.Module) and isinstance(comm, Communicator)):
        got = f"a {type(model).__name__} and a {type(mesh).__name__}"
        raise ArgumentError(f"tensor_parallel: got {got}, expected a torch module and a Mesh or Communicator")
    sync = sync and comm.world_size > 1
    with agreement.local_checks(comm if sync else None, "tensor_parallel"):
        styles, changes, shares = changes_of(model, plan, comm.rank, comm.world_size)
    if sync:
        _take_the_first_ranks_weights(model, styles, comm)
    for parameter, share in shares.items():
        _keep_only(share, parameter)
    for path, change in changes.items():
        _apply(model, path, change, styles[path], comm)
    for warning in {*(change.warning for change in changes.values()), _warning_of_unset_buffers(model)} - {""}:
        warnings.warn(f"tensor_parallel: {warning}", RuntimeWarning, stacklevel=2)
    return model


def changes_of(
    model: nn.Module, plan: Plan | None, rank: int, ranks: int
) -> tuple[dict[str, Style], dict[str, Change], dict[nn.Parameter, Share]]:
    """What a split would do, if it can be done."""
    styles = styles_by_path(model, plan_for(model) if plan is None else plan)
    changes = {path: _change(model, path, style, rank, ranks) for path, style in styles.items()}
    return styles, changes, _shares_by_parameter(model, changes)


def _take_the_first_ranks_weights(model: nn.Module, styles: dict[str, Style], comm: Communicator) -> None:
    """Those that have values, and that no earlier call has split."""
    tensors = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    digest = hashlib.sha256(repr(sorted(styles.items())).encode()).hexdigest()[:16]
    on_meta = sum(x.is_meta for x in tensors.values())
    agreement.require_same(comm, "tensor_parallel", f"the plan {digest} and {on_meta} meta tensors")
    split = shares_of(model)
    broadcast_weights({name: x for name, x in tensors.items() if not (x.is_meta or x in split)}, comm)


def _keep_only(share: Share, parameter: nn.Parameter) -> None:
    """In the same object, so that ties hold."""
    with torch.inference_mode(parameter.is_inference()):
        own, parameter.grad = share.of(parameter.data), None
        # While an earlier output lives, autograd remembers the old shape. Only a change of dtype makes it forget.
        parameter.data = own.new_empty(0, dtype=torch.float32 if own.dtype == torch.float64 else torch.float64)
        parameter.data = own


def _warning_of_unset_buffers(model: nn.Module) -> str:
    if unset := {x: name for name, x in model.named_buffers() if x.is_meta}:
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        if names := ", ".join([name for x, name in unset.items() if id(x) not in saved][:4]):
            return f"no state_dict holds {names}, so after to_empty no load or sync will fill it: compute it anew"
    return ""


def _parent(model: nn.Module, path: str) -> nn.Module | None:
    return model.get_submodule(path.rpartition(".")[0]) if path else None


def _change(model: nn.Module, path: str, style: Style, rank: int, ranks: int) -> Change:
    module, parent = model.get_submodule(path), _parent(model, path)
    try:
        if isinstance(module, layers.Split):
            raise ArgumentError("is split already")
        if "forward" in vars(module):
            raise ArgumentError("has had its forward replaced, which would bypass ours; do that after the split")
        if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
            raise ArgumentError(f"is in a {type(parent).__name__}, which uses its weights without calling it")
        change = style.change(module, parent, rank, ranks)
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

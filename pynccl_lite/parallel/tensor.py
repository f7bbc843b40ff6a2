"""`tensor_parallel`: splitting a model's layers among the ranks."""

import hashlib
import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..comm import Communicator, Mesh, agreement
from ..errors import ArgumentError
from . import layers
from .plans import TPPlan, parent_path, plan_for, styles_by_path
from .styles import ModuleChange, Style
from .tp_shard import TPShard, split_modules, tp_shards_of
from .weights import broadcast_weights

Model = TypeVar("Model", bound=nn.Module)

_MAX_BUFFERS_SHOWN = 4


def tensor_parallel(model: Model, mesh: Mesh | Communicator, plan: TPPlan | None = None, *, sync: bool = True) -> Model:
    """Split the modules that a plan names among the ranks, in place. Every rank calls it.

    The model then takes and returns what it did before, given the same input on all tensor-parallel ranks.
    Key-value heads that are fewer than the ranks are replicated.

    Args:
        model: The model, on any device, the meta device included.
        mesh: A mesh, whose "tp" axis is used, or the communicator of the tensor-parallel ranks.
        plan: A style, or a style's name, for each pattern of module names. By default `plan_for(model)`.
        sync: Whether the ranks first compare their plans, and take the first rank's weights.

    Returns:
        The model itself.

    Raises:
        ArgumentError: The plan does not fit the model. Nothing has changed.
        MismatchError: With `sync`, the ranks' plans or models differ, or another rank's plan was refused.
    """
    comm = mesh["tp"] if isinstance(mesh, Mesh) else mesh
    if not (isinstance(model, nn.Module) and isinstance(comm, Communicator)):
        got = f"a {type(model).__name__} and a {type(mesh).__name__}"
        raise ArgumentError(f"tensor_parallel: got {got}, expected a torch module and a Mesh or Communicator")
    sync = sync and comm.world_size > 1
    with agreement.local_checks(comm if sync else None, "tensor_parallel"):
        styles, changes, shards = resolve_plan(model, plan, comm.rank, comm.world_size)
    if sync:
        _sync_with_first_rank(model, styles, comm)

    for parameter, shard in shards.items():
        _shrink_to_shard(parameter, shard)
    for path, change in changes.items():
        _apply_change(model, path, change, styles[path], comm)

    messages = {change.warning for change in changes.values()}
    messages.add(_unset_buffers_warning(model))
    for message in messages - {""}:
        warnings.warn(f"tensor_parallel: {message}", RuntimeWarning, stacklevel=2)
    return model


def resolve_plan(
    model: nn.Module, plan: TPPlan | None, rank: int, world_size: int
) -> tuple[dict[str, Style], dict[str, ModuleChange], dict[nn.Parameter, TPShard]]:
    """Work out what `tensor_parallel` would do on one rank, and change nothing.

    Returns:
        The styles and the changes by module path, and the shards by parameter.

    Raises:
        ArgumentError: The plan does not fit the model.
    """
    styles = styles_by_path(model, plan_for(model) if plan is None else plan)
    changes = {path: _checked_change(model, path, style, rank, world_size) for path, style in styles.items()}
    return styles, changes, _shards_by_parameter(model, changes)


def _sync_with_first_rank(model: nn.Module, styles: dict[str, Style], comm: Communicator) -> None:
    """Compare the plans. Then broadcast the tensors that have values, and that no earlier call has split."""
    tensors = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    digest = hashlib.sha256(repr(sorted(styles.items())).encode()).hexdigest()[:16]
    meta_count = sum(x.is_meta for x in tensors.values())
    agreement.require_same(comm, "tensor_parallel", f"the plan {digest} and {meta_count} meta tensors")
    already_split = tp_shards_of(model)
    broadcast_weights({name: x for name, x in tensors.items() if not (x.is_meta or x in already_split)}, comm)


def _shrink_to_shard(parameter: nn.Parameter, shard: TPShard) -> None:
    """The parameter stays the same object, so that tied weights stay tied."""
    with torch.inference_mode(parameter.is_inference()):
        local = shard.copy_from(parameter.data)
        parameter.grad = None
        # While an earlier output lives, autograd remembers the old shape. Only a change of dtype makes it forget.
        other_dtype = torch.float32 if local.dtype == torch.float64 else torch.float64
        parameter.data = local.new_empty(0, dtype=other_dtype)
        parameter.data = local


def _unset_buffers_warning(model: nn.Module) -> str:
    """A warning about meta buffers that are not persistent, or "" if there are none."""
    on_meta = {x: name for name, x in model.named_buffers() if x.is_meta}
    if not on_meta:
        return ""
    persistent_ids = set(map(id, model.state_dict(keep_vars=True).values()))
    unset = [name for x, name in on_meta.items() if id(x) not in persistent_ids]
    if not unset:
        return ""
    names = ", ".join(unset[:_MAX_BUFFERS_SHOWN])
    return f"no state_dict holds {names}, so after to_empty no load or sync will fill it: compute it anew"


def _parent(model: nn.Module, path: str) -> nn.Module | None:
    return model.get_submodule(parent_path(path)) if path else None


def _checked_change(model: nn.Module, path: str, style: Style, rank: int, world_size: int) -> ModuleChange:
    module, parent = model.get_submodule(path), _parent(model, path)
    try:
        if isinstance(module, layers.TPMixin):
            raise ArgumentError("is split already")
        if "forward" in vars(module):
            raise ArgumentError("has had its forward replaced, which would bypass ours; do that after the split")
        if isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer):
            raise ArgumentError(f"is in a {type(parent).__name__}, which uses its weights without calling it")
        change = style.change(module, parent, rank, world_size)
        computed = change.shards.keys() - dict(module.named_parameters(recurse=False)).keys()
        if computed:
            raise ArgumentError(f"computes its {min(computed)}, expected a plain parameter")
    except ArgumentError as error:
        raise ArgumentError(f"{path or 'the model'} {error}") from None
    return change


def _shards_by_parameter(model: nn.Module, changes: dict[str, ModuleChange]) -> dict[nn.Parameter, TPShard]:
    """Raise unless a tied parameter gets the same shard under each of its names."""
    first_seen: dict[nn.Parameter, tuple[str, TPShard | None]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        shard = changes[path].shards.get(attribute) if path in changes else None
        first_name, first_shard = first_seen.setdefault(parameter, (name, shard))
        if shard != first_shard:
            raise ArgumentError(
                f"{name} is tied to {first_name}, expected the plan to split both alike or neither. "
                "For a head tied to an embedding, that is 'colwise_gather_output' and 'embedding'."
            )
    return {parameter: shard for parameter, (_, shard) in first_seen.items() if shard}


def _apply_change(model: nn.Module, path: str, change: ModuleChange, style: Style, comm: Communicator) -> None:
    module = model.get_submodule(path)
    if not isinstance(module, layers.TPMixin):  # one module may have two paths
        change.mixin.mix_into(module)
    vars(module).update(change.attributes, tp_comm=comm, tp_shards=change.shards, tp_style=style, tp_path=path)
    split_modules[id(module)] = module
    for name, value in change.parent_attributes.items():
        setattr(_parent(model, path), name, value)

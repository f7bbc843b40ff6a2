"""The tensors of a module or a mapping: their names, whether they can be sent, and which of them are shards."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ..sharding.layout import ShardSpec
from ..sharding.registry import engines, shard_specs_of
from ..tp_shard import split_models

_COMPILED = "_orig_mod."  # what torch.compile puts in a module's names


def by_plain_name(weights: object) -> dict[str, Any]:
    """The items of a mapping, under the names that they have without `torch.compile`."""
    if not (isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights)):
        raise ArgumentError(f"got a {type(weights).__name__}, expected a module or a mapping of names to tensors")
    return {name.replace(_COMPILED, ""): x for name, x in weights.items()}


def require_writable(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Raise if a module's state has a value that it computed for the occasion."""
    writable_ids = set(map(id, (*model.parameters(), *model.buffers())))
    for name, x in state.items():
        if id(x) not in writable_ids:
            raise ArgumentError(f"{name} is no parameter or buffer, so it cannot be written in place; pass a mapping")


def checked_identity(name: str, x: Any, receiving: bool) -> object:
    """Raise unless x can be synced. Return a key that is equal only for tied tensors, or None for an empty tensor."""
    if type(x) not in (Tensor, nn.Parameter) and (
        not isinstance(x, Tensor) or nn.parameter.is_lazy(x) or type(x.data) is not Tensor
    ):
        raise ArgumentError(f"{name} is a {type(x).__name__}, expected a plain torch tensor")
    if x.layout is not torch.strided or x.is_quantized or x.is_nested:
        raise ArgumentError(f"{name} is sparse, nested or quantized, expected a dense tensor")
    if x.is_conj() or x.is_neg():
        raise ArgumentError(f"{name} is a lazy conjugate or negation; use .resolve_conj().resolve_neg()")
    address, shape, strides = x.data_ptr(), x.shape, x.stride()
    if 0 in shape:
        return None
    if address == x.storage_offset() * x.itemsize or not address:  # the storage's own address is null
        raise ArgumentError(f"{name} has no memory: it is on the meta device, or its storage was freed")
    if receiving and 0 in strides and any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
        raise ArgumentError(f"{name} is expanded, with several elements in one place, and cannot be written")
    return _identity(x)


def _identity(x: Tensor) -> object:
    return x.data_ptr(), x.dtype, x.shape, x.stride()


def owners_of(tensors: Mapping[str, Tensor]) -> dict[nn.Module, dict[str, ShardSpec]]:
    """The sharded or split models whose parameters are in a mapping, each with its shards by the mapping's names.

    `state_dict()` and `detach()` make new tensor objects, so a shard is known by its memory. An empty one has none,
    and is known by its name.
    """
    owners = {}
    for model in _live_models():
        specs = shard_specs_of(model)
        by_memory = {_identity(x): spec for x, spec in specs.items() if x.numel()}
        empty = {name: specs[x] for name, x in _parameters(model).items() if x in specs and not x.numel()}
        shards = {}
        for name, x in tensors.items():
            spec = specs.get(x) or (by_memory.get(_identity(x)) if x.numel() else empty.get(name))
            if spec:
                shards[name] = spec
        if shards:
            owners[model] = shards
    return owners


def lookalike_shards(tensors: Mapping[str, Tensor]) -> dict[str, ShardSpec]:
    """The shards that a mapping probably has copies of: all its names and shapes are those of one model's state."""
    for model in _live_models():
        state = _parameters(model) | by_plain_name(dict(model.named_buffers(remove_duplicate=False)))
        if all(name in state and state[name].shape == x.shape for name, x in tensors.items()):
            specs = shard_specs_of(model)
            return {name: specs[state[name]] for name in tensors if state[name] in specs}
    return {}


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return by_plain_name(dict(model.named_parameters(remove_duplicate=False)))


def _live_models() -> Iterator[nn.Module]:
    """The sharded ones come last, since one of them may contain a split one."""
    for reference in split_models.valuerefs():  # a list of its own, which a rank in another thread cannot change
        if (model := reference()) is not None:
            yield model
    yield from [engine.model for engine in engines]

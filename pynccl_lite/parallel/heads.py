"""What an attention module tells of its heads, by the names that models commonly use."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")
_QUERY_HEADS = ("num_heads", "n_heads", "n_head", "nheads", "heads", "num_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")
_GROUP_SIZES = ("num_key_value_groups", "num_queries_per_kv", "q_per_kv", "n_rep")
_LAYER_NAME = r"(w_?|to_|linear_|proj_)?({})(_?proj|_linear)?"
_QUERY_LAYER = re.compile(_LAYER_NAME.format("q|query"), re.IGNORECASE)
_KEY_OR_VALUE_LAYER = re.compile(_LAYER_NAME.format("k|v|keys?|values?"), re.IGNORECASE)
_KEY_AND_VALUE_LAYER = re.compile(_LAYER_NAME.format("kv|key_value"), re.IGNORECASE)


def head_dim(attention: nn.Module | None) -> int | None:
    """The width of one head, if the module keeps it."""
    return _first(attention, _HEAD_SIZES)


def counts(attention: nn.Module | None) -> dict[str, int]:
    """The numbers of heads that the module keeps, by attribute."""
    return _integer_attributes(attention, _QUERY_HEADS + _KEY_HEADS)


def local_group_sizes(attention: nn.Module | None, local_size: Callable[[int], int]) -> dict[str, Any]:
    """The attributes to set on a module that keeps its number of query heads for each key-value head.

    Args:
        attention: The module.
        local_size: From that number in the full model to this rank's.
    """
    own = vars(attention) if attention is not None else {}
    # The full sizes are kept too, because a later call may split another of the module's layers.
    full = own.get("tp_full_group_sizes") or {
        name: own[name] for name in _GROUP_SIZES if isinstance(own.get(name), int)
    }
    local = {name: local_size(size) for name, size in full.items()}
    return {} if local == full else {**local, "tp_full_group_sizes": full}


def qkv_counts(attention: nn.Module | None) -> tuple[int, int, int] | None:
    """The numbers of query, key and value heads, if the module tells them."""
    query_heads, key_heads = _first(attention, _QUERY_HEADS), _first(attention, _KEY_HEADS)
    if key_heads and not query_heads:
        query_heads = key_heads * (_first(attention, _GROUP_SIZES) or 0)
    return (query_heads, key_heads, key_heads) if query_heads and key_heads else None


def has_key_value_name(layer: nn.Module, attention: nn.Module | None) -> bool:
    """Whether a layer's name, such as `k_proj` or `wv`, says that it projects keys, values or both."""
    return layer in _layers_named(attention, _KEY_OR_VALUE_LAYER) or has_fused_name(layer, attention)


def has_fused_name(layer: nn.Module, attention: nn.Module | None) -> bool:
    """Whether a layer's name, such as `kv_proj`, says that it projects both keys and values."""
    return layer in _layers_named(attention, _KEY_AND_VALUE_LAYER)


def is_only_projection(layer: nn.Module, attention: nn.Module | None) -> bool:
    """Whether a layer projects the queries of a module that takes its keys and values from another, as in Gemma 3n."""
    if attention is None or layer not in _layers_named(attention, _QUERY_LAYER):
        return False
    projections = [child for child in attention.children() if any(x.ndim > 1 for x in child.parameters())]
    return len(projections) <= 2  # that of the queries, and that of the output


def _layers_named(module: nn.Module | None, pattern: re.Pattern[str]) -> list[nn.Module]:
    return [] if module is None else [layer for name, layer in module.named_children() if pattern.fullmatch(name)]


def _integer_attributes(module: nn.Module | None, names: Sequence[str]) -> dict[str, int]:
    values = {name: getattr(module, name, None) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, int)}


def _first(module: nn.Module | None, names: Sequence[str]) -> int | None:
    return next(iter(_integer_attributes(module, names).values()), None)

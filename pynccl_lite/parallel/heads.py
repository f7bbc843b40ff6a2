"""What an attention module tells of its heads, by the names that models commonly use."""

import re
from collections.abc import Sequence

from torch import nn

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")
_QUERY_HEADS = ("num_heads", "n_heads", "n_head", "nheads", "heads", "num_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")
_GROUP_SIZES = ("num_key_value_groups", "num_queries_per_kv", "q_per_kv", "n_rep")
_KEY_VALUE_LAYER = re.compile(r"(w_?|to_|linear_|proj_)?(k|v|kv|keys?|values?|key_value)(_?proj|_linear)?", re.I)


def head_dim(attention: nn.Module | None) -> int | None:
    """The width of one head, if the module keeps it."""
    return _first(attention, _HEAD_SIZES)


def counts(attention: nn.Module | None) -> dict[str, int]:
    """The numbers of heads that the module keeps, by attribute."""
    return _integer_attributes(attention, _QUERY_HEADS + _KEY_HEADS)


def group_sizes(attention: nn.Module | None) -> dict[str, int]:
    """The number of query heads for each key-value head, by the attributes in which the module keeps it."""
    return {
        name: size for name, size in _integer_attributes(attention, _GROUP_SIZES).items() if name in vars(attention)
    }


def qkv_counts(attention: nn.Module | None) -> tuple[int, int, int] | None:
    """The numbers of query, key and value heads, if the module tells them."""
    query_heads, key_heads = _first(attention, _QUERY_HEADS), _first(attention, _KEY_HEADS)
    if key_heads and not query_heads:
        query_heads = key_heads * (_first(attention, _GROUP_SIZES) or 0)
    return (query_heads, key_heads, key_heads) if query_heads and key_heads else None


def key_value_layers(attention: nn.Module | None) -> list[nn.Module]:
    """The module's layers whose names say that they project keys, values or both, such as `k_proj` and `wv`."""
    children = attention.named_children() if attention is not None else ()
    return [layer for name, layer in children if _KEY_VALUE_LAYER.fullmatch(name)]


def _integer_attributes(module: nn.Module | None, names: Sequence[str]) -> dict[str, int]:
    values = {name: getattr(module, name, None) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, int)}


def _first(module: nn.Module | None, names: Sequence[str]) -> int | None:
    return next(iter(_integer_attributes(module, names).values()), None)

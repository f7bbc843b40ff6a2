"""Finding the tensors in a module's arguments and results, however they are nested."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 8


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Yield the tensors in a value. Unlike a pytree, it also looks into dataclasses and plain objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth and value is not None and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            children: Any = value.values()
        elif isinstance(value, tuple | list | set):
            children = value
        elif hasattr(value, "__dataclass_fields__"):
            children = [getattr(value, name, None) for name in value.__dataclass_fields__]
        elif callable(value):
            return
        else:
            children = getattr(value, "__dict__", {}).values()  # of a torch distribution, for one
        for child in children:
            yield from tensors_in(child, depth - 1)

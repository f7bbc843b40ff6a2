"""The units that a forward pass entered and left, for the backward pass to go through in reverse."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .bucket import Bucket

_DEEPEST = 8
_numbers = itertools.count()


@dataclass(eq=False)
class Unit:
    buckets: list[Bucket]
    reshard: bool
    users: int = 0  # forward and backward passes that are in it now
    next: "Unit | None" = None  # in the last forward pass


@dataclass(eq=False)
class Tape:
    """Autograd runs its nodes in the reverse of the order in which they were made. So when it reaches an output of
    one unit, it is done with all that were entered later, also those that are frozen or whose results went unused.
    """

    number: int = field(default_factory=lambda: next(_numbers))
    events: list[tuple[Unit, bool]] = field(default_factory=list)  # with True for leaving it
    cursor: int = 0  # in a backward pass, the events before this are still to come
    open: list[Unit] = field(default_factory=list)  # in a backward pass, outermost first

    def upcoming(self) -> Unit | None:
        """The next that the backward pass will need."""
        return next((self.events[at][0] for at in reversed(range(self.cursor)) if self.events[at][1]), None)


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """In containers, dataclasses and other objects, such as a distribution."""
    if isinstance(value, Tensor):
        yield value
    elif depth and value is not None and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            parts: Any = value.values()
        elif isinstance(value, tuple | list | set):
            parts = value
        elif hasattr(value, "__dataclass_fields__"):
            parts = [getattr(value, name, None) for name in value.__dataclass_fields__]
        else:
            parts = getattr(value, "__dict__", {}).values() if not callable(value) else ()
        for part in parts:
            yield from tensors_in(part, depth - 1)

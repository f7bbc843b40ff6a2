"""Finding that the ranks of a weight sync differ, and saying how."""

import hashlib
from collections.abc import Mapping, Sequence

from ...errors import MismatchError

_MAX_SHOWN = 8


def digest(value: object) -> str:
    """A short text that is equal only for values with the same `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def summarize(problems: Sequence[str]) -> str:
    """The first few of one rank's problems, or "" if it has none."""
    more = f"; and {len(problems) - _MAX_SHOWN} more" if len(problems) > _MAX_SHOWN else ""
    return "; ".join(problems[:_MAX_SHOWN]) + more


def raise_mismatch(op_name: str, problems: Mapping[int, str]) -> None:
    """Raise a MismatchError that quotes the first few ranks whose problem is not "", if there are any."""
    if ranks := [rank for rank, text in problems.items() if text]:
        lines = "".join(f"\n  on rank {rank}: {problems[rank]}" for rank in ranks[:_MAX_SHOWN])
        raise MismatchError(f"{op_name}: nothing was written, because{lines}", ranks)

"""Checks of the integers that calls take: ranks, sizes and counts."""

import operator
from typing import Any

from ..errors import ArgumentError


def integer(value: Any) -> int:
    """The value as an int, or -1 if it is no integer, so that a check of its range refuses both."""
    try:
        return operator.index(value)
    except TypeError:
        return -1


def checked_rank(name: str, value: object, world_size: int) -> int:
    rank = integer(value)
    if not 0 <= rank < world_size:
        raise ArgumentError(f"{name} is {value!r}, expected a rank from 0 to {world_size - 1}")
    return rank


def checked_rank_and_size(rank: object, world_size: object) -> tuple[int, int]:
    size = integer(world_size)
    if not 0 < size < 2**31:
        raise ArgumentError(f"world_size is {world_size!r}, expected a positive integer")
    return checked_rank("rank", rank, size), size

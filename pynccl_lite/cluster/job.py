"""Which rank this process is, from the variables that its launcher set."""

import os
from typing import NamedTuple

from ..errors import ArgumentError
from .address import LOOPBACK


class Job(NamedTuple):
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    master_addr: str = LOOPBACK
    master_port: int = 0
    launcher: str | None = None
    one_machine: bool = True  # False where it is not known


def detect() -> Job:
    """Read torchrun's variables. With none of them set, the process is alone."""
    if not any(name in os.environ for name in ("RANK", "WORLD_SIZE")):
        return Job()
    world_size = _number("WORLD_SIZE", 1, 2**31 - 1)
    rank = _number("RANK", 0, world_size - 1)
    local_rank = _number("LOCAL_RANK", 0, world_size - 1) if "LOCAL_RANK" in os.environ else rank
    if world_size == 1:
        return Job(launcher="torchrun")
    return Job(
        rank,
        local_rank,
        world_size,
        _text("MASTER_ADDR").strip("[]"),
        _number("MASTER_PORT", 1, 65535),
        "torchrun",
        one_machine=os.environ.get("LOCAL_WORLD_SIZE") == str(world_size),
    )


def _text(name: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    raise ArgumentError(
        f"{name} is not set. A job of several ranks needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT; "
        "to run alone, unset RANK and WORLD_SIZE."
    )


def _number(name: str, lowest: int, highest: int) -> int:
    text = _text(name)
    if not (text.isdecimal() and len(text) <= 10 and lowest <= int(text) <= highest):
        raise ArgumentError(f"{name} is {text!r}, expected an integer from {lowest} to {highest}")
    return int(text)

"""NCCL collectives from pure Python, on CUDA streams and in CUDA graphs."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    ArgumentError,
    ClosedError,
    CollectiveTimeoutError,
    DisabledError,
    Error,
    MismatchError,
    NcclError,
    PeerLostError,
)

if TYPE_CHECKING:
    from . import nccl
    from .comm import Communicator, Graph, Registration, capture, connect, init, spawn, unique_id

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ClosedError",
    "CollectiveTimeoutError",
    "Communicator",
    "DisabledError",
    "Error",
    "Graph",
    "MismatchError",
    "NcclError",
    "PeerLostError",
    "Registration",
    "capture",
    "connect",
    "init",
    "nccl",
    "spawn",
    "unique_id",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that importing the package costs next to nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "nccl":
        return importlib.import_module(".nccl", __name__)
    value = globals()[name] = getattr(importlib.import_module(".comm", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

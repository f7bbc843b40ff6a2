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
    from . import compat, nccl, parallel
    from .comm import Communicator, Graph, Mesh, Registration, capture, connect, init, spawn, unique_id
    from .compat.aphrodite import NCCLLibrary, PyNcclCommunicator
    from .parallel import broadcast_weights, tensor_parallel

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ClosedError",
    "CollectiveTimeoutError",
    "Communicator",
    "DisabledError",
    "Error",
    "Graph",
    "Mesh",
    "MismatchError",
    "NCCLLibrary",
    "NcclError",
    "PeerLostError",
    "PyNcclCommunicator",
    "Registration",
    "broadcast_weights",
    "capture",
    "compat",
    "connect",
    "init",
    "nccl",
    "parallel",
    "spawn",
    "tensor_parallel",
    "unique_id",
]

_PACKAGES = ("compat", "nccl", "parallel")
_HOMES = {  # of the names that are not in .comm
    "NCCLLibrary": ".compat.aphrodite",
    "PyNcclCommunicator": ".compat.aphrodite",
    "broadcast_weights": ".parallel",
    "tensor_parallel": ".parallel",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that importing the package costs next to nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _PACKAGES:
        return importlib.import_module(f".{name}", __name__)
    value = globals()[name] = getattr(importlib.import_module(_HOMES.get(name, ".comm"), __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""The communicator, and the ways to get one. docs/architecture.md maps this folder, and traces a call and a failure."""

from .communicator import Communicator, unique_id
from .graphs.capture import capture
from .graphs.graph import Graph
from .mesh import Mesh
from .metrics import reduce_metrics
from .preemption import Preemption
from .registration import Registration
from .start import connect, init, join, spawn

__all__ = [
    "Communicator",
    "Graph",
    "Mesh",
    "Preemption",
    "Registration",
    "capture",
    "connect",
    "init",
    "join",
    "reduce_metrics",
    "spawn",
    "unique_id",
]

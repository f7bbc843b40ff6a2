"""The communicator, and the ways to get one.

A call passes through `arrays` (pointer and layout), `plans` (checks, and the steps to run), `dispatch`
(state, stream, launch) and an engine: `nccl_engine` for CUDA memory, `host_engine` for host memory.
`watch` notices failures, and names the ranks at fault.
"""

from .communicator import Communicator, unique_id
from .graphs.capture import Graph, capture
from .mesh import Mesh
from .metrics import reduce_metrics
from .preemption import Preemption
from .registration import Registration
from .start import connect, init, spawn

__all__ = [
    "Communicator",
    "Graph",
    "Mesh",
    "Preemption",
    "Registration",
    "capture",
    "connect",
    "init",
    "reduce_metrics",
    "spawn",
    "unique_id",
]

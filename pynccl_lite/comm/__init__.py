"""The communicator, and the ways to get one.

A call passes through `arrays` (pointer and layout), `plans` (checks, and the steps to run), `dispatch`
(state, stream, launch) and an engine: `nccl_engine` for CUDA memory, `host_engine` for host memory.
`watch` notices failures, and names the ranks at fault.
"""

from .communicator import Communicator, unique_id
from .graphs import Graph, capture
from .mesh import Mesh
from .registration import Registration
from .start import connect, init, spawn

__all__ = ["Communicator", "Graph", "Mesh", "Registration", "capture", "connect", "init", "spawn", "unique_id"]

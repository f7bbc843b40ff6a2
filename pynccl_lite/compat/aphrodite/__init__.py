"""Aphrodite's pynccl and parallel state, as of November 2024, when vLLM's were the same."""

from ..c_types import buffer_type, cudaStream_t, ncclComm_t, ncclDataTypeEnum, ncclRedOpTypeEnum, ncclUniqueId
from .communicator import NCCLLibrary, PyNcclCommunicator
from .parallel_state import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_pp_group,
    get_tp_group,
    get_world_group,
    graph_capture,
    init_distributed_environment,
    tensor_model_parallel_all_reduce,
    update_environment_variables,
)

__all__ = [
    "NCCLLibrary",
    "PyNcclCommunicator",
    "buffer_type",
    "cudaStream_t",
    "destroy_distributed_environment",
    "destroy_model_parallel",
    "ensure_model_parallel_initialized",
    "get_pp_group",
    "get_tp_group",
    "get_world_group",
    "graph_capture",
    "init_distributed_environment",
    "ncclComm_t",
    "ncclDataTypeEnum",
    "ncclRedOpTypeEnum",
    "ncclUniqueId",
    "tensor_model_parallel_all_reduce",
    "update_environment_variables",
]

"""torch on top of a communicator: collectives for autograd and `torch.compile`, tensor parallelism, weight sync."""

from .collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from .ops import save_collectives
from .plans import plan_for
from .styles import Colwise, Embedding, Replicated, Rowwise
from .tensor import tensor_parallel
from .weights import broadcast_weights, sync_weights

__all__ = [
    "Colwise",
    "Embedding",
    "Replicated",
    "Rowwise",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast_weights",
    "plan_for",
    "reduce_scatter",
    "save_collectives",
    "sync_weights",
    "tensor_parallel",
]

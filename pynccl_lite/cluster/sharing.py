"""Several ranks on one GPU: the ways in which NCCL runs them, and the variables that each way needs."""

import os
import socket
from enum import Enum
from typing import Literal

from ..errors import ArgumentError
from ..nccl import Library
from .environment import loopback_variables

ShareGpu = bool | Literal["sockets", "threads"]

MULTI_RANK_VARIABLE = "NCCL_MULTI_RANK_GPU_ENABLE"
MULTI_RANK_SINCE = 23003
MAX_THREAD_RANKS = 8


class Sharing(Enum):
    """How ranks on one GPU reach each other. The values are for JSON and CSV."""

    SOCKETS = "sockets"
    PEER_TO_PEER = "peer-to-peer"
    THREADS = "threads"

    def label(self, ranks: int, gpus: int = 1) -> str:
        """Make the sentence that goes with every time that is measured this way.

        Args:
            ranks: How many ranks ran.
            gpus: How many GPUs they had among them.

        Returns:
            The sentence, with no full stop.
        """
        how = "as threads of one process" if self is Sharing.THREADS else f"as processes, over {self.value}"
        what = "one GPU" if gpus == 1 else f"{gpus} GPUs"
        return f"{ranks} ranks share {what} {how}: this is no NVLink or InfiniBand figure"


def checked_share_gpu(share_gpu: object) -> ShareGpu:
    """Check a `share_gpu` argument.

    Args:
        share_gpu: What the caller gave.

    Returns:
        "sockets", "threads", or its truth value if it is no string.

    Raises:
        ArgumentError: It is another string.
    """
    if not isinstance(share_gpu, str):
        return bool(share_gpu)
    if share_gpu == "sockets":
        return "sockets"
    if share_gpu == "threads":
        return "threads"
    raise ArgumentError(f'share_gpu is {share_gpu!r}, expected True, False, "sockets" or "threads"')


def shared_gpu_variables(share_gpu: ShareGpu, rank: int) -> dict[str, str]:
    """Choose variables under which NCCL accepts several processes on one GPU.

    Args:
        share_gpu: True for peer-to-peer if the libnccl that this process finds can do it, or "sockets".
        rank: The rank that they are for.

    Returns:
        The variables to set, before that process's first NCCL communicator.

    Raises:
        ArgumentError: `share_gpu` is "threads", which only `spawn` can do.
    """
    if share_gpu == "threads":
        raise ArgumentError('ranks that a launcher starts are processes; only spawn and bench can share as "threads"')
    if share_gpu is True and Library().version_code >= MULTI_RANK_SINCE:
        return {MULTI_RANK_VARIABLE: "1", **loopback_variables()}
    # Any NCCL accepts them if it believes them to be on different machines. The process id keeps two jobs' ranks
    # apart, so that they can `connect`.
    return {
        "NCCL_HOSTID": f"{socket.gethostname()}-rank-{rank}-{os.getpid()}",
        "NCCL_IB_DISABLE": "1",
        **loopback_variables(),
    }


def share_gpu_in_force() -> ShareGpu:
    """Tell how this process shares its GPU, for a newcomer to do likewise.

    Returns:
        The `share_gpu` whose variables are set here, or False.
    """
    if os.environ.get("NCCL_HOSTID", "").startswith(f"{socket.gethostname()}-rank-"):
        return "sockets"
    return os.environ.get(MULTI_RANK_VARIABLE) == "1"


def thread_variables(world_size: int) -> dict[str, str]:
    """Choose variables for a process whose threads are ranks on one GPU.

    Args:
        world_size: The number of ranks.

    Returns:
        The variables that the process must start with.

    Raises:
        ArgumentError: There are too many ranks.
    """
    if world_size > MAX_THREAD_RANKS:
        raise ArgumentError(f"there are {world_size} ranks, expected at most {MAX_THREAD_RANKS} as threads on one GPU")
    # Streams that shared one of CUDA's hardware queues could keep a kernel behind the one that waits for it.
    return {MULTI_RANK_VARIABLE: "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}

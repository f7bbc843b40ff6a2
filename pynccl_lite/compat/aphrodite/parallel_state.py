"""Aphrodite's process-wide groups.

torch.distributed only introduces the ranks to one another, over Gloo. Tensors go through our binding.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ...comm.arguments import integer
from ...comm.arrays.device import choose_device, device_at
from ...errors import ArgumentError, Error
from .communicator import PyNcclCommunicator


class GroupCoordinator:
    """This process's group along one axis: the world, tensor parallelism or pipeline parallelism.

    Args:
        groups: The world ranks of each group along the axis. Every process passes the same list.
        local_rank: This process's number on its machine.
        device: Its GPU, or the CPU.
        use_pynccl: Whether a group of several ranks gets a communicator.

    Attributes:
        rank: This process's rank in the world.
        ranks: The world ranks of its group.
        rank_in_group: Its place among those.
        world_size: Their number.
        cpu_group: torch's Gloo group of them. `device_group` is the same group.
        pynccl_comm: Their `PyNcclCommunicator`, or None.
    """

    def __init__(self, groups: list[range], local_rank: int, device: torch.device, *, use_pynccl: bool) -> None:
        self.rank = dist.get_rank()
        self.local_rank = local_rank
        self.device = device
        for ranks in groups:
            group = dist.new_group(list(ranks), backend="gloo")  # torch wants this call from non-members too
            if self.rank in ranks:
                self.ranks = list(ranks)
                self.cpu_group = self.device_group = group
        self.rank_in_group = self.ranks.index(self.rank)
        self.world_size = len(self.ranks)
        self.pynccl_comm = PyNcclCommunicator(self.cpu_group, device) if use_pynccl and self.world_size > 1 else None

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        """Sum over the group, in place and on the current stream, whether or not `pynccl_comm` is enabled.

        Args:
            input_: The input, and the output.

        Returns:
            `input_`.

        Raises:
            ArgumentError: This is the world group, which has no communicator, or the tensor is refused.
        """
        if self.world_size == 1:
            return input_
        if self.pynccl_comm is None:
            raise ArgumentError("all_reduce: the world group has no communicator; make one from its cpu_group")
        return self.pynccl_comm.communicator.all_reduce(input_)

    def barrier(self) -> None:
        """Wait for the group's other ranks, over Gloo. It does not wait for the GPU."""
        dist.barrier(self.cpu_group)

    def destroy(self) -> None:
        """Close the communicator, and free torch's group."""
        if self.pynccl_comm and self.pynccl_comm.available:
            self.pynccl_comm.communicator.close()
        dist.destroy_process_group(self.cpu_group)


@dataclass
class GraphCaptureContext:
    """What `graph_capture` yields."""

    stream: Any  # the stream to capture on; None on the CPU


_groups: dict[str, GroupCoordinator] = {}  # under "world", "tp" and "pp"


def _group(name: str, made_by: str) -> GroupCoordinator:
    if name not in _groups:
        raise Error(f"there is no {name} group yet, expected a call of {made_by} first")
    return _groups[name]


def get_world_group() -> GroupCoordinator:
    """Return the group of all ranks.

    Raises:
        Error: `init_distributed_environment` has not been called.
    """
    return _group("world", "init_distributed_environment")


def get_tp_group() -> GroupCoordinator:
    """Return this rank's tensor-parallel group.

    Raises:
        Error: `ensure_model_parallel_initialized` has not been called.
    """
    return _group("tp", "ensure_model_parallel_initialized")


def get_pp_group() -> GroupCoordinator:
    """Return this rank's pipeline-parallel group.

    Raises:
        Error: `ensure_model_parallel_initialized` has not been called.
    """
    return _group("pp", "ensure_model_parallel_initialized")


def init_distributed_environment(
    world_size: int = -1, rank: int = -1, distributed_init_method: str = "env://", local_rank: int = -1,
    backend: str = "nccl",
) -> None:  # fmt: skip
    """Start torch.distributed over Gloo, unless it is running, and make the world group.

    Args:
        world_size: The number of ranks, or -1 to leave it to the init method.
        rank: This rank's number, or -1 likewise.
        distributed_init_method: torch's `init_method`.
        local_rank: Chooses the GPU. With -1 it is LOCAL_RANK under "env://", or else the rank.
        backend: "nccl" or "gloo". It changes nothing.

    Raises:
        ArgumentError: The backend is unknown, LOCAL_RANK is no number, or torch.distributed has another world size.
    """
    _check_backend(backend)
    if local_rank == -1 and distributed_init_method == "env://" and "LOCAL_RANK" in os.environ:
        text = os.environ["LOCAL_RANK"]
        if not text.isdecimal():
            raise ArgumentError(f"LOCAL_RANK is {text!r}, expected an integer from 0")
        local_rank = int(text)
    if not dist.is_initialized():
        _groups.clear()  # any that are left belong to a torch.distributed that has been ended
        dist.init_process_group("gloo", distributed_init_method, world_size=world_size, rank=rank)
    if world_size not in (-1, dist.get_world_size()):
        raise ArgumentError(f"world_size is {world_size}, expected {dist.get_world_size()} (torch.distributed's)")
    if "world" not in _groups:
        if local_rank == -1:
            local_rank = dist.get_rank()
        device = torch.device(device_at(choose_device(None, preferred=local_rank, keep_current=False)))
        _groups["world"] = GroupCoordinator([range(dist.get_world_size())], local_rank, device, use_pynccl=False)


def ensure_model_parallel_initialized(
    tensor_model_parallel_size: int, pipeline_model_parallel_size: int, backend: str | None = None
) -> None:
    """Make the tensor-parallel and pipeline-parallel groups, or check the sizes of those that exist.

    Args:
        tensor_model_parallel_size: The ranks in a tensor-parallel group. They are consecutive.
        pipeline_model_parallel_size: The ranks in a pipeline-parallel group.
        backend: "nccl", "gloo" or None. It changes nothing.

    Raises:
        ArgumentError: The backend is unknown, the sizes' product is not the world size, or the groups have other sizes.
        Error: `init_distributed_environment` has not been called.
    """
    _check_backend(backend)
    world = get_world_group()
    size = world.world_size
    tp, pp = tensor_model_parallel_size, pipeline_model_parallel_size
    if min(integer(tp), integer(pp)) < 1 or tp * pp != size:
        raise ArgumentError(f"tensor x pipeline parallel size is {tp!r} x {pp!r}, expected the world size, {size}")
    if "tp" in _groups and (old_tp := _groups["tp"].world_size) != tp:
        raise ArgumentError(
            f"tensor x pipeline parallel size is {tp} x {pp}, but is {old_tp} x {size // old_tp} already"
        )
    for name, groups in (
        ("tp", [range(first, first + tp) for first in range(0, size, tp)]),
        ("pp", [range(first, size, tp) for first in range(tp)]),
    ):
        if name not in _groups:
            _groups[name] = GroupCoordinator(groups, world.local_rank, world.device, use_pynccl=True)


def _check_backend(backend: str | None) -> None:
    if backend not in (None, "nccl", "gloo"):
        raise ArgumentError(f"backend is {backend!r}, expected 'nccl' or 'gloo'")


@contextmanager
def graph_capture() -> Iterator[GraphCaptureContext]:
    """Make a new stream current for a block, and enable the tp and pp communicators on it. It captures nothing itself.

    The new stream first waits for the current one, and at the block's end that one waits for it.

    Yields:
        An object whose `stream` is the new stream.

    Raises:
        Error: `ensure_model_parallel_initialized` has not been called.
    """
    groups = (get_tp_group(), get_pp_group())
    device = groups[0].device
    stream = None
    with ExitStack() as stack:
        if device.type == "cuda":
            outer = torch.cuda.current_stream(device)
            stream = torch.cuda.Stream(device)
            stream.wait_stream(outer)
            stack.callback(outer.wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
        for group in groups:
            if group.pynccl_comm:
                stack.enter_context(group.pynccl_comm.change_state(enable=True, stream=stream))
        yield GraphCaptureContext(stream)


def tensor_model_parallel_all_reduce(input_: torch.Tensor) -> torch.Tensor:
    """Sum over the tensor-parallel group, in place and on the current stream.

    Args:
        input_: The input, and the output.

    Returns:
        `input_`.

    Raises:
        ArgumentError: The tensor is strided or on another device, or NCCL cannot reduce its dtype.
        Error: `ensure_model_parallel_initialized` has not been called.
    """
    return get_tp_group().all_reduce(input_)


def destroy_model_parallel() -> None:
    """Free the tensor-parallel and pipeline-parallel groups, if there are any."""
    for name in ("tp", "pp"):
        if name in _groups:
            _groups.pop(name).destroy()


def destroy_distributed_environment() -> None:
    """Free all groups, and end torch.distributed."""
    destroy_model_parallel()
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def update_environment_variables(envs: Mapping[str, str]) -> None:
    """Set environment variables, and log a warning for each that had another value.

    Args:
        envs: The values, by name.
    """
    for name, value in envs.items():
        before = os.environ.get(name, value)
        if before != value:
            logging.getLogger("pynccl_lite").warning("%s changes from %r to %r", name, before, value)
        os.environ[name] = value

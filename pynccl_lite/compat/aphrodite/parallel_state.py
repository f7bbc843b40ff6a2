"""The process-wide groups. torch.distributed only introduces the ranks, over Gloo; tensors go through our binding."""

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
    """The one of these groups that this process is in. Every process makes it, with the same groups."""

    def __init__(self, groups: list[range], local_rank: int, device: torch.device, *, use_pynccl: bool) -> None:
        self.rank, self.local_rank, self.device = dist.get_rank(), local_rank, device
        for ranks in map(list, groups):
            made = dist.new_group(ranks, backend="gloo")
            if self.rank in ranks:
                self.ranks, self.cpu_group, self.device_group = ranks, made, made
        self.rank_in_group, self.world_size = self.ranks.index(self.rank), len(self.ranks)
        self.pynccl_comm = PyNcclCommunicator(self.cpu_group, device) if use_pynccl and self.world_size > 1 else None

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        """Sum in place on the current stream, whether or not `pynccl_comm` is enabled."""
        if self.world_size == 1:
            return input_
        if self.pynccl_comm is None:
            raise ArgumentError("all_reduce: the world group has no communicator; make one from its cpu_group")
        return self.pynccl_comm._core.all_reduce(input_)

    def barrier(self) -> None:
        dist.barrier(self.cpu_group)

    def destroy(self) -> None:
        if self.pynccl_comm and self.pynccl_comm.available:
            self.pynccl_comm._core.close()
        dist.destroy_process_group(self.cpu_group)


@dataclass
class GraphCaptureContext:
    stream: Any  # None on the CPU


_groups: dict[str, GroupCoordinator] = {}


def _group(name: str, maker: str) -> GroupCoordinator:
    if name not in _groups:
        raise Error(f"there is no {name} group yet, expected a call of {maker} first")
    return _groups[name]


def get_world_group() -> GroupCoordinator:
    return _group("world", "init_distributed_environment")


def get_tp_group() -> GroupCoordinator:
    return _group("tp", "ensure_model_parallel_initialized")


def get_pp_group() -> GroupCoordinator:
    return _group("pp", "ensure_model_parallel_initialized")


def init_distributed_environment(
    world_size: int = -1, rank: int = -1, distributed_init_method: str = "env://", local_rank: int = -1,
    backend: str = "nccl",
) -> None:  # fmt: skip
    """Start torch.distributed over Gloo, unless it is running, and make the world group."""
    _require_known(backend)
    text = os.environ.get("LOCAL_RANK") if local_rank == -1 and distributed_init_method == "env://" else None
    if text is not None and not text.isdecimal():
        raise ArgumentError(f"LOCAL_RANK is {text!r}, expected an integer from 0")
    if not dist.is_initialized():
        _groups.clear()  # of a torch.distributed that has been ended
        dist.init_process_group("gloo", distributed_init_method, world_size=world_size, rank=rank)
    if world_size not in (-1, dist.get_world_size()):
        raise ArgumentError(f"world_size is {world_size}, expected {dist.get_world_size()} (torch.distributed's)")
    if "world" not in _groups:
        local_rank = int(text or dist.get_rank()) if local_rank == -1 else local_rank
        device = torch.device(device_at(choose_device(None, preferred=local_rank, keep_current=False)))
        _groups["world"] = GroupCoordinator([range(dist.get_world_size())], local_rank, device, use_pynccl=False)


def ensure_model_parallel_initialized(
    tensor_model_parallel_size: int, pipeline_model_parallel_size: int, backend: str | None = None
) -> None:
    """Make the groups, or check their sizes. Tensor-parallel ranks are consecutive."""
    _require_known(backend)
    world, tp, pp = get_world_group(), tensor_model_parallel_size, pipeline_model_parallel_size
    size = world.world_size
    if min(integer(tp), integer(pp)) < 1 or tp * pp != size:
        raise ArgumentError(f"tensor x pipeline parallel size is {tp!r} x {pp!r}, expected the world size, {size}")
    if "tp" in _groups and (made := _groups["tp"].world_size) != tp:
        raise ArgumentError(f"tensor x pipeline parallel size is {tp} x {pp}, but is {made} x {size // made} already")
    for name, groups in (
        ("tp", [range(first, first + tp) for first in range(0, size, tp)]),
        ("pp", [range(first, size, tp) for first in range(tp)]),
    ):
        if name not in _groups:
            _groups[name] = GroupCoordinator(groups, world.local_rank, world.device, use_pynccl=True)


def _require_known(backend: str | None) -> None:
    if backend not in (None, "nccl", "gloo"):
        raise ArgumentError(f"backend is {backend!r}, expected 'nccl' or 'gloo'")


@contextmanager
def graph_capture() -> Iterator[GraphCaptureContext]:
    """Captures nothing. It makes a new stream current, and enables the tp and pp communicators on it."""
    groups, stream = (get_tp_group(), get_pp_group()), None
    with ExitStack() as stack:
        if (device := groups[0].device).type == "cuda":
            outer, stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
            stream.wait_stream(outer)
            stack.callback(outer.wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
        for comm in filter(None, (group.pynccl_comm for group in groups)):
            stack.enter_context(comm.change_state(enable=True, stream=stream))
        yield GraphCaptureContext(stream)


def tensor_model_parallel_all_reduce(input_: torch.Tensor) -> torch.Tensor:
    return get_tp_group().all_reduce(input_)


def destroy_model_parallel() -> None:
    for name in ("tp", "pp"):
        if name in _groups:
            _groups.pop(name).destroy()


def destroy_distributed_environment() -> None:
    destroy_model_parallel()
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def update_environment_variables(envs: Mapping[str, str]) -> None:
    for name, value in envs.items():
        if (before := os.environ.get(name, value)) != value:
            logging.getLogger("pynccl_lite").warning("%s changes from %r to %r", name, before, value)
        os.environ[name] = value

"""From another project's group of processes to a communicator of ours."""

import importlib
import os
import time
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist

from ..cluster.address import LOOPBACK, Address, listen
from ..cluster.deadline import Deadline
from ..comm import Communicator, internal
from ..comm.arguments import checked_rank_and_size
from ..comm.options import Options
from ..errors import ArgumentError, CollectiveTimeoutError, MismatchError
from ..nccl.abi import UNIQUE_ID_BYTES

_ON_THE_HOST = b"pynccl_lite host engine "  # begins what stands in for an id on the CPU


class Peers:
    """A torch group, None for the default one, or any object with `rank`, `world_size` and `broadcast_obj`."""

    def __init__(self, group: Any) -> None:
        self._group, self._is_torch = group, not hasattr(group, "broadcast_obj")
        if not self._is_torch:
            self.rank, self.size = checked_rank_and_size(
                getattr(group, "rank", None), getattr(group, "world_size", None)
            )
            return
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ArgumentError("this process is no member of the group")
        if not (dist.is_initialized() and (group is None or isinstance(group, dist.ProcessGroup))):
            raise ArgumentError(
                f"group is {group!r}, expected a group of an initialised torch.distributed, "
                "or an object with rank, world_size and broadcast_obj"
            )
        if dist.get_backend(group) == "nccl":
            raise ArgumentError("group has the backend nccl, expected one that can carry the id on the CPU, like gloo")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def share(self, uid: bytes, timeout: float) -> bytes:
        """Rank 0's 128 bytes. They travel as in the originals, so a peer may be one."""
        if self._is_torch:
            tensor = torch.frombuffer(bytearray(uid), dtype=torch.uint8)
            work, deadline = dist.broadcast(tensor, group=self._group, group_src=0, async_op=True), Deadline(timeout)
            while not work.is_completed():  # its own wait heeds no Ctrl-C
                if deadline.passed:
                    raise CollectiveTimeoutError(f"not all ranks of the group came for the id within {deadline}")
                time.sleep(0.002)
            work.wait()
            return tensor.numpy().tobytes()
        return bytes(self._group.broadcast_obj(self._as_its_workers_expect(uid), src=0))

    def _as_its_workers_expect(self, uid: bytes) -> object:
        """The workers behind vLLM's or SGLang's own kind of group take an id only in their own structure."""
        if (module := type(self._group).__module__) in ("vllm.distributed.utils", "sglang.srt.distributed.utils"):
            with suppress(ImportError):  # then its workers have no such structure either
                wrapper = importlib.import_module(f"{module.removesuffix('utils')}device_communicators.pynccl_wrapper")
                return wrapper.ncclUniqueId.from_buffer_copy(uid)
        return uid


def join_by_id(uid: bytes, rank: int, size: int, index: int, options: Options) -> Communicator:
    if uid.startswith(_ON_THE_HOST):
        raise MismatchError(f"rank 0 is on the CPU and rank {rank} on a GPU, expected both on one kind", [0])
    return internal.from_unique_id(uid, rank, size, index, options)


def join_on_the_host(peers: Peers, options: Options) -> Communicator:
    """The host engine needs a rendezvous. Its port and a secret travel in the id's place."""
    with ExitStack() as stack:
        listener = stack.enter_context(listen(Address(LOOPBACK, 0))) if peers.rank == 0 else None
        port = listener.getsockname()[1].to_bytes(2, "big") if listener else b""
        ticket = peers.share((_ON_THE_HOST + port + os.urandom(UNIQUE_ID_BYTES))[:UNIQUE_ID_BYTES], options.timeout)
        if not ticket.startswith(_ON_THE_HOST):
            raise MismatchError(f"rank 0 is on a GPU and rank {peers.rank} on the CPU, expected both on one kind", [0])
        endpoint = listener or Address(LOOPBACK, int.from_bytes(ticket.removeprefix(_ON_THE_HOST)[:2], "big"))
        return internal.on_the_host(endpoint, peers.rank, peers.size, options, ticket)

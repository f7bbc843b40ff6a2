"""Making a communicator of ours from another project's process group."""

import functools
import importlib
import os
import socket
import struct
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from ..cluster.address import LOOPBACK, Address, listen
from ..cluster.deadline import Deadline
from ..cluster.rendezvous import handshake
from ..cluster.rendezvous.endpoint import Endpoint
from ..cluster.rendezvous.protocol import Rendezvous
from ..comm import Communicator, internal
from ..comm.arguments import checked_rank_and_size
from ..comm.options import Options
from ..errors import ArgumentError, CollectiveTimeoutError, MismatchError
from ..nccl.abi import UNIQUE_ID_BYTES

# An invitation to a rendezvous has the 128 bytes of an id: this prefix, the port, and random bytes as its secret.
_INVITATION_PREFIX = b"pynccl_lite host engine "
_PORT_BYTES = 2

# Where vLLM and SGLang define their StatelessProcessGroup, and where each defines its ncclUniqueId.
_ID_MODULES = {
    "vllm.distributed.utils": "vllm.distributed.device_communicators.pynccl_wrapper",
    "sglang.srt.distributed.utils": "sglang.srt.distributed.device_communicators.pynccl_wrapper",
}


class BootstrapGroup:
    """The caller's process group, which carries rank 0's unique id to the other ranks.

    Args:
        group: A torch group, None for the default one, or any object with `rank`, `world_size` and `broadcast_obj`.

    Raises:
        ArgumentError: It is none of those, its backend is NCCL, or this process is not in it.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._is_torch = not hasattr(group, "broadcast_obj")
        if self._is_torch:
            _check_torch_group(group)
            self.rank = dist.get_rank(group)
            self.world_size = dist.get_world_size(group)
        else:
            self.rank, self.world_size = checked_rank_and_size(
                getattr(group, "rank", None), getattr(group, "world_size", None)
            )

    def broadcast_id(self, uid: bytes, timeout: float) -> bytes:
        """Give every rank rank 0's id. It travels as in the original projects, so a peer may run their code.

        Args:
            uid: 128 bytes. Only rank 0's matter.
            timeout: Seconds to wait in a torch group. Any other group has a timeout of its own.

        Returns:
            Rank 0's bytes.

        Raises:
            CollectiveTimeoutError: Some rank of a torch group did not call this in time.
        """
        if not self._is_torch:
            return bytes(self._group.broadcast_obj(self._wrap_id(uid), src=0))
        tensor = torch.frombuffer(bytearray(uid), dtype=torch.uint8)
        work = dist.broadcast(tensor, group=self._group, group_src=0, async_op=True)
        deadline = Deadline(timeout)
        while not work.is_completed():  # polled, because Ctrl-C cannot interrupt work.wait()
            if deadline.passed:
                raise CollectiveTimeoutError(f"not all ranks of the group came for the id within {deadline}")
            time.sleep(0.002)
        work.wait()
        return tensor.numpy().tobytes()

    def _wrap_id(self, uid: bytes) -> object:
        """In vLLM's or SGLang's own group, the other workers expect that project's ncclUniqueId, and not bytes."""
        module_name = _ID_MODULES.get(type(self._group).__module__)
        if module_name:
            with suppress(ImportError):  # then its workers have no such structure either
                return importlib.import_module(module_name).ncclUniqueId.from_buffer_copy(uid)
        return uid


def _check_torch_group(group: Any) -> None:
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("this process is no member of the group")
    if not (dist.is_initialized() and (group is None or isinstance(group, dist.ProcessGroup))):
        raise ArgumentError(
            f"group is {group!r}, expected a group of an initialised torch.distributed, "
            "or an object with rank, world_size and broadcast_obj"
        )
    if dist.get_backend(group) == "nccl":
        raise ArgumentError("group has the backend nccl, expected one that can carry the id on the CPU, like gloo")


def join_by_id(
    uid: bytes, rank: int, world_size: int, gpu_index: int, options: Options, group: BootstrapGroup | None = None
) -> Communicator:
    """Make a communicator on a GPU.

    Args:
        uid: Rank 0's unique id.
        rank: This rank's number.
        world_size: The number of ranks.
        gpu_index: The GPU to use.
        options: The communicator's checked options.
        group: The group that carried the id. If every rank gives one, it also sets up the control channel.

    Returns:
        The communicator, once all ranks have joined.

    Raises:
        MismatchError: Rank 0 is on the CPU.
        CollectiveTimeoutError: Some rank did not join in time.
    """
    if uid.startswith(_INVITATION_PREFIX):
        raise MismatchError(f"rank 0 is on the CPU and rank {rank} on a GPU, expected both on one kind", [0])
    meet = functools.partial(_meet, group, uid, options.timeout) if group else None
    return internal.from_unique_id(uid, rank, world_size, gpu_index, options, meet)


def join_on_the_host(group: BootstrapGroup, options: Options) -> tuple[Communicator, bytes]:
    """Make a communicator on the CPU. An invitation to its rendezvous travels in place of an id.

    Args:
        group: The ranks that join.
        options: The communicator's checked options.

    Returns:
        The communicator, once all ranks have joined, and the 128 bytes that travelled.

    Raises:
        MismatchError: Rank 0 is on a GPU.
        CollectiveTimeoutError: Some rank did not join in time.
    """
    with _invitation(group, LOOPBACK, options.timeout) as (endpoint, token):
        return internal.on_the_host(endpoint, group.rank, group.world_size, options, token), token


def _meet(group: BootstrapGroup, uid: bytes, timeout: float) -> Rendezvous | None:
    """Hold a rendezvous at the address of NCCL's own, which all ranks have just reached."""
    host = _host_in(uid)
    if host is None:
        problem = "this NCCL's unique id holds no address that we can read, so errors will not name the rank at fault"
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
        return None
    with _invitation(group, host, timeout) as (endpoint, token):
        return handshake.rendezvous(endpoint, group.rank, group.world_size, {}, lambda _: {}, token, Deadline(timeout))


def _host_in(uid: bytes) -> str | None:
    """An id begins with 8 random bytes, and the sockaddr at which NCCL listens on rank 0."""
    (family,) = struct.unpack_from("H", uid, 8)
    if family == socket.AF_INET:
        return socket.inet_ntop(family, uid[12:16])
    if family == socket.AF_INET6:
        address, scope = struct.unpack_from("16sI", uid, 16)
        host = socket.inet_ntop(family, address)
        return f"{host}%{scope}" if scope else host
    return None


@contextmanager
def _invitation(group: BootstrapGroup, host: str, timeout: float) -> Iterator[tuple[Endpoint, bytes]]:
    """Have rank 0 listen at the host, and tell the others its port. Gives the endpoint and the rendezvous's token."""
    with ExitStack() as stack:
        listener = None
        port = 0
        if group.rank == 0:
            listener = stack.enter_context(listen(Address(host, 0)))
            port = listener.getsockname()[1]
        header = _INVITATION_PREFIX + port.to_bytes(_PORT_BYTES, "big")
        invitation = group.broadcast_id(header + os.urandom(UNIQUE_ID_BYTES - len(header)), timeout)
        if not invitation.startswith(_INVITATION_PREFIX):
            raise MismatchError(f"rank 0 is on a GPU and rank {group.rank} on the CPU, expected both on one kind", [0])
        port = int.from_bytes(invitation.removeprefix(_INVITATION_PREFIX)[:_PORT_BYTES], "big")
        yield listener or Address(host, port), invitation

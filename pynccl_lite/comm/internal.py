"""What the package's upper layers may do with a communicator, beyond its public methods.

They reach a communicator's insides through these functions alone. None of them is public.
"""

import os
import socket
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from dataclasses import replace
from typing import Any, NamedTuple

from ..cluster.rendezvous.endpoint import Endpoint
from ..cluster.sharing import Sharing
from ..cuda import Gpu
from ..errors import ArgumentError
from ..nccl import Library, UniqueId
from ..nccl.settings import settings
from . import bootstrap
from .arrays.device import HOST
from .arrays.layout import checked_buffer, read_argument
from .backends.nccl.backend import NcclBackend
from .communicator import Communicator, by_key, core_of, from_core
from .fault.exchanges import ExchangeWatch
from .fault.flight_recorder import IDLE
from .ops import blocking, order, prepared
from .ops.groups import CallQueue as CallQueue
from .options import Options

# Other ways to make one


def from_unique_id(
    uid: bytes, rank: int, world_size: int, device: int, options: Options, meet: bootstrap.Meet | None
) -> Communicator:
    """Like `Communicator(...)`, with checked options. If all ranks give `meet`, it makes their control channel."""
    return from_core(bootstrap.from_unique_id(UniqueId.from_bytes(uid), rank, world_size, device, options, meet))


def on_the_host(endpoint: Endpoint, rank: int, world_size: int, options: Options, token: bytes) -> Communicator:
    """Like `connect` on the CPU, with an endpoint and a token of the caller's own."""
    core = bootstrap.from_rendezvous(
        lambda _: endpoint if world_size > 1 else None, rank, world_size, HOST, options, token, options.timeout
    )
    return from_core(core)


# In compiled graphs, which can hold a string but no communicator


def key_of(comm: Communicator) -> str:
    return comm._key  # noqa: SLF001


def with_key(key: str) -> Communicator | None:
    """The communicator that `key_of` named, or None if it has been dropped."""
    return by_key.get(key)


# Its state


def require_open(comm: Communicator, op_name: str) -> None:
    """Raise what a call named `op_name` would, if the communicator is closed or has failed."""
    core_of(comm).faults.require_open(op_name)


def is_running(comm: Communicator) -> bool:
    """Whether it has neither failed nor been closed."""
    return not core_of(comm).faults.lifecycle.has_stopped()


def fail_quietly(comm: Communicator, cause: BaseException) -> None:
    """Fail it, unless it has stopped, for an error that the caller raises and that leaves the ranks out of step."""
    core_of(comm).faults.fail_quietly(cause)


def has_unfinished_calls(comm: Communicator) -> bool:
    """Whether a call is being made, or is not yet known to have finished on the GPU. Any thread may ask."""
    return core_of(comm).faults.activity.overall() != IDLE


def names_ranks(comm: Communicator) -> bool:
    """Whether it has a control channel, through which its errors name the ranks at fault."""
    return core_of(comm).faults.control is not None


def gather_processes(comm: Communicator, group: str) -> None:
    """On all ranks: have the log line of a failure say which process each rank that it names is, and of which group."""
    own = f"process {os.getpid()} on {socket.gethostname()}, in {group}"
    core_of(comm).faults.processes = comm.all_gather_json(own)


def exchange_watch(comm: Communicator) -> ExchangeWatch:
    """What times its ranks' waits for each other outside its calls. Make one at most."""
    return ExchangeWatch(core_of(comm).faults)


def set_timeout(comm: Communicator, seconds: float) -> None:
    """Change its timeout, also for the calls that are running and for those in graphs."""
    core_of(comm).backend.set_timeout(seconds)


def is_grouping(comm: Communicator) -> bool:
    """Whether a call made now would be queued for the end of a `group()`."""
    return core_of(comm).dispatcher.collector is not None


def has_chosen_stream(comm: Communicator) -> bool:
    """Whether `change_state` has chosen a stream."""
    return core_of(comm).dispatcher.stream is not None


def stream_handle(comm: Communicator, stream: Any, op_name: str) -> int:
    """The cudaStream_t of a `stream=` argument, checked against the communicator's device."""
    return core_of(comm).dispatcher.stream_handle(stream, op_name)


# Calls


def barrier_and_compare(comm: Communicator, op_name: str, text: str) -> bool:
    """A barrier that tells whether all ranks came with the same text. It is quicker than `all_gather_json`."""
    return blocking.barrier_and_compare(core_of(comm).dispatcher, op_name, text)


def compare_without_waiting(comm: Communicator, op_name: str, text: str) -> bool:
    """Like `barrier_and_compare`, for ranks whose earlier calls may differ: it does not wait for a GPU to run those."""
    return blocking.compare_without_waiting(core_of(comm).dispatcher, op_name, text)


def prepare_over_one_buffer(
    comm: Communicator, calls: Sequence[tuple[str, Sequence[Any], dict[str, Any]]]
) -> list[Callable[[], Any]]:
    """`prepare` each (name, args, kwargs), but have all read the memory that the last one writes.

    The result is garbage, which is why `prepare` refuses such overlap. A benchmark times it all the same.
    """
    dispatcher = core_of(comm).dispatcher
    checked = [prepared.collect(dispatcher, getattr(comm, name), *args, **kwargs) for name, args, kwargs in calls]
    target = checked[-1].work.dst
    return [prepared.repeatable(dispatcher, replace(call, work=call.work._replace(src=target))) for call in checked]


# The order of several communicators' calls


def side_stream(handle: int, comms: Sequence[Communicator]) -> order.SideStream:
    """What keeps these communicators' calls on the stream `handle` in order with other communicators'."""
    backends = [core_of(comm).backend for comm in comms]
    return order.SideStream(handle, backends[0].device, backends)


def wait_for_side_stream(comm: Communicator) -> None:
    """Before a call on torch's current stream: make that wait for other communicators' calls on its side stream."""
    order.wait_for_side_stream(core_of(comm).backend)


# NCCL itself


class NcclInfo(NamedTuple):
    """What lies behind a communicator on a GPU."""

    library: Library
    gpu: Gpu
    comm: c_void_p  # the ncclComm_t
    reduces_float8: bool


def nccl_info(comm: Communicator) -> NcclInfo | None:
    """None on the host engine."""
    backend = core_of(comm).backend
    if not isinstance(backend, NcclBackend):
        return None
    return NcclInfo(backend.library, backend.gpu, backend.handle.pointer, backend.reduces_float8)


def gpu_sharing(comm: Communicator) -> Sharing | None:
    """How the ranks really share a GPU, whoever set that up, or None if none do. All ranks call it."""
    nccl = nccl_info(comm)
    if nccl is None:
        return None
    host_id = settings().get("NCCL_HOSTID")
    own = {"gpu": nccl.gpu.uuid, "host id": host_id.text if host_id else socket.gethostname(), "pid": os.getpid()}
    ranks = comm.all_gather_json(own)

    def count(*keys: str) -> int:
        return len({tuple(rank[key] for key in keys) for rank in ranks})

    if count("gpu") == comm.world_size:
        return None
    if count("gpu", "host id") == comm.world_size:
        return Sharing.SOCKETS
    # Even under NCCL_P2P_DISABLE=1, which NCCL applies only between different GPUs.
    return Sharing.THREADS if count("gpu", "pid") == count("gpu") else Sharing.PEER_TO_PEER


def memory_range(comm: Communicator, name: str, array: Any) -> tuple[int, int]:
    """The address and bytes of the argument `name`, which must be an array on the communicator's device."""
    address, layout = read_argument(name, array)
    buffer = checked_buffer(name, layout, core_of(comm).backend.device)
    return address, buffer.nbytes if buffer else 0


def register_window(comm: Communicator, op_name: str, owner: object, address: int, nbytes: int) -> object:
    """Make a window, and keep `owner` alive with it. Unlike `register`, it takes any memory and works in a capture."""
    core = core_of(comm)
    core.backend.require_registration(symmetric=True)
    try:
        core.dispatcher.windows.require_unregistered(address, nbytes)
    except ArgumentError as error:
        raise ArgumentError(f"{op_name}: {error}") from None
    keys = []

    def register() -> None:
        keys.append(core.backend.register(owner, address, nbytes, symmetric=True))

    core.dispatcher.launcher.wrap_batch(op_name, [], {}, register)()
    core.dispatcher.windows.add(address, nbytes, keys[0])
    return keys[0]


def deregister_window(comm: Communicator, op_name: str, window: object) -> None:
    """Undo `register_window`, given what it returned."""
    backend = core_of(comm).backend
    if isinstance(backend, NcclBackend) and window not in backend.registrations:
        raise ArgumentError(f"{op_name}: got {window!r}, expected a window of this communicator")
    with blocking.blocking_call(core_of(comm).dispatcher, op_name):
        backend.deregister(window)
    core_of(comm).dispatcher.windows.remove(window)

"""Making a communicator's parts: through a rendezvous, from a bare id, by a split, and after a failure.

Each way makes a lifecycle, then a fault handler, then a backend, and last the `Core`.
"""

import functools
import hashlib
import importlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .. import timing
from ..cluster.address import Address, listen, parse_address
from ..cluster.deadline import Deadline
from ..cluster.rendezvous import handshake
from ..cluster.rendezvous.endpoint import Endpoint
from ..cluster.rendezvous.protocol import Decide, RankInfo, Rendezvous
from ..errors import ArgumentError, ClosedError, Error
from ..nccl import Library, UniqueId
from . import compatibility
from .arrays.device import HOST, open_gpu
from .backends.base import Backend
from .backends.host.sockets import private_listener
from .backends.nccl.backend import NcclBackend
from .core import Core
from .fault.announce import Identity
from .fault.handler import FaultHandler, MeshLink
from .lifecycle import Lifecycle
from .ops.blocking import require_eager
from .options import Options

Meet = Callable[[], Rendezvous | None]

_VOTE = 2.0**-100  # its sums are exact in float32, and as good as zero


def from_rendezvous(
    find_endpoint: Callable[[Deadline], Endpoint],
    rank: int,
    world_size: int,
    device: int,
    options: Options,
    token: bytes,
    seconds: float,
) -> Core:
    """Meet the other ranks, and connect the backend. Each of the two gets `seconds`."""

    def meet(info: RankInfo, decide: Decide) -> tuple[Rendezvous, FaultHandler]:
        deadline = Deadline(seconds)
        endpoint = find_endpoint(deadline) if world_size > 1 else None
        met = handshake.rendezvous(endpoint, rank, world_size, info, decide, token, deadline)
        try:
            for warning in met.decision["warnings"]:
                warnings.warn(warning, RuntimeWarning, stacklevel=5)  # at the user's call of init or connect
        except BaseException:  # a filter has made it an error
            met.close()
            raise
        return met, FaultHandler(Identity(met.name, rank, world_size), options, Lifecycle(), met)

    if device == HOST:
        from .backends.host.backend import HostBackend  # NumPy is slow to import

        with private_listener(world_size) as listener:
            info = compatibility.describe_host_rank(options, listener.getsockname())
            met, faults = meet(info, compatibility.decide_for_host)
            with _starting(faults):
                return Core(HostBackend(listener, met.decision["doors"], faults, faults.deadline(seconds)))
    library, gpu = _load_nccl(options), open_gpu(device)
    info = compatibility.describe_nccl_rank(options, library, gpu)
    met, faults = meet(info, functools.partial(compatibility.decide_for_nccl, library))
    with _starting(faults):
        uid = UniqueId.from_bytes(bytes.fromhex(met.decision["id"]))
        deadline = faults.deadline(seconds)
        backend = NcclBackend.join(library, gpu, uid, faults, deadline)
        backend.warm_up(deadline)
        return Core(backend)


def from_unique_id(
    uid: UniqueId, rank: int, world_size: int, device: int, options: Options, meet: Meet | None = None
) -> Core:
    """With no rendezvous, and so with no control channel, unless all ranks turn out to have a way to `meet`.

    The warm-up tells. A peer that is another program adds a zero there, and never learns that it was asked.
    """
    library, gpu = _load_nccl(options), open_gpu(device)
    faults = FaultHandler(Identity(_name_from(bytes(uid)), rank, world_size), options, Lifecycle())
    with _starting(faults):
        deadline = faults.deadline()
        backend = NcclBackend.join(library, gpu, uid, faults, deadline)
        votes = backend.warm_up(deadline, _VOTE if meet else 0.0) / _VOTE
        if meet and votes == world_size and (met := meet()):
            faults.connect(met)
        return Core(backend)


def split(parent: Backend, color: int | None, key: int, mesh: MeshLink | None) -> Core | None:
    """The ranks of each color hold a rendezvous of their own, so they can name each other when the parent has gone."""
    options, lifecycle = parent.faults.options, Lifecycle()
    name = _name_from(f"{parent.faults.identity.name} {next(parent.split_numbers)} {color}".encode())
    faults = None
    if parent.faults.control:  # or else a peer may be another program, and nothing of ours may be sent
        faults = _meet_for_split(parent, color, key, lifecycle, mesh)

    def make_faults(rank: int, world_size: int) -> FaultHandler:
        return faults or FaultHandler(Identity(name, rank, world_size), options, lifecycle, mesh=mesh)

    try:
        backend = parent.split(color, key, lifecycle, make_faults)
    except BaseException:
        _abandon(lifecycle, faults, "could not finish a split")
        raise
    return None if backend is None else Core(backend)


def _meet_for_split(
    parent: Backend, color: int | None, key: int, lifecycle: Lifecycle, mesh: MeshLink | None
) -> FaultHandler | None:
    """Every rank listens, and sends its address through the parent. Each color then meets at its first rank's."""
    control, deadline = parent.faults.control, parent.faults.deadline()
    assert control
    with listen(Address(control.host, 0)) as listener:
        own = [color, key, parent.rank, str(Address(control.host, listener.getsockname()[1]))]
        everyone = [json.loads(data) for data in parent.all_gather_bytes(json.dumps(own).encode())]
        if color is None:
            return None
        members = sorted(entry for entry in everyone if entry[0] == color)
        rank, world_size = members.index(own), len(members)
        endpoint = listener if rank == 0 else parse_address(members[0][-1])
        met = handshake.rendezvous(endpoint, rank, world_size, {}, lambda _: {}, control.token, deadline)
    return FaultHandler(Identity(met.name, rank, world_size), parent.faults.options, lifecycle, met, mesh)


def recover(old: Core, seconds: float) -> Core:
    """A fresh start among the survivors. ncclCommShrink fails once a rank has died in a collective."""
    faults, control = old.faults, old.faults.control
    if faults.lifecycle.is_closed():
        raise ClosedError(f"recover: {faults.lifecycle.why_closed()}")
    if control is None:
        reason = "this communicator was made from a bare id" if faults.options.watch else "watch=False closed it"
        raise ArgumentError(f"recover: the survivors find each other over the rendezvous, and {reason}")
    require_eager(old.dispatcher, "recover", "it waits for the other ranks")
    faults.fail_quietly(Error("it called recover()"))  # if it has not failed yet, this fails the others too
    with listen(Address(control.host, 0)) as listener:
        try:
            own_address = Address(control.host, listener.getsockname()[1])
            survivors, address = control.find_survivors(own_address, Deadline(seconds))
        finally:  # before the new one starts, which may need its memory
            old.shutdown.end(seconds=timing.RECOVERY_TEARDOWN_WAIT)
        rank = survivors.index(old.backend.rank)
        endpoint = listener if rank == 0 else address
        return from_rendezvous(
            lambda _: endpoint, rank, len(survivors), old.backend.device, faults.options, control.token, seconds
        )


@contextmanager
def _starting(faults: FaultHandler) -> Iterator[None]:
    """Around connecting a backend. An error is diagnosed like any other, and then the communicator is aborted."""
    try:
        yield
    except BaseException as error:
        try:
            if isinstance(error, Error):
                raise faults.diagnose_and_fail(error) from None
            raise
        finally:
            _abandon(faults.lifecycle, faults, f"failed to start ({type(error).__name__})")


def _abandon(lifecycle: Lifecycle, faults: FaultHandler | None, reason: str) -> None:
    """Abort a communicator that never started, and so has no `Shutdown`."""
    lifecycle.begin_close()
    try:
        if faults:
            faults.say_goodbye(reason)
    finally:
        lifecycle.finish_close(abort=True)
    if faults:
        faults.disconnect()


def _load_nccl(options: Options) -> Library:
    """Whatever this process lacks for the options shows here, before any other rank is involved."""
    library = Library(options.library)
    library.config(**options.config)
    compatibility.nccl_interface(library.path)  # to remember it, also from a bare id
    if options.nvtx:
        importlib.import_module("nvtx")  # only now, since it imports NumPy, which is slow
    return library


def _name_from(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]

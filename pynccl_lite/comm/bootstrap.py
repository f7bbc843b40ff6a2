"""Making a communicator's parts: through a rendezvous, from a bare id, by a split, and from a view of a running job.

Each way makes a lifecycle, then a fault handler, then a backend, and last the `Core`.
"""

import functools
import hashlib
import importlib
import json
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from .. import timing
from ..cluster import clock, open_files
from ..cluster.deadline import Deadline
from ..cluster.rendezvous import handshake
from ..cluster.rendezvous.endpoint import Endpoint
from ..cluster.rendezvous.framing import Message, field
from ..cluster.rendezvous.protocol import Decide, RankInfo, Rendezvous
from ..cluster.rendezvous.router import Router
from ..cluster.sharing import ShareGpu, checked_share_gpu, share_gpu_in_force
from ..cuda import Gpu
from ..errors import Error
from ..nccl import Library, UniqueId
from . import compatibility
from .arrays.device import HOST, open_gpu
from .backends.base import Backend
from .backends.host.sockets import private_listener
from .backends.nccl.backend import NcclBackend
from .backends.steps import BARRIER
from .core import Core
from .fault.announce import Identity, log
from .fault.control_client import ControlClient
from .fault.handler import FaultHandler, MeshLink
from .lifecycle import Lifecycle
from .membership.member import Member
from .membership.view import View
from .options import Options, checked_options

Meet = Callable[[], Rendezvous | None]

_VOTE = 2.0**-100  # its sums are exact in float32, and as good as zero
_OWN_FILES = 8  # that a communicator opens, beside one for each peer


def from_rendezvous(
    find_endpoint: Callable[[Deadline], Endpoint | None],
    rank: int,
    world_size: int,
    device: int,
    options: Options,
    token: bytes,
    seconds: float,
) -> Core:
    """Meet the other ranks, and connect the backend. Each of the two gets `seconds`."""
    with clock.running(), _engine(device, options, world_size) as engine, ExitStack() as on_error:
        deadline = Deadline(seconds)
        met = handshake.rendezvous(
            find_endpoint(deadline), rank, world_size, engine.info, engine.decide, token, deadline
        )
        with ExitStack() as unless_kept:
            unless_kept.callback(met.close)
            for warning in met.decision["warnings"]:  # a filter may make it an error
                warnings.warn(warning, RuntimeWarning, stacklevel=4)  # at the user's call of init or connect
            faults = FaultHandler(Identity(met.name, rank, world_size), options, Lifecycle())
            unless_kept.pop_all()
        member, view = _keep_channels(met, faults, _about_job(options, engine.info) if met.has_token else None)
        if member:
            on_error.callback(member.close)
        with _starting(faults):
            core = Core(engine.connect(met.decision, faults, faults.deadline(seconds)), member, view)
        on_error.pop_all()
        return core


def from_view(
    member: Member,
    view: View,
    device: int,
    options: Options,
    seconds: float,
    make_room: Callable[[], None] | None = None,
) -> Core:
    """Start the communicator that a job's leader has chosen. `make_room` runs while the other ranks come."""
    identity = Identity(view.name, view.addresses.index(member.router.address), len(view.addresses))
    # A start that fails may be tried again, so it must neither end the process nor call the program.
    faults = FaultHandler(identity, options._replace(on_failure="raise"), Lifecycle())
    control = _connect(faults, member, view)
    control.announce_start()
    with _starting(faults), ExitStack() as unless_met:
        unless_met.callback(member.note_void, view)
        if make_room:
            make_room()
        with _engine(device, options, identity.world_size) as engine:
            decision = control.meet(engine.info, engine.decide, faults.deadline(min(seconds, timing.MEET_WAIT)))
            unless_met.pop_all()
            backend = engine.connect(decision, faults, faults.deadline(seconds))
        if None in view.previous_ranks:  # without a newcomer, they have all been logged before
            for warning in decision["warnings"]:
                log.warning("pynccl_lite: %s", warning)
        member.note_started(view)
        faults.options = options
        if isinstance(failure := faults.lifecycle.failure, Error):  # `on_failure` would never hear of it
            raise failure
        return Core(backend, member, view)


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
            return Core(backend, *_keep_channels(met, faults, about_job=None))
        return Core(backend)


def split(old: Core, color: int | None, key: int, mesh: MeshLink | None) -> Core | None:
    """The ranks of each color get a coordinator of their own, so they can name each other when the parent has gone."""
    parent = old.backend
    options, lifecycle = parent.faults.options, Lifecycle()
    name = _name_from(f"{parent.faults.identity.name} {next(parent.split_numbers)} {color}".encode())
    faults = member = view = None

    def make_faults(rank: int, world_size: int) -> FaultHandler:
        return faults or FaultHandler(Identity(name, rank, world_size), options, lifecycle, mesh=mesh)

    try:
        ranks = []
        if old.member and old.view:  # or else a peer may be another program, and nothing of ours may be sent
            ranks = _ranks_of_color(parent, color, key)
        open_files.reserve(_OWN_FILES + (len(ranks) or parent.world_size), "split")
        if old.member and old.view and color is not None:
            view = View.first(name, [old.view.addresses[rank] for rank in ranks])
            member = Member(old.member.router, name, view, old.member.about_job)
            faults = make_faults(ranks.index(parent.rank), len(ranks))
            control = _connect(faults, member, view)
            control.announce_start()
            control.meet({}, lambda _: {}, parent.faults.deadline())
        backend = parent.split(color, key, lifecycle, make_faults)
    except BaseException:
        _abandon(lifecycle, faults, "could not finish a split")
        if member:
            member.close()
        raise
    return None if backend is None else Core(backend, member, view)


def _ranks_of_color(parent: Backend, color: int | None, key: int) -> list[int]:
    everyone = [json.loads(data) for data in parent.all_gather_bytes(json.dumps([color, key]).encode())]
    same = [rank for rank, (its_color, _) in enumerate(everyone) if its_color == color]
    return sorted(same, key=lambda rank: everyone[rank][1])


# The backend


class _Engine(NamedTuple):
    """What it takes to start one kind of backend."""

    info: RankInfo
    decide: Decide
    connect: Callable[[Message, FaultHandler, Deadline], Backend]  # given rank 0's decision


@contextmanager
def _engine(device: int, options: Options, world_size: int) -> Iterator[_Engine]:
    open_files.reserve(_OWN_FILES + (world_size if device == HOST else 0), "a new communicator")
    if device == HOST:
        importlib.import_module(".backends.host.backend", __package__)  # before the others wait: NumPy is slow
        with private_listener(world_size) as listener:
            info = compatibility.describe_host_rank(options, listener.getsockname())
            yield _Engine(info, compatibility.decide_for_host, functools.partial(_connect_host, listener))
    else:
        library, gpu = _load_nccl(options), open_gpu(device)
        decide = functools.partial(compatibility.decide_for_nccl, library)
        info = compatibility.describe_nccl_rank(options, library, gpu)
        yield _Engine(info, decide, functools.partial(_connect_nccl, library, gpu))


# Both end with a collective, so that no rank has a communicator that another never connected to.


def _connect_host(listener: socket.socket, decision: Message, faults: FaultHandler, deadline: Deadline) -> Backend:
    from .backends.host.backend import HostBackend

    backend = HostBackend(listener, decision["doors"], faults, deadline)
    with ExitStack() as on_error:
        on_error.callback(backend.close)
        backend.run_on_bytes(BARRIER, bytes(4), 4, deadline)
        on_error.pop_all()
    return backend


def _connect_nccl(library: Library, gpu: Gpu, decision: Message, faults: FaultHandler, deadline: Deadline) -> Backend:
    backend = NcclBackend.join(library, gpu, UniqueId.from_bytes(bytes.fromhex(decision["id"])), faults, deadline)
    backend.warm_up(deadline)
    return backend


# The control channel


def _keep_channels(
    met: Rendezvous, faults: FaultHandler, about_job: Message | None
) -> tuple[Member | None, View | None]:
    """Give a rendezvous's connections to a router, unless nothing is to be watched."""
    if faults.recorder is None:
        met.close()
        return None, None
    router = Router(met.listener, met.key, {met.addresses[rank]: each for rank, each in met.connections.items()})
    view = View.first(met.name, met.addresses)
    member = Member(router, met.name, view, about_job)
    _connect(faults, member, view)
    router.start()
    return member, view


def _connect(faults: FaultHandler, member: Member, view: View) -> ControlClient:
    control = faults.connect(member.router, view.addresses)
    member.blames.append(control.blamed)
    return control


# What newcomers are told


def describe_process(options: Options, on_host: bool) -> RankInfo:
    return compatibility.describe_process(None if on_host else _load_nccl(options))


def _about_job(options: Options, info: RankInfo) -> Message:
    share_gpu = "gpu" in info and share_gpu_in_force()
    shared = {name: getattr(options, name) for name in ("timeout", "check", "nvtx", "config")}
    return shared | {"share": share_gpu, "info": info}


def read_about_job(about: Message, own: Options) -> tuple[Options, ShareGpu, RankInfo]:
    """A newcomer's options, how the ranks share a GPU, and a description of one. Raises one of MALFORMED."""
    config = field(about["config"], dict)
    options = checked_options(about["timeout"], about["check"], own.on_failure, True, about["nvtx"], config)
    return options, checked_share_gpu(about["share"]), field(about["info"], dict)


# Failing to start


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

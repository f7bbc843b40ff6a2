"""From ranks that know where to meet, to an engine: at the start, for a split, and after a failure."""

import functools
import hashlib
import json
import socket
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..cluster.address import Address, listen, parse_address
from ..cluster.deadline import Deadline
from ..cluster.rendezvous import framing, handshake
from ..cluster.rendezvous.endpoint import Endpoint
from ..cluster.rendezvous.handshake import Card, Meeting
from ..errors import ArgumentError, ClosedError, Error, MismatchError, name_ranks
from ..nccl import Library, UniqueId
from ..nccl.settings import settings
from .arrays.device import HOST, open_gpu
from .backends.base import Backend
from .backends.host.sockets import doorway
from .backends.nccl.backend import NcclBackend
from .fault.handler import Health
from .ops import nvtx
from .ops.state import State
from .options import Options
from .shutdown import Lifetime

_FREEING_SECONDS = 1.0
# Ranks that differ in these choose different algorithms or transports, and may hang or fail without saying why.
PROTOCOL_VARIABLES = tuple(
    f"NCCL_{name}"
    for names in (
        "ALGO PROTO BUFFSIZE NTHREADS MIN_NCHANNELS MAX_NCHANNELS MIN_CTAS MAX_CTAS P2P_NET_CHUNKSIZE",
        "NET IB_DISABLE P2P_DISABLE P2P_LEVEL SHM_DISABLE PXN_DISABLE CROSS_NIC",
        "NVLS_ENABLE COLLNET_ENABLE MNNVL_ENABLE CUMEM_ENABLE CUMEM_HOST_ENABLE WIN_ENABLE RUNTIME_CONNECT",
    )
    for name in names.split()
)


def meet(
    find_venue: Callable[[Deadline], Endpoint],
    rank: int,
    size: int,
    index: int,
    options: Options,
    key: bytes,
    seconds: float,
) -> Backend:
    variables = {name: value.text for name, value in settings().items()}

    def agree(card: Card, decide: handshake.Decide) -> Meeting:
        card |= {"machine": _machine(), "check": str(options.check), "watch": str(options.watch)}
        card |= {name: variables[name][:200] for name in PROTOCOL_VARIABLES if name in variables}
        deadline = Deadline(seconds)
        venue = find_venue(deadline) if size > 1 else None
        meeting = handshake.meet(venue, rank, size, card, decide, key, deadline)
        with ExitStack() as on_error:
            on_error.callback(meeting.close)
            for warning in meeting.decision["warnings"]:
                warnings.warn(warning, RuntimeWarning, stacklevel=5)
            on_error.pop_all()
        return meeting

    if index == HOST:
        from .backends.host.backend import HostBackend  # NumPy is slow to import

        with doorway(size) as door:
            meeting = agree({"engine": "host", "door": door.getsockname()}, _decide_for_host)
            with _starting(Health(meeting.name, rank, size, options, meeting)) as health:
                return HostBackend(door, meeting.decision["doors"], health, health.deadline(seconds))
    library, gpu = _library_for(options), open_gpu(index)
    card = {"engine": "nccl", "nccl": library.version, "gpu": gpu.uuid, "host id": variables.get("NCCL_HOSTID", "")}
    meeting = agree(card, functools.partial(_decide_for_nccl, library))
    with _starting(Health(meeting.name, rank, size, options, meeting)) as health:
        return NcclBackend.join(
            library, gpu, UniqueId.from_bytes(bytes.fromhex(meeting.decision["id"])), health, health.deadline(seconds)
        )


def join(uid: UniqueId, rank: int, size: int, index: int, options: Options) -> Backend:
    """With no rendezvous."""
    library, gpu = _library_for(options), open_gpu(index)
    with _starting(Health(_name_from(bytes(uid)), rank, size, options)) as health:
        return NcclBackend.join(library, gpu, uid, health, health.deadline())


def split(parent: Backend, color: int | None, key: int) -> Backend | None:
    """A part meets anew, so that it has names of its own for its ranks, however long the parent lives."""
    liaison, deadline, options = parent.health.liaison, parent.health.deadline(), parent.health.options
    name = _name_from(f"{parent.health.name} {next(parent.splits)} {color}".encode())
    unmet = functools.partial(Health, name, options=options)
    if liaison is None:  # a peer may be another program, so nothing of ours may be sent
        return parent.split(color, key, unmet)
    with listen(Address(liaison.host, 0)) as listener:
        offer = [color, key, parent.rank, str(Address(liaison.host, listener.getsockname()[1]))]
        offers = map(json.loads, parent.all_gather_bytes(json.dumps(offer).encode()))
        if color is None:
            return parent.split(None, key, unmet)
        members = sorted(each for each in offers if each[0] == color)
        rank, size = members.index(offer), len(members)
        venue = parse_address(members[0][-1]) if rank else listener
        meeting = handshake.meet(venue, rank, size, {}, lambda _: {}, liaison.key, deadline)
        health = Health(meeting.name, rank, size, options, meeting)
        try:
            return parent.split(color, key, lambda *_: health)
        except BaseException:
            health.end("could not finish a split")
            health.hang_up()
            raise


def recover(state: State, lifetime: Lifetime, seconds: float) -> Backend:
    """A fresh start among the survivors. ncclCommShrink fails once a rank has died in a collective."""
    health, liaison = state.health, state.health.liaison
    if state.closed:
        raise ClosedError(f"recover: {state.closed}")
    if liaison is None:
        reason = "this communicator was made from a bare id" if health.record else "watch=False closed it"
        raise ArgumentError(f"recover: the survivors find each other over the rendezvous, and {reason}")
    state.require_eager("recover", "it waits for the other ranks")
    health.give_up(Error("it called recover()"))
    with listen(Address(liaison.host, 0)) as listener:
        deadline = Deadline(seconds)
        try:
            liaison.ask_to_recover(Address(liaison.host, listener.getsockname()[1]), deadline)
            survivors, address = liaison.survivors(deadline)
        finally:
            # Its memory may be needed. But a graph that we do not know of can hold it for good.
            lifetime.end(None, _FREEING_SECONDS)
        rank = survivors.index(health.rank)
        venue = address if rank else listener
        return meet(lambda _: venue, rank, len(survivors), state.engine.device, health.options, liaison.key, seconds)


@contextmanager
def _starting(health: Health) -> Iterator[Health]:
    try:
        yield health
    except BaseException as error:
        try:
            raise (health.blame(error) if isinstance(error, Error) else error) from None
        finally:
            health.end(f"failed to start ({type(error).__name__})")
            health.hang_up()


def _library_for(options: Options) -> Library:
    """Refuse what it cannot do, before any other rank is involved."""
    library = Library(options.library)
    library.config(**options.config)
    if options.nvtx:
        nvtx.functions()
    return library


def _name_from(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def _machine() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} (boot {boot.read(8)})"
    return socket.gethostname()


def _decide(cards: list[Card]) -> framing.Message:
    _require_same(cards, "engine", "ranks must all be on GPUs or all on the CPU")
    for keyword in ("check", "watch"):
        _require_same(cards, keyword, "ranks must agree on whether to compare and to watch their calls")
    differing = [(name, camps) for name in PROTOCOL_VARIABLES if len(camps := _ranks_by(cards, name)) > 1]
    return {"warnings": [f"{name} differs between ranks: {_spell(camps)}" for name, camps in differing]}


def _decide_for_host(cards: list[Card]) -> framing.Message:
    decision = _decide(cards)
    _require_same(cards, "machine", "the host engine joins the ranks of one machine only")
    return decision | {"doors": [card.get("door", "") for card in cards]}


def _decide_for_nccl(library: Library, cards: list[Card]) -> framing.Message:
    decision = _decide(cards)
    _require_same(cards, "nccl", "ranks must use one version of NCCL")
    for (gpu, _), ranks in _ranks_by(cards, "gpu", "host id").items():
        if len(ranks) > 1:
            raise MismatchError(
                f"{name_ranks(ranks)} are on the same GPU ({gpu}), expected one each. "
                "Give each its own device, or test on one GPU with share_gpu=True (--share-gpu).",
                ranks,
            )
    return decision | {"id": library.unique_id().hex()}


def _ranks_by(cards: list[Card], *keys: str) -> dict[tuple[str, ...], list[int]]:
    ranks = defaultdict(list)
    for rank, card in enumerate(cards):
        ranks[tuple(card.get(key, "unset") for key in keys)].append(rank)
    return ranks


def _spell(camps: dict[tuple[str, ...], list[int]]) -> str:
    return "; ".join(f"{value} on {name_ranks(ranks)}" for (value,), ranks in list(camps.items())[:16])


def _require_same(cards: list[Card], key: str, rule: str) -> None:
    if len(camps := _ranks_by(cards, key)) > 1:
        odd = [rank for camp in [*camps.values()][1:] for rank in camp]
        raise MismatchError(f"{rule}, but the {key} is {_spell(camps)}", odd)

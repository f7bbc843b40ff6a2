"""The ways to a communicator that go through a rendezvous: `init`, `connect` and `spawn`."""

import functools
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ..cluster import rendezvous, wire
from ..cluster.address import LOOPBACK, Address, listen, parse_address
from ..cluster.deadline import DEFAULT_TIMEOUT, Deadline, checked_timeout
from ..cluster.job import detect
from ..cluster.processes import run_ranks
from ..cluster.rendezvous import Card
from ..cluster.venue import Venue, venue_at, venue_of
from ..errors import ArgumentError, MismatchError, name_ranks
from ..nccl import Library, UniqueId
from .communicator import Communicator, checked_place, open_gpu
from .device import HOST, choose_device, spell_device
from .links import doorway
from .nccl_engine import NcclEngine

Result = TypeVar("Result")


def init(*, device: object = None, timeout: float = DEFAULT_TIMEOUT, share_gpu: bool = False) -> Communicator:
    """Join the job that torchrun started, or be its only rank. The rank's GPU becomes the current one.

    `share_gpu` puts all ranks on one GPU, which is good for testing and says nothing about speed.
    """
    job, timeout = detect(), checked_timeout(timeout)
    index = _take_device(device, job.rank, job.local_rank, share_gpu)
    return _meet(functools.partial(venue_of, job), job.rank, job.world_size, index, timeout)


def connect(
    address: str, rank: int, world_size: int, *, device: object = None, timeout: float = DEFAULT_TIMEOUT
) -> Communicator:
    """Meet the other ranks at "host:port", where rank 0 listens. A process may do this many times."""
    where, timeout = parse_address(address), checked_timeout(timeout)
    rank, world_size = checked_place(rank, world_size)
    index = choose_device(device, preferred=rank, keep_current=True)
    return _meet(lambda _: venue_at(where, rank), rank, world_size, index, timeout)


def spawn(
    fn: Callable[..., Result],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    device: object = None,
    timeout: float = DEFAULT_TIMEOUT,
    share_gpu: bool = False,
) -> list[Result]:
    """Run `fn(comm, *args)` in new processes on this machine, and return the results by rank.

    The first rank to fail ends the others, and its error is raised here.
    """
    _, world_size = checked_place(0, world_size)
    if not callable(fn) or not isinstance(args, tuple | list):
        raise ArgumentError(f"spawn: got {fn!r} and args={args!r}, expected a function and a tuple")
    token = os.environ.get(wire.TOKEN_VARIABLE) or os.urandom(32).hex()
    shared = (
        world_size,
        token,
        _device_to_share(device) if share_gpu else spell_device(device),
        checked_timeout(timeout),
        share_gpu,
    )
    with listen(Address(LOOPBACK, 0)) as listener:
        venues: list[Venue] = [listener, *[Address(*listener.getsockname())] * (world_size - 1)]
        entrances = [functools.partial(_enter_spawned, venue, rank, *shared) for rank, venue in enumerate(venues)]
        return run_ranks(fn, args, entrances)


def _enter_spawned(
    venue: Venue, rank: int, world_size: int, token: str, device: str | None, timeout: float, share_gpu: bool
) -> Communicator:
    os.environ[wire.TOKEN_VARIABLE] = token
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return _meet(lambda _: venue, rank, world_size, _take_device(device, rank, rank, share_gpu), timeout)


def _device_to_share(device: object) -> str:
    if (text := spell_device(device)) == "cpu":
        raise ArgumentError("device is 'cpu', expected a GPU with share_gpu")
    return text or "cuda"


def _take_device(device: object, rank: int, local_rank: int, share_gpu: bool) -> int:
    """Choose the device of a process that is one rank, and make it the current one."""
    if share_gpu:
        index = choose_device(_device_to_share(device), preferred=0, keep_current=False)
        # NCCL takes two ranks on one GPU if it believes them to be on two machines, joined by sockets.
        os.environ.update(NCCL_HOSTID=f"{socket.gethostname()}-rank-{rank}", NCCL_IB_DISABLE="1")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    else:
        index = choose_device(device, preferred=local_rank, keep_current=False)
    if index != HOST:
        open_gpu(index).make_current()
    return index


def _meet(find_venue: Callable[[Deadline], Venue], rank: int, size: int, index: int, timeout: float) -> Communicator:
    def agree(card: Card, decide: rendezvous.Decide) -> wire.Message:
        card["machine"] = _machine()
        if size == 1:
            return decide([card])
        deadline = Deadline(timeout)
        if isinstance(venue := find_venue(deadline), Address):
            return rendezvous.join(venue, rank, size, card, deadline)
        return rendezvous.host(venue, size, card, decide, deadline)

    if index == HOST:
        from .host_engine import HostEngine  # NumPy is slow to import

        with doorway(size) as door:
            paths = agree({"engine": "host", "door": door.getsockname()}, _decide_for_host)["doors"]
            return Communicator._over(HostEngine(door, paths, rank, timeout))
    library, gpu = Library(), open_gpu(index)
    card = {"engine": "nccl", "nccl": library.version, "gpu": gpu.uuid, "host id": os.environ.get("NCCL_HOSTID", "")}
    uid = agree(card, functools.partial(_decide_for_nccl, library))["id"]
    return Communicator._over(
        NcclEngine.join(library, gpu, UniqueId.from_bytes(bytes.fromhex(uid)), rank, size, timeout)
    )


def _machine() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} (boot {boot.read(8)})"
    return socket.gethostname()


def _decide_for_host(cards: list[Card]) -> wire.Message:
    _require_same(cards, "engine", "ranks must all be on GPUs or all on the CPU")
    _require_same(cards, "machine", "the host engine joins the ranks of one machine only")
    return {"doors": [card.get("door", "") for card in cards]}


def _decide_for_nccl(library: Library, cards: list[Card]) -> wire.Message:
    _require_same(cards, "engine", "ranks must all be on GPUs or all on the CPU")
    _require_same(cards, "nccl", "ranks must use one version of NCCL")
    for (gpu, _), ranks in _ranks_by(cards, "gpu", "host id").items():
        if len(ranks) > 1:
            raise MismatchError(
                f"{name_ranks(ranks)} are on the same GPU ({gpu}), expected one each. "
                "Give each its own device, or test on one GPU with share_gpu=True (--share-gpu).",
                ranks,
            )
    return {"id": library.unique_id().hex()}


def _ranks_by(cards: list[Card], *keys: str) -> dict[tuple[str, ...], list[int]]:
    ranks = defaultdict(list)
    for rank, card in enumerate(cards):
        ranks[tuple(card.get(key, "") for key in keys)].append(rank)
    return ranks


def _require_same(cards: list[Card], key: str, rule: str) -> None:
    camps = _ranks_by(cards, key)
    if len(camps) > 1:
        found = "; ".join(f"{value} on {name_ranks(ranks)}" for (value,), ranks in camps.items())
        raise MismatchError(f"{rule}, but the {key} is {found}", [r for camp in [*camps.values()][1:] for r in camp])

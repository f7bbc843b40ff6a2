"""The ways to a communicator that go through a rendezvous: `init`, `connect` and `spawn`."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..cluster.address import LOOPBACK, Address, listen, parse_address
from ..cluster.deadline import Deadline
from ..cluster.environment import on_loopback, sharing_a_gpu
from ..cluster.job import detect
from ..cluster.launch.placement import Placement
from ..cluster.launch.spawn import pickled, run_ranks
from ..cluster.rendezvous import framing
from ..cluster.rendezvous.endpoint import Endpoint, endpoint_at, endpoint_of
from ..errors import ArgumentError
from ..timing import DEFAULT_TIMEOUT
from .arguments import checked_rank_and_size
from .arrays.device import HOST, choose_device, open_gpu, spell_device
from .bootstrap import meet
from .communicator import Communicator
from .options import OnFailure, Options, checked_options

Result = TypeVar("Result")


def init(
    *,
    device: object = None,
    timeout: float = DEFAULT_TIMEOUT,
    share_gpu: bool = False,
    check: bool = False,
    on_failure: OnFailure = "raise",
    watch: bool = True,
    nvtx: bool = False,
    **config: int | str,
) -> Communicator:
    """Join the job that a launcher started, or be its only rank. The rank's GPU becomes the current one.

    `share_gpu` puts all ranks on one GPU, which is good for testing and says nothing about speed.
    """
    job, options = detect(), checked_options(timeout, check, on_failure, watch, nvtx, config)
    index = _take_device(device, job.rank, job.local_rank, share_gpu)
    return _meet(functools.partial(endpoint_of, job), job.rank, job.world_size, index, options)


def connect(
    address: str,
    rank: int,
    world_size: int,
    *,
    device: object = None,
    timeout: float = DEFAULT_TIMEOUT,
    check: bool = False,
    on_failure: OnFailure = "raise",
    watch: bool = True,
    nvtx: bool = False,
    **config: int | str,
) -> Communicator:
    """Meet the other ranks at "host:port", where rank 0 listens. A process may do this many times."""
    where, options = parse_address(address), checked_options(timeout, check, on_failure, watch, nvtx, config)
    rank, world_size = checked_rank_and_size(rank, world_size)
    index = choose_device(device, preferred=rank, keep_current=True)
    return _meet(lambda _: endpoint_at(where, rank), rank, world_size, index, options)


def spawn(
    fn: Callable[..., Result],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    device: object = None,
    timeout: float = DEFAULT_TIMEOUT,
    share_gpu: bool = False,
    check: bool = False,
    on_failure: OnFailure = "raise",
    watch: bool = True,
    nvtx: bool = False,
    **config: int | str,
) -> list[Result]:
    """Run `fn(comm, *args)` in new processes on this machine, and return the results by rank.

    The first rank to fail ends the others, and its error is raised here.
    """
    _, world_size = checked_rank_and_size(0, world_size)
    if not callable(fn) or not isinstance(args, tuple | list):
        raise ArgumentError(f"spawn: got {fn!r} and args={args!r}, expected a function and a tuple")
    options = checked_options(timeout, check, on_failure, watch, nvtx, config)
    pickled(on_failure)
    token = os.environ.get(framing.TOKEN_VARIABLE) or os.urandom(32).hex()
    shared = (
        world_size,
        token,
        _device_to_share(device) if share_gpu else spell_device(device),
        options,
        share_gpu,
    )
    with listen(Address(LOOPBACK, 0)) as listener:
        venues: list[Endpoint] = [listener, *[Address(*listener.getsockname())] * (world_size - 1)]
        entrances = [functools.partial(_enter_spawned, venue, rank, *shared) for rank, venue in enumerate(venues)]
        return run_ranks(fn, args, entrances)


def start_or_join(place: Placement, function: Callable[..., Result], *args: object) -> Result:
    """For commands: run `function(comm, *args)` on every rank, and return this rank's result, or else rank 0's."""
    options: dict[str, Any] = {"device": place.device, "timeout": place.timeout, "share_gpu": place.share_gpu}
    if not place.launched:
        return spawn(function, place.ranks, args, **options)[0]
    with init(**options) as joined:
        return function(joined, *args)


def _enter_spawned(
    venue: Endpoint, rank: int, world_size: int, token: str, device: str | None, options: Options, share_gpu: bool
) -> Communicator:
    os.environ[framing.TOKEN_VARIABLE] = token
    os.environ.update(on_loopback())
    return _meet(lambda _: venue, rank, world_size, _take_device(device, rank, rank, share_gpu), options)


def _device_to_share(device: object) -> str:
    if (text := spell_device(device)) == "cpu":
        raise ArgumentError("device is 'cpu', expected a GPU with share_gpu")
    return text or "cuda"


def _take_device(device: object, rank: int, local_rank: int, share_gpu: bool) -> int:
    """Choose the device of a process that is one rank, and make it the current one."""
    if share_gpu:
        index = choose_device(_device_to_share(device), preferred=0, keep_current=False)
        os.environ.update(sharing_a_gpu(rank))
    else:
        index = choose_device(device, preferred=local_rank, keep_current=False)
    if index != HOST:
        open_gpu(index).make_current()
    return index


def _meet(
    find_venue: Callable[[Deadline], Endpoint], rank: int, size: int, index: int, options: Options
) -> Communicator:
    return Communicator._over(meet(find_venue, rank, size, index, options, framing.token(), options.timeout))

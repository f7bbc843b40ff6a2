"""The ways to a communicator that go through a rendezvous: `init`, `connect`, `join` and `spawn`."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .. import timing
from ..cluster import respawn
from ..cluster.address import LOOPBACK, Address, listen, parse_address
from ..cluster.deadline import Deadline
from ..cluster.environment import loopback_variables
from ..cluster.job import detect
from ..cluster.launch.blame import print_blame_after_tracebacks
from ..cluster.launch.placement import Placement
from ..cluster.launch.spawn import pickle_for_ranks, run_ranks
from ..cluster.rendezvous import framing
from ..cluster.rendezvous.endpoint import Endpoint, endpoint_at, endpoint_of, lone_endpoint
from ..cluster.sharing import ShareGpu, checked_share_gpu, shared_gpu_variables, thread_variables
from ..errors import ArgumentError, PeerLostError
from ..timing import DEFAULT_TIMEOUT
from . import bootstrap, recovery, thread_ranks
from .arguments import checked_rank_and_size
from .arrays.device import HOST, choose_device, device_at, make_current, open_gpu, spell_device
from .communicator import Communicator, core_of, from_core
from .fault.announce import log
from .membership.newcomer import parse_job_address
from .options import OnFailure, Options, checked_options

Result = TypeVar("Result")


def init(
    *,
    device: object = None,
    timeout: float = DEFAULT_TIMEOUT,
    share_gpu: ShareGpu = False,
    check: bool = False,
    on_failure: OnFailure = "raise",
    watch: bool = True,
    nvtx: bool = False,
    **config: int | str,
) -> Communicator:
    """Join the job that a launcher started, or be its only rank. The rank's GPU becomes the current one.

    In a rank that `launch --respawn` has started again, it waits as `join` does.

    Args:
        device: "cpu", "cuda", "cuda:N", an index, or a torch or CuPy device. None is the local rank's GPU, or the CPU
            on a machine that has none.
        timeout: Seconds that the rendezvous, or any call, may be outstanding. `math.inf` is allowed.
        share_gpu: Whether to put all ranks on one GPU, which is good for testing and says nothing about NVLink. True
            uses NCCL's peer-to-peer transport from 2.30.3 on, and sockets before. "sockets" always uses those.
        check: Whether the ranks compare each collective before it runs.
        on_failure: "raise", "exit" to end the process, or a function to call with the error.
        watch: False drops the call record, the watchdog, ranks' names in errors, and recovery, for a cheaper call.
        nvtx: Whether to put an NVTX range round each call.
        **config: Fields of NCCL's ncclConfig_t, as NCCL spells them or in snake case.

    Returns:
        This rank's communicator.

    Raises:
        ArgumentError: An argument, or one of the launcher's variables, is wrong.
        CollectiveTimeoutError: Not all ranks came within the timeout. Its `ranks` are the absent ones.
        MismatchError: The ranks differ in size, engine, NCCL version, `check` or `watch`, or two are on one GPU.
        Error: The GPU driver or libnccl fails, or rank 0 cannot listen.
    """
    job = detect()
    print_blame_after_tracebacks()
    options = checked_options(timeout, check, on_failure, watch, nvtx, config)
    index = _take_device(device, job.rank, job.local_rank, checked_share_gpu(share_gpu))
    comm = _join_again(job.rank, index, options) if respawn.is_newcomer() else None
    if comm is None:
        comm = _meet(functools.partial(endpoint_of, job), job.rank, job.world_size, index, options)
    if member := core_of(comm).member:
        respawn.publish(job.rank, f"{member.router.address}/{member.job}")
    return comm


def _join_again(rank: int, device: int, options: Options) -> Communicator | None:
    """For a rank that the launcher has started again. None if no rank is left, so that all start afresh."""
    for pause in (timing.RESPAWN_ADDRESS_WAIT, 0):
        published = [parse_job_address(address) for address in respawn.addresses()]
        for job in dict.fromkeys(job for _, job in published):
            addresses = [ports[0] for ports, its_job in published if its_job == job]
            with suppress(PeerLostError):
                return from_core(recovery.join(addresses, job, device_at(device), options, rank))
        time.sleep(pause)
    if respawn.job_has_finished():
        raise PeerLostError(f"init: rank {rank} was started again, but the other ranks have finished without it")
    log.warning("pynccl_lite: rank %d was started again, and finds no rank to join, so it starts a new job", rank)
    return None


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
    """Meet the other ranks at an address, with no launcher. A process may do this many times.

    Args:
        address: "host:port" or "[IPv6 address]:port", where rank 0 listens.
        rank: This rank's number.
        world_size: The number of ranks.
        device: As for `init`, but None is the thread's current GPU, or else the rank modulo the number of GPUs.
        timeout: As for `init`.
        check: As for `init`.
        on_failure: As for `init`.
        watch: As for `init`.
        nvtx: As for `init`.
        **config: As for `init`.

    Returns:
        This rank's communicator.

    Raises:
        Error: As for `init`.
    """
    where = parse_address(address)
    options = checked_options(timeout, check, on_failure, watch, nvtx, config)
    rank, world_size = checked_rank_and_size(rank, world_size)
    index = choose_device(device, preferred=rank, keep_current=True)
    if world_size == 1:
        return _meet(lambda _: lone_endpoint(where), rank, world_size, index, options)
    return _meet(lambda _: endpoint_at(where, rank), rank, world_size, index, options)


def join(
    address: str, *, device: object = None, timeout: float = DEFAULT_TIMEOUT, on_failure: OnFailure = "raise"
) -> Communicator:
    """Become a rank of a running job, when it next calls `recover(replace=True)` or `grow`.

    PYNCCL_LITE_TOKEN must hold the job's token. The other options are the job's. The rank's GPU becomes current.

    Args:
        address: The `address` of one of the job's communicators.
        device: As for `connect`, but None is the CPU if the job is there.
        timeout: Seconds to wait to be taken in. Calls then have the job's timeout.
        on_failure: As for `init`.

    Returns:
        This rank's communicator.

    Raises:
        ArgumentError: An argument is wrong, or there is no token.
        CollectiveTimeoutError: The job did not take it in within the timeout.
        MismatchError: It differs from the job in engine or NCCL version, or is on a GPU that a rank has.
        PeerLostError: No rank of the job is left at that address.
        Error: The job has another token, or a release of this package that speaks another protocol.
    """
    options = checked_options(timeout, False, on_failure, True, False, {})
    return from_core(recovery.join(*parse_job_address(address), spell_device(device), options))


def spawn(
    fn: Callable[..., Result],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    device: object = None,
    timeout: float = DEFAULT_TIMEOUT,
    share_gpu: ShareGpu = False,
    check: bool = False,
    on_failure: OnFailure = "raise",
    watch: bool = True,
    nvtx: bool = False,
    **config: int | str,
) -> list[Result]:
    """Run `fn(comm, *args)` in new processes on this machine, one a rank.

    Args:
        fn: A function at the top level of a module. Its communicator is closed when it returns.
        world_size: The number of ranks.
        args: More arguments for `fn`. They are pickled, so each rank has its own copy.
        device: As for `init`.
        timeout: As for `init`.
        share_gpu: As for `init`, or "threads" for one new process with a thread and a current stream for each rank.
            Their kernels then run at the same time. That takes up to 8 ranks, and NCCL 2.30.3 or later.
        check: As for `init`.
        on_failure: As for `init`. A function must be at the top level of a module.
        watch: As for `init`.
        nvtx: As for `init`.
        **config: As for `init`.

    Returns:
        What `fn` returned, by rank.

    Raises:
        ArgumentError: An argument is wrong, or cannot be pickled.
        Error: A rank has failed, and the others have been ended. It names the rank, with its traceback as the cause.
    """
    _, world_size = checked_rank_and_size(0, world_size)
    if not callable(fn) or not isinstance(args, tuple | list):
        raise ArgumentError(f"spawn: got {fn!r} and args={args!r}, expected a function and a tuple")
    options = checked_options(timeout, check, on_failure, watch, nvtx, config)
    share_gpu = checked_share_gpu(share_gpu)
    variables_for_threads = thread_variables(world_size) if share_gpu == "threads" else None
    pickle_for_ranks(on_failure)  # only to refuse one that cannot be
    job = _SpawnedJob(
        world_size=world_size,
        token=os.environ.get(framing.TOKEN_VARIABLE) or os.urandom(32).hex(),
        device=_device_to_share(device) if share_gpu else spell_device(device),
        share_gpu=share_gpu,
        options=options,
    )
    # Rank 0 is handed the listening socket itself, so no other program can take the port meanwhile.
    with listen(Address(LOOPBACK, 0)) as listener:
        address = Address(*listener.getsockname())
        joins = [functools.partial(job.join, listener if rank == 0 else address, rank) for rank in range(world_size)]
        return run_ranks(fn, args, joins, as_threads_with=variables_for_threads)


def start_or_join(placement: Placement, function: Callable[..., Result], *args: object) -> Result:
    """For commands: run `function(comm, *args)` on every rank, and return this rank's result, or else rank 0's."""
    options: dict[str, Any] = {
        "device": placement.device,
        "timeout": placement.timeout,
        "share_gpu": placement.share_gpu,
    }
    if not placement.launched:
        return spawn(function, placement.ranks, args, **options)[0]
    with init(**options) as joined:
        return function(joined, *args)


class _SpawnedJob(NamedTuple):
    """What `spawn` sends each new process, for it to join the others."""

    world_size: int
    token: str
    device: str | None
    share_gpu: ShareGpu
    options: Options

    def join(self, endpoint: Endpoint, rank: int) -> Communicator:
        os.environ[framing.TOKEN_VARIABLE] = self.token
        os.environ.update(loopback_variables())
        if self.share_gpu == "threads":
            index = choose_device(self.device, preferred=0, keep_current=False)
            thread_ranks.enter(index, self.world_size, self.options)
        else:
            index = _take_device(self.device, rank, rank, self.share_gpu)
        return _meet(lambda _: endpoint, rank, self.world_size, index, self.options)


def _device_to_share(device: object) -> str:
    if (text := spell_device(device)) == "cpu":
        raise ArgumentError("device is 'cpu', expected a GPU with share_gpu")
    return text or "cuda"


def _take_device(device: object, rank: int, local_rank: int, share_gpu: ShareGpu) -> int:
    """Choose the device of a process that is one rank, and make it the current one."""
    if share_gpu:
        index = choose_device(_device_to_share(device), preferred=0, keep_current=False)
        os.environ.update(shared_gpu_variables(share_gpu, rank))
    else:
        index = choose_device(device, preferred=local_rank, keep_current=False)
    if index != HOST:
        make_current(open_gpu(index))
    return index


def _meet(
    find_endpoint: Callable[[Deadline], Endpoint | None], rank: int, world_size: int, device: int, options: Options
) -> Communicator:
    token = framing.job_token()
    return from_core(
        bootstrap.from_rendezvous(find_endpoint, rank, world_size, device, options, token, options.timeout)
    )

"""`enable_low_latency`: each step is taken by all ranks, and what goes wrong on one is raised on all."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from .. import timing
from ..errors import ArgumentError, Error, name_ranks
from ..nccl.abi import SIGNATURES
from . import agreement
from .agreement import Ranks
from .arguments import integer
from .backends.base import Backend
from .backends.low_latency import abi, grid
from .backends.low_latency.team import Team
from .backends.nccl.backend import NcclBackend
from .backends.nccl.launch_gate import LaunchGate
from .backends.nccl.memory import Allocation
from .core import Core
from .fault.flight_recorder import OpInfo
from .ops.blocking import blocking_call, require_eager

Result = TypeVar("Result")

DEFAULT_MAX_BYTES = 512 << 10
_NAME = "enable_low_latency"


def enable(comm: Ranks, core: Core, max_bytes: object) -> None:
    core.dispatcher.require_enabled(_NAME)
    with core.dispatcher.claim(_NAME):
        require_eager(core.dispatcher, _NAME, "it waits for the other ranks")
        with agreement.local_checks(comm, _NAME):
            limit = DEFAULT_MAX_BYTES if max_bytes is None else integer(max_bytes)
            if isinstance(max_bytes, bool) or not 0 < limit <= abi.MAX_BYTES:
                raise ArgumentError(f"max_bytes is {max_bytes!r}, expected None or an integer from 1 to 2**30")
        windows = core.dispatcher.windows.registered_names()
        agreement.require_same(comm, _NAME, ", ".join([f"max_bytes={limit}", *windows]))
        if core.backend.low_latency_bytes is None:
            _start_kernels(comm, core, _on_all(comm, lambda: _suitable(core.backend)))
        core.backend.low_latency_bytes = limit
        core.dispatcher.forget_plans()


def _suitable(backend: Backend) -> NcclBackend:
    if not isinstance(backend, NcclBackend):
        raise Error("the communicator is on the CPU, expected a GPU")
    if not 2 <= backend.world_size <= abi.MAX_RANKS:
        raise Error(f"the communicator has a size of {backend.world_size}, expected 2 to {abi.MAX_RANKS} ranks")
    if backend.gpu.compute_major < 8:
        raise Error(f"the GPU is a {backend.gpu.name}, expected one of compute capability 8.0 or later")
    backend.library.require(SIGNATURES["ncclGetPeerDevicePointer"].since, "reaching the peers' memory")
    return backend


def _start_kernels(comm: Ranks, core: Core, backend: NcclBackend) -> None:
    from .backends.low_latency.self_test import SCRATCH_BYTES, SelfTest  # NumPy is slow to import

    gpu, faults, stream = backend.gpu, backend.faults, backend.streams.own.ptr
    gpus = comm.all_gather_json([gpu.uuid, gpu.multiprocessors])
    ranks_on = Counter(uuid for uuid, _ in gpus)
    # Threads that are not in this communicator run their kernels at the same time too.
    max_blocks = min(grid.block_limit(count, max(ranks_on[uuid], LaunchGate.threads)) for uuid, count in gpus)
    inbox_bytes = abi.inbox_bytes(grid.channel_count(max_blocks), backend.world_size)

    def prepare() -> tuple[Team, Allocation, SelfTest]:
        team = Team(gpu, backend.rank, backend.world_size, max_blocks)
        memory = Allocation(backend.library, gpu, inbox_bytes + SCRATCH_BYTES)
        return team, memory, SelfTest(team, gpu, memory.address + inbox_bytes)

    team, memory, self_test = _on_all(comm, prepare)
    with blocking_call(core.dispatcher, _NAME, OpInfo(_NAME)):
        window = backend.register(memory, memory.address, inbox_bytes, symmetric=True)

    def connect() -> None:
        team.connect(_inboxes(backend, window, memory.address), stream)
        backend.team = team

    try:
        _on_all(comm, connect)
        team.set_timeout(timing.SELF_TEST_WAIT)
        with blocking_call(core.dispatcher, _NAME, OpInfo(_NAME)):
            deadline = faults.deadline(faults.options.timeout + timing.SELF_TEST_WAIT)
            with backend.in_use():
                problem = self_test.run(stream, lambda: backend.wait(deadline))
        if problems := agreement.gather_problems(comm, problem):
            rank = min(problems)
            error = Error(f"{_NAME}: the kernels failed their test on {name_ranks(problems)}: {problems[rank]}")
            raise agreement.due_to(problems, comm, error)
    except Error:
        if not faults.lifecycle.has_stopped():  # or else the teardown does this
            with blocking_call(core.dispatcher, _NAME):  # no kernel is running, and no graph has one
                backend.team = None
                backend.deregister(window)
        raise
    team.set_timeout(faults.options.timeout)
    if faults.options.on_failure == "exit" and faults.options.watch:
        team.hold_for_exit()


def _inboxes(backend: NcclBackend, window: object, own: int) -> list[int]:
    addresses = {rank: backend.registrations.address_on(rank, window) for rank in range(backend.world_size)}
    if not all(addresses.values()):
        raise Error(
            "NCCL cannot map all peers' memory. That needs GPUs with peer-to-peer access, in one machine or NVLink "
            'domain, and none of NCCL_WIN_ENABLE=0, NCCL_CUMEM_ENABLE=0 and share_gpu="sockets".'
        )
    return [own if rank == backend.rank else address or 0 for rank, address in addresses.items()]


def _on_all(comm: Ranks, step: Callable[[], Result]) -> Result:
    def make_error(problem: agreement.Problem) -> Error:
        return Error(f"{_NAME}: on {name_ranks(problem.ranks)}, {problem.text}")

    return agreement.run_on_all(comm, step, make_error)

"""What a communicator needs of the thing that moves its bytes."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_void_p
from typing import Any, NamedTuple

from ... import timing
from ...cluster.deadline import Deadline
from ...errors import ArgumentError
from ..arrays.streams import StreamTracker
from ..fault.flight_recorder import OpInfo
from ..fault.handler import FaultHandler
from ..fault.watchdog import Watchdog
from ..lifecycle import Lifecycle
from .steps import BARRIER, Step

# Long bytes and JSON go in pieces with results of at most this size, which bounds their staging buffer on a GPU.
STAGED_BYTES = 8 << 20

# Makes a call, and returns 0, None, or a code for `check_result`. So as a rule no Python stands around the C call.
Enqueue = Callable[[], int | None]
Bind = Callable[[int, int, int], Enqueue]  # given the source's address, the destination's, and the stream
MakeFaultHandler = Callable[[int, int], FaultHandler]  # for the result of a split, given its rank and world size


class Work(NamedTuple):
    """Steps with their addresses and stream."""

    steps: list[Step]
    src: int
    dst: int
    stream: int
    is_message: bool = False  # whether it is a `send` or a `recv`, and no collective


class RegistrationKey(c_void_p):
    """A handle of registered memory. NCCL's may be null, so it is a key by identity."""

    __hash__ = object.__hash__


class Backend(ABC):
    """One rank's connection to the others. A method with no body here is one that the host backend has no use for."""

    name: str  # `comm.engine`
    device: int  # a GPU's index, or HOST
    streams: StreamTracker | None = None
    watchdog: Watchdog | None = None
    has_thread_ranks = False  # whether its ranks are threads on one GPU, which need `together`
    buffers_sends = False  # whether a finished call may have left data in buffers that end with the communicator
    spins = False  # whether its wait for another rank keeps a kernel running
    low_latency_bytes: int | None = None  # the largest message for our own kernels, once they are enabled

    def __init__(self, faults: FaultHandler) -> None:
        self.faults = faults
        self.rank = faults.identity.rank
        self.world_size = faults.identity.world_size
        self.connected: set[Hashable] = set()  # the `connections` of earlier launches
        self.split_numbers = itertools.count()

    # Launching

    @abstractmethod
    def compile(self, steps: list[Step]) -> Bind:
        """Do once what does not depend on addresses or the stream. Raises ArgumentError if it cannot run the steps."""

    @abstractmethod
    def launch_together(self, batch: Sequence[tuple["Backend", Work]]) -> None:
        """Launch work of this and other backends of its class, so that none of it waits for the rest."""

    @abstractmethod
    def block_messages(self, step: Step, stream: int, buffer_number: int) -> Iterator[Work]:
        """The plain sends or receives that move a step's blocks. Launch each before asking for the next.

        Transfers that run beside each other need different buffers.
        """

    def launch_blocks(self, batch: Sequence[tuple["Backend", Work]]) -> None:
        """`launch_together` for blocks. It goes in rounds, each with the next message to and from each peer.

        So a peer that is late holds up the others. One stream and a bounded buffer allow nothing else, and the host
        backend does the same, so that an order of calls that would deadlock on a GPU shows on the CPU.
        """
        tracks: dict[Backend, dict[Hashable, list[Work]]] = defaultdict(lambda: defaultdict(list))
        for backend, work in batch:
            tracks[backend][work.steps[0].name, work.steps[0].peer].append(work)

        def messages(backend: Backend, track: list[Work], buffer_number: int) -> Iterator[tuple[Backend, Work]]:
            for work in track:
                for message in backend.block_messages(work.steps[0], work.stream, buffer_number):
                    yield backend, message

        by_track = [
            messages(backend, track, number)
            for backend, own in tracks.items()
            for number, track in enumerate(own.values())
        ]
        for one_round in itertools.zip_longest(*by_track):
            self.launch_together([message for message in one_round if message])

    def compile_blocks(self, steps: list[Step]) -> Bind:
        return lambda src, dst, stream: functools.partial(self.launch_blocks, [(self, Work(steps, src, dst, stream))])

    def check_result(self, code: int, op_name: str) -> None:
        """Deal with a launch that returned other than 0: raise its error, or wait until it has been enqueued."""

    def has_lasting_error(self) -> bool:
        """After a call whose arguments it refused: whether it will refuse later ones too."""
        return False

    def connections(self, steps: list[Step]) -> frozenset[Hashable]:
        """What the steps may have to set up with other ranks on first use. Such a launch can block."""
        return frozenset()

    def run_interruptibly(self, function: Callable[[], object], op_name: str, deadline: Deadline) -> None:
        """Make a call that can block on other ranks, so that the deadline and Ctrl-C end the wait."""
        function()

    def in_use(self) -> AbstractContextManager[None]:
        """Keep it from being freed, in a thread that its caller may give up on."""
        return nullcontext()

    def together(self, op_name: str, calls: Sequence[OpInfo], deadline: Deadline) -> AbstractContextManager[None]:
        """Around enqueueing calls, for ranks that have to do that at the same time."""
        return nullcontext()

    # Waiting

    def wait(self, deadline: Deadline) -> None:
        """Return when all that was launched has finished."""

    def stream_deadline(self) -> Deadline:
        """For `wait`, whose streams may also hold the program's own work. The watchdog times the calls among it."""
        return self.faults.deadline(self.faults.options.timeout * (timing.QUEUED_TIMEOUTS if self.watchdog else 1))

    def set_timeout(self, seconds: float) -> None:
        """It holds at once, also for calls that are running on the GPU."""
        self.faults.options = self.faults.options._replace(timeout=seconds)

    @abstractmethod
    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        """Run one step from `data` to a result of `nbytes`, and wait for it."""

    def all_gather_bytes(self, data: bytes, deadline: Deadline | None = None) -> list[bytes]:
        """Every rank's bytes, whatever their lengths."""
        deadline, size = deadline or self.faults.deadline(), self.world_size
        packed = self.run_on_bytes(Step("AllGather", 8), len(data).to_bytes(8, "little"), 8 * size, deadline)
        lengths = [int.from_bytes(packed[8 * rank : 8 * rank + 8], "little") for rank in range(size)]
        deadline = self.faults.deadline_once_begun(deadline)
        longest, most = max(lengths), STAGED_BYTES // size
        pieces: list[list[bytes]] = [[] for _ in lengths]
        for start in range(0, longest, most):
            nbytes = min(most, longest - start)
            own = data[start : start + nbytes].ljust(nbytes)
            packed = self.run_on_bytes(Step("AllGather", nbytes), own, nbytes * size, deadline)
            for rank, length in enumerate(lengths):
                if length > start:
                    pieces[rank].append(packed[nbytes * rank : nbytes * rank + min(nbytes, length - start)])
        return [b"".join(each) for each in pieces]

    @abstractmethod
    def split(
        self, color: int | None, key: int, lifecycle: Lifecycle, make_faults: MakeFaultHandler
    ) -> "Backend | None":
        """The backend of this rank's color, or None. If this raises, the caller closes the new `lifecycle`."""

    # Memory

    @abstractmethod
    def empty(self, shape: object, dtype: object) -> Any:
        """For `comm.empty`."""

    def free_dropped_memory(self) -> None:
        """Free the memory of `empty` that no array uses any more."""

    def require_registration(self, symmetric: bool) -> None:
        """Raise ArgumentError if the library cannot register memory in this way."""

    def register(self, array: object, address: int, nbytes: int, symmetric: bool) -> object:
        """Keep the array alive, and return a key for `deregister`."""
        return RegistrationKey(address)

    def deregister(self, key: object) -> None:
        """Only when no call uses the memory."""

    def mem_pool(self, on_segment: Callable[[int, int], None]) -> Any:
        """For `comm.mem_pool`. `on_segment` gets the address and size of each allocation that the pool makes."""
        raise ArgumentError("mem_pool: the communicator is on the CPU, expected a GPU")

    def require_suspending(self, op_name: str) -> None:
        """Raise ArgumentError unless it can `suspend` and `resume`."""

    def suspend(self, deadline: Deadline) -> None:
        """Free what memory it can. All ranks call it, with no call outstanding."""
        self.run_on_bytes(BARRIER, bytes(4), 4, deadline)

    def resume(self, deadline: Deadline) -> None:
        """Undo that, on all ranks."""
        self.run_on_bytes(BARRIER, bytes(4), 4, deadline)

    def memory_stats(self) -> dict[str, int]:
        """Its bytes of GPU memory: "suspendable", "persistent" and "total"."""
        return {"suspendable": 0, "persistent": 0, "total": 0}

    # Ending, once the lifecycle is CLOSED or ABORTED

    def close(self) -> None:
        """Free what can be freed without waiting."""

    def wait_until_freed(self, deadline: Deadline) -> bool:
        """Give the rest some time, and tell whether that was enough."""
        return True

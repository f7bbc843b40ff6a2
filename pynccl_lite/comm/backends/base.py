"""What a communicator needs of the thing that moves its bytes."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ...cluster.deadline import Deadline
from ..arrays.streams import Streams
from ..fault.flight_recorder import IDLE, WAITING
from ..fault.handler import Health
from ..fault.watchdog import Mark, Watchdog
from .steps import Step

Launch = Callable[[], int]
Aim = Callable[[int, int, int], Launch]  # the launch for a source, a destination and a stream
HealthOf = Callable[[int, int], Health]  # of a split's part, given the rank in it and its size


class Work(NamedTuple):
    """Steps with their buffers and stream."""

    engine: Any
    steps: list[Step]
    src: int
    dst: int
    stream: int = 0


class Backend(ABC):
    """A launch returns 0, or a code for `settle`: that leaves nothing around the C call in the common case."""

    name: str
    device: int
    streams: Streams | None = None
    watchdog: Watchdog | None = None
    spoilt = False  # whether it was stopped with calls unfinished

    def __init__(self, health: Health) -> None:
        self.health = health
        self.rank = health.rank
        self.world_size = health.world_size
        self.launching = False  # a thread is in a launch
        self.waiting = False  # or in a call that waits
        self.connected: set[Hashable] = set()  # the `connections` of earlier launches
        self.splits = itertools.count()

    def activity(self) -> str:
        behind = self.watchdog.activity() if self.watchdog else IDLE
        return WAITING if behind == IDLE and (self.launching or self.waiting) else behind

    def patience(self) -> Deadline:
        """For a wait on streams that may also hold the program's own work."""
        return self.health.deadline(self.watchdog.patience() if self.watchdog else None)

    def connections(self, steps: list[Step]) -> frozenset[Hashable]:
        """What the steps may have to set up with other ranks on first use. Such a launch goes through `connect`."""
        return frozenset()

    def connect(self, launch: Callable[[], None], doing: str, deadline: Deadline) -> None:
        launch()

    def used(self) -> AbstractContextManager[None]:
        """Keep it from being freed, for a thread that its caller may give up on."""
        return nullcontext()

    def insist(self, mark: Mark) -> None:
        """Deal with a watchdog's mark that failed."""
        raise AssertionError("there is no watchdog")

    @classmethod
    @abstractmethod
    def launch_together(cls, batch: Sequence[Work]) -> int:
        """Launch work of one or several engines of this class so that none of it waits for the rest."""

    def compile(self, steps: list[Step]) -> Aim:
        return lambda src, dst, stream: functools.partial(self.launch_together, [Work(self, steps, src, dst, stream)])

    def settle(self, code: int, doing: str) -> None:
        """Deal with what a launch returned."""
        raise AssertionError(f"{doing} returned {code}")

    def has_lasting_error(self) -> bool:
        """After a call that was refused: whether later ones will be too."""
        return False

    @abstractmethod
    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        """Run one step from `data` to a result of `nbytes`, and wait for it."""

    @abstractmethod
    def wait(self, deadline: Deadline) -> None:
        """Return when all that was launched has finished."""

    @abstractmethod
    def split(self, color: int | None, key: int, health_of: HealthOf) -> "Backend | None": ...

    @abstractmethod
    def empty(self, shape: object, dtype: object) -> Any: ...

    def tidy(self) -> None:
        """Free the memory of `empty` that has been dropped."""

    def require_registration(self, symmetric: bool) -> None:
        """Refuse what the library lacks."""

    def register(self, array: object, address: int, nbytes: int, symmetric: bool) -> object:
        """Return a key for `deregister`."""

    def deregister(self, key: object) -> None:
        """Only when no call uses the memory."""

    @abstractmethod
    def close(self, *, abort: bool) -> None:
        """Begin to free it."""

    def await_freed(self, deadline: Deadline) -> None:
        """Give `close` some time to finish."""

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, whatever their lengths."""
        deadline, size = self.health.deadline(), self.world_size
        packed = self.run_on_bytes(Step("AllGather", 8), len(data).to_bytes(8, "little"), 8 * size, deadline)
        lengths = [int.from_bytes(packed[8 * rank : 8 * rank + 8], "little") for rank in range(size)]
        most = max(lengths)
        packed = self.run_on_bytes(Step("AllGather", most), data.ljust(most), most * size, deadline)
        return [packed[most * rank : most * rank + length] for rank, length in enumerate(lengths)]

    def broadcast_bytes(self, data: bytes, root: int) -> bytes:
        deadline = self.health.deadline()
        packed = self.run_on_bytes(Step("Broadcast", 8, peer=root), len(data).to_bytes(8, "little"), 8, deadline)
        length = int.from_bytes(packed, "little")
        return self.run_on_bytes(Step("Broadcast", length, peer=root), data, length, deadline)

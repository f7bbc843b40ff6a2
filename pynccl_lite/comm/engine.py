"""What a communicator needs of the thing that moves its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..cluster.deadline import Deadline
from .steps import Step
from .streams import Streams


class Work(NamedTuple):
    """Steps with their buffers and stream."""

    engine: Any
    steps: list[Step]
    src: int
    dst: int
    stream: int = 0


class Engine(ABC):
    """A launch returns 0, or a code for `settle`: that leaves nothing around the C call in the common case."""

    name: str
    rank: int
    world_size: int
    device: int
    timeout: float
    streams: Streams | None = None

    @classmethod
    @abstractmethod
    def launch_together(cls, batch: Sequence[Work]) -> int:
        """Launch work of one or several engines of this class so that none of it waits for the rest."""

    def compile(self, steps: list[Step]) -> Callable[[int, int, Any], int]:
        """A launch that takes source, destination and a stream from `Streams.current`."""
        return lambda src, dst, stream: self.launch_together([Work(self, steps, src, dst, stream)])

    def freeze(self, work: Work) -> Callable[[], int]:
        """A launch that takes nothing."""
        return lambda: self.launch_together([work])

    def settle(self, code: int, doing: str) -> None:
        """Deal with what a launch returned."""
        raise AssertionError(f"{doing} returned {code}")

    @abstractmethod
    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        """Run one step from `data` to a result of `nbytes`, and wait for it."""

    @abstractmethod
    def wait(self, deadline: Deadline) -> None:
        """Return when all that was launched has finished."""

    @abstractmethod
    def split(self, color: int | None, key: int) -> "Engine | None": ...

    @abstractmethod
    def close(self, *, abort: bool) -> None: ...

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, whatever their lengths."""
        deadline, size = Deadline(self.timeout), self.world_size
        packed = self.run_on_bytes(Step("AllGather", 8), len(data).to_bytes(8, "little"), 8 * size, deadline)
        lengths = [int.from_bytes(packed[8 * rank : 8 * rank + 8], "little") for rank in range(size)]
        most = max(lengths)
        packed = self.run_on_bytes(Step("AllGather", most), data.ljust(most), most * size, deadline)
        return [packed[most * rank : most * rank + length] for rank, length in enumerate(lengths)]

    def broadcast_bytes(self, data: bytes, root: int) -> bytes:
        deadline = Deadline(self.timeout)
        packed = self.run_on_bytes(Step("Broadcast", 8, peer=root), len(data).to_bytes(8, "little"), 8, deadline)
        length = int.from_bytes(packed, "little")
        return self.run_on_bytes(Step("Broadcast", length, peer=root), data, length, deadline)

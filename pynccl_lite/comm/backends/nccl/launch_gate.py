"""Launching together, for ranks that are threads of one process on one GPU.

They share a CUDA context, in which much that looks harmless waits for every running kernel: a free, a kernel's first
launch, `torch.cuda.synchronize()`. A rank that did such a thing while a peer's kernel polled for it would never make
its own call. So a call is enqueued only once all ranks that take part have come to it, and returns only once all have
enqueued it. No rank then runs its program while a kernel lacks its counterpart.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ....cluster.deadline import Deadline
from ....errors import CollectiveTimeoutError, name_ranks
from ...fault.announce import Identity
from ...fault.diagnosis import first_unmatched_call
from ...fault.flight_recorder import OpInfo


class _Counts:
    """How many calls on each track the ranks of one communicator have come to, and have enqueued."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.arrived: dict[int, Counter[str]] = {}
        self.enqueued: dict[int, Counter[str]] = {}


_by_communicator: "weakref.WeakValueDictionary[str, _Counts]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class LaunchGate:
    """One rank's gate. Make it before the communicator's first collective, after which all ranks have theirs."""

    threads = 0  # how many ranks `spawn` has started as threads of this process

    def __init__(self, identity: Identity) -> None:
        self._rank = identity.rank
        with _lock:
            self._counts = _by_communicator.setdefault(identity.name, _Counts())
        with self._counts.changed:
            self._counts.arrived[self._rank] = Counter()
            self._counts.enqueued[self._rank] = Counter()

    @contextmanager
    def together(self, op_name: str, calls: Sequence[OpInfo], deadline: Deadline) -> Iterator[None]:
        """Around enqueueing these calls."""
        self._count_and_wait(self._counts.arrived, op_name, calls, deadline)
        yield
        self._count_and_wait(self._counts.enqueued, op_name, calls, deadline)

    def meet(self, op_name: str, deadline: Deadline) -> None:
        """Wait for all ranks, with no kernel."""
        with self.together(op_name, [OpInfo(op_name)], deadline):
            pass

    def _count_and_wait(
        self, counts: dict[int, Counter[str]], op_name: str, calls: Sequence[OpInfo], deadline: Deadline
    ) -> None:
        rank, own = self._rank, counts[self._rank]
        with self._counts.changed:
            own.update(call.track for call in calls)
            self._counts.changed.notify_all()
            behind = [other for other in counts if other != rank]
            while behind := [other for other in behind if first_unmatched_call(rank, own, other, counts[other])]:
                if deadline.passed:
                    raise CollectiveTimeoutError(
                        f"{op_name}: threads that share a GPU make it together, and {name_ranks(behind)} "
                        f"did not come within {deadline}",
                        behind,
                    )
                self._counts.changed.wait(deadline.poll_interval())

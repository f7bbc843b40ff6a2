"""The state of a communicator. One `Lifecycle` owns it: other objects report events to it, read it and wait on it."""

import os
import threading
import weakref
from enum import Enum

from ..cluster import clock


class CommState(Enum):
    """Calls are accepted in RUNNING alone."""

    STARTING = "starting"  # the backend is connecting to the other ranks
    RUNNING = "running"
    FAILED = "failed"  # calls raise the failure, and its kernels are stopped
    CLOSING = "closing"  # the other ranks are being told, and its graphs destroyed
    CLOSED = "closed"  # in good order; the backend may now free everything
    ABORTED = "aborted"  # likewise, after a failure or without waiting for its calls
    FORKED = "forked"  # this process is a fork of its owner, and must leave it alone


# By their own names too, since each call compares with RUNNING, and a member is slow to look up on its enum.
STARTING, RUNNING, FAILED, CLOSING, CLOSED, ABORTED, FORKED = CommState

TRANSITIONS: dict[CommState, tuple[CommState, ...]] = {
    STARTING: (RUNNING, FAILED, CLOSING, FORKED),
    RUNNING: (FAILED, CLOSING, FORKED),
    FAILED: (CLOSING, FORKED),
    CLOSING: (CLOSED, ABORTED),
    CLOSED: (),
    ABORTED: (),
    FORKED: (),
}

_all: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()


class Lifecycle:
    """A communicator's state, and its failure if any. It holds the clock until it is closed. Any thread may use it.

    An event that `TRANSITIONS` does not allow is ignored, so of threads that race to fail or to close it, one wins.
    """

    def __init__(self) -> None:
        self.state = STARTING
        self.failure: BaseException | None = None  # the first; it stays after closing
        self.failure_delivered = False  # whether the program has had it, as an exception or through `on_failure`
        self.results_lost = False  # whether calls were stopped unfinished, and so have left garbage
        self._owner = os.getpid()
        self._changed = threading.Condition()
        _all.add(self)
        clock.hold(self)

    # Events

    def start(self) -> None:
        """The backend has connected."""
        self._move(RUNNING)

    def fail(self, failure: BaseException) -> bool:
        """Record the failure, and return True, unless it has failed or closed already."""
        with self._changed:
            if FAILED not in TRANSITIONS[self.state]:
                return False
            self.failure = failure  # first, for threads that see the state without the lock
            return self._move(FAILED)

    def begin_close(self) -> bool:
        """Refuse all calls from now on. Returns True to the one caller that must then call `finish_close`."""
        return self._move(CLOSING)

    def finish_close(self, *, abort: bool) -> None:
        """Let the backend free everything."""
        self._move(ABORTED if abort else CLOSED)

    def note_failure_delivered(self) -> None:
        self.failure_delivered = True

    def note_results_lost(self) -> None:
        self.results_lost = True

    def forked(self) -> None:
        """In a forked child. Another thread may have held the lock, and no thread but this one has survived."""
        self._changed = threading.Condition()
        self._move(FORKED)

    def _move(self, state: CommState) -> bool:
        with self._changed:
            if state not in TRANSITIONS[self.state]:
                return False
            self.state = state
            if not TRANSITIONS[state]:
                clock.release(self)
            self._changed.notify_all()
            return True

    # Questions

    def has_stopped(self) -> bool:
        """Whether it has failed or is closed. Every wait for other ranks gives up then."""
        return self.state not in (STARTING, RUNNING)

    def is_closed(self) -> bool:
        """Whether calls raise ClosedError."""
        return self.state in (CLOSING, CLOSED, ABORTED, FORKED)

    def why_closed(self) -> str:
        if self.state is FORKED:
            return f"the communicator belongs to process {self._owner}, from which this one was forked"
        return "the communicator is closed"

    # Waits, for the thread that stops and frees the backend

    def wait_until_failed_or_closed(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure is not None or self.state in (CLOSED, ABORTED))

    def wait_until_closed(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.state in (CLOSED, ABORTED))


def _disown_all() -> None:
    for lifecycle in list(_all):
        lifecycle.forked()


os.register_at_fork(after_in_child=_disown_all)

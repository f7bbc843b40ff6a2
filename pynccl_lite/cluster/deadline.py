"""The moment at which a wait gives up."""

import threading
import time
from collections.abc import Callable
from numbers import Real

from .. import timing
from ..errors import ArgumentError


def checked_timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ArgumentError(f"timeout is {seconds!r}, expected a positive number of seconds, or math.inf")
    return float(seconds)


class Deadline:
    """It also passes, at once, when `alarm` returns something true."""

    def __init__(self, seconds: float, alarm: Callable[[], object] | None = None) -> None:
        self.seconds = seconds
        self.alarm = alarm
        self._end = time.monotonic() + seconds

    def __str__(self) -> str:
        return spell_seconds(self.seconds)

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end or bool(self.alarm and self.alarm())

    def left(self, at_most: float = 1e6) -> float:
        """Seconds left, in the range that sockets and locks accept: 0 would mean "do not block"."""
        return max(1e-3, min(at_most, self._end - time.monotonic()))

    def nap(self, at_most: float = 1e6) -> float:
        """How long to block before looking at `passed` again."""
        return self.left(min(at_most, timing.CANCEL_POLL) if self.alarm else at_most)

    def wait(self, event: threading.Event) -> bool:
        while not event.wait(self.nap()):
            if self.passed:
                return False
        return True


def spell_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"

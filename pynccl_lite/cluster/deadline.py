"""The moment at which a wait gives up."""

import threading
from collections.abc import Callable
from numbers import Real

from .. import timing
from ..errors import ArgumentError
from . import clock


def checked_timeout(seconds: object, name: str = "timeout") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ArgumentError(f"{name} is {seconds!r}, expected a positive number of seconds, or math.inf")
    return float(seconds)


class Deadline:
    """A time `seconds` from now, which may be infinite. It also passes, at once, when `is_cancelled` says so.

    Its time is that of `clock`, which can fall behind the system's. So when a wait for `left()` ends, ask `passed`.
    """

    def __init__(self, seconds: float, is_cancelled: Callable[[], bool] | None = None) -> None:
        self.seconds = seconds
        self.is_cancelled = is_cancelled
        self._end = clock.now() + seconds

    def __str__(self) -> str:
        return spell_seconds(self.seconds)

    @property
    def passed(self) -> bool:
        return clock.now() >= self._end or (self.is_cancelled is not None and self.is_cancelled())

    def left(self, at_most: float = 1e6) -> float:
        """Seconds left, in the range that sockets and locks accept: 0 would mean "do not block"."""
        return max(1e-3, min(at_most, self._end - clock.now()))

    def remaining(self) -> float:
        """Seconds left, to tell another rank. JSON has no infinity, so that is some 30 years."""
        return self.left(1e9)

    def poll_interval(self, at_most: float = 1e6) -> float:
        """How long to block before looking at `passed` again."""
        if self.is_cancelled is not None:
            at_most = min(at_most, timing.CANCEL_POLL)
        return self.left(at_most)

    def wait(self, event: threading.Event) -> bool:
        """Wait for the event, and tell whether it came in time."""
        while not event.wait(self.poll_interval()):
            if self.passed:
                return False
        return True


def spell_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"

"""The moment at which a wait gives up."""

import time
from numbers import Real

from ..errors import ArgumentError

DEFAULT_TIMEOUT = 600.0


def checked_timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ArgumentError(f"timeout is {seconds!r}, expected a positive number of seconds, or math.inf")
    return float(seconds)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s" if self.seconds < 100 else f"{self.seconds:.0f} s"

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def left(self, at_most: float = 1e6) -> float:
        """Seconds left, in the range that sockets and locks accept: 0 would mean "do not block"."""
        return max(1e-3, min(at_most, self._end - time.monotonic()))

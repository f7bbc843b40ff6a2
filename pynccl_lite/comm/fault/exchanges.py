"""A deadline for waits on the same ranks that go past the communicator, such as an engine's broadcast over Gloo."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ... import timing
from ...cluster.deadline import Deadline
from ...errors import CollectiveTimeoutError
from .handler import FaultHandler


class ExchangeWatch:
    """Fails the communicator when an exchange is overdue. It cannot end the wait: that is for `on_failure`."""

    def __init__(self, faults: FaultHandler) -> None:
        self._faults = faults
        self._activity = faults.activity
        threading.Thread(target=self._check_clock, name="pynccl_lite exchanges", daemon=True).start()

    @contextmanager
    def watch(self, name: str, seconds: float) -> Iterator[None]:
        """Around a wait that all ranks make. Those that are not in one when the time is up are at fault."""
        self._activity.exchange = name, Deadline(seconds)
        try:
            yield
        finally:
            self._activity.exchange = None

    def _check_clock(self) -> None:
        strikes = 0
        while not self._faults.lifecycle.has_stopped():
            time.sleep(timing.WATCHDOG_TICK)
            exchange = self._activity.exchange
            strikes = strikes + 1 if exchange and exchange[1].passed else 0
            if exchange and strikes == timing.WATCHDOG_STRIKES:
                name, deadline = exchange
                self._faults.diagnose_and_fail(CollectiveTimeoutError(f"{name} did not finish within {deadline}"))

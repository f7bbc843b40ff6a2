"""Ending a set of processes: SIGTERM, a wait, and then SIGKILL."""

import signal
import time
from collections.abc import Callable

from ... import timing
from ..deadline import Deadline


def terminate_then_kill(signal_all: Callable[[int], None], any_left: Callable[[], bool], seconds: float) -> None:
    """Ask processes to end, and kill those that do not. Ctrl-C in between kills them at once.

    Args:
        signal_all: Sends a signal to each of the processes.
        any_left: Reaps those that have ended, and tells whether any is left.
        seconds: The time from SIGTERM to SIGKILL.
    """
    if not any_left():
        return
    try:
        signal_all(signal.SIGTERM)
        deadline = Deadline(seconds)
        while any_left() and not deadline.passed:
            time.sleep(timing.TERMINATE_POLL)
    finally:
        kill(signal_all, any_left)


def kill(signal_all: Callable[[int], None], any_left: Callable[[], bool]) -> None:
    """Kill processes, and wait at most KILL_WAIT for them to go.

    Args:
        signal_all: Sends a signal to each of the processes.
        any_left: Reaps those that have ended, and tells whether any is left.
    """
    deadline = Deadline(timing.KILL_WAIT)
    while any_left() and not deadline.passed:
        signal_all(signal.SIGKILL)  # again each time, since they may be forking
        time.sleep(timing.TERMINATE_POLL)

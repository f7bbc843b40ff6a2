"""The clock of all timeouts. It leaves out the time in which this process did not run, as under a scheduler's SIGSTOP.

Nothing tells a process that it was stopped. So while anyone holds the clock, one thread reads it at a steady beat, and
a long gap between two readings counts as CLOCK_GAP. Every reading is a beat, whichever thread's: so a waiter that wakes
before that thread is not deceived, and time does not stand still if a finalizer blocks that thread.

The same thread runs the `checks`, so that a watchdog needs none of its own to keep time.
"""

import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .. import timing

# Each is called at each beat. It must not block, and gives what may to `hand_off`.
checks: set[Callable[[], None]] = set()

_holders: "weakref.WeakSet[object]" = weakref.WeakSet()
_lock = threading.Lock()  # for starting and ending the thread
_has_thread = False
_longest_gap = math.inf  # that counts in full. It is finite only while the thread beats.
_last_reading = time.monotonic()
_left_out = 0.0


def now() -> float:
    """Seconds, like `time.monotonic`, and at its pace while no one holds the clock. They never go backwards."""
    global _last_reading, _left_out
    longest_gap = math.inf if sys.is_finalizing() else _longest_gap  # by then Python has ended the thread
    reading = time.monotonic()
    # No call from here on, so Python does not switch threads between the two changes.
    if reading > _last_reading:
        gap, _last_reading = reading - _last_reading, reading
        if gap > longest_gap:
            _left_out += gap - longest_gap
    return _last_reading - _left_out


def hold(holder: object) -> None:
    """Leave suspensions out, until `release` or until the holder is dropped."""
    global _has_thread
    with _lock:
        _holders.add(holder)
        if not _has_thread and _start_thread(_beat, "pynccl_lite clock"):
            _has_thread = True
            _count_gaps_up_to(timing.CLOCK_GAP)


def release(holder: object) -> None:
    _holders.discard(holder)


@contextmanager
def running() -> Iterator[None]:
    """Hold the clock for a block."""
    holder = threading.Event()  # anything that takes a weak reference
    hold(holder)
    try:
        yield
    finally:
        release(holder)


def hand_off(function: Callable[[], object], name: str) -> None:
    """For a check: run a function in a passing thread. Where none can start, the beat pauses for it."""
    if not _start_thread(function, name):
        _count_gaps_up_to(math.inf)
        try:
            function()
        finally:
            _count_gaps_up_to(timing.CLOCK_GAP)


def _beat() -> None:
    global _has_thread
    while True:
        time.sleep(timing.CLOCK_BEAT)
        now()
        _run_checks()
        with _lock:
            if not _holders:
                _has_thread = False
                _count_gaps_up_to(math.inf)
                return


def _run_checks() -> None:
    for check in list(checks):
        try:
            check()
        except Exception:  # the other checks still need this thread
            checks.discard(check)
            logging.getLogger("pynccl_lite").exception("pynccl_lite: a watchdog has stopped keeping time")


def _count_gaps_up_to(seconds: float) -> None:
    global _longest_gap
    now()  # the gap so far counts by the old rule
    _longest_gap = seconds


def _start_thread(function: Callable[[], object], name: str) -> bool:
    try:
        threading.Thread(target=function, name=name, daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        return False
    return True


def _reset_in_child() -> None:
    """The thread has not survived the fork, and may have held the lock."""
    global _lock, _has_thread
    _lock, _has_thread = threading.Lock(), False
    _holders.clear()
    checks.clear()
    _count_gaps_up_to(math.inf)


os.register_at_fork(after_in_child=_reset_in_child)

"""Ending a communicator: on request, when the interpreter exits, and in a forked child."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ..cluster.deadline import Deadline
from ..errors import ArgumentError, Error
from .fault.flight_recorder import IDLE
from .fault.handler import log
from .ops.state import State
from .process_exit import leave_abruptly

if TYPE_CHECKING:
    from .graphs.capture import Graph

_TEARDOWN_SECONDS = 3.0
_EXIT_WORK_SECONDS = 2.0
_EXIT_TEARDOWN_SECONDS = 1.0

_open: "dict[Lifetime, None]" = {}  # oldest first
_hooked: set[int] = set()


class Lifetime:
    def __init__(self, state: State) -> None:
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._state = state
        self._engine = state.engine
        _open[self] = None
        _hook_exit()

    def close(self) -> None:
        state, health = self._state, self._state.health
        if state.closed:
            return
        if state.capture:
            raise ArgumentError("close: the communicator is in a capture, which must end first")
        try:
            self._await_work(self._engine.patience)
        except Error as error:
            health.blame(error)
            self._engine.spoilt = True
        except BaseException:
            self.abort()
            raise
        self.end(None)
        if health.failure and self._owes_warning():  # this is the last chance
            raise health.failure

    def abort(self) -> None:
        self.end("aborted its communicator")

    def end(self, why: str | None, seconds: float = _TEARDOWN_SECONDS) -> None:
        """Free it, and wait a while for that. A `why` or a failure makes it an abort."""
        if self._begin_end(why):
            deadline = Deadline(seconds)
            self._state.health.hang_up()
            self._engine.await_freed(deadline)

    def _await_work(self, deadline: Callable[[], Deadline]) -> None:
        if self._state.failure is None:
            self._engine.waiting = True
            try:
                self._engine.wait(deadline())
            finally:
                self._engine.waiting = False

    def _begin_end(self, why: str | None) -> bool:
        if _open.pop(self, False) is False:
            return False
        state = self._state
        state.set(closed="the communicator is closed")
        if state.failure is not None:
            why = f"gave up after {type(state.failure).__name__}"
        try:
            state.health.end(why)
            for graph in list(self.graphs):
                graph.close()
        finally:
            self._engine.close(abort=why is not None)
        return True

    def _owes_warning(self) -> bool:
        """Whether the program may have read garbage, and has not been told."""
        health = self._state.health
        told = any(each.told for each in (health, *health.relatives))
        return isinstance(health.failure, Error) and self._engine.spoilt and not told

    def _exit(self, deadline: Deadline) -> None:
        engine, why = self._engine, None
        if crash := _uncaught():
            why = f"exited with an uncaught {type(crash).__name__}"
        else:
            try:
                self._await_work(lambda: engine.health.deadline(deadline.left()))
            except Error:
                if engine.watchdog is None or engine.activity() != IDLE:  # or else it was the program's own work
                    why = "exited with calls unfinished"
                    log.error("pynccl_lite: rank %d %s, which are lost; close() would wait for them", engine.rank, why)
        self._begin_end(why)


def _uncaught() -> BaseException | None:
    """The exception that is ending the program. An interactive interpreter survives those that it has shown."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return None if isinstance(error, SystemExit) else error


def _exit_all() -> None:
    ending, deadline = list(reversed(_open)), Deadline(_EXIT_WORK_SECONDS)
    for each in ending:
        with suppress(Error):
            each._exit(deadline)
    deadline = Deadline(_EXIT_TEARDOWN_SECONDS)
    for each in ending:
        each._state.health.hang_up(deadline)
        each._engine.await_freed(deadline)
    if any(each._owes_warning() for each in ending):
        log.error("pynccl_lite: the exit status is 1, since the program may have used garbage and never learnt of it")
        leave_abruptly(1)


def _hook_exit() -> None:
    if os.getpid() not in _hooked:
        _hooked.add(os.getpid())
        atexit.register(_exit_all)
        # A process that multiprocessing forked leaves through os._exit, past atexit.
        if (util := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
            util.Finalize(None, _exit_all, exitpriority=0)


def _disown_all() -> None:
    """Nothing may be freed or said here: NCCL's threads and CUDA did not survive the fork."""
    for each in _open:
        each._state.set(closed=f"the communicator belongs to process {os.getppid()}, from which this one was forked")
    _open.clear()


os.register_at_fork(after_in_child=_disown_all)

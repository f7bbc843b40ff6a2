"""Ending a communicator: on request, when the interpreter exits, and in a forked child."""

import atexit
import os
import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from ..cluster.deadline import Deadline
from ..errors import ArgumentError, Error
from .state import State
from .watch.health import log

if TYPE_CHECKING:
    from .graphs import Graph

_TEARDOWN_SECONDS = 3.0
_EXIT_WORK_SECONDS = 2.0
_EXIT_TEARDOWN_SECONDS = 1.0
_ABORTED = "aborted its communicator"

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
        self._engine.waiting, unfinished = state.failure is None, False
        try:
            if self._engine.waiting:
                self._engine.wait(health.deadline())
        except Error as error:
            health.blame(error)
            unfinished = True
        except BaseException:
            self.abort()
            raise
        self._engine.waiting = False
        self.end(None)
        self._engine.await_freed(Deadline(_TEARDOWN_SECONDS))
        # The program may have read garbage, and this is the last chance to say so.
        if isinstance(health.failure, Error) and (unfinished or self._engine.spoilt) and not health.told:
            raise health.failure

    def abort(self) -> None:
        if self.end(_ABORTED):
            self._engine.await_freed(Deadline(_TEARDOWN_SECONDS))

    def end(self, why: str | None) -> bool:
        """Begin to free it, unless that has begun. A `why` or a failure makes that an abort."""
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

    def _exit(self, deadline: Deadline) -> None:
        if crash := _uncaught():
            self.end(f"exited with an uncaught {type(crash).__name__}")
            return
        why = None
        try:
            if self._state.failure is None:
                self._engine.wait(self._state.health.deadline(deadline.left()))
        except Error:
            why = "exited with calls unfinished"
            log.error("pynccl_lite: rank %d %s, which are lost; close() would wait for them", self._engine.rank, why)
        self.end(why)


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
        each._engine.await_freed(deadline)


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

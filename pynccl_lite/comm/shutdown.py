"""Ending a communicator: on request, and when the interpreter exits."""

import atexit
import os
import sys
import weakref
from contextlib import suppress
from typing import Protocol

from .. import timing
from ..cluster import clock
from ..cluster.deadline import Deadline
from ..errors import CollectiveTimeoutError, Error
from .backends.base import Backend
from .fault.announce import log
from .fault.flight_recorder import IDLE
from .lifecycle import CLOSED
from .process_exit import skip_c_exit_hooks


class LiveGraph(Protocol):
    """What a communicator needs of a graph that has captured its calls. NCCL frees nothing while one lives."""

    def uses(self, start: int, end: int) -> bool:
        """Whether its calls use any address in this range."""

    def close(self) -> None:
        """Destroy it."""


_open: "dict[Shutdown, None]" = {}  # oldest first
_hooked_processes: set[int] = set()
os.register_at_fork(after_in_child=_open.clear)  # NCCL's threads and CUDA do not survive a fork


class Shutdown:
    """Takes one communicator through CLOSING: it tells the other ranks, destroys the graphs, and frees the backend."""

    def __init__(self, backend: Backend) -> None:
        self.graphs: weakref.WeakSet[LiveGraph] = weakref.WeakSet()
        self.faults = backend.faults
        self._backend = backend
        self._lifecycle = backend.faults.lifecycle
        self._peers_have_finished = False  # known only once closing has asked them
        _open[self] = None
        _hook_exit()

    def close(self) -> None:
        """Wait for its calls, on its peers too, and end it. Raises a failure that has left garbage unawares."""
        try:
            if self._lifecycle.failure is None:
                self._wait_for_calls(self._backend.stream_deadline())
                self._wait_for_peers()
        except Error as error:
            self.faults.diagnose_and_fail(error)
            self._lifecycle.note_results_lost()
        except BaseException:
            self.abort()
            raise
        self.end()
        if self.faults.has_unreported_garbage():  # this is the last chance
            assert self._lifecycle.failure
            raise self._lifecycle.failure

    def abort(self) -> None:
        self.end("aborted its communicator")

    def end(self, abort_reason: str | None = None, seconds: float = timing.CLOSE_WAIT) -> None:
        """End it without waiting for its calls, and wait a while for it to be freed."""
        if self._release(abort_reason):
            deadline = Deadline(seconds)
            self.faults.disconnect()
            self._wait_until_freed(deadline)

    def _wait_for_peers(self) -> None:
        """Until they have finished their side of our calls. If their time runs out, fail, with results lost."""
        control = self.faults.control
        if not (control and self._backend.buffers_sends):
            return
        try:
            self._peers_have_finished = control.wait_for_peers(self.faults.deadline())
        except Error as error:
            if isinstance(self.faults.diagnose_and_fail(error), CollectiveTimeoutError):
                self._lifecycle.note_results_lost()

    def _wait_until_freed(self, deadline: Deadline) -> None:
        """Where the peers have not said that they have our data, only ncclCommDestroy can tell that it has left."""
        faults = self.faults
        unconfirmed = self._lifecycle.state is CLOSED and self._backend.buffers_sends and not self._peers_have_finished
        may_hold_data = unconfirmed and faults.recorder is not None and faults.recorder.peers_may_lack_data()
        # It also waits for live graphs, which the program may keep for good.
        if not may_hold_data or faults.activity.has_plain_graph:
            self._backend.wait_until_freed(deadline)
            return
        with clock.running():  # which the lifecycle has let go of
            if not self._backend.wait_until_freed(longer := Deadline(max(deadline.left(), faults.options.timeout))):
                message = "pynccl_lite: NCCL had not let go of rank %d after %s, so a peer may lack what it sent last"
                log.error(message, self._backend.rank, longer)

    def _wait_for_calls(self, deadline: Deadline) -> None:
        try:
            self.faults.activity.waiting = True
            self._backend.wait(deadline)
        finally:
            self.faults.activity.waiting = False

    def _release(self, abort_reason: str | None) -> bool:
        """Go to CLOSED, or with a reason or after a failure to ABORTED. Returns False if it was closed already."""
        if not self._lifecycle.begin_close():
            return False
        try:
            _open.pop(self, None)
            if self._lifecycle.failure is not None:
                abort_reason = f"gave up after {type(self._lifecycle.failure).__name__}"
            self.faults.say_goodbye(abort_reason)
            for graph in list(self.graphs):
                graph.close()
        finally:
            self._lifecycle.finish_close(abort=abort_reason is not None)
            self._backend.close()
        return True

    # At exit, all communicators take each of these steps before any takes the next.

    def announce_exit(self) -> None:
        """A peer that is stuck on this communicator could never finish what we wait for on another."""
        if self.faults.control and self._backend.buffers_sends and not _uncaught_exception():
            self.faults.control.announce_closing()

    def begin_exit(self, deadline: Deadline) -> None:
        abort_reason = None
        if crash := _uncaught_exception():
            abort_reason = f"exited with an uncaught {type(crash).__name__}"
        elif self._lifecycle.failure is None:
            self._wait_for_peers()
            if self._peers_have_finished:  # however long that took, its own side of their calls is about to finish
                deadline = Deadline(timing.EXIT_WORK_WAIT)
            if self._lifecycle.failure is None and not self._finishes_calls(deadline):
                abort_reason = "exited with calls unfinished"
                message = "pynccl_lite: rank %d %s, which are lost; close() would wait for them"
                log.error(message, self._backend.rank, abort_reason)
        self._release(abort_reason)

    def finish_exit(self, deadline: Deadline) -> None:
        self.faults.disconnect(deadline)
        self._wait_until_freed(deadline)

    def _finishes_calls(self, deadline: Deadline) -> bool:
        try:
            self._wait_for_calls(self.faults.deadline(deadline.left()))
        except Error as error:
            if self._lifecycle.results_lost:  # a low-latency kernel has given up
                self.faults.diagnose_and_fail(error)
            # If the watchdog has seen all calls finish, what kept the streams busy was the program's own work.
            return self._backend.watchdog is not None and self.faults.activity.overall() == IDLE
        return True


def _uncaught_exception() -> BaseException | None:
    """The exception that is ending the program. An interactive interpreter survives those that it has shown."""
    error = sys.exc_info()[1]
    if error is None and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) else error


def _exit_all() -> None:
    newest_first = list(reversed(_open))
    for shutdown in newest_first:
        shutdown.announce_exit()
    deadline = Deadline(timing.EXIT_WORK_WAIT)
    for shutdown in newest_first:
        with suppress(Error):
            shutdown.begin_exit(deadline)
    deadline = Deadline(timing.EXIT_TEARDOWN_WAIT)
    for shutdown in newest_first:
        shutdown.finish_exit(deadline)
    if any(shutdown.faults.has_unreported_garbage() for shutdown in newest_first):
        log.error("pynccl_lite: the exit status is 1, since the program may have used garbage and never learnt of it")
        skip_c_exit_hooks(status=1)


def _hook_exit() -> None:
    """At the first communicator, not on import, so that it runs before the exit hooks of torch and CuPy."""
    if os.getpid() in _hooked_processes:
        return
    _hooked_processes.add(os.getpid())
    atexit.register(_exit_all)
    # A process that multiprocessing forked leaves through os._exit, past atexit.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _exit_all, exitpriority=0)

"""The path of a failure, which runs one way:

1. detected    by a call, by the watchdog, or on another rank
2. diagnosed   by the coordinator, which names the ranks        `diagnose_and_fail`
3. recorded    in the lifecycle, so that calls are refused       `fail`
4. announced   in the log, and to `on_failure`                   `fail`
5. aborted     by NCCL's teardown thread, which stops kernels    after `wait_until_announced`
6. raised      by the call that is waiting, and each later one   `error_to_raise`, `require_open`
"""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ... import timing
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.router import Router
from ...errors import ClosedError, Error, RankError
from ..lifecycle import Lifecycle
from ..options import Options
from . import announce
from .activity import Activity
from .announce import Identity
from .control_client import ControlClient
from .flight_recorder import FlightRecorder


class MeshLink(NamedTuple):
    """What ties the communicator of one axis to its `Mesh`."""

    root: "FaultHandler"  # of the whole mesh. When that fails, so does this one.
    ranks: Sequence[int]  # this communicator's, as the root counts them
    axes: list[Lifecycle]  # of all the mesh's axes: they share the list, and each adds its own


class FaultHandler:
    """Takes one communicator's failure from detection to the exception. Any thread may use it.

    It is made before the backend, so it covers the backend's set-up too. Without a rendezvous, or with watch=False,
    there is no `control` client: errors then name no ranks, and no other rank is told.
    """

    def __init__(
        self,
        identity: Identity,
        options: Options,
        lifecycle: Lifecycle,
        mesh: MeshLink | None = None,
    ) -> None:
        self.identity = identity
        self.options = options
        self.lifecycle = lifecycle
        self.activity = Activity()
        self.recorder = FlightRecorder() if options.watch else None
        self.control: ControlClient | None = None
        self.processes: Sequence[str] = ()  # each rank's pid and host in words, if they are known, for the log
        self._mesh = mesh
        self._mesh_axes: list[Callable[[BaseException], None]] = []  # if it is the root of meshes: how to fail them
        self._announced = threading.Event()
        self._callback_done = threading.Event()
        if mesh:
            mesh.axes.append(lifecycle)
            fail = self.fail if identity.world_size > 1 else self._fail_with_mesh
            mesh.root.add_mesh_axis(lambda failure: fail(_as_seen_from_an_axis(failure, mesh.ranks)))

    def connect(self, router: Router, addresses: Sequence[str]) -> ControlClient:
        """Start the control client, given each rank's control port. All ranks do, before their first call."""
        assert self.recorder
        self.control = ControlClient(
            router, addresses, self.identity, self.lifecycle, self.recorder, self.activity, self.fail
        )
        return self.control

    def deadline(self, seconds: float | None = None) -> Deadline:
        """For a wait on other ranks, by default of the timeout. It passes early if the communicator fails or closes."""
        return Deadline(self.options.timeout if seconds is None else seconds, self.lifecycle.has_stopped)

    def deadline_once_begun(self, for_beginning: Deadline) -> Deadline:
        """For the rest of a call. A rank may wait without end for one to begin, but not for it to finish."""
        return self.deadline() if for_beginning.seconds == math.inf else for_beginning

    def add_mesh_axis(self, fail: Callable[[BaseException], None]) -> None:
        self._mesh_axes.append(fail)
        if self.lifecycle.failure is not None:
            fail(self.lifecycle.failure)

    # Detected and diagnosed

    def diagnose_and_fail(self, error: Error) -> BaseException:
        """For an error that was detected on this rank. Returns the failure, which may be an earlier one.

        A communicator that was closed first does not fail, and the error comes back as it is.
        """
        if not self.lifecycle.has_stopped():
            self.fail(self.control.diagnose(error) if self.control else error)
        if self.lifecycle.failure is None:
            return error
        # The log line, the exit or the callback comes before the exception. A slow callback holds up only the first.
        self._callback_done.wait(timing.CALLBACK_WAIT)
        self._callback_done.set()
        return self.lifecycle.failure

    # Recorded and announced

    def fail(self, failure: BaseException) -> None:
        """Fail with an error that needs no more diagnosis. Only the first failure counts."""
        if not isinstance(failure, Error):
            self.fail_quietly(failure)
            return
        if not self._record(failure):
            return
        announce.log_failure(self.identity, self.recorder, failure, self.processes)
        policy = self.options.on_failure
        if policy == "exit":
            announce.exit_process(failure)
        self._announced.set()
        if callable(policy):
            self.lifecycle.note_failure_delivered()
            announce.start_callback(policy, failure, self._callback_done)
        else:
            self._callback_done.set()

    def fail_quietly(self, cause: BaseException) -> None:
        """Fail for a reason that the program knows already, such as Ctrl-C: no log line, and no `on_failure`."""
        if self._record(cause):
            self.lifecycle.note_failure_delivered()
            self._announced.set()
            self._callback_done.set()

    def _fail_with_mesh(self, failure: BaseException) -> None:
        """For an axis of one rank, which has nothing to add to what the whole mesh announces."""
        if self._record(failure):
            self._announced.set()
            self._callback_done.set()

    def _record(self, failure: BaseException) -> bool:
        if not self.lifecycle.fail(failure):
            return False
        for fail_axis in self._mesh_axes:
            fail_axis(failure)
        if self.control:
            self.control.send_failure(failure)  # unless it was diagnosed, the other ranks do not know yet
        return True

    # Aborted

    def wait_until_announced(self) -> None:
        """Return when this process and the other ranks know of the failure, so that garbage can deceive no one."""
        if self.lifecycle.failure is not None:
            self._announced.wait(timing.EXIT_HOLD if self.options.on_failure == "exit" else timing.ANNOUNCE_WAIT)
        if self.control and not self.lifecycle.is_closed():  # after closing, the goodbye has told them
            self.control.wait_for_diagnosis()

    # Raised

    def error_to_raise(self, error: BaseException) -> BaseException:
        """For a call that had begun, and ended in this error or interrupt. The ranks are out of step, so it fails."""
        if not isinstance(error, Error):
            self.fail_quietly(error)
            return error
        if self.lifecycle.is_closed():
            return ClosedError(f"{self.lifecycle.why_closed()}, since this call began")
        failure = self.diagnose_and_fail(error)
        self.lifecycle.note_failure_delivered()
        return copy.copy(failure) if isinstance(failure, Error) else error

    def require_open(self, op_name: str) -> None:
        """For a call that is about to begin: raise if the communicator is closed, or has failed."""
        if self.lifecycle.is_closed():
            raise ClosedError(f"{op_name}: {self.lifecycle.why_closed()}")
        failure = self.lifecycle.failure
        if failure is None:
            return
        error = copy.copy(self.diagnose_and_fail(failure)) if isinstance(failure, Error) else Error()
        error.args = (f"{op_name}: the communicator has failed: {str(failure) or type(failure).__name__}",)
        self.lifecycle.note_failure_delivered()
        raise error

    def has_unreported_garbage(self) -> bool:
        """Whether the program may have read garbage, and has not been told. One axis of a mesh tells it for all."""
        related = [self._mesh.root.lifecycle, *self._mesh.axes] if self._mesh else [self.lifecycle]
        delivered = any(lifecycle.failure_delivered for lifecycle in related)
        return isinstance(self.lifecycle.failure, Error) and self.lifecycle.results_lost and not delivered

    # Closing

    def say_goodbye(self, abort_reason: str | None) -> None:
        """Tell the other ranks that this one closes. With a reason, they fail, and are told it."""
        if self.control:
            self.control.say_goodbye(abort_reason)

    def disconnect(self, deadline: Deadline | None = None) -> None:
        if self.control:
            self.control.disconnect(deadline or Deadline(timing.GOODBYE_WAIT))


def shared_deadline(handlers: Sequence[FaultHandler]) -> Deadline:
    """For one launch on several communicators: the shortest of their timeouts, cancelled when any of them stops."""
    if len(handlers) == 1:
        return handlers[0].deadline()
    seconds = min(handler.options.timeout for handler in handlers)
    return Deadline(seconds, lambda: any(handler.lifecycle.has_stopped() for handler in handlers))


def _as_seen_from_an_axis(failure: BaseException, ranks: Sequence[int]) -> BaseException:
    """A mesh's failure, with `.ranks` as the axis of these ranks counts them."""
    if not isinstance(failure, Error):
        return failure
    own = copy.copy(failure)
    own.args = (f"its mesh has failed. Counting ranks in the whole mesh: {failure}",)
    if isinstance(own, RankError):
        own.ranks = [rank for rank, mesh_rank in enumerate(ranks) if mesh_rank in own.ranks]
    return own

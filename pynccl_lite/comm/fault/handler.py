"""Whether a communicator has failed, and what is done when it does."""

import copy
import json
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...cluster.deadline import Deadline
from ...cluster.launch import spawn
from ...cluster.rendezvous.handshake import Meeting
from ...errors import Error, RankError
from ..options import Options
from .control_client import Liaison
from .flight_recorder import WAITING, FlightRecorder

FOLDER_VARIABLE = "PYNCCL_LITE_RECORD_DIR"
_AFTERMATH_SECONDS = 1.0
_ANNOUNCING_SECONDS = 3.0
_GOODBYE_SECONDS = 0.5

log = logging.getLogger("pynccl_lite")


class Health:
    """It exists from the end of the rendezvous, so it covers an engine's set-up too. Any thread may use it."""

    def __init__(self, name: str, rank: int, world_size: int, options: Options, meeting: Meeting | None = None) -> None:
        self.name = name
        self.rank = rank
        self.world_size = world_size
        self.options = options
        self.failure: BaseException | None = None
        self.told = False  # whether the program has been given the failure
        self.relatives: Sequence[Health] = ()  # those of its mesh: to be told by one is to be told by all
        self.ended = False
        self.activity: Callable[[], str] = lambda: WAITING
        self.record = FlightRecorder() if options.watch else None
        self.liaison: Liaison | None = None
        self._listeners: list[Callable[[], object]] = []
        self._lock = threading.RLock()
        self._announced, self._dealt_with = threading.Event(), threading.Event()
        if meeting and self.record:
            self.liaison = Liaison(meeting, rank, world_size, self.record, lambda: self.activity(), self.fail)
            self.liaison.start()
        elif meeting:
            meeting.close()

    def is_over(self) -> bool:
        return self.ended or self.failure is not None

    def deadline(self, seconds: float | None = None) -> Deadline:
        """A failure ends the wait early. Pass the error that it then raises through `blame`."""
        return Deadline(self.options.timeout if seconds is None else seconds, self.is_over)

    def when_failed(self, listener: Callable[[], object]) -> None:
        """Listeners run latest first, so calls are refused before their results can turn to garbage."""
        with self._lock:
            self._listeners.insert(0, listener)
            if self.failure is not None:
                listener()

    def follow(self, leader: "Health", members: Sequence[int]) -> None:
        """Fail when the leader does. `members` are this communicator's ranks, as the leader counts them."""

        def fail_too() -> None:
            assert leader.failure
            failure = leader.failure
            if isinstance(failure, Error):
                failure = copy.copy(failure)
                failure.args = (f"its mesh has failed. Counting ranks in the whole mesh: {failure}",)
            if isinstance(failure, RankError):
                failure.ranks = [rank for rank, member in enumerate(members) if member in failure.ranks]
            self.fail(failure)

        leader.when_failed(fail_too)

    def blame(self, error: Error) -> BaseException:
        """Fail, and return the failure: an earlier one, or this with the ranks at fault found out."""
        if not self.is_over():
            self.fail(self.liaison.explain(error) if self.liaison else error)
        if self.failure is None:
            return error
        self._dealt_with.wait(_AFTERMATH_SECONDS)  # the log, the exit or the callback comes before the exception
        self._dealt_with.set()
        return self.failure

    def give_up(self, cause: BaseException) -> None:
        """Fail for a reason that the program knows of already, such as an interrupt."""
        if self._become_failed(cause):
            self.told = True
            self._announced.set()
            self._dealt_with.set()

    def fail(self, failure: BaseException) -> None:
        if not isinstance(failure, Error):
            self.give_up(failure)
        elif self._become_failed(failure):
            self._announce(failure)
            self._obey(failure)

    def _become_failed(self, failure: BaseException) -> bool:
        with self._lock:
            if self.is_over():
                return False
            self.failure = failure
            for listener in self._listeners:
                listener()
        if self.liaison:
            self.liaison.tell(failure)
        return True

    def await_notice(self) -> None:
        """Return when this process and the other ranks know of the failure, so that garbage can deceive no one."""
        if self.failure is not None:
            self._announced.wait(_ANNOUNCING_SECONDS)
        if self.liaison and not self.ended:
            self.liaison.await_verdict()

    def _announce(self, failure: Error) -> None:
        try:
            saved = f"\nits calls are on record in {self.save(None)}" if self.record else ""
        except OSError as error:
            saved = f"\nits record of calls could not be saved: {error}"
        where = f"communicator {self.name} failed on rank {self.rank} of {self.world_size}"
        garbage = "and the results of its unfinished calls are garbage"
        log.error("pynccl_lite: %s, %s. %s: %s%s", where, garbage, type(failure).__name__, failure, saved)

    def _obey(self, failure: Error) -> None:
        policy = self.options.on_failure
        if policy == "exit":
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            spawn.report_failure(failure)
            os._exit(1)
        self._announced.set()
        if not callable(policy):
            self._dealt_with.set()
            return

        def call_back() -> None:
            try:
                policy(failure)
            except BaseException:
                log.exception("pynccl_lite: the on_failure function raised")
            finally:
                self._dealt_with.set()

        self.told = True
        try:  # in a thread of its own, so that it may take its time, or call recover()
            threading.Thread(target=call_back, name="pynccl_lite on_failure", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            call_back()

    def save(self, folder: str | os.PathLike[str] | None) -> Path:
        """Write the record to a new file. Its form is a promise: see "The call record" in the docs."""
        assert self.record
        failure = self.failure
        content = {
            "format": "pynccl_lite call record",
            "version": 1,
            "communicator": self.name,
            "rank": self.rank,
            "world_size": self.world_size,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "failure": failure
            and {"error": type(failure).__name__, "message": str(failure), "ranks": getattr(failure, "ranks", [])},
            "calls": self.record.history(),
        }
        folder = Path(folder or os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".json", f"pynccl_lite-{self.name}-rank-{self.rank}-", folder)
        with open(descriptor, "w") as file:
            file.write(json.dumps(content))
        return Path(path)

    def end(self, why: str | None) -> None:
        """Stop watching. With a `why`, the other ranks fail, and are told that."""
        self.ended = True
        if self.liaison:
            self.liaison.leave(why)

    def hang_up(self, deadline: Deadline | None = None) -> None:
        """After `end`."""
        if self.liaison:
            self.liaison.hang_up(deadline or Deadline(_GOODBYE_SECONDS))


def deadline_of(healths: Sequence[Health]) -> Deadline:
    """For a launch that several communicators share."""
    if len(healths) == 1:
        return healths[0].deadline()
    return Deadline(min(each.options.timeout for each in healths), lambda: any(map(Health.is_over, healths)))

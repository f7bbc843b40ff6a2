"""What state a communicator is in, and what goes on around a call: checking, recording, watching, failing."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ...cluster.deadline import Deadline
from ...errors import ArgumentError, ClosedError, DisabledError, Error, NcclError
from ...nccl import Result
from ..arrays.streams import current_streams
from ..backends.base import Backend
from ..fault.flight_recorder import COLLECTIVES, OpInfo
from . import nvtx
from .calls import Call, in_group


class State:
    def __init__(self, engine: Backend) -> None:
        self.engine = engine
        self.health = health = engine.health
        self.enabled = True
        self.sink: Callable[[Call], None] | None = None  # takes calls instead of the engine: group, prepare
        self.capture: Callable[[Call], Call] | None = None  # sees each call of a capture
        self.closed: str | None = None  # why
        self.failure: BaseException | None = None
        self._ranges = nvtx.ranges() if health.options.nvtx and engine.streams else None
        self._careful = health.options.check or self._ranges is not None
        self.plain = not self._careful  # none of the above is in force
        self.stream: Any = None  # from change_state
        health.when_failed(lambda: self.set(failure=health.failure))

    def set(self, **state: Any) -> dict[str, Any]:
        """Change the state, and return what it was."""
        before = {name: getattr(self, name) for name in state}
        for name, value in state.items():
            setattr(self, name, value)
        unusual = self._careful or self.closed or self.sink or self.capture
        self.plain = self.enabled and not unusual and self.failure is None
        return before

    def require_open(self, doing: str) -> None:
        if self.closed:
            raise ClosedError(f"{doing}: {self.closed}")
        if (failure := self.failure) is not None:
            again = copy.copy(self.health.blame(failure)) if isinstance(failure, Error) else Error()
            again.args = (f"{doing}: the communicator has failed: {str(failure) or type(failure).__name__}",)
            self.health.told = True
            raise again

    def require_enabled(self, doing: str) -> None:
        self.require_open(doing)
        if not self.enabled:
            raise DisabledError(f"{doing}: the communicator is disabled by change_state(enable=False)")

    def failed(self, error: BaseException) -> BaseException:
        """What to raise for an error past the checks, or an interrupt. The ranks may no longer be in step."""
        try:
            refused = isinstance(error, NcclError) and error.code == Result.ncclInvalidArgument
            if refused and self.failure is None and not self.engine.has_lasting_error():
                return error
            if not isinstance(error, Error):
                self.health.give_up(error)
                return error
            if self.closed:
                return ClosedError(f"{self.closed}, since this call began")
            failure = self.health.blame(error)
            self.health.told = True
            return copy.copy(failure) if isinstance(failure, Error) else error
        finally:
            self.engine.launching = False  # only now, or the other ranks would hear that this one is idle

    def compare(self, call: OpInfo, deadline: Deadline | None = None) -> None:
        """With check=True, a collective must be the same on all ranks."""
        health = self.health
        if health.options.check and health.liaison and call.track == COLLECTIVES:
            try:
                mismatch = health.liaison.check(call, deadline or health.deadline())
            except BaseException as error:
                raise self.failed(error) from None
            if mismatch:
                text = f"{call.operation}: the ranks make different calls, so none was made:\n{mismatch.text}"
                raise mismatch._replace(text=text).error_on(health.rank)

    @contextmanager
    def launching(
        self, doing: str, calls: Sequence[OpInfo], streams: Mapping[int, tuple[object, bool]]
    ) -> Iterator[None]:
        """Around a launch. With each stream comes what keeps it alive, and whether that is sure to."""
        engine, watchdog = self.engine, self.engine.watchdog
        engine.launching = True  # before the look at the state, which another thread changes before it looks here
        try:
            self.require_open(doing)
            try:
                self._enter(*calls)
                marks = [
                    watchdog.joinable.get(stream) or watchdog.begin(stream, *owner)
                    for stream, owner in streams.items()
                    if watchdog
                ]
                with self._ranges(doing) if self._ranges else nullcontext():
                    yield
                for mark in marks:
                    if mark():
                        engine.insist(mark)
            except BaseException as error:
                raise self.failed(error) from None
        finally:
            engine.launching = False

    @contextmanager
    def waiting(self, doing: str, call: OpInfo | None = None, deadline: Deadline | None = None) -> Iterator[Deadline]:
        """Synchronize, then go round a call that waits for its result. It can be neither grouped nor captured."""
        self.require_enabled(doing) if call else self.require_open(doing)
        self.require_eager(doing, "it waits for its result")
        self.engine.waiting = True
        try:
            with self._ranges(doing) if self._ranges else nullcontext():
                try:
                    self.engine.wait(deadline or self.engine.patience())
                except Error as error:  # an interrupt here changes nothing
                    raise self.failed(error) from None
                deadline = deadline or self.health.deadline()
                if call:
                    self.compare(call, deadline)
                    self._enter(call)
                try:
                    yield deadline
                except BaseException as error:
                    raise (self.failed(error) if call or isinstance(error, Error) else error) from None
        finally:
            self.engine.waiting = False

    def all_say(self, doing: str, word: str) -> bool:
        """A barrier that tells whether all ranks came with the same word. The rendezvous is quicker than a kernel."""
        with self.waiting(doing, OpInfo(doing)) as deadline:
            if liaison := self.health.liaison:
                return liaison.check(OpInfo(doing, op=word), deadline) is None
            return len(set(self.engine.all_gather_bytes(word.encode()))) == 1

    def in_step(self, doing: str, word: str) -> bool:
        """Like `all_say`, for ranks that may have made different calls: it does not wait for a GPU to finish those."""
        if (liaison := self.health.liaison) and self.engine.streams:
            self.require_enabled(doing)
            try:
                return liaison.check(OpInfo(doing, op=word), self.health.deadline()) is None
            except BaseException as error:
                raise self.failed(error) from None
        with self.waiting(doing, OpInfo(doing)):  # the host engine notices a peer that is in another call
            return len(set(self.engine.all_gather_bytes(word.encode()))) == 1

    def _enter(self, *calls: OpInfo) -> None:
        if record := self.health.record:
            for call in calls:
                record.write(call)

    def require_eager(self, doing: str, reason: str) -> None:
        if self.sink or in_group():
            raise ArgumentError(f"{doing}: {reason}, so it cannot be inside group()")
        streams = self.engine.streams
        if streams and any(map(streams.capturing, (streams.own.ptr, *current_streams(self.engine.device)))):
            raise ArgumentError(f"{doing}: {reason}, so it cannot be inside a graph capture")

"""Timing what a communicator has enqueued on a GPU.

A span is a run of calls on one stream, between two CUDA events. Its clock runs from when the stream reaches the first
until it reaches the second. After each look, some calls get a span each. Later ones join their stream's last span,
which costs them only the recording of its end again.

The program's own threads record the events, since only they know that a stream is not about to be captured.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...cluster.deadline import spell_seconds
from ...cuda import PER_THREAD_STREAM, Gpu
from ...errors import CollectiveTimeoutError, Error
from .flight_recorder import IDLE, QUEUED, WAITING, Entry
from .handler import Health

Mark = Callable[[], int]  # records a span's end, and returns CUDA's result

no_mark: Mark = int  # the quickest function that returns 0

_LOOK_SECONDS = 0.1
_QUEUED_TIMEOUTS = 10  # what holds a stream up may be stuck too, and out of our sight


@dataclass(slots=True, eq=False)
class _Span:
    first: Entry
    stream: int
    owner: object  # keeps the stream alive
    events: tuple[int, int] | None  # None in a capture, where only the call itself can block
    shared: bool
    born: float
    since: float | None = None  # when its clock started
    sealed: bool = False  # whether no call will record its end again
    held_by: Entry | None = None  # the call that was running at the first look, and so still might


class Watchdog:
    def __init__(self, gpu: Gpu, health: Health, launching: Callable[[], bool], probe: Callable[[], None]) -> None:
        """`launching` tells whether the record's last call is still being made. `probe` raises NCCL's own error."""
        assert health.record
        self._gpu = gpu
        self._health = health
        self._entries = health.record.entries
        self._launching = launching
        self._probe = probe
        self._timeout = health.options.timeout
        self._tick = min(_LOOK_SECONDS, max(self._timeout / 4, 0.01))
        # The shorter the timeout, the sooner other work between a span's calls could use it up.
        self._allowance = self._singles = int(500 / max(self._timeout, 0.5))
        self.joinable: dict[int, Mark] = {}  # by stream
        self.blind = False  # whether a call is in a graph whose replays we do not see
        self._spans: dict[_Span, None] = {}  # oldest first
        self._spare: list[tuple[int, int]] = []
        self._moved = 0.0  # when a span last ended
        self._looking = threading.Lock()
        self._stopped = threading.Event()
        # Two, because a call to CUDA can block behind the very call that is stuck.
        for job in (self._keep_looking, self._keep_time):
            threading.Thread(target=job, name="pynccl_lite watchdog", daemon=True).start()

    # For the program's threads

    def begin(self, stream: int, owner: object, shareable: bool = True) -> Mark:
        """Open a span for the call that was just entered in the record, and is about to be launched."""
        gpu, events, shared = self._gpu, None, False
        mark: Mark = no_mark
        if not gpu.capturing_now(stream):
            events = self._spare.pop() if self._spare else self._new_events()
            if (start := gpu.recorder(events[0], stream))():
                gpu.insist(start)
            mark = gpu.recorder(events[1], stream)
            self._singles -= 1
            if shared := self._singles < 0 and shareable and stream != PER_THREAD_STREAM:
                self.joinable[stream] = mark  # before the next line: see `_look`
        else:
            self.blind = True
        self._spans[_Span(self._entries[-1], stream, owner, events, shared, time.monotonic())] = None
        return mark

    def _new_events(self) -> tuple[int, int]:
        with self._gpu.entered():
            return self._gpu.new_event(), self._gpu.new_event()

    def forget(self) -> None:
        """All is known to have finished, and its streams may now be destroyed."""
        with self._looking:
            self.joinable.clear()
            for span in list(self._spans):
                self._end(span)

    def patience(self) -> float:
        """Seconds to wait for a stream. While all calls are timed here, a long wait is for other work."""
        with self._looking, self._gpu.entered():
            for span in list(self._spans):
                if span.shared and span.events and not self._gpu.capturing(span.stream):
                    self.blind = self.blind or self._gpu.was_captured(span.events[1])
        return self._timeout * (1 if self.blind else _QUEUED_TIMEOUTS)

    def activity(self) -> str:
        spans = list(self._spans)
        return WAITING if any(span.since or not span.sealed for span in spans) else QUEUED if spans else IDLE

    def stop(self) -> None:
        self._stopped.set()
        if self._looking.acquire(timeout=_LOOK_SECONDS):  # let a look end, unless it is stuck
            self._looking.release()

    def free(self) -> None:
        self.forget()
        with self._gpu.entered():
            while self._spare:
                for event in self._spare.pop():
                    self._gpu.destroy_event(event)

    # Its own threads

    def _keep_looking(self) -> None:
        while not self._stopped.wait(self._tick):
            try:
                with self._looking:
                    if self._spans and not self._stopped.is_set():
                        self._look()
                self._singles = self._allowance
                self._probe()
            except Error as error:
                if not self._stopped.is_set():
                    self._health.blame(error)
                return

    def _look(self) -> None:
        # In this order, no call but the one now running can still join or end one of these spans.
        spans = list(self._spans)
        self.joinable.clear()
        running, now = self._entries[-1] if self._launching() else None, time.monotonic()
        for span in spans:
            span.since = span.since or now  # stands if CUDA never answers
            if not span.sealed:
                span.held_by = span.held_by or running
                span.sealed = running is None or running is not span.held_by
        gpu = self._gpu
        with gpu.entered():
            for span in filter(lambda span: span.sealed, spans):
                if span.shared and gpu.capturing(span.stream):
                    # A captured call may have joined it, and to ask about that event would spoil the capture.
                    span.since, span.born = None, now
                elif span.events is None or gpu.reached(span.events[1]):
                    self.blind = self.blind or bool(span.shared and span.events and gpu.was_captured(span.events[1]))
                    self._end(span)
                elif not gpu.reached(span.events[0]):
                    span.since = None

    def _end(self, span: _Span) -> None:
        del self._spans[span]
        self._moved = time.monotonic()
        if span.events:
            self._spare.append(span.events)

    def _keep_time(self) -> None:
        suspects = 0
        while not self._stopped.wait(self._tick):
            problem = next(filter(None, map(self._overdue, list(self._spans))), None)
            suspects = suspects + 1 if problem else 0
            if suspects > 2:  # a process that was suspended needs a moment to catch up
                self._health.blame(CollectiveTimeoutError(problem))  # type: ignore[arg-type]
                return

    def _overdue(self, span: _Span) -> str | None:
        now, since = time.monotonic(), span.since
        if since is None and now - max(span.born, self._moved) > (limit := _QUEUED_TIMEOUTS * self._timeout):
            return f"{span.first[0]} waited {spell_seconds(limit)} for earlier work on its stream"
        if since is None or now - since <= self._timeout:
            return None
        call = f"{span.first[0]}, or a call just after it," if span.shared else span.first[0]
        return f"{call} did not finish within {spell_seconds(self._timeout)}"

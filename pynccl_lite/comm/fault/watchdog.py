"""Timing what a communicator has enqueued on a GPU.

A span is a run of calls on one stream, between two CUDA events. Its clock runs from when the stream reaches the first
event until it reaches the second. After each of the watchdog's looks, some calls get a span each. Later ones join their
stream's last span, which costs them only the recording of its end event again.
A call that a plain graph captures gets a marker instead. Its clock runs whenever a replay stands at that marker.

The program's own threads record the events, since only they know that a stream is not about to be captured. From the
watchdog's thread, an event could invalidate a capture, and time out a healthy job.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ... import timing
from ...cluster import clock
from ...cluster.deadline import Deadline, spell_seconds
from ...cuda import PER_THREAD_STREAM, Gpu
from ...errors import CollectiveTimeoutError, Error
from . import markers
from .activity import Span
from .flight_recorder import Entry, OpInfo, Turns
from .handler import FaultHandler

RecordEvent = Callable[[], int]  # records an event on a stream, and returns CUDA's result
JoinSpan = Callable[[], RecordEvent | None]  # how to record a shared span's end, unless its stream is being captured

no_event: RecordEvent = int  # the quickest function that returns 0


class Watchdog:
    """Detects a call that does not finish in time, or an error inside NCCL, and reports it to the fault handler."""

    def __init__(
        self,
        gpu: Gpu,
        faults: FaultHandler,
        poll_async_error: Callable[[], None],
        time_out_own_kernels: Callable[[Deadline], None],
    ) -> None:
        assert faults.recorder
        self._gpu = gpu
        self._faults = faults
        self._recorder = faults.recorder
        self._entries = faults.recorder.entries
        self._earlier: Turns = {}  # calls that no span opened from now on will hold
        self._activity = faults.activity
        self._spans = faults.activity.spans
        self._poll_async_error = poll_async_error
        self._time_out_own_kernels = time_out_own_kernels
        self._tick = min(timing.WATCHDOG_TICK, max(self._timeout / 4, 0.01))
        # How many calls get a span of their own in each tick. A shared span also times the program's work between
        # its calls, which matters more the shorter the timeout.
        self._own_spans_per_tick = int(500 / max(self._timeout, 0.5))
        self._own_spans_left = self._own_spans_per_tick
        self.joinable: dict[int, JoinSpan] = {}  # by stream
        self._in_own_capture = False
        self._spare_events: list[tuple[int, int]] = []
        self._last_progress = 0.0  # when a span last ended
        self._look_lock = threading.Lock()
        self._stopped = threading.Event()
        self._strikes = 0
        threading.Thread(target=self._poll_gpu, name="pynccl_lite watchdog", daemon=True).start()
        # Not in that thread, because a call to CUDA can block behind the very call that is stuck.
        clock.checks.add(self._check_clocks)

    @property
    def _timeout(self) -> float:
        """Read anew each time, like every other deadline, so that the options are the one place that holds it."""
        return self._faults.options.timeout

    # For the program's threads

    def open_span(self, calls: Sequence[OpInfo], stream: int, keep_alive: object, shareable: bool) -> RecordEvent:
        """Open a span for the flight recorder's last calls, about to be launched. Returns how to record its end."""
        gpu = self._gpu
        events, shared, record_end = None, False, no_event
        capturing = gpu.capturing_now(stream)
        if not capturing:
            events = self._spare_events.pop() if self._spare_events else self._new_events()
            record_start = gpu.recorder(events[0], stream)
            if record_start():
                gpu.retry_record(record_start)
            record_end = gpu.recorder(events[1], stream)
            self._own_spans_left -= 1
            shared = self._own_spans_left < 0 and shareable and stream != PER_THREAD_STREAM
            if shared:
                self.joinable[stream] = gpu.unless_capturing(stream, record_end)  # before it is listed: see `_look`
        self._spans[Span(self._entries[-1], stream, keep_alive, events, shared, clock.now(), self._earlier)] = None
        if capturing and not self._in_own_capture:
            return self._mark(calls, stream)
        return record_end

    def _mark(self, calls: Sequence[OpInfo], stream: int) -> RecordEvent:
        self._activity.has_plain_graph = True
        if not calls or self._faults.identity.world_size == 1:
            return no_event
        chain, replays = markers.chain_of(self._gpu, stream), self._activity.replays
        replays.add(chain)
        chain.add_calls(replays, calls)
        return chain.end_calls

    def retry(self, record_end: RecordEvent) -> None:
        """After recording a span's end has returned an error."""
        self._gpu.retry_record(record_end)

    def _new_events(self) -> tuple[int, int]:
        with self._gpu.entered():
            return self._gpu.new_event(), self._gpu.new_event()

    @contextmanager
    def watched_capture(self) -> Iterator[None]:
        """Around `pl.capture`, whose graph needs no markers: each of its replays gets a span."""
        self._in_own_capture = True
        try:
            yield
        finally:
            self._in_own_capture = False

    @contextmanager
    def waiting_for_all_calls(self) -> Iterator[None]:
        """If the block ends well, all calls before it have finished, and their streams may be destroyed.

        Should another thread have made one meanwhile, that must keep its clock, so the spans are left to the next look.
        """
        last_call, was_launching = self._last_call(), self._activity.launching
        yield
        with self._look_lock:
            self.joinable.clear()
            spans = list(self._spans)
            if not (was_launching or self._activity.launching) and self._last_call() is last_call:
                self._note_earlier_calls()
                for span in spans:
                    self._end(span)

    def _last_call(self) -> Entry | None:
        return self._entries[-1] if self._entries else None

    def _note_earlier_calls(self) -> None:
        made = self._recorder.made()
        if not self._activity.launching:  # or some of them may still be without a span
            self._earlier = made

    # For the teardown thread

    def stop(self) -> None:
        self._stopped.set()
        clock.checks.discard(self._check_clocks)
        if self._look_lock.acquire(timeout=timing.WATCHDOG_TICK):  # let a look end, unless it is stuck
            self._look_lock.release()

    def free(self) -> None:
        with self._look_lock:
            self.joinable.clear()
            for span in list(self._spans):
                self._end(span)
        self._activity.replays.clear()
        with self._gpu.entered():
            while self._spare_events:
                for event in self._spare_events.pop():
                    self._gpu.destroy_event(event)

    # The thread that asks CUDA and NCCL

    def _poll_gpu(self) -> None:
        while not self._stopped.wait(self._tick):
            try:
                with self._look_lock:
                    if self._spans and not self._stopped.is_set():
                        self._look()
                    self._note_earlier_calls()
                self._own_spans_left = self._own_spans_per_tick
                self._poll_async_error()
            except Error as error:
                if not self._stopped.is_set():
                    self._faults.diagnose_and_fail(error)
                return

    def _look(self) -> None:
        """Start the clocks of the spans that the GPU has reached, and end those that it has finished."""
        # In this order, no call but the one now being launched can still join or end one of these spans.
        spans = list(self._spans)
        self.joinable.clear()
        being_launched = self._entries[-1] if self._activity.launching else None
        now = clock.now()
        for span in spans:
            if span.running_since is None:
                span.running_since = now  # taken back below, and so it stands if CUDA never answers
            if not span.sealed:
                if span.held_by is None:
                    span.held_by = being_launched
                span.sealed = being_launched is None or being_launched is not span.held_by
        gpu = self._gpu
        with gpu.entered():
            for span in spans:
                if not span.sealed:
                    continue
                if span.events is None or gpu.reached(span.events[1]):
                    self._end(span)
                elif not gpu.reached(span.events[0]):
                    span.running_since = None

    def _end(self, span: Span) -> None:
        del self._spans[span]
        self._last_progress = clock.now()
        if span.events:
            self._spare_events.append(span.events)

    # For the clock's thread, which serves all communicators. So this neither calls CUDA nor waits.

    def _check_clocks(self) -> None:
        problem = self._first_overdue()
        self._strikes = self._strikes + 1 if problem else 0
        if problem and self._strikes == timing.WATCHDOG_STRIKES:
            clock.checks.discard(self._check_clocks)
            clock.hand_off(lambda: self._faults.diagnose_and_fail(self._timeout_error(problem)), "pynccl_lite timeout")

    def _timeout_error(self, problem: str) -> Error:
        """Low-latency calls share a marker, so in a replay only their kernel knows which rank has not come."""
        if self._activity.replays.running():
            try:
                self._time_out_own_kernels(Deadline(self._timeout))
            except Error as error:
                return error
        return CollectiveTimeoutError(problem)

    def _first_overdue(self) -> str | None:
        for replay in self._activity.replays.running()[:1]:
            if clock.now() - replay.since > self._timeout:
                return f"{replay}, or the work after it, did not finish within {spell_seconds(self._timeout)}"
        queue_limit = timing.QUEUED_TIMEOUTS * self._timeout
        for span in list(self._spans):
            now = clock.now()
            running_since = span.running_since  # read once, since the other thread changes it
            call = span.first_call[0]
            if running_since is None:
                if now - max(span.opened_at, self._last_progress) > queue_limit:
                    return f"{call} waited {spell_seconds(queue_limit)} for earlier work on its stream"
            elif now - running_since > self._timeout:
                subject = f"{call}, or a call just after it," if span.shared else str(call)
                return f"{subject} did not finish within {spell_seconds(self._timeout)}"
        return None

"""The sequence around a backend's call. Other threads rely on its order:

1. Set `launching`, and only then look at the state. The teardown thread does the opposite: it waits for the state to
   change, and then for `launching` to clear. So a call either is refused, or ends before the communicator is freed.
2. Enter the call in the flight recorder, before anything that can block.
3. Open or join a watchdog span, which names the recorder's last entry.
4. Enqueue the call.
5. Record the span's end.
6. Clear `launching`. After an error this follows the diagnosis, or the other ranks would hear that this one is idle.

It stands twice, side by side: `launch_one` is `launching` cut down to one call, at a tenth of the cost.
tests/comm/ops/test_launch.py holds both to this order.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from ...cluster.deadline import Deadline
from ...errors import NcclError
from ...nccl import Result
from ..backends.base import Backend, Enqueue
from ..fault.flight_recorder import COLLECTIVES, OpInfo
from ..fault.watchdog import RecordEvent, no_event
from ..lifecycle import RUNNING
from .cache import CompiledOp


class StreamUse(NamedTuple):
    """What the watchdog must know of a stream that a launch uses."""

    keep_alive: object  # what keeps the stream from being destroyed
    shareable: bool  # whether that is sure to, so that later calls may join this one's span


class Launcher:
    """Hands checked calls to one backend, with all that belongs around them: recording, watching and failing."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.faults = backend.faults
        self._lifecycle = backend.faults.lifecycle
        self._activity = backend.faults.activity
        # The host backend has one "stream", 0, and nothing to time.
        self._joinable: dict[int, RecordEvent] = backend.watchdog.joinable if backend.watchdog else {0: no_event}
        self.annotates = backend.faults.options.nvtx and backend.streams is not None

    def launch_one(self, op: CompiledOp, enqueue: Enqueue, stream: int, keep_alive: object) -> None:
        """Launch a call of an op that is `ready`."""
        try:
            self._activity.launching = True
            if self._lifecycle.state is not RUNNING:
                self.faults.require_open(op.name)
            try:
                if op.record is None:  # watch=False
                    if code := enqueue():
                        self.backend.check_result(code, op.name)
                    return
                next(op.record)
                record_end = self._joinable.get(stream) or self._open_span(stream, keep_alive)
                if code := enqueue():
                    self.backend.check_result(code, op.name)
                if record_end():
                    self._retry(record_end)
            except BaseException as error:
                raise self.error_to_raise(error) from None
        finally:
            self._activity.launching = False

    @contextmanager
    def launching(self, op_name: str, calls: Sequence[OpInfo], streams: Mapping[int, StreamUse]) -> Iterator[None]:
        """Around a block that enqueues any number of calls, on any streams: a group, a replay, or a slow call."""
        try:
            self._activity.launching = True
            self.faults.require_open(op_name)
            try:
                self.record(calls)
                ends = []
                if watchdog := self.backend.watchdog:
                    ends = [self._joinable.get(on) or watchdog.open_span(on, *use) for on, use in streams.items()]
                with self.nvtx_range(op_name):
                    yield
                for record_end in ends:
                    if record_end():
                        self._retry(record_end)
            except BaseException as error:
                raise self.error_to_raise(error) from None
        finally:
            self._activity.launching = False

    def _open_span(self, stream: int, keep_alive: object) -> RecordEvent:
        watchdog, streams = self.backend.watchdog, self.backend.streams
        assert watchdog and streams
        return watchdog.open_span(stream, (keep_alive, streams.current_stream_owner()))

    def _retry(self, record_end: RecordEvent) -> None:
        assert self.backend.watchdog
        self.backend.watchdog.retry(record_end)

    def record(self, calls: Sequence[OpInfo]) -> None:
        if recorder := self.faults.recorder:
            for call in calls:
                recorder.write(call)

    def nvtx_range(self, op_name: str) -> AbstractContextManager[object]:
        if not self.annotates:
            return nullcontext()
        import nvtx  # it imports NumPy, which is slow

        annotation: AbstractContextManager[object] = nvtx.annotate(f"pynccl_lite.{op_name}")
        return annotation

    def compare_with_other_ranks(self, call: OpInfo, deadline: Deadline | None = None) -> None:
        """With check=True, raise a MismatchError unless all ranks are about to make this same collective."""
        faults = self.faults
        if not (faults.options.check and faults.control and call.track == COLLECTIVES):
            return
        try:
            mismatch = faults.control.check(call, deadline or faults.deadline())
        except BaseException as error:
            raise self.error_to_raise(error) from None
        if mismatch:
            text = f"{call.operation}: the ranks make different calls, so none was made:\n{mismatch.text}"
            raise mismatch._replace(text=text).error_on(self.backend.rank)

    def error_to_raise(self, error: BaseException) -> BaseException:
        """For an error in a call that has passed our checks. It fails the communicator, unless NCCL only refused it."""
        refused = isinstance(error, NcclError) and error.code == Result.ncclInvalidArgument
        if refused and self._lifecycle.failure is None and not self.backend.has_lasting_error():
            return error
        return self.faults.error_to_raise(error)

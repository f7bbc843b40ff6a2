"""The sequence around a backend's call. Other threads rely on its order:

1. Refuse the call if another thread is in the communicator, as claim.py explains. Otherwise set `launching`, and only
   then look at the state. The teardown thread does the opposite: it waits for the state to change, and then for
   `launching` to clear. So a call either is refused, or ends before the communicator is freed.
2. Enter the call in the flight recorder, before anything that can block.
3. Open or join a watchdog span, which names the recorder's last entry.
4. Enqueue the call.
5. Record the span's end.
6. Clear `launching`. After an error this follows the diagnosis, or the other ranks would hear that this one is idle.
   Only the launch that set it clears it: not one that `wrap_batch` has nested in it.

Every data call and replay goes through `Launcher.launch`, except prepared calls. One more Python call would add a tenth
to their cost, so `Launcher.prepare` has a copy, just below it. tests/comm/ops/test_launch.py holds both to this order.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...cluster.deadline import Deadline
from ...errors import NcclError
from ...nccl import Result
from ..backends.base import Backend, Enqueue
from ..fault.flight_recorder import COLLECTIVES, OpInfo
from ..fault.watchdog import JoinSpan, RecordEvent, no_event
from ..lifecycle import RUNNING
from .cache import CompiledOp, Launchable
from .claim import require_claim
from .windows import Forecast


class StreamUse(NamedTuple):
    """One of the streams of a batch."""

    keep_alive: object  # what keeps the stream from being destroyed
    simple: bool  # as for `Launchable`


@dataclass(slots=True, eq=False)
class PreparedModes:
    """What a prepared call must know of its dispatcher."""

    fast: bool  # whether no mode is in force that needs the slow path


class Launcher:
    """Hands checked calls to one backend, with all that belongs around them: recording, watching and failing."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.faults = backend.faults
        self._lifecycle = backend.faults.lifecycle
        self._activity = backend.faults.activity
        # The host backend has one "stream", 0, and nothing to time.
        self._joinable: dict[int, JoinSpan] = backend.watchdog.joinable if backend.watchdog else {0: lambda: no_event}
        self._forecast = Forecast()
        self.annotates = backend.faults.options.nvtx and backend.streams is not None

    def launch(self, op: Launchable, enqueue: Enqueue, stream: int, keep_alive: object) -> None:
        """Run the sequence. `keep_alive` is the user's object for the stream, if there is one."""
        activity = self._activity
        was_launching = activity.launching
        if was_launching or activity.owner:
            require_claim(self.backend, op.name)
        try:
            activity.launching = True
            if self._lifecycle.state is not RUNNING:
                self.faults.require_open(op.name)
            try:
                if op.record is None:
                    if code := enqueue():
                        self.backend.check_result(code, op.name)
                else:
                    next(op.record)
                    join = self._joinable.get(stream)
                    record_end = (join and join()) or self._open_span(op, stream, keep_alive)
                    if code := enqueue():
                        self.backend.check_result(code, op.name)
                    if record_end():
                        self._retry(record_end)
            except BaseException as error:
                raise self.handle_error(error) from None
        finally:
            if not was_launching:
                activity.launching = False

    def prepare(
        self,
        op: CompiledOp,
        enqueue: Enqueue,
        stream: int,
        keep_alive: object,
        *,
        modes: PreparedModes,
        slow_path: Callable[[], None],
        hold: object,
        result: Any,
    ) -> Callable[[], Any]:
        """A function that does what `launch` does, keeps `hold` alive until the stream is done, and returns `result`.

        It calls `slow_path` instead for its first connections, under a mode, or if the current stream has changed.
        """
        activity, lifecycle, joinable, record = self._activity, self._lifecycle, self._joinable, op.record
        current_stream = op.current_stream
        current_when_prepared = current_stream() if op.simple else None
        # All its launches share one of the stream tracker's notes.
        busy = self.backend.streams.busy if self.backend.streams else {}
        note_key, note = object(), (stream, hold)

        def prepared() -> Any:
            if not (modes.fast and op.ready and current_stream() == current_when_prepared):
                slow_path()
                return result
            was_launching = activity.launching
            if was_launching or activity.owner:
                require_claim(self.backend, op.name)
            try:
                activity.launching = True
                if lifecycle.state is not RUNNING:
                    self.faults.require_open(op.name)
                try:
                    if record is None:
                        if code := enqueue():
                            self.backend.check_result(code, op.name)
                    else:
                        next(record)
                        join = joinable.get(stream)
                        record_end = (join and join()) or self._open_span(op, stream, keep_alive)
                        if code := enqueue():
                            self.backend.check_result(code, op.name)
                        if record_end():
                            self._retry(record_end)
                except BaseException as error:
                    raise self.handle_error(error) from None
            finally:
                if not was_launching:
                    activity.launching = False
            busy[note_key] = note
            return result

        return prepared

    def wrap_batch(
        self, op_name: str, calls: Sequence[OpInfo], streams: Mapping[int, StreamUse], enqueue: Enqueue
    ) -> Enqueue:
        """A function that launches an `enqueue` of any number of calls: a group, a replay, or a call on the slow path.

        It nests one `launch` for each stream. For a batch of several communicators, wrap the result in the next one's.
        Where launches nest, the caller must have a `Claim` on all their communicators.
        """
        if self.backend.has_thread_ranks:
            enqueue = functools.partial(self._with_other_threads, op_name, calls, enqueue)
        if self.annotates:
            enqueue = functools.partial(self._in_nvtx_range, op_name, enqueue)
        if not streams:  # nothing to record or to time
            return functools.partial(self.launch, Launchable(op_name, None, False, ()), enqueue, 0, None)
        record = self._record_once(calls) if self.faults.recorder else None
        outermost = list(streams)[-1]
        for stream, use in streams.items():
            op = Launchable(op_name, record, use.simple, calls if stream == outermost else ())
            enqueue = functools.partial(self.launch, op, enqueue, stream, use.keep_alive)
        return enqueue

    def _record_once(self, calls: Sequence[OpInfo]) -> Iterator[None]:
        """The outermost launch records all the calls, and those inside it nothing."""
        self.record(calls)
        while True:
            yield

    def _with_other_threads(self, op_name: str, calls: Sequence[OpInfo], enqueue: Enqueue) -> int | None:
        with self.backend.together(op_name, calls, self.faults.deadline()):
            return enqueue()

    def _in_nvtx_range(self, op_name: str, enqueue: Enqueue) -> int | None:
        with self.nvtx_range(op_name):
            return enqueue()

    def _open_span(self, op: Launchable, stream: int, keep_alive: object) -> RecordEvent:
        watchdog, streams = self.backend.watchdog, self.backend.streams
        assert watchdog and streams
        return watchdog.open_span(op.calls, stream, (keep_alive, streams.current_stream_owner()), shareable=op.simple)

    def _retry(self, record_end: RecordEvent) -> None:
        assert self.backend.watchdog
        self.backend.watchdog.retry(record_end)

    def record(self, calls: Sequence[OpInfo]) -> None:
        """Enter calls in the flight recorder. One at an unforeseen place in a window is first compared."""
        if recorder := self.faults.recorder:
            for call in calls:
                if (control := self.faults.control) and self._forecast.is_surprised_by(call):
                    control.check_windows(call, self.faults.deadline())
                recorder.write(call)

    def nvtx_range(self, op_name: str) -> AbstractContextManager[object]:
        if not self.annotates:
            return nullcontext()
        import nvtx  # `bootstrap` has imported it already

        annotation: AbstractContextManager[object] = nvtx.annotate(f"pynccl_lite.{op_name}")
        return annotation

    def compare_with_other_ranks(self, call: OpInfo, deadline: Deadline | None = None) -> None:
        """With check=True, or for a new window, raise a MismatchError unless all ranks are about to make this call."""
        faults = self.faults
        if not (
            (faults.options.check or call.operation == "register") and faults.control and call.track == COLLECTIVES
        ):
            return
        try:
            mismatch = faults.control.check(call, deadline or faults.deadline())
        except BaseException as error:
            raise self.handle_error(error) from None
        if mismatch:
            text = f"{call.operation}: the ranks make different calls, so none was made:\n{mismatch.text}"
            raise mismatch._replace(text=text).error_on(self.backend.rank)

    def handle_error(self, error: BaseException) -> BaseException:
        """What to raise for an error past our checks. It fails the communicator, unless NCCL only refused the call."""
        refused = isinstance(error, NcclError) and error.code == Result.ncclInvalidArgument
        if refused and self._lifecycle.failure is None and not self.backend.has_lasting_error():
            return error
        return self.faults.error_to_raise(error)

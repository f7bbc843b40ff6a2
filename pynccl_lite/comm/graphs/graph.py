"""A captured graph, and its replay."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...errors import ArgumentError, ClosedError
from ..arrays.layout import ExchangeProtocol
from ..arrays.streams import StreamTracker, switched_stream
from ..backends.base import Enqueue
from ..fault.flight_recorder import OpInfo, replay_of
from ..ops.calls import OpCall, in_group
from ..ops.claim import Claim
from ..ops.dispatch import Dispatcher
from ..ops.launch import Launcher, StreamUse
from .cuda_graph import DriverGraph, Pool, Temporaries, TorchGraph


class CapturedGraph:
    """The CUDA graph of one `capture`, with its collectives and the arrays that they use."""

    def __init__(self, dispatchers: Sequence[Dispatcher], pool: Pool) -> None:
        self.pool = pool
        self._dispatchers = dispatchers
        self._backends = [dispatcher.backend for dispatcher in dispatchers]
        self._calls: dict[Launcher, list[OpInfo]] = {dispatcher.launcher: [] for dispatcher in dispatchers}
        self._replay_records: dict[Launcher, list[OpInfo]] = {}  # what each replay enters in the flight recorders
        self._arrays: list[Any] = []
        self._ranges: set[tuple[int, int]] = set()  # of the addresses that its calls use
        self._current_stream: Callable[[], int] | None = None  # of the library of its first array
        self._executable: TorchGraph | DriverGraph | None = None  # None until the capture has ended well

    # While capturing

    def add(self, temporaries: Temporaries, call: OpCall) -> OpCall:
        """Put a call on a stream that is being captured, and note the memory that the graph will use."""
        op = call.op
        if not _streams_of(call.launcher).capturing(call.work.stream):
            if call.chosen_stream is not None:
                raise ArgumentError(f"{op.name}: stream is {call.chosen_stream!r}, expected one in the capture")
            call = call.on_stream(_streams_of(self._dispatchers[0].launcher).own.ptr)
        self._ranges.update((each.start, each.end) for each in call.ranges)
        self._calls[call.launcher].append(op.plan.info)
        if call.weight is not None:
            self._arrays.append(call.weight)
        for library, array in zip(op.libraries, call.arrays, strict=True):
            if call.unprotected or not temporaries.has(library, array):
                self._arrays.append(array)
            if self._current_stream is None and not isinstance(library, ExchangeProtocol):
                self._current_stream = library.stream_reader(call.backend.device)
        return replace(call, captured=True)

    def finish(self, executable: TorchGraph | DriverGraph) -> None:
        self._replay_records = {launcher: replay_of(calls) for launcher, calls in self._calls.items()}
        for launcher, calls in self._calls.items():
            launcher.faults.activity.replays_messages |= any(call.peer is not None for call in calls)
        self._executable = executable

    # Afterwards

    def replay(self, stream: Any) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.require_awake("replay")
            if in_group() or dispatcher.capture:
                raise ArgumentError("replay: it cannot be inside group() or a capture")
        if self._executable is None:
            raise ClosedError("replay: the graph is closed, or its capture failed")
        first = self._dispatchers[0]
        if stream is not None:
            handle = first.stream_handle(stream, "replay")
        elif self._current_stream:
            handle = self._current_stream()
        else:
            handle = switched_stream(first.backend.device)
        use = StreamUse((stream, _streams_of(first.launcher).current_stream_owner()), simple=True)
        launch: Enqueue = functools.partial(self._executable.launch, handle)
        for launcher, records in reversed(self._replay_records.items()):
            # A communicator with no call in the graph has nothing to time.
            launch = launcher.wrap_batch("replay", records, {handle: use} if records else {}, launch)
        if len(self._backends) == 1:  # one launch refuses other threads by itself, and costs less with no claim
            launch()
        else:
            with Claim(self._backends, "replay"):
                launch()
        for launcher in self._replay_records:
            if stream is None:
                _streams_of(launcher).note_current(handle)
            else:
                _streams_of(launcher).keep(handle, (stream, self.pool, self._arrays))

    def uses(self, start: int, end: int) -> bool:
        return any(own_start < end and start < own_end for own_start, own_end in self._ranges)

    def close(self) -> None:
        executable, self._executable = self._executable, None
        if executable:
            executable.destroy()
        self._arrays = []  # a new list: a stream that is still replaying holds the old one
        self._ranges = set()


def _streams_of(launcher: Launcher) -> StreamTracker:
    assert launcher.backend.streams
    return launcher.backend.streams


class Graph:
    """What `capture` recorded.

    Attributes:
        pool: The memory that its temporaries lie in. Pass it to a later `capture` whose graph never runs beside this.
    """

    def __init__(self, captured: CapturedGraph, comms: Sequence[object]) -> None:
        self.pool = captured.pool
        self._captured = captured
        self._comms = comms  # kept alive with it

    def replay(self, stream: Any = None) -> None:
        """Enqueue the graph once, on the present contents of the same memory. Every rank must replay its own.

        Args:
            stream: The stream to run it on, or None for the current one. `change_state` does not apply.

        Raises:
            ArgumentError: The call is inside `group()` or a capture, or the stream is of another GPU.
            ClosedError: The graph or one of its communicators is closed, or its capture failed.
            Error: One of its communicators has failed.
        """
        self._captured.replay(stream)

    def close(self) -> None:
        """Free the graph. Closing one of its communicators does this too, and closing again does nothing."""
        self._captured.close()

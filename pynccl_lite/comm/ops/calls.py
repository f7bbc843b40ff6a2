"""The slow path: calls that are grouped, captured, compared, on unusual arrays, or the first of their kind."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...cuda import PER_THREAD_STREAM
from ..backends.base import Backend, Enqueue, Work
from ..fault.handler import shared_deadline
from .cache import CompiledOp
from .launch import Launcher, StreamUse


class MemoryRange(NamedTuple):
    """Addresses that a call reads or writes."""

    start: int
    end: int
    written: bool


@dataclass(slots=True, eq=False)
class OpCall:
    """One checked call, with its arrays and its stream, that has not been launched yet."""

    launcher: Launcher
    op: CompiledOp
    work: Work
    arrays: tuple[Any, ...]  # x and the result, where there is one
    result: Any  # what the data call returns
    chosen_stream: Any  # the user's object, or None for the current stream
    current_stream_owner: object  # keeps alive the stream that was current when the call was made
    waits_for: list[int]  # other streams, whose work must come first
    unprotected: bool  # whether an array's allocator does not know that this stream uses it
    ranges: tuple[MemoryRange, ...]
    weight: Any = None  # a third array, to keep alive like the others
    captured: bool = False  # by `pl.capture`, whose graph then keeps its arrays alive

    @property
    def backend(self) -> Backend:
        return self.launcher.backend

    def on_stream(self, stream: int) -> "OpCall":
        return replace(self, work=self.work._replace(stream=stream))


class _OpenGroup(threading.local):
    """The calls queued in this thread's outermost `group()`, whichever communicator's. None outside a group."""

    calls: list[OpCall] | None = None
    claims: ExitStack | None = None  # on the communicators of all groups in it, until it has launched


open_group = _OpenGroup()


def in_group() -> bool:
    return open_group.calls is not None


def launch_calls(calls: Sequence[OpCall], op_name: str, enqueue: Callable[[], None]) -> None:
    """Do all that belongs around `enqueue`, which hands these calls to backends of one class."""
    by_launcher: dict[Launcher, list[OpCall]] = {}
    for call in calls:
        by_launcher.setdefault(call.launcher, []).append(call)
    for call in calls:  # all before any is recorded: after a mismatch, none is made
        _compare_with_other_ranks(call)
    for call in calls:
        wait_for_other_streams(call)

    def enqueue_in_use() -> None:
        with ExitStack() as in_use:
            for launcher in by_launcher:
                in_use.enter_context(launcher.backend.in_use())
            for call in calls:
                _register_segments(call)
            enqueue()

    # A first connection blocks until the peer comes, so it is made from another thread. That cannot be done for the
    # per-thread stream, which means another stream there.
    launch: Enqueue = enqueue
    unconnected = [call for call in calls if not (call.op.ready or call.op.connections <= call.backend.connected)]
    if unconnected:
        launch = enqueue_in_use
        if all(call.work.stream != PER_THREAD_STREAM for call in calls):
            deadline = shared_deadline([launcher.faults for launcher in by_launcher])
            launch = functools.partial(unconnected[0].backend.run_interruptibly, enqueue_in_use, op_name, deadline)
    for launcher, own in reversed(by_launcher.items()):
        streams = {
            call.work.stream: StreamUse((call.chosen_stream, call.current_stream_owner), call.op.simple) for call in own
        }
        launch = launcher.wrap_batch(op_name, [call.op.plan.info for call in own], streams, launch)
    launch()
    for call in calls:
        call.backend.connected |= call.op.connections
        call.op.ready = call.op.simple
        _note_stream(call)


def _register_segments(call: OpCall) -> None:
    """Make windows of the pool's segments that no call has used yet. All ranks come to that at the same call."""
    backend = call.backend
    for window in call.op.windows:
        if window.key is None and window not in backend.connected:
            backend.register(None, window.start, window.nbytes, symmetric=True)
            backend.connected.add(window)


def _compare_with_other_ranks(call: OpCall) -> None:
    """With check=True, unless the call is being captured."""
    streams = call.backend.streams
    if call.backend.faults.options.check and not (streams and streams.capturing(call.work.stream)):
        call.launcher.compare_with_other_ranks(call.op.plan.info)


def wait_for_other_streams(call: OpCall) -> None:
    if streams := call.backend.streams:
        for other in call.waits_for:
            streams.order(other, call.work.stream)


def _note_stream(call: OpCall) -> None:
    """So that `synchronize` waits for the call, and its arrays outlive it."""
    streams = call.backend.streams
    if streams is None or call.captured:
        return
    if not call.unprotected and call.op.current_stream() == call.work.stream:
        streams.note_current(call.work.stream)
        return
    streams.keep(call.work.stream, call, call.op.nbytes)
    if not call.op.simple:
        streams.sweep()  # now, since a foreign array's stream may not outlive this call

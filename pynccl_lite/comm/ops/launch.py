"""Launching the calls that the fast path cannot: grouped, captured, checked, or the first of their kind."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ...cuda import PER_THREAD_STREAM
from ..fault.handler import deadline_of
from .calls import Call
from .state import State


def launch_calls(calls: Sequence[Call], doing: str, launch: Callable[[], None]) -> None:
    """Do all that belongs around `launch`, which hands these calls to engines of one class."""
    by_state: dict[State, list[Call]] = {}
    for call in calls:
        by_state.setdefault(call.dispatcher, []).append(call)
    new = [call for call in calls if not (call.route.ready or call.route.connections <= call.work.engine.connected)]
    for call in calls:  # all before any is on record: after a mismatch, none is made
        engine = call.work.engine
        if engine.health.options.check and not (engine.streams and engine.streams.capturing(call.work.stream)):
            call.dispatcher.compare(call.route.plan.about)
    for call in calls:
        order(call)

    def launch_aside() -> None:
        with ExitStack() as in_use:
            for state in by_state:
                in_use.enter_context(state.engine.used())
            launch()

    with ExitStack() as stack:
        for state, own in by_state.items():
            streams = {call.work.stream: ((call.stream, call.stream_owner), call.route.simple) for call in own}
            stack.enter_context(state.launching(doing, [call.route.plan.about for call in own], streams))
        if new and all(call.work.stream != PER_THREAD_STREAM for call in calls):
            new[0].work.engine.connect(launch_aside, doing, deadline_of([state.health for state in by_state]))
        else:
            launch()
    for call in calls:
        call.work.engine.connected |= call.route.connections
        call.route.ready = call.route.simple
        _note(call)


def order(call: Call) -> None:
    if streams := call.work.engine.streams:
        for other in call.after:
            streams.order(other, call.work.stream)


def _note(call: Call) -> None:
    streams = call.work.engine.streams
    if streams is None or call.dispatcher.capture:
        return
    if not call.aside and call.route.current_stream() == call.work.stream:
        streams.note_current(call.work.stream)
        return
    streams.keep(call.work.stream, call, call.route.nbytes)
    if not call.route.simple:
        streams.sweep()  # a foreign array's stream may not outlive this call

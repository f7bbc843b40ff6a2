"""Calls that are checked once and made many times."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...errors import ArgumentError
from ..arrays.layout import is_immutable
from .calls import OpCall, wait_for_other_streams
from .dispatch import Dispatcher
from .launch import PreparedModes


def collect(dispatcher: Dispatcher, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> OpCall:
    """The call that a data method would make, without making it."""
    dispatcher.faults.require_open("prepare")
    calls: list[OpCall] = []
    with dispatcher.claim("prepare"), dispatcher.override(collector=calls.append):
        method(*args, **kwargs)
    return calls[0]


def repeatable(dispatcher: Dispatcher, call: OpCall) -> Callable[[], Any]:
    """A function that makes the call, with all that does not change worked out here."""
    op, streams = call.op, dispatcher.backend.streams
    if op.result_shape is not None and is_immutable(call.result):
        raise ArgumentError(f"prepare: each {op.name} would overwrite one immutable result; pass out=")
    if streams and op.simple:
        # A new result is ordered once, here. Each launch then only notes its stream as busy.
        wait_for_other_streams(call)
        call = replace(call, waits_for=[])
        streams.make_room()
    stream = call.work.stream
    keep_alive = call.chosen_stream, call.current_stream_owner
    modes = dispatcher.for_prepared
    renewed: dict[PreparedModes, Callable[[], Any]] = {}

    def slow_path() -> None:
        if modes is not dispatcher.for_prepared:  # the windows or the algorithms have changed
            if dispatcher.for_prepared not in renewed:
                renewed.clear()
                renewed[dispatcher.for_prepared] = repeatable(dispatcher, dispatcher.renewed(call))
            renewed[dispatcher.for_prepared]()
            return
        current = op.current_stream()
        if streams and call.chosen_stream is None and current != stream and streams.capturing(current):
            # Left on its own stream it would run at once, beside the capture that the caller means it to be in.
            dispatcher.submit(call.on_stream(current))
        else:
            dispatcher.submit(call)

    return dispatcher.launcher.prepare(
        op,
        op.bind(call.work.src, call.work.dst, stream),
        stream,
        keep_alive,
        modes=modes,
        slow_path=slow_path,
        hold=call if call.unprotected else keep_alive,
        result=call.result,
    )

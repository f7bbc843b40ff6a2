"""Calls that are checked once and made many times."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .calls import OpCall, wait_for_other_streams
from .dispatch import Dispatcher


def collect(dispatcher: Dispatcher, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> OpCall:
    """The call that a data method would make, without making it."""
    dispatcher.faults.require_open("prepare")
    calls: list[OpCall] = []
    with dispatcher.override(collector=calls.append):
        method(*args, **kwargs)
    return calls[0]


def repeatable(dispatcher: Dispatcher, call: OpCall) -> Callable[[], Any]:
    """A function that makes the call, with all that does not change worked out here."""
    op, result, streams = call.op, call.result, dispatcher.backend.streams
    if streams and op.simple:
        # A new result is ordered once, here. Each launch then only notes its stream as busy.
        wait_for_other_streams(call)
        call = replace(call, waits_for=[])
        streams.make_room()
    stream = call.work.stream
    enqueue = op.bind(call.work.src, call.work.dst, stream)
    launcher = dispatcher.launcher
    current_stream = op.current_stream
    current_when_prepared = current_stream() if op.simple else None
    keep_alive = call.chosen_stream, call.current_stream_owner
    # All its launches share one note on the busy stream.
    busy = streams.busy if streams else {}
    note_key = object()
    note = stream, call if call.unprotected else keep_alive

    def submit() -> None:
        """The slow path: for its first connections, under a mode, or on another current stream than it began on."""
        current = current_stream()
        if streams and call.chosen_stream is None and current != stream and streams.capturing(current):
            # Left on its own stream it would run at once, beside the capture that the caller means it to be in.
            dispatcher.submit(call.on_stream(current))
        else:
            dispatcher.submit(call)

    def prepared() -> Any:
        if dispatcher.fast and op.ready and current_stream() == current_when_prepared:
            launcher.launch_one(op, enqueue, stream, keep_alive)
            busy[note_key] = note
        else:
            submit()
        return result

    return prepared

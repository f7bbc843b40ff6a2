"""Calls that are checked once and made many times."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .calls import Call
from .dispatch import Dispatcher
from .launch import order


def collect(dispatcher: Dispatcher, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    """The call that a data method would make, without making it."""
    calls: list[Call] = []
    dispatcher.require_open("prepare")
    before = dispatcher.set(sink=calls.append)
    try:
        method(*args, **kwargs)
    finally:
        dispatcher.set(**before)
    return calls[0]


def repeatable(call: Call) -> Callable[[], Any]:
    dispatcher: Dispatcher = call.dispatcher
    engine, route, result = dispatcher.engine, call.route, call.result
    streams = engine.streams
    launch, current_stream = route.aim(*call.work[2:]), route.current_stream
    if streams and route.simple:
        # A new result is ordered once, here. Each launch then only notes its stream as busy.
        order(call)
        call = replace(call, after=[])
        streams.make_room()
    home = current_stream() if route.simple else None
    write, marks, handle = route.write, dispatcher.marks, call.work.stream
    busy = streams.busy if streams else {}
    key, note = object(), (call.work.stream, call if call.aside else (call.stream, call.stream_owner))

    def unusual() -> None:
        """The first launch of its kind; or another state, or another current stream, than it was prepared in."""
        now, actual = current_stream(), call
        # Left on its stream it would run at once, beside a capture that the caller means it to be in.
        if streams and call.stream is None and now != call.work.stream and streams.capturing(now):
            actual = call.on(now)
        dispatcher.sink(actual) if dispatcher.sink else dispatcher.submit(actual)

    def prepared() -> Any:
        if dispatcher.plain and route.ready and current_stream() == home:
            try:  # as in `Dispatcher.run`
                engine.launching = True
                if not dispatcher.plain:
                    dispatcher.require_open(route.name)
                if write is None:
                    if code := launch():
                        engine.settle(code, route.name)
                else:
                    next(write)
                    mark = marks.get(handle) or dispatcher.begin_span(handle, (call.stream, call.stream_owner))
                    if code := launch():
                        engine.settle(code, route.name)
                    if mark():
                        engine.insist(mark)
                engine.launching = False
            except BaseException as error:
                raise dispatcher.failed(error) from None
            busy[key] = note
        else:
            unusual()
        return result

    return prepared

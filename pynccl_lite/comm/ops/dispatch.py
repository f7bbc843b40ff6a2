"""The one path that every data call takes."""

import sys
from collections.abc import Hashable
from typing import Any

from ...errors import ArgumentError
from ..arrays.layout import GLANCES, Array, Foreign, Unusable, is_lazy
from ..arrays.streams import handle_of
from ..backends.base import Backend, Work
from ..fault.watchdog import Mark, no_mark
from .calls import Call, Known, Route, make_route, overlap_error, read_argument
from .launch import launch_calls
from .plans import Planner
from .state import State

_MOST_REMEMBERED = 4096


class Dispatcher(State):
    def __init__(self, engine: Backend) -> None:
        super().__init__(engine)
        self._routes: dict[Hashable, Route] = {}  # by layouts
        self._known: dict[Hashable, Known] = {}  # by addresses too, which allocators hand out again and again
        self._tensor: Any = None  # torch.Tensor, if torch is imported
        self._current = engine.streams.current if engine.streams else {0}
        self.marks: dict[int, Mark] = engine.watchdog.joinable if engine.watchdog else {0: no_mark}

    def run(self, planner: Planner, x: Any, out: Array | None, options: object, stream: Any) -> Array:
        """The fast path. Every call looks at its arrays anew; what follows from what it sees is looked up."""
        key: Hashable
        try:
            if out is None and type(x) is self._tensor:  # the commonest calls, which are cheaper for being spelt out
                key = planner, options, x.data_ptr(), x.dtype, x.shape, x.get_device(), x.is_contiguous()
            elif type(x) is self._tensor and type(out) is self._tensor:
                key = (
                    planner, options, x.data_ptr(), x.dtype, x.shape, x.get_device(), x.is_contiguous(),
                    out.data_ptr(), out.dtype, out.shape, out.get_device(), out.is_contiguous(),  # type: ignore[union-attr]
                )  # fmt: skip
            else:
                key = planner, options, GLANCES[type(x)](x), out is None or GLANCES[type(out)](out)
            known = self._known.get(key)
        except (KeyError, TypeError, RuntimeError, Unusable):
            key = known = None
        if known is None:
            known = self._learn(key, planner, x, out, options)
        route = known.route
        if route.needs_care:
            known, out = self._take_care(known, x, out)
        if stream is None and (stream := self.stream) is None:
            current_stream = route.current_stream  # called as a method, it costs more
            noted = (handle := current_stream()) in self._current or self._note_current(route, handle)
        else:
            noted = self._note_chosen(route, x, out, stream, handle := self.handle_of(stream, route.name))
        if not (noted and route.ready and self.plain):
            call = self._bind(route, x, out, known.src, known.dst, stream)
            self.sink(call) if self.sink else self.submit(call)
            return call.result  # type: ignore[no-any-return]
        engine, write = self.engine, route.write
        launch = known.launch if known.stream == handle else known.launch_on(handle)
        try:  # `State.launching`, cut down to what a plain call needs
            engine.launching = True
            if not self.plain:
                self.require_open(route.name)
            if write is None:
                if code := launch():
                    engine.settle(code, route.name)
            else:
                next(write)
                mark = self.marks.get(handle) or self.begin_span(handle, stream)
                if code := launch():
                    engine.settle(code, route.name)
                if mark():
                    engine.insist(mark)
            engine.launching = False
        except BaseException as error:
            raise self.failed(error) from None
        return (x if out is None else out) if route.returns else None  # type: ignore[return-value]

    def begin_span(self, handle: int, owner: object) -> Mark:
        watchdog, streams = self.engine.watchdog, self.engine.streams
        assert watchdog and streams
        return watchdog.begin(handle, (owner, streams.owner_of_current()))

    def _learn(self, key: Hashable, planner: Planner, x: Any, out: Any, options: object) -> Known:
        """Check a call on memory that is new to it. Its route may be known already."""
        if not self.plain:
            self.require_open(planner.__name__)
        constant = _is_constant(options)
        try:
            src, x_layout = read_argument("x", x)
            dst, out_layout = (src, None) if out is None else read_argument("out", out)
            if not (constant and (route := self._routes.get(alike := (planner, options, x_layout, out_layout)))):
                route = make_route(self.engine, planner, x_layout, out_layout, options)
                if constant:
                    _remember(self._routes, alike, route)
        except ArgumentError as error:
            raise type(error)(f"{planner.__name__}: {error}") from None
        if out is not None and route.low < dst - src < route.high and dst - src != route.in_place:
            raise overlap_error(route, dst - src)
        known, self._tensor = Known(route, src, dst), getattr(sys.modules.get("torch"), "Tensor", None)
        if constant and key:
            _remember(self._known, key, known)
        return known

    def _take_care(self, known: Known, x: Any, out: Any) -> tuple[Known, Any]:
        """Refuse what a glance does not show, and allocate the result."""
        route = known.route
        if route.may_be_lazy and (is_lazy(x) or is_lazy(out)):
            name = "x" if is_lazy(x) else "out"
            raise ArgumentError(
                f"{route.name}: {name} is a lazy conjugate or negation; use .resolve_conj().resolve_neg()"
            )
        if route.allocate is None:
            return known, out
        try:
            out = route.kinds[0].empty(x, route.allocate)
        except Unusable as problem:
            raise ArgumentError(f"{route.name}: x {problem}") from None
        return Known(route, known.src, read_argument("out", out)[0]), out

    def _note_current(self, route: Route, handle: int) -> bool:
        if streams := self.plain and route.ready and self.engine.streams:
            streams.note_current(handle)
        return bool(streams)

    def _note_chosen(self, route: Route, x: Any, out: Any, stream: Any, handle: int) -> bool:
        """Note a chosen stream as busy, unless the call must go the long way."""
        if handle == route.current_stream():
            return handle in self._current or self._note_current(route, handle)
        streams, usual = self.engine.streams, self.plain and route.ready and route.allocate is None
        return bool(streams and usual and streams.keep_if_room(handle, (stream, x, out), route.nbytes))

    def _bind(self, route: Route, x: Any, out: Any, src: int, dst: int, stream: Any) -> Call:
        """Settle the stream, and what it must wait for."""
        handle = home = route.current_stream()
        if stream is not None:
            handle = self.handle_of(stream, route.name)
        after = []
        if not route.simple:  # nobody can be expected to order an array whose stream is not in sight
            homes = (
                kind.stream_reader(self.engine.device)()
                for kind in route.kinds
                if stream is None or isinstance(kind, Foreign)
            )
            after = [other for other in homes if other != handle]
        if route.allocate is not None and handle != home:
            after.append(home)  # new memory may still be in use there
        arrays = tuple(array for array in (x, out) if array is not None)
        result = arrays[-1] if route.returns else None
        spans = ((src, src + route.plan.reads, False), (dst, dst + route.plan.writes, True))
        work = Work(self.engine, route.plan.steps, src, dst, handle)
        owner = self.engine.streams and self.engine.streams.owner_of_current()
        return Call(self, route, work, arrays, result, stream, owner, after, handle != home or not route.simple, spans)

    def handle_of(self, stream: Any, doing: str) -> int:
        try:
            if self.engine.streams is None:
                raise ArgumentError(f"stream is {stream!r}, expected None: the host engine has no streams")
            return handle_of(stream, self.engine.device)
        except ArgumentError as error:
            raise ArgumentError(f"{doing}: {error}") from None

    def admit(self, call: Call) -> Call:
        """Refuse a call that may not run now, or return it as it is to run."""
        self.require_enabled(call.route.name)
        return self.capture(call) if self.capture else call

    def submit(self, call: Call) -> None:
        call = self.admit(call)
        if call.route.needs_group:
            raise ArgumentError(
                f"{call.route.name}: the peer is this rank, {self.engine.rank}, expected another; "
                "a send to oneself needs its recv in the same group()"
            )
        _, _, src, dst, handle = call.work

        def launch() -> None:
            if code := call.route.aim(src, dst, handle)():
                self.engine.settle(code, call.route.name)

        launch_calls([call], call.route.name, launch)


def _remember(memory: dict[Hashable, Any], key: Hashable, value: object) -> None:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value


def _is_constant(options: object) -> bool:
    """Whether the options can be a key: not, say, a root in a tensor, which may hold another number later."""
    if isinstance(options, tuple):
        return all(map(_is_constant, options))
    return options is None or isinstance(options, (int, str))

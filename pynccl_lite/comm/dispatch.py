"""The one path that every data call takes."""

from ctypes import c_void_p
from typing import Any

from ..errors import ArgumentError
from .arrays import READERS, Array, Foreign, Unusable, is_lazy
from .calls import Call, Route, make_route, overlap_error, read_argument
from .engine import Engine, Work
from .launch import launch_calls
from .plans import Planner
from .state import State
from .streams import handle_of
from .watch.watchdog import Mark, no_mark

_MOST_ROUTES = 4096


class Dispatcher(State):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._routes: dict[object, Route] = {}
        self._current: dict[int, Any] = engine.streams.current if engine.streams else {0: True}
        self.marks: dict[int, Mark] = engine.watchdog.joinable if engine.watchdog else {0: no_mark}

    def run(self, planner: Planner, x: Array | None, out: Array | None, options: object, stream: Any) -> Array:
        """The fast path. Every call reads its arrays anew; what follows from their layouts is looked up."""
        try:
            src, x_layout = READERS[type(x)](x)
            if out is None:
                dst, out_layout = src, None
            else:
                dst, out_layout = READERS[type(out)](out)
            route = self._routes[planner, x_layout, out_layout, options]
        except (KeyError, TypeError, Unusable):
            route = None
        if route is None:
            route, src, dst = self._find_route(planner, x, out, options)
        if route.may_be_lazy and (is_lazy(x) or is_lazy(out)):
            name = "x" if is_lazy(x) else "out"
            raise ArgumentError(
                f"{route.name}: {name} is a lazy conjugate or negation; use .resolve_conj().resolve_neg()"
            )
        if out is not None:
            if route.low < dst - src < route.high and dst - src != route.in_place:
                raise overlap_error(route, dst - src)
        elif route.allocate is not None:
            out, dst = self._allocate(route, x)
        launch, current_stream = route.launch, route.current_stream  # called as methods, they cost more
        if stream is None:
            stream = self.stream
        if not (self.plain and route.ready):
            noted = None
        elif stream is None:
            noted = self._current.get(handle := current_stream())
        else:
            noted = self._note_chosen(route, x, out, stream, handle := self.handle_of(stream, route.name))
        if noted:  # `State.launching`, cut down to what a plain call needs
            engine, write = self.engine, route.write
            try:
                engine.launching = True
                if not self.plain:
                    self.require_open(route.name)
                if write is None:
                    if code := launch(src, dst, noted):
                        engine.settle(code, route.name)
                else:
                    write()
                    mark = self.marks.get(handle) or self.begin_span(handle, stream)
                    if code := launch(src, dst, noted):
                        engine.settle(code, route.name)
                    if mark():
                        engine.insist(mark)
                engine.launching = False
            except BaseException as error:
                raise self.failed(error) from None
        else:
            call = self._bind(route, x, out, src, dst, stream)
            self.sink(call) if self.sink else self.submit(call)
        return (x if out is None else out) if route.returns else None  # type: ignore[return-value]

    def begin_span(self, handle: int, owner: object) -> Mark:
        watchdog, streams = self.engine.watchdog, self.engine.streams
        assert watchdog and streams
        return watchdog.begin(handle, (owner, streams.owner_of_current()))

    def _find_route(self, planner: Planner, x: Any, out: Any, options: object) -> tuple[Route, int, int]:
        self.require_open(planner.__name__)
        try:
            src, x_layout = read_argument("x", x)
            dst, out_layout = (src, None) if out is None else read_argument("out", out)
            route = make_route(self.engine, planner, x_layout, out_layout, options)
        except ArgumentError as error:
            raise ArgumentError(f"{planner.__name__}: {error}") from None
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        if _is_constant(options):
            self._routes[planner, x_layout, out_layout, options] = route
        return route, src, dst

    def _allocate(self, route: Route, x: Any) -> tuple[Any, int]:
        assert route.allocate is not None
        try:
            out = route.kinds[0].empty(x, route.allocate)
        except Unusable as problem:
            raise ArgumentError(f"{route.name}: x {problem}") from None
        return out, read_argument("out", out)[0]

    def _note_chosen(self, route: Route, x: Any, out: Any, stream: Any, handle: int) -> Any:
        """A chosen stream, noted as busy and ready to pass on; or None if the call must go the long way."""
        streams = self.engine.streams
        if handle == route.current_stream():
            return self._current.get(handle)
        if streams and route.allocate is None and streams.keep_if_room(handle, (stream, x, out), route.nbytes):
            return c_void_p.from_param(handle)
        return None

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
            if code := call.route.launch(src, dst, c_void_p.from_param(handle)):
                self.engine.settle(code, call.route.name)

        launch_calls([call], call.route.name, launch)


def _is_constant(options: object) -> bool:
    """Whether the options can be a key: not, say, a root in a tensor, which may hold another number later."""
    if isinstance(options, tuple):
        return all(map(_is_constant, options))
    return options is None or isinstance(options, int | str)

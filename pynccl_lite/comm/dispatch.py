"""A communicator's state, and the one path that every data call takes through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from typing import Any

from ..errors import ArgumentError, ClosedError, DisabledError, Error, NcclError
from ..nccl import Result
from .arrays import READERS, Array, Foreign, Unusable, is_lazy
from .calls import Call, Route, in_group, make_route, overlap_error, read_argument
from .engine import Engine, Work
from .plans import Planner
from .streams import current_streams, handle_of

_MOST_ROUTES = 4096


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._routes: dict[object, Route] = {}
        self._current: dict[int, Any] = engine.streams.current if engine.streams else {0: True}
        self.enabled = True
        self.sink: Callable[[Call], None] | None = None  # takes calls instead of the engine: group, prepare
        self.capture: Callable[[Call], Call] | None = None  # sees each call of a capture
        self.closed = False
        self.failure: BaseException | None = None
        self.plain = True  # none of the above is in force
        self.stream: Any = None  # from change_state

    def set(self, **state: Any) -> dict[str, Any]:
        """Change the state, and return what it was."""
        before = {name: getattr(self, name) for name in state}
        for name, value in state.items():
            setattr(self, name, value)
        self.plain = self.enabled and not (self.closed or self.sink or self.capture) and self.failure is None
        return before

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
        if not (self.plain and route.simple):
            noted = None
        elif stream is None:
            noted = self._current.get(current_stream())
        else:
            noted = self._note_chosen(route, x, out, stream)
        if noted:
            try:
                if code := launch(src, dst, noted):
                    self.engine.settle(code, route.name)
            except BaseException as error:
                self.note_failure(error)
                raise
        else:
            call = self._bind(route, x, out, src, dst, stream)
            self.sink(call) if self.sink else self.submit(call)
        return (x if out is None else out) if route.returns else None  # type: ignore[return-value]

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

    def _note_chosen(self, route: Route, x: Any, out: Any, stream: Any) -> Any:
        """A chosen stream, noted as busy and ready to pass on; or None if the call must go the long way."""
        handle, streams = self.handle_of(stream, route.name), self.engine.streams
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
        self.before_launch(call)
        _, _, src, dst, handle = call.work
        try:
            if code := call.route.launch(src, dst, c_void_p.from_param(handle)):
                self.engine.settle(code, call.route.name)
        except BaseException as error:
            self.note_failure(error)
            raise
        self.after_launch(call)

    def before_launch(self, call: Call) -> None:
        if streams := self.engine.streams:
            for other in call.after:
                streams.order(other, call.work.stream)

    def after_launch(self, call: Call) -> None:
        streams = self.engine.streams
        if streams is None or self.capture:
            return
        if not call.aside and call.route.current_stream() == call.work.stream:
            streams.note_current(call.work.stream)
            return
        streams.keep(call.work.stream, call, call.route.nbytes)
        if not call.route.simple:
            streams.sweep()  # a foreign array's stream may not outlive this call

    @contextmanager
    def waiting(self, doing: str, *, communicates: bool = True) -> Iterator[None]:
        """Around a call that waits for its result, and so can be neither grouped nor captured."""
        self.require_enabled(doing) if communicates else self.require_open(doing)
        if self.sink or in_group():
            raise ArgumentError(f"{doing}: it waits for its result, so it cannot be inside group()")
        streams = self.engine.streams
        if streams and any(map(streams.capturing, (streams.own.ptr, *current_streams(self.engine.device)))):
            raise ArgumentError(f"{doing}: it waits for its result, so it cannot be inside a graph capture")
        try:
            yield
        except BaseException as error:
            if communicates or isinstance(error, Error):  # an interrupted synchronize changes nothing
                self.note_failure(error)
            raise

    def note_failure(self, error: BaseException) -> None:
        """After an error past the checks, or an interrupt, the ranks may no longer be in step."""
        if not (isinstance(error, NcclError) and error.code == Result.ncclInvalidArgument):
            self.set(failure=self.failure or error)

    def require_open(self, doing: str) -> None:
        if self.closed:
            raise ClosedError(f"{doing}: the communicator is closed")
        if (failure := self.failure) is not None:
            again = type(failure)("") if type(failure).__module__ == Error.__module__ else Error()
            again.__dict__.update(failure.__dict__)
            again.args = (f"{doing}: the communicator has failed: {str(failure) or type(failure).__name__}",)
            raise again from failure

    def require_enabled(self, doing: str) -> None:
        self.require_open(doing)
        if not self.enabled:
            raise DisabledError(f"{doing}: the communicator is disabled by change_state(enable=False)")


def _is_constant(options: object) -> bool:
    """Whether the options can be a key: not, say, a root in a tensor, which may hold another number later."""
    if isinstance(options, tuple):
        return all(map(_is_constant, options))
    return options is None or isinstance(options, int | str)

"""A call on its way to an engine: the route that all calls like it share, and the call itself."""

import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...errors import ArgumentError, DeviceError
from ..arrays.device import HOST, device_at
from ..arrays.layout import ANY_GPU, Buffer, Foreign, Kind, Layout, Shape, Unusable, may_be_lazy, read
from ..backends.base import Aim, Backend, Launch, Work
from .plans import Plan, Planner, Team, scatter

open_group = threading.local()  # .calls: the queue of this thread's outermost group, whichever communicator's


def in_group() -> bool:
    return getattr(open_group, "calls", None) is not None


@dataclass(slots=True)
class Route:
    """A plan, made ready for one engine."""

    name: str
    plan: Plan
    kinds: tuple[Kind, ...]  # of x and of out, where there is one
    aim: Aim
    write: Iterator[None] | None  # each step enters a call in the record
    current_stream: Callable[[], int]
    allocate: Shape | None
    returns: bool
    nbytes: int  # read and written
    # x and out overlap where low < out - x < high.
    low: int
    high: int
    in_place: int | None
    # Whether the current stream is all there is to think about.
    simple: bool
    connections: frozenset[Hashable]
    ready: bool  # simple, and its connections are made
    needs_group: bool
    may_be_lazy: bool
    needs_care: bool  # it may be lazy, or allocates


class Known:
    """A route with its addresses checked, and its launch on the stream that it last took."""

    __slots__ = ("dst", "launch", "route", "src", "stream")
    launch: Launch

    def __init__(self, route: Route, src: int, dst: int) -> None:
        self.route, self.src, self.dst, self.stream = route, src, dst, -1

    def launch_on(self, stream: int) -> Launch:
        self.launch, self.stream = self.route.aim(self.src, self.dst, stream), stream
        return self.launch


@dataclass(slots=True, eq=False)
class Call:
    dispatcher: Any
    route: Route
    work: Work
    arrays: tuple[Any, ...]
    result: Any
    stream: Any  # as the user chose it, or None
    stream_owner: object  # keeps alive the stream that was current when the call was made
    after: list[int]  # other streams whose work must come first
    aside: bool  # whether an array's allocator does not know that this stream uses it
    # What it touches: start, end, and whether it writes there.
    spans: tuple[tuple[int, int, bool], ...]

    def on(self, stream: int) -> "Call":
        return replace(self, work=self.work._replace(stream=stream))


def read_argument(name: str, array: Any) -> tuple[int, Layout]:
    try:
        return read(array)
    except Unusable as problem:
        raise ArgumentError(f"{name} {problem}") from None


def make_route(engine: Backend, planner: Planner, x: Layout | None, out: Layout | None, options: object) -> Route:
    source, target = buffer_on("x", x, engine.device), buffer_on("out", out, engine.device)
    if source is None and planner is not scatter:
        raise ArgumentError("x is None, expected an array")
    plan = planner(Team(engine.rank, engine.world_size), source, target, options)
    allocate = None if target else plan.allocate
    written = target or source
    if plan.writes and allocate is None and written and not written.writable:
        raise ArgumentError(f"{written.name} is read-only, expected an array that the result can be written to")
    kinds = tuple(buffer.kind for buffer in (source, target if allocate is None else source) if buffer)
    both = plan.reads and plan.writes
    needs_group = planner.__name__ in ("send", "recv") and plan.steps[0].peer == engine.rank
    one_allocator = engine.device == HOST or (len(set(kinds)) == 1 and not isinstance(kinds[0], Foreign))
    simple, connections = one_allocator and not needs_group, engine.connections(plan.steps)
    lazy = any(may_be_lazy(buffer) for buffer in (source, target) if buffer)
    return Route(
        name=planner.__name__,
        plan=plan,
        kinds=kinds,
        aim=engine.compile(plan.steps),
        write=engine.health.record.writer(plan.about) if engine.health.record else None,
        current_stream=kinds[0].stream_reader(engine.device),
        allocate=allocate,
        returns=plan.returns,
        nbytes=plan.reads + plan.writes,
        low=-plan.writes if both else 0,
        high=plan.reads if both else 0,
        in_place=plan.in_place,
        simple=simple,
        connections=connections,
        ready=simple and connections <= engine.connected,
        needs_group=needs_group,
        may_be_lazy=lazy,
        needs_care=lazy or allocate is not None,
    )


def buffer_on(name: str, layout: Layout | None, device: int) -> Buffer | None:
    if layout is None:
        return None
    try:
        buffer = Buffer.of(name, layout)
    except Unusable as problem:
        raise ArgumentError(f"{name} {problem}") from None
    if buffer.device != device and not (buffer.device == ANY_GPU and device != HOST):
        actual = "a GPU" if buffer.device == ANY_GPU else device_at(buffer.device)
        raise DeviceError(f"{name} is on {actual}, expected {device_at(device)} (the communicator's device)")
    return buffer


def overlap_error(route: Route, distance: int) -> ArgumentError:
    allowed = "" if route.in_place is None else f", or {route.in_place} bytes from it (in place)"
    return ArgumentError(
        f"{route.name}: out overlaps x, starting {distance} bytes from its start; expected it to lie apart{allowed}"
    )

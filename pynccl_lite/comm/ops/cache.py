"""What is remembered of earlier calls.

The checks of a call depend only on its options and its arrays' layouts, and give a `CompiledOp`. With the arrays'
addresses, which allocators hand out again and again, that becomes a `BoundOp`.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...errors import ArgumentError
from ..arrays.device import HOST
from ..arrays.layout import (
    ArrayLibrary,
    Buffer,
    ExchangeProtocol,
    Layout,
    Shape,
    checked_buffer,
    may_be_lazy,
    read_argument,
)
from ..backends.base import Backend, Bind, Enqueue
from ..fault.flight_recorder import OpInfo
from . import plans, rms_norm
from .plans import OpPlan, Planner, World
from .windows import Window, Windows, can_use_windows

_CAPACITY = 4096

Recipe = tuple[Planner, Layout | None, Layout | None, object]  # a planner, the layouts of x and out, and the options


@dataclass(slots=True)
class Launchable:
    """What the launch sequence needs to know of an op."""

    name: str
    record: Iterator[None] | None  # each `next` enters one call in the flight recorder; None with watch=False
    # Its arrays are of one library that we know, so that library's current stream is all there is to think about.
    # Nor can that stream be destroyed unseen, so later calls may join this one's watchdog span.
    simple: bool
    calls: Sequence[OpInfo]  # that it makes


@dataclass(slots=True)
class CompiledOp(Launchable):
    """A plan, made ready for one backend. It serves all calls with the same options and layouts."""

    recipe: Recipe | None  # None if no planner made it
    plan: OpPlan
    bind: Bind
    libraries: tuple[ArrayLibrary, ...]  # of x and of the result, where there is one
    current_stream: Callable[[], int]  # of the first of those, in the calling thread
    result_shape: Shape | None  # if each call allocates its result
    returns: bool
    nbytes: int  # read and written
    may_be_lazy: bool  # whether torch's flags for conjugation and negation, which the cache key lacks, may be set
    needs_preparing: bool  # it allocates its result, or may be lazy
    needs_group: bool  # it sends to this very rank, or receives from it
    connections: frozenset[Hashable]  # that the backend makes on first use
    ready: bool  # for the fast path: it is simple, and its connections are made
    windows: tuple[Window, ...] = ()  # that its arrays lie in. It then serves only calls at that very place.
    by_place: "dict[Hashable, CompiledOp]" = field(default_factory=dict)  # its copies for such places


class BoundOp:
    """A compiled op at two addresses that may be used together, with its C call for the stream that it last took."""

    __slots__ = ("dst", "enqueue", "op", "src", "stream")
    enqueue: Enqueue

    def __init__(self, op: CompiledOp, src: int, dst: int) -> None:
        self.op = op
        self.src = src
        self.dst = dst
        self.stream = -1  # none yet

    def bind_stream(self, stream: int) -> None:
        self.enqueue = self.op.bind(self.src, self.dst, stream)
        self.stream = stream


class OpCache:
    """One communicator's compiled and bound ops. A table that is full is emptied.

    `record` enters calls in the flight recorder, and first compares those in windows with the other ranks.
    """

    def __init__(self, backend: Backend, windows: Windows, record: Callable[[list[OpInfo]], None]) -> None:
        self._backend = backend
        self._windows = windows
        self._record = record
        self._compiled: dict[Hashable, CompiledOp] = {}
        self.bound: dict[Hashable, BoundOp] = {}  # by the key that `Dispatcher.run` makes

    def check_and_add(self, key: Hashable, planner: Planner, x: Any, out: Any, options: object) -> BoundOp:
        """For a call that is not in `bound`. Raises ArgumentError if it is wrong. A key of None is not added."""
        cacheable = _is_constant(options)
        try:
            src, x_layout = read_argument("x", x)
            dst, out_layout = (src, None) if out is None else read_argument(_second_array(planner), out)
            op = self._compiled_op((planner, x_layout, out_layout, options), cacheable)
        except ArgumentError as error:
            raise type(error)(f"{planner.__name__}: {error}") from None
        if out is not None:
            _check_overlap(op, src, dst, _second_array(planner))
        if op.result_shape is None:
            op = self.for_windows(op, src, dst)
        bound = BoundOp(op, src, dst)
        if cacheable and key is not None:
            _add(self.bound, key, bound)
        return bound

    def _compiled_op(self, recipe: Recipe, cacheable: bool) -> CompiledOp:
        op = self._compiled.get(recipe) if cacheable else None
        if op is None:
            op = _compile(self._backend, recipe)
            if cacheable:
                _add(self._compiled, recipe, op)
        return op

    def forget_plans(self) -> None:
        self._compiled.clear()

    def renewed(self, op: CompiledOp, src: int, dst: int) -> CompiledOp:
        """An op from before the windows or the algorithms changed, as it is to run now."""
        if op.recipe and op.name.startswith("all_reduce"):
            try:
                op = self._compiled_op(op.recipe, cacheable=True)
            except ArgumentError as error:
                raise type(error)(f"{op.name}: {error}") from None
        return self.for_windows(op, src, dst)

    def for_windows(self, op: CompiledOp, src: int, dst: int) -> CompiledOp:
        """The op itself, or if NCCL might use windows for it, a copy that says where these addresses lie."""
        if not (self._windows.ever_had_any and can_use_windows(op.plan.info)):
            return op
        place, windows = self._windows.locate(op.plan.info, src, dst)
        if place not in op.by_place:
            info = op.plan.info._replace(windows=place)
            # The pool's segments are registered on first use, which waits for the other ranks as a connection does.
            connections = op.connections | {window for window in windows if window.key is None}
            copy = replace(
                op,
                plan=op.plan._replace(info=info),
                calls=[info],
                record=op.record and map(self._record, itertools.repeat([info])),
                windows=windows,
                connections=connections,
                ready=op.simple and connections <= self._backend.connected,
            )
            _add(op.by_place, place, copy)
        return op.by_place[place]


def _second_array(planner: Planner) -> str:
    return "residual" if planner is rms_norm.all_reduce_rms_norm else "out"


def _compile(backend: Backend, recipe: Recipe) -> CompiledOp:
    planner, x, out, options = recipe
    source = checked_buffer("x", x, backend.device)
    target = checked_buffer(_second_array(planner), out, backend.device)
    if source is None and planner is not plans.scatter:
        raise ArgumentError("x is None, expected an array")
    world = World(backend.rank, backend.world_size, backend.device, backend.low_latency_bytes)
    return compile_plan(backend, planner.__name__, planner(world, source, target, options), source, target, recipe)


def compile_plan(
    backend: Backend, name: str, plan: OpPlan, source: Buffer | None, target: Buffer | None, recipe: Recipe | None
) -> CompiledOp:
    """Make a plan ready for the backend, and remember nothing of it."""
    result_shape = plan.result_shape if target is None else None
    written = target or source
    if plan.writes and result_shape is None and written and not written.writable:
        raise ArgumentError(f"{written.name} is read-only, expected an array that the result can be written to")

    result = target if result_shape is None else source  # a new result is of x's library
    libraries = tuple(buffer.library for buffer in (source, result) if buffer)
    one_known_library = len(set(libraries)) == 1 and not isinstance(libraries[0], ExchangeProtocol)
    needs_group = name in ("send", "recv") and plan.steps[0].peer == backend.rank
    simple = (backend.device == HOST or one_known_library) and not needs_group
    connections = backend.connections(plan.steps)
    lazy = any(may_be_lazy(buffer) for buffer in (source, target) if buffer)
    recorder = backend.faults.recorder
    return CompiledOp(
        name=name,
        calls=[plan.info],
        recipe=recipe,
        plan=plan,
        bind=backend.compile(plan.steps),
        record=recorder.writer(plan.info) if recorder else None,
        libraries=libraries,
        current_stream=libraries[0].stream_reader(backend.device),
        result_shape=result_shape,
        returns=plan.returns,
        nbytes=plan.reads + plan.writes,
        may_be_lazy=lazy,
        needs_preparing=lazy or result_shape is not None,
        needs_group=needs_group,
        simple=simple,
        connections=connections,
        ready=simple and connections <= backend.connected,
    )


def _check_overlap(op: CompiledOp, src: int, dst: int, out: str) -> None:
    """x and `out` may overlap only as NCCL's in-place form of the op has it."""
    plan, distance = op.plan, dst - src
    if plan.reads and plan.writes and -plan.writes < distance < plan.reads and distance != plan.in_place:
        allowed = "" if plan.in_place is None else f", or {plan.in_place} bytes from it (in place)"
        raise ArgumentError(
            f"{op.name}: {out} overlaps x, starting {distance} bytes from its start; expected it to lie apart{allowed}"
        )
    if plan.weight:
        for name, start in (("x", src), (out, dst)):
            if max(start, plan.weight.start) < min(start + plan.writes, plan.weight.stop):
                raise ArgumentError(f"{op.name}: weight overlaps {name}, which is written; expected it to lie apart")


def _add(table: dict[Hashable, Any], key: Hashable, value: object) -> None:
    if len(table) >= _CAPACITY:
        table.clear()
    table[key] = value


def _is_constant(options: object) -> bool:
    """Whether the options can be a key: not, say, a root in a tensor, which may hold another number later."""
    if isinstance(options, rms_norm.Options):
        return True
    if isinstance(options, tuple):
        return all(map(_is_constant, options))
    return options is None or isinstance(options, (int, str))

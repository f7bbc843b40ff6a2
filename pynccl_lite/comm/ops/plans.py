"""One planner for each kind of data call: it checks the arguments and says which steps to run.

A planner sees layouts and never pointers, so its answer holds for every later call that looks the same.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ..arguments import checked_rank, integer
from ..arrays.layout import Buffer, Shape
from ..backends.steps import Step
from ..fault.flight_recorder import OpInfo
from .reductions import choose_algorithm, reduction


class World(NamedTuple):
    """What a planner must know of the communicator."""

    rank: int
    size: int
    device: int
    low_latency_bytes: int | None  # None until the kernels are enabled


class OpPlan(NamedTuple):
    """What one rank does for a call."""

    info: OpInfo  # for the flight recorder
    steps: list[Step]
    reads: int  # bytes, from x
    writes: int  # bytes, to out; without out, to a new array if there is a `result_shape`, and else to x
    in_place: int | None = None  # the one distance from x to out at which the two may overlap
    result_shape: Shape | None = None
    returns: bool = True  # whether the call gives this rank a result
    weight: range = range(0)  # the addresses of a third array, which is only read


Planner = Callable[[World, Any, Any, Any], OpPlan]  # takes x, out, and the call's other arguments


def all_reduce(world: World, x: Buffer, out: Buffer | None, options: object) -> OpPlan:
    op, algorithm = options if isinstance(options, tuple) else (options, "auto")
    _check_out(out, x, x.size)
    step = reduction("AllReduce", x, x.size, op)
    chosen = choose_algorithm(algorithm, x, op, world.low_latency_bytes)
    info = _info("all_reduce", x, op=op, algorithm=chosen)
    steps = [step._replace(low_latency=chosen == "low_latency")]
    return OpPlan(info, steps, reads=x.nbytes, writes=x.nbytes, in_place=0)


def reduce(world: World, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> OpPlan:
    root = checked_rank("root", options[0], world.size)
    op = options[1]
    info = _info("reduce", x, op=op, root=root)
    steps = [reduction("Reduce", x, x.size, op, root)]
    _check_out(out, x, x.size)
    if world.rank != root:
        return OpPlan(info, steps, reads=x.nbytes, writes=0, returns=False)
    return OpPlan(info, steps, reads=x.nbytes, writes=x.nbytes, in_place=0)


def broadcast(world: World, x: Buffer, out: Buffer | None, root: object) -> OpPlan:
    root = checked_rank("root", root, world.size)
    info = _info("broadcast", x, root=root)
    steps = [Step("Broadcast", x.nbytes, peer=root)]
    _check_out(out, x, x.size)
    if world.rank != root:
        return OpPlan(info, steps, reads=0, writes=x.nbytes)
    return OpPlan(info, steps, reads=x.nbytes, writes=x.nbytes if out else 0, in_place=0)


def all_gather(world: World, x: Buffer, out: Buffer | None, sizes: object) -> OpPlan:
    parts, shape = _plan_concatenation(world, x, out, sizes)
    info = _info("all_gather", x, sizes=_uneven(x, parts, sizes))
    if sizes is None:
        steps = [Step("AllGather", x.nbytes)]
    else:
        steps = [Step("Broadcast", part.nbytes, peer=part.rank, dst=part.start) for part in parts if part.nbytes]
    return OpPlan(info, steps, x.nbytes, parts[-1].end, in_place=-parts[world.rank].start, result_shape=shape)


def gather(world: World, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> OpPlan:
    root = checked_rank("root", options[0], world.size)
    sizes = options[1]
    parts, shape = _plan_concatenation(world, x, out if world.rank == root else None, sizes)
    info = _info("gather", x, root=root, sizes=_uneven(x, parts, sizes))
    if sizes is None:
        steps = [Step("Gather", x.nbytes, peer=root)]
    else:
        steps = _sends([_Part(root, 0, x.nbytes)])
        if world.rank == root:
            steps += _receives(parts)
    if world.rank != root:
        return OpPlan(info, steps, reads=x.nbytes, writes=0, returns=False)
    return OpPlan(info, steps, x.nbytes, parts[-1].end, in_place=-parts[root].start, result_shape=shape)


def reduce_scatter(world: World, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> OpPlan:
    op, sizes = options
    parts, shape = _plan_split(world, x, out, sizes)
    info = _info("reduce_scatter", x, op=op, sizes=_uneven(x, parts, sizes))
    own = parts[world.rank]
    if sizes is None:
        steps = [reduction("ReduceScatter", x, math.prod(shape), op)]
    else:
        steps = [reduction("Reduce", x, part.nbytes // x.itemsize, op, part.rank, part.start) for part in parts]
        steps = [step for step in steps if step.count]
    return OpPlan(info, steps, x.nbytes, own.nbytes, in_place=own.start, result_shape=shape)


def scatter(world: World, x: Buffer | None, out: Buffer | None, options: tuple[object, object]) -> OpPlan:
    root = checked_rank("root", options[0], world.size)
    sizes = options[1]
    if world.rank == root:
        if x is None:
            raise ArgumentError(f"x is None on the root, rank {root}, expected an array")
        parts, shape = _plan_split(world, x, out, sizes)
        own = parts[root]
        # It is recorded with the count of its own part, as on the other ranks.
        info = OpInfo("scatter", math.prod(shape), x.dtype, own.nbytes, root=root, sizes=_uneven(x, parts, sizes))
        plan = OpPlan(info, [], x.nbytes, own.nbytes, in_place=own.start, result_shape=shape)
    else:
        if out is None:
            raise ArgumentError(f"out is None on rank {world.rank}, expected an array: only the root, {root}, has x")
        parts, elements = [], None
        if sizes is not None:
            rows = _checked_sizes("sizes", sizes, world)
            _check_own_rows(out, rows, world)
            elements = _elements(out, _parts(out, rows))
        plan = OpPlan(_info("scatter", out, root=root, sizes=elements), [], reads=0, writes=out.nbytes)
    if sizes is None:
        return plan._replace(steps=[Step("Scatter", plan.writes, peer=root)])
    return plan._replace(steps=_sends(parts) + _receives([_Part(root, 0, plan.writes)]))


def all_to_all(world: World, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> OpPlan:
    send_sizes, recv_sizes = options
    if (send_sizes is None) != (recv_sizes is None):
        raise ArgumentError("one of send_sizes and recv_sizes is None, expected both or neither")
    sent = _split_rows(world, x, "send_sizes", send_sizes)
    if send_sizes is None:
        _check_out(out, x, x.size)
        steps = [Step("AlltoAll", x.nbytes // world.size)]
        return OpPlan(_info("all_to_all", x), steps, x.nbytes, x.nbytes, result_shape=x.shape)
    received = _checked_sizes("recv_sizes", recv_sizes, world)
    if received[world.rank] != sent[world.rank]:
        raise ArgumentError(
            f"recv_sizes[{world.rank}] is {received[world.rank]}, "
            f"expected {sent[world.rank]} (send_sizes[{world.rank}], what this rank sends itself)"
        )
    shape = (sum(received), *x.shape[1:])
    if out:
        _check_room(out, x, sum(received))
    outgoing, incoming = _parts(x, sent), _parts(x, received)
    info = _info("all_to_all", x, sizes=_elements(x, outgoing), recv_sizes=_elements(x, incoming))
    return OpPlan(info, _sends(outgoing) + _receives(incoming), x.nbytes, incoming[-1].end, result_shape=shape)


def send(world: World, x: Buffer, out: None, dst: object) -> OpPlan:
    peer = checked_rank("dst", dst, world.size)
    info = _info("send", x, peer=peer, track=f"send {peer}")
    return OpPlan(info, [Step("Send", x.nbytes, peer=peer)], reads=x.nbytes, writes=0, returns=False)


def recv(world: World, x: Buffer, out: None, src: object) -> OpPlan:
    peer = checked_rank("src", src, world.size)
    info = _info("recv", x, peer=peer, track=f"recv {peer}")
    return OpPlan(info, [Step("Recv", x.nbytes, peer=peer)], reads=0, writes=x.nbytes)


# The planners that read x's size and not its shape.
SHAPE_BLIND = frozenset((all_reduce, reduce, broadcast, send, recv))


def _info(operation: str, x: Buffer, **details: Any) -> OpInfo:
    return OpInfo(operation, x.size, x.dtype, x.nbytes, **details)


class _Part(NamedTuple):
    """The bytes of a buffer that belong to one rank."""

    rank: int
    start: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.start + self.nbytes


def _row_length(x: Buffer) -> int:
    return math.prod(x.shape[1:])


def _parts(x: Buffer, rows: list[int]) -> list[_Part]:
    """Parts laid end to end, each with a rank's number of rows like x's."""
    parts, start = [], 0
    for rank, count in enumerate(rows):
        parts.append(_Part(rank, start, count * _row_length(x) * x.itemsize))
        start = parts[-1].end
    return parts


def _elements(x: Buffer, parts: list[_Part]) -> tuple[int, ...]:
    return tuple(part.nbytes // (x.itemsize or 1) for part in parts)


def _uneven(x: Buffer, parts: list[_Part], sizes: object) -> tuple[int, ...] | None:
    """The parts' elements for the flight recorder, if the call gave `sizes`."""
    return None if sizes is None else _elements(x, parts)


# Both ends know when a part is empty, and both leave it out.
def _sends(parts: Iterable[_Part]) -> list[Step]:
    return [Step("Send", part.nbytes, peer=part.rank, src=part.start) for part in parts if part.nbytes]


def _receives(parts: Iterable[_Part]) -> list[Step]:
    return [Step("Recv", part.nbytes, peer=part.rank, dst=part.start) for part in parts if part.nbytes]


def _plan_concatenation(world: World, x: Buffer, out: Buffer | None, sizes: object) -> tuple[list[_Part], Shape]:
    """The parts and the shape of every rank's x laid end to end."""
    if sizes is None:
        rows = [x.shape[0] if x.shape else 1] * world.size
        reason = f"{world.size} ranks x {x.size}"
    else:
        rows = _checked_sizes("sizes", sizes, world)
        _check_own_rows(x, rows, world)
        reason = f"{sum(rows)} rows x {_row_length(x)}"
    shape = (sum(rows), *x.shape[1:])
    _check_out(out, x, math.prod(shape), reason)
    return _parts(x, rows), shape


def _plan_split(world: World, x: Buffer, out: Buffer | None, sizes: object) -> tuple[list[_Part], Shape]:
    """The parts that x is cut into, and the shape of this rank's."""
    rows = _split_rows(world, x, "sizes", sizes)
    shape = (rows[world.rank], *x.shape[1:])
    reason = f"{x.size} / {world.size} ranks" if sizes is None else f"{shape[0]} rows x {_row_length(x)}"
    _check_out(out, x, math.prod(shape), reason)
    return _parts(x, rows), shape


def _split_rows(world: World, x: Buffer, name: str, sizes: object) -> list[int]:
    if not x.shape:
        raise ArgumentError("x has no dimensions, expected at least one to split")
    if sizes is None:
        if x.shape[0] % world.size:
            raise ArgumentError(f"x has {x.shape[0]} rows, expected a multiple of {world.size} ranks, or {name}=")
        return [x.shape[0] // world.size] * world.size
    rows = _checked_sizes(name, sizes, world)
    if sum(rows) != x.shape[0]:
        raise ArgumentError(f"x has {x.shape[0]} rows, expected {sum(rows)} (the sum of {name})")
    return rows


def _check_own_rows(buffer: Buffer, rows: list[int], world: World) -> None:
    if (actual := buffer.shape[0] if buffer.shape else 1) != rows[world.rank]:
        raise ArgumentError(f"{buffer.name} has {actual} rows, expected {rows[world.rank]} (sizes[{world.rank}])")


def _checked_sizes(name: str, sizes: Any, world: World) -> list[int]:
    rows = [integer(size) for size in sizes] if isinstance(sizes, tuple) else []
    if len(rows) != world.size or any(size < 0 for size in rows):
        shown = list(sizes) if isinstance(sizes, tuple) else sizes
        raise ArgumentError(f"{name} is {shown!r}, expected {world.size} row counts, one a rank, none negative")
    return rows


def _check_room(out: Buffer, x: Buffer, rows: int) -> None:
    """For an `out` that may be larger than these rows of x. Its size then no longer shows rows of a wrong length."""
    length = _row_length(x)
    _check_out(out, x, out.size)
    if out.size < rows * length:
        raise ArgumentError(f"out has {out.size} elements, expected at least {rows * length} ({rows} rows x {length})")
    lengths = [math.prod(out.shape[dimension:]) for dimension in range(1, len(out.shape) + 1)]
    if out.size > rows * length and len(out.shape) > 1 and length not in lengths:
        raise ArgumentError(f"out has shape {out.shape}, expected one dimension, or rows of {length} elements (like x)")


def _check_out(out: Buffer | None, x: Buffer, size: int, reason: str = "like x") -> None:
    if out and out.dtype != x.dtype:
        raise ArgumentError(f"out has dtype {out.dtype}, expected {x.dtype} (like x)")
    if out and out.size != size:
        raise ArgumentError(f"out has {out.size} elements, expected {size} ({reason})")

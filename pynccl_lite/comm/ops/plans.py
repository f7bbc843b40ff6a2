"""One planner a call: it checks the arguments and says which steps to run.

A planner sees layouts and never pointers, so its answer holds for every later call that looks the same.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ..arguments import checked_rank, integer
from ..arrays.layout import Buffer, Shape
from ..backends.steps import Step
from ..fault.flight_recorder import OpInfo
from .reductions import reduction


class Team(NamedTuple):
    rank: int
    size: int


class Plan(NamedTuple):
    about: OpInfo
    steps: list[Step]
    reads: int  # bytes, from x
    writes: int  # bytes, to out; without out, to a new array of the shape `allocate`, or else to x
    in_place: int | None = None  # the one distance from x to out at which the two may overlap
    allocate: Shape | None = None
    returns: bool = True


Planner = Callable[[Team, Any, Any, Any], Plan]


def all_reduce(team: Team, x: Buffer, out: Buffer | None, op: object) -> Plan:
    _match(out, x, x.size)
    return Plan(_about("all_reduce", x, op=op), [reduction("AllReduce", x, x.size, op)], x.nbytes, x.nbytes, in_place=0)


def reduce(team: Team, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> Plan:
    root, op = checked_rank("root", options[0], team.size), options[1]
    about, steps = _about("reduce", x, op=op, root=root), [reduction("Reduce", x, x.size, op, root)]
    _match(out, x, x.size)
    if team.rank != root:
        return Plan(about, steps, x.nbytes, 0, returns=False)
    return Plan(about, steps, x.nbytes, x.nbytes, in_place=0)


def broadcast(team: Team, x: Buffer, out: Buffer | None, root: object) -> Plan:
    root = checked_rank("root", root, team.size)
    about, steps = _about("broadcast", x, root=root), [Step("Broadcast", x.nbytes, peer=root)]
    _match(out, x, x.size)
    if team.rank != root:
        return Plan(about, steps, 0, x.nbytes)
    return Plan(about, steps, x.nbytes, x.nbytes if out else 0, in_place=0)


def all_gather(team: Team, x: Buffer, out: Buffer | None, sizes: object) -> Plan:
    parts, shape = _joined(team, x, out, sizes)
    about = _about("all_gather", x, sizes=sizes and _elements(x, parts))
    if sizes is None:
        steps = [Step("AllGather", x.nbytes)]
    else:
        steps = [Step("Broadcast", part.nbytes, peer=part.rank, dst=part.start) for part in parts if part.nbytes]
    return Plan(about, steps, x.nbytes, parts[-1].end, -parts[team.rank].start, shape)


def gather(team: Team, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> Plan:
    root, sizes = checked_rank("root", options[0], team.size), options[1]
    parts, shape = _joined(team, x, out if team.rank == root else None, sizes)
    about = _about("gather", x, root=root, sizes=sizes and _elements(x, parts))
    if sizes is None:
        steps = [Step("Gather", x.nbytes, peer=root)]
    else:
        steps = _sends([_Part(root, 0, x.nbytes)]) + _receives(parts if team.rank == root else [])
    if team.rank != root:
        return Plan(about, steps, x.nbytes, 0, returns=False)
    return Plan(about, steps, x.nbytes, parts[-1].end, -parts[root].start, shape)


def reduce_scatter(team: Team, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> Plan:
    op, sizes = options
    parts, shape = _cut(team, x, out, sizes)
    about, mine = _about("reduce_scatter", x, op=op, sizes=sizes and _elements(x, parts)), parts[team.rank]
    if sizes is None:
        steps = [reduction("ReduceScatter", x, math.prod(shape), op)]
    else:
        steps = [reduction("Reduce", x, part.nbytes // x.itemsize, op, part.rank, part.start) for part in parts]
        steps = [step for step in steps if step.count]
    return Plan(about, steps, x.nbytes, mine.nbytes, mine.start, shape)


def scatter(team: Team, x: Buffer | None, out: Buffer | None, options: tuple[object, object]) -> Plan:
    root, sizes = checked_rank("root", options[0], team.size), options[1]
    if team.rank == root:
        if x is None:
            raise ArgumentError(f"x is None on the root, rank {root}, expected an array")
        parts, shape = _cut(team, x, out, sizes)
        about = _about("scatter", x, root=root, sizes=sizes and _elements(x, parts))
        about = about._replace(count=math.prod(shape), nbytes=parts[root].nbytes)  # as the other ranks count
        plan = Plan(about, [], x.nbytes, parts[root].nbytes, parts[root].start, shape)
    elif out is None:
        raise ArgumentError(f"out is None on rank {team.rank}, expected an array: only the root, {root}, has x")
    else:
        elements = None
        if sizes is not None:
            _own_rows(out, rows := _sizes("sizes", sizes, team), team)
            elements = _elements(out, _parts(out, rows))
        parts, plan = [], Plan(_about("scatter", out, root=root, sizes=elements), [], 0, out.nbytes)
    if sizes is None:
        return plan._replace(steps=[Step("Scatter", plan.writes, peer=root)])
    return plan._replace(steps=_sends(parts) + _receives([_Part(root, 0, plan.writes)]))


def all_to_all(team: Team, x: Buffer, out: Buffer | None, options: tuple[object, object]) -> Plan:
    if (options[0] is None) != (options[1] is None):
        raise ArgumentError("one of send_sizes and recv_sizes is None, expected both or neither")
    sent = _split_rows(team, x, "send_sizes", options[0])
    if options[0] is None:
        _match(out, x, x.size)
        steps = [Step("AlltoAll", x.nbytes // team.size)]
        return Plan(_about("all_to_all", x), steps, x.nbytes, x.nbytes, allocate=x.shape)
    received = _sizes("recv_sizes", options[1], team)
    if received[team.rank] != sent[team.rank]:
        raise ArgumentError(
            f"recv_sizes[{team.rank}] is {received[team.rank]}, "
            f"expected {sent[team.rank]} (send_sizes[{team.rank}], what this rank sends itself)"
        )
    shape = (sum(received), *x.shape[1:])
    _match(out, x, math.prod(shape), f"{sum(received)} rows x {_row(x)}")
    outgoing, incoming = _parts(x, sent), _parts(x, received)
    about = _about("all_to_all", x, sizes=_elements(x, outgoing), recv_sizes=_elements(x, incoming))
    return Plan(about, _sends(outgoing) + _receives(incoming), x.nbytes, incoming[-1].end, allocate=shape)


def send(team: Team, x: Buffer, out: None, dst: object) -> Plan:
    peer = checked_rank("dst", dst, team.size)
    about = _about("send", x, peer=peer, track=f"send {peer}")
    return Plan(about, [Step("Send", x.nbytes, peer=peer)], x.nbytes, 0, returns=False)


def recv(team: Team, x: Buffer, out: None, src: object) -> Plan:
    peer = checked_rank("src", src, team.size)
    return Plan(_about("recv", x, peer=peer, track=f"recv {peer}"), [Step("Recv", x.nbytes, peer=peer)], 0, x.nbytes)


def _about(operation: str, x: Buffer, **details: Any) -> OpInfo:
    return OpInfo(operation, x.size, x.dtype, x.nbytes, **details)


class _Part(NamedTuple):
    """The bytes of a buffer that belong to one rank."""

    rank: int
    start: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.start + self.nbytes


def _row(x: Buffer) -> int:
    return math.prod(x.shape[1:])


def _parts(x: Buffer, rows: list[int]) -> list[_Part]:
    lengths = [count * _row(x) * x.itemsize for count in rows]
    return list(map(_Part, itertools.count(), itertools.accumulate(lengths, initial=0), lengths))


def _elements(x: Buffer, parts: list[_Part]) -> tuple[int, ...]:
    return tuple(part.nbytes // (x.itemsize or 1) for part in parts)


# Both ends know when a part is empty, and both leave it out.
def _sends(parts: Iterable[_Part]) -> list[Step]:
    return [Step("Send", part.nbytes, peer=part.rank, src=part.start) for part in parts if part.nbytes]


def _receives(parts: Iterable[_Part]) -> list[Step]:
    return [Step("Recv", part.nbytes, peer=part.rank, dst=part.start) for part in parts if part.nbytes]


def _joined(team: Team, x: Buffer, out: Buffer | None, sizes: object) -> tuple[list[_Part], Shape]:
    """The parts and the shape of every rank's x laid end to end."""
    if sizes is None:
        rows = [x.shape[0] if x.shape else 1] * team.size
        reason = f"{team.size} ranks x {x.size}"
    else:
        rows = _sizes("sizes", sizes, team)
        _own_rows(x, rows, team)
        reason = f"{sum(rows)} rows x {_row(x)}"
    shape = (sum(rows), *x.shape[1:])
    _match(out, x, math.prod(shape), reason)
    return _parts(x, rows), shape


def _cut(team: Team, x: Buffer, out: Buffer | None, sizes: object) -> tuple[list[_Part], Shape]:
    """The parts that x is cut into, and the shape of this rank's."""
    rows = _split_rows(team, x, "sizes", sizes)
    shape = (rows[team.rank], *x.shape[1:])
    reason = f"{x.size} / {team.size} ranks" if sizes is None else f"{shape[0]} rows x {_row(x)}"
    _match(out, x, math.prod(shape), reason)
    return _parts(x, rows), shape


def _split_rows(team: Team, x: Buffer, name: str, sizes: object) -> list[int]:
    if not x.shape:
        raise ArgumentError("x has no dimensions, expected at least one to split")
    if sizes is None:
        if x.shape[0] % team.size:
            raise ArgumentError(f"x has {x.shape[0]} rows, expected a multiple of {team.size} ranks, or {name}=")
        return [x.shape[0] // team.size] * team.size
    rows = _sizes(name, sizes, team)
    if sum(rows) != x.shape[0]:
        raise ArgumentError(f"x has {x.shape[0]} rows, expected {sum(rows)} (the sum of {name})")
    return rows


def _own_rows(buffer: Buffer, rows: list[int], team: Team) -> None:
    if (actual := buffer.shape[0] if buffer.shape else 1) != rows[team.rank]:
        raise ArgumentError(f"{buffer.name} has {actual} rows, expected {rows[team.rank]} (sizes[{team.rank}])")


def _sizes(name: str, sizes: Any, team: Team) -> list[int]:
    rows = [integer(size) for size in sizes] if isinstance(sizes, tuple) else []
    if len(rows) != team.size or any(size < 0 for size in rows):
        shown = list(sizes) if isinstance(sizes, tuple) else sizes
        raise ArgumentError(f"{name} is {shown!r}, expected {team.size} row counts, one a rank, none negative")
    return rows


def _match(out: Buffer | None, x: Buffer, size: int, reason: str = "like x") -> None:
    if out and out.dtype != x.dtype:
        raise ArgumentError(f"out has dtype {out.dtype}, expected {x.dtype} (like x)")
    if out and out.size != size:
        raise ArgumentError(f"out has {out.size} elements, expected {size} ({reason})")

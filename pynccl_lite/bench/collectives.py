"""Each collective as nccl-tests defines it: buffer sizes, bus bandwidth, the calls, and the right answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

REDUCED = -1


class Case(NamedTuple):
    """One rank's view of one measurement. `count` is the table's: a rank's part, where there are parts."""

    rank: int
    ranks: int
    count: int  # type: ignore[assignment]
    op: str
    root: int


class Source(NamedTuple):
    """Where one part of a result comes from: that part of this rank's input, or of the REDUCED inputs."""

    rank: int
    part: int = 0


Calls = list[tuple[str, tuple[Any, ...], dict[str, Any]]]  # a Communicator's method and its arguments


class Collective(NamedTuple):
    calls: Callable[[Case, Any, Any], Calls]
    sources: Callable[[Case], list[Source]]  # of the parts of the result, in order
    bus_factor: Callable[[int], float]
    split_input: bool = False  # whether the input has a part for each rank
    split_output: bool = False
    reduces: bool = False
    rooted: bool = False
    works_in_place: bool = True  # if not, nccl-tests times it all the same, and checks nothing

    def count_for(self, nbytes: int, itemsize: int, ranks: int) -> int:
        if self.split_input or self.split_output:
            return nbytes // ranks // 16 * 16 // itemsize
        return nbytes // itemsize

    def elements(self, case: Case) -> tuple[int, int]:
        """Of the input and of the output."""
        whole = case.count * case.ranks
        return whole if self.split_input else case.count, whole if self.split_output else case.count


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


def _from_everyone(case: Case) -> list[Source]:
    return [Source(rank) for rank in range(case.ranks)]


COLLECTIVES = {
    "all_reduce": Collective(
        lambda c, x, out: [("all_reduce", (x,), {"op": c.op, "out": out})],
        lambda c: [Source(REDUCED)],
        lambda n: 2 * _others_share(n),
        reduces=True,
    ),
    "all_gather": Collective(
        lambda c, x, out: [("all_gather", (x,), {"out": out})],
        _from_everyone,
        _others_share,
        split_output=True,
    ),
    "reduce_scatter": Collective(
        lambda c, x, out: [("reduce_scatter", (x,), {"op": c.op, "out": out})],
        lambda c: [Source(REDUCED, c.rank)],
        _others_share,
        split_input=True,
        reduces=True,
    ),
    "broadcast": Collective(
        lambda c, x, out: [("broadcast", (x, c.root), {"out": out})],
        lambda c: [Source(c.root)],
        lambda n: 1,
        rooted=True,
    ),
    "reduce": Collective(
        lambda c, x, out: [("reduce", (x, c.root), {"op": c.op, "out": out})],
        lambda c: [Source(REDUCED)] if c.rank == c.root else [],
        lambda n: 1,
        reduces=True,
        rooted=True,
    ),
    "alltoall": Collective(
        lambda c, x, out: [("all_to_all", (x,), {"out": out})],
        lambda c: [Source(rank, c.rank) for rank in range(c.ranks)],
        _others_share,
        split_input=True,
        split_output=True,
        works_in_place=False,
    ),
    "gather": Collective(
        lambda c, x, out: [("gather", (x, c.root), {"out": out})],
        lambda c: _from_everyone(c) if c.rank == c.root else [],
        _others_share,
        split_output=True,
        rooted=True,
    ),
    "scatter": Collective(
        lambda c, x, out: [("scatter", (x if c.rank == c.root else None, c.root), {"out": out})],
        lambda c: [Source(c.root, c.rank)],
        _others_share,
        split_input=True,
        rooted=True,
    ),
    "sendrecv": Collective(
        lambda c, x, out: [("send", (x, (c.rank + 1) % c.ranks), {}), ("recv", (out, (c.rank - 1) % c.ranks), {})],
        lambda c: [Source((c.rank - 1) % c.ranks)],
        lambda n: 1,
        works_in_place=False,
    ),
}

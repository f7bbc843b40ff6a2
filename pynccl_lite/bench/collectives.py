"""Each collective as nccl-tests defines it: buffer sizes, bus bandwidth, the calls, and the right result."""

from collections.abc import Callable
from typing import Any, NamedTuple

REDUCED = -1  # in place of a rank: the reduction of all ranks' inputs


class OpArgs(NamedTuple):
    """The arguments of one collective on one rank, apart from its buffers and dtype."""

    rank: int
    ranks: int
    # As in the table, the elements of one rank's part, or of the whole buffer where there are no parts.
    count: int  # type: ignore[assignment]
    op: str
    root: int


class InputPart(NamedTuple):
    """Where one part of a result comes from: part number `part` of the input of `rank`, which may be REDUCED."""

    rank: int
    part: int = 0


MethodCall = tuple[str, tuple[Any, ...], dict[str, Any]]  # a Communicator's method, its args and its kwargs


class Collective(NamedTuple):
    """How to run one collective, check its result, and rate its speed.

    Attributes:
        calls: Gives the method calls that run it, from the arguments, the input and the output.
        expected: Gives the parts of the right result, in order. There are none on a rank that gets no result.
        bus_factor: Gives the ratio of bus bandwidth to algorithm bandwidth, from the number of ranks.
        split_input: Whether the input has a part for each rank.
        split_output: Whether the output has.
        reduces: Whether it takes a reduction op.
        rooted: Whether it takes a root.
        works_in_place: If False, it is timed in place all the same, as in nccl-tests, and the result is not checked.
    """

    calls: Callable[[OpArgs, Any, Any], list[MethodCall]]
    expected: Callable[[OpArgs], list[InputPart]]
    bus_factor: Callable[[int], float]
    split_input: bool = False
    split_output: bool = False
    reduces: bool = False
    rooted: bool = False
    works_in_place: bool = True

    def count_for(self, nbytes: int, itemsize: int, ranks: int) -> int:
        """Turn a size of the sweep into a count.

        Args:
            nbytes: The size.
            itemsize: The bytes of one element.
            ranks: The number of ranks.

        Returns:
            The `count` of `OpArgs`. A rank's part is rounded down to 16 bytes.
        """
        if self.split_input or self.split_output:
            part_bytes = nbytes // ranks // 16 * 16
            return part_bytes // itemsize
        return nbytes // itemsize


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


def _every_input(args: OpArgs) -> list[InputPart]:
    return [InputPart(rank) for rank in range(args.ranks)]


def _next_rank(args: OpArgs) -> int:
    return (args.rank + 1) % args.ranks


def _previous_rank(args: OpArgs) -> int:
    return (args.rank - 1) % args.ranks


COLLECTIVES = {
    "all_reduce": Collective(
        calls=lambda args, x, out: [("all_reduce", (x,), {"op": args.op, "out": out})],
        expected=lambda args: [InputPart(REDUCED)],
        bus_factor=lambda ranks: 2 * _others_share(ranks),
        reduces=True,
    ),
    "all_gather": Collective(
        calls=lambda args, x, out: [("all_gather", (x,), {"out": out})],
        expected=_every_input,
        bus_factor=_others_share,
        split_output=True,
    ),
    "reduce_scatter": Collective(
        calls=lambda args, x, out: [("reduce_scatter", (x,), {"op": args.op, "out": out})],
        expected=lambda args: [InputPart(REDUCED, args.rank)],
        bus_factor=_others_share,
        split_input=True,
        reduces=True,
    ),
    "broadcast": Collective(
        calls=lambda args, x, out: [("broadcast", (x, args.root), {"out": out})],
        expected=lambda args: [InputPart(args.root)],
        bus_factor=lambda ranks: 1,
        rooted=True,
    ),
    "reduce": Collective(
        calls=lambda args, x, out: [("reduce", (x, args.root), {"op": args.op, "out": out})],
        expected=lambda args: [InputPart(REDUCED)] if args.rank == args.root else [],
        bus_factor=lambda ranks: 1,
        reduces=True,
        rooted=True,
    ),
    "alltoall": Collective(
        calls=lambda args, x, out: [("all_to_all", (x,), {"out": out})],
        expected=lambda args: [InputPart(rank, args.rank) for rank in range(args.ranks)],
        bus_factor=_others_share,
        split_input=True,
        split_output=True,
        works_in_place=False,
    ),
    "gather": Collective(
        calls=lambda args, x, out: [("gather", (x, args.root), {"out": out})],
        expected=lambda args: _every_input(args) if args.rank == args.root else [],
        bus_factor=_others_share,
        split_output=True,
        rooted=True,
    ),
    "scatter": Collective(
        calls=lambda args, x, out: [("scatter", (x if args.rank == args.root else None, args.root), {"out": out})],
        expected=lambda args: [InputPart(args.root, args.rank)],
        bus_factor=_others_share,
        split_input=True,
        rooted=True,
    ),
    "sendrecv": Collective(
        calls=lambda args, x, out: [("send", (x, _next_rank(args)), {}), ("recv", (out, _previous_rank(args)), {})],
        expected=lambda args: [InputPart(_previous_rank(args))],
        bus_factor=lambda ranks: 1,
        works_in_place=False,
    ),
}

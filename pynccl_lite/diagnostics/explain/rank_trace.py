"""One rank's calls in NCCL's trace, and the first call on which ranks differ.

The trace's opCount is no count of calls: a group takes one, sends take some, and it stays 0 on a rank that needs no
proxy thread. So calls are paired by their position where the log has them all, and by opCount only where it does not.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class TracedCall(NamedTuple):
    """A collective in the trace, and the line that it is on."""

    signature: bytes  # All that the ranks must have alike: the operation, its size, its root and so on.
    op_count: bytes
    file: str
    line_number: int
    line: bytes


_FIELDS_PER_CALL = len(TracedCall._fields)


@dataclass(slots=True)
class RankTrace:
    """The latest collectives of one rank of one communicator.

    Attributes:
        world_size: The size of the communicator.
        communicator: A name that all its ranks share. It is empty if the log has no Init line for it.
        rank: This rank's number, which is known only from an Init line too.
        from_the_start: Whether the log has its calls from the first.
        has_sends: Whether it has made a send or a receive, which throw its opCount off.
        dropped: How many calls came before those that are stored.
        fields: The fields of the stored calls, end to end. An object for each would keep the garbage collector busy.
    """

    world_size: bytes
    communicator: bytes = b""
    rank: bytes = b""
    from_the_start: bool = True
    has_sends: bool = False
    dropped: int = 0
    fields: list[Any] = field(default_factory=list)

    @property
    def stored(self) -> int:
        """How many calls are stored."""
        return len(self.fields) // _FIELDS_PER_CALL

    @property
    def signatures(self) -> list[bytes]:
        """The signature of each stored call."""
        return self.fields[::_FIELDS_PER_CALL]

    @property
    def op_counts(self) -> list[bytes]:
        """The opCount of each stored call."""
        return self.fields[1::_FIELDS_PER_CALL]

    def call(self, index: int) -> TracedCall:
        """Get one call.

        Args:
            index: Its position among the stored calls.

        Returns:
            The call.
        """
        return TracedCall(*self.fields[index * _FIELDS_PER_CALL : (index + 1) * _FIELDS_PER_CALL])

    def keep_last(self, count: int) -> None:
        """Drop the oldest calls.

        Args:
            count: How many to keep at most.
        """
        surplus = max(self.stored - count, 0)
        self.dropped += surplus
        del self.fields[: surplus * _FIELDS_PER_CALL]


def first_difference_by_position(ranks: list[RankTrace]) -> list[TracedCall]:
    """Compare ranks of which the log has every call.

    Args:
        ranks: The ranks of one communicator.

    Returns:
        The calls of a few ranks at the first position where they differ, or none.
    """
    leader = max(ranks, key=lambda rank: rank.dropped + rank.stored)
    leader_signatures = leader.signatures
    positions = []
    for rank in ranks:
        start = max(leader.dropped, rank.dropped)
        made = rank.signatures[start - rank.dropped :]
        expected = leader_signatures[start - leader.dropped :]
        if made != expected[: len(made)]:
            positions.append(start + next(i for i, signature in enumerate(made) if signature != expected[i]))
    if not positions:
        return []
    first = min(positions)
    return _rarest_first([rank.call(first - rank.dropped) for rank in ranks if 0 <= first - rank.dropped < rank.stored])


def first_difference_by_op_count(ranks: list[RankTrace]) -> list[TracedCall]:
    """Compare ranks of which the log may lack some calls.

    So two ranks differ only if, under one opCount, each has a call that the other lacks.

    Args:
        ranks: The ranks of one communicator.

    Returns:
        The calls of a few ranks at the first opCount where they differ, or none.
    """
    ranks = [rank for rank in ranks if not rank.has_sends]
    if not ranks:
        return []
    leader_calls = set(_numbered_calls(max(ranks, key=lambda rank: rank.stored)))
    disputed = set()
    for rank in ranks:
        calls = _numbered_calls(rank)
        if not leader_calls.issuperset(calls):
            only_the_leader = {op_count for _, op_count in leader_calls.difference(calls)}
            only_this_rank = {op_count for _, op_count in set(calls) - leader_calls}
            disputed |= only_the_leader & only_this_rank
    if not disputed:
        return []
    first = min(disputed, key=lambda op_count: (len(op_count), op_count))  # They are hexadecimal numbers.
    # A group's calls share one opCount. Of those, quote each rank's first that not all ranks have made.
    indices_by_rank = [
        {signature: index for index, (signature, op_count) in enumerate(_numbered_calls(rank)) if op_count == first}
        for rank in ranks
    ]
    common = set.intersection(*(set(indices) for indices in indices_by_rank if indices))
    differing = []
    for rank, indices in zip(ranks, indices_by_rank, strict=True):
        if uncommon := [index for signature, index in indices.items() if signature not in common]:
            differing.append(rank.call(uncommon[0]))
    return _rarest_first(differing)


def _numbered_calls(rank: RankTrace) -> list[tuple[bytes, bytes]]:
    return list(zip(rank.signatures, rank.op_counts, strict=True))


def _rarest_first(calls: list[TracedCall]) -> list[TracedCall]:
    """A few calls of each signature. The rarest is the likeliest to be the wrong one."""
    by_signature = defaultdict(list)
    for call in calls:
        by_signature[call.signature].append(call)
    return [call for alike in sorted(by_signature.values(), key=len)[:4] for call in alike[:3]]

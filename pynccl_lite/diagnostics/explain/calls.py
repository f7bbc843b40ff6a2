"""One rank's calls in NCCL's trace, and the first on which ranks differ.

The trace's opCount is no count of calls: a group takes one, sends take some, and it stays 0 on a rank that needs no
proxy thread. So calls are paired by their position where the log has them all, and by opCount only where it does not.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Call(NamedTuple):
    what: bytes  # all that ranks must have alike
    op_count: bytes
    file: str
    number: int
    line: bytes


WIDTH = len(Call._fields)


@dataclass(slots=True)
class Member:
    """One rank of one communicator."""

    size: bytes
    communicator: bytes = b""  # where an Init line names it
    rank: bytes = b""
    whole: bool = True  # the log has its calls from the first
    sends: bool = False
    dropped: int = 0
    # Its calls' fields, end to end: an object for each call would keep the garbage collector busy.
    fields: list[Any] = field(default_factory=list)

    @property
    def held(self) -> int:
        return len(self.fields) // WIDTH

    def call(self, index: int) -> Call:
        return Call(*self.fields[index * WIDTH : (index + 1) * WIDTH])

    def since(self, turn: int) -> list[bytes]:
        return self.fields[(turn - self.dropped) * WIDTH :: WIDTH]

    def numbered(self) -> list[tuple[bytes, bytes]]:
        return list(zip(self.fields[::WIDTH], self.fields[1::WIDTH], strict=True))

    def keep_last(self, calls: int) -> None:
        surplus = max(self.held - calls, 0)
        self.dropped += surplus
        del self.fields[: surplus * WIDTH]


def by_position(members: list[Member]) -> list[Call]:
    lead = max(members, key=lambda member: member.dropped + member.held)
    turns = []
    for member in members:
        start = max(lead.dropped, member.dropped)
        made, due = member.since(start), lead.since(start)
        if made != due[: len(made)]:
            turns.append(start + next(i for i, what in enumerate(made) if what != due[i]))
    if not turns:
        return []
    places = [(member, min(turns) - member.dropped) for member in members]
    return _rarest_first([member.call(at) for member, at in places if 0 <= at < member.held])


def by_op_count(members: list[Member]) -> list[Call]:
    """Lines may be missing, so two ranks differ only if each has a call under some opCount that the other lacks."""
    members = [member for member in members if not member.sends]
    lead = set(max(members, key=lambda member: member.held).numbered()) if members else set()
    counts = set()
    for member in members:
        if not lead.issuperset(own := member.numbered()):
            counts |= {count for _, count in lead.difference(own)} & {count for _, count in set(own) - lead}
    if not counts:
        return []
    first = min(counts, key=lambda count: (len(count), count))
    made = [{what: i for i, (what, count) in enumerate(member.numbered()) if count == first} for member in members]
    common = set.intersection(*(set(own) for own in made if own))
    odd = [[i for what, i in own.items() if what not in common] for own in made]
    return _rarest_first([member.call(places[0]) for member, places in zip(members, odd, strict=True) if places])


def _rarest_first(calls: list[Call]) -> list[Call]:
    camps = defaultdict(list)
    for call in calls:
        camps[call.what].append(call)
    return [call for camp in sorted(camps.values(), key=len)[:4] for call in camp[:3]]

"""Comparing the calls that ranks log under NCCL_DEBUG_SUBSYS=COLL.

The trace's opCount is no count of calls: a group takes one, sends take some, and it stays 0 on a rank that needs no
proxy thread. So calls are paired by their position where the log has them all, and by opCount only where it does not.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from ...advice.rule import BANNER
from .finding import Line
from .reading import Block

_A_CALL, _AN_INIT, _THINNED = " sendbuff 0", "- Init COMPLETE", " across cluster]"  # Ray drops lines that look alike
_NULL_CALL = " sendbuff (nil)"
PHRASES = (_A_CALL, _NULL_CALL, _AN_INIT, _THINNED)

_PROCESS = rb":(\d{1,10}):\d{1,10} \[(\d{1,3})\] NCCL INFO "
# An op above 4 is a handle, which differs between ranks.
_CALL = re.compile(
    _PROCESS + rb"(\w{1,20}): opCount (\w{1,16}) sendbuff [^ ]{1,18} recvbuff [^ ]{1,18} "
    rb"(count \d{1,20} datatype \d\d? op (?:[0-4] )?)(?:-?\d{1,10} )?root (-?\d{1,10}) comm (\w{1,18}) "
    rb"\[nranks=(\d{1,7})\]"
)
_INIT = re.compile(
    _PROCESS + rb"(?:\w{1,40} )?comm (\w{1,18}) rank (\d{1,7}) nranks (\d{1,7}) ([^-\n]{1,200})- Init COMPLETE"
)
_ORIGIN = re.compile(rb"commId (\w{1,18})|parent (\w{1,18}) (\w{5}Count \d{1,9} color \d{1,10})")
_COLLECTIVES = {
    b"AllReduce",
    b"AllGather",
    b"ReduceScatter",
    b"Broadcast",
    b"Reduce",
    b"AlltoAll",
    b"Gather",
    b"Scatter",
}
_CALLS_HELD, _MEMBERS_HELD = 60_000, 20_000

_Call = tuple[bytes, bytes, str, int, bytes]  # what it does, its opCount, and its file, line number and line


@dataclass(slots=True)
class _Member:
    """One rank of one communicator."""

    size: bytes
    communicator: bytes = b""  # where an Init line names it
    rank: bytes = b""
    whole: bool = True  # the log has its calls from the first
    sends: bool = False
    dropped: int = 0
    calls: list[_Call] = field(default_factory=list)


class Trace:
    def __init__(self) -> None:
        self.worked = False  # whether a rank got past its first collective
        self._members: dict[tuple[bytes, bytes, bytes], _Member] = {}  # by pid, GPU and the communicator's address
        self._differences: dict[tuple[bytes, bytes], list[_Call]] = {}
        self._blurred: set[bytes] = set()  # communicators of which two ranks look alike
        self._begun: set[str] = set()  # files that hold the start of a job
        self._lossy = False
        self._held = 0

    def read(self, block: Block, phrases: set[str]) -> None:
        self._lossy = self._lossy or (_THINNED in phrases and _THINNED.encode() in block.text)
        if BANNER.phrase in phrases and block.file not in self._begun and b"+cuda" in block.text:
            self._begun.add(block.file)
        if _A_CALL in phrases or _NULL_CALL in phrases:
            self._read_lines(block, _AN_INIT in phrases)
        elif _AN_INIT in phrases:
            for fields in dict.fromkeys(_INIT.findall(block.text)):
                self._join(*fields)
        if self._held > _CALLS_HELD or len(self._members) > _MEMBERS_HELD:
            self._compare()
            self._forget()

    def _read_lines(self, block: Block, inits: bool) -> None:
        members, file, lines, found = self._members, block.file, block.text.split(b"\n"), 0
        for number, (line, match) in enumerate(zip(lines, map(_CALL.search, lines), strict=True), block.first):
            if match:
                found += 1
                pid, gpu, name, count, shape, root, address, size = match.groups()
                if (member := members.get((pid, gpu, address))) is None:
                    member = members[pid, gpu, address] = _Member(size, whole=file in self._begun)
                if name in _COLLECTIVES:
                    member.calls.append((name + shape + root, count, file, number, line[-600:]))
                else:
                    member.sends = True
            elif inits and (match := _INIT.search(line)):
                self._join(*match.groups())
        self._held += found
        self._lossy = self._lossy or found != block.text.count(b" [nranks=")

    def _join(self, pid: bytes, gpu: bytes, address: bytes, rank: bytes, size: bytes, more: bytes) -> None:
        name = b""
        if origin := _ORIGIN.search(more):
            parent = self._members.get((pid, gpu, origin[2]))
            name = origin[1] or (parent.communicator + origin[3] if parent and parent.communicator else b"")
        before = self._members.get((pid, gpu, address))
        if before and before.communicator == name and before.rank != rank and len(self._blurred) < _MEMBERS_HELD:
            self._blurred.add(name)
        self._members[pid, gpu, address] = _Member(size, name[-200:], rank)

    def _communicators(self) -> dict[tuple[bytes, bytes], list[_Member]]:
        """Ranks that name no communicator are taken for one, if their number and their processes allow that."""
        groups, places = defaultdict(list), defaultdict(set)
        for (pid, gpu, _), member in self._members.items():
            if member.calls or member.dropped or member.sends:
                groups[member.communicator, member.size].append(member)
                places[member.communicator, member.size].add((pid, gpu))
        return {
            (name, size): members
            for (name, size), members in groups.items()
            if len(places[name, size]) == len(members) <= int(size) and name not in self._blurred
        }

    def _compare(self) -> None:
        for member in self._members.values():
            self.worked = self.worked or len(member.calls) > 1 or any(call[1] != b"0" for call in member.calls)
        for key, members in self._communicators().items():
            if len(members) > 1 and key not in self._differences and len(self._differences) < 100:
                by_position = not self._lossy and all(member.whole for member in members)
                if calls := _by_position(members) if by_position else _by_op_count(members):
                    self._differences[key] = calls

    def _forget(self) -> None:
        if len(self._members) > _MEMBERS_HELD:
            self._members = dict(list(self._members.items())[-_MEMBERS_HELD // 2 :])
        busy = [member for member in self._members.values() if member.calls]
        for member in busy:
            surplus = max(len(member.calls) - _CALLS_HELD // 3 // len(busy), 0)
            member.dropped += surplus
            del member.calls[:surplus]
        self._held = sum(len(member.calls) for member in busy)

    def finish(self) -> list[Line]:
        """The lines of the first call on which ranks differ."""
        self._compare()
        sure = self._communicators()
        calls = next((calls for key, calls in self._differences.items() if key in sure), [])
        return [Line.of(*call[2:]) for call in calls]


def _by_position(members: list[_Member]) -> list[_Call]:
    lead = max(members, key=lambda member: member.dropped + len(member.calls))
    expected = [call[0] for call in lead.calls]
    turns = []
    for member in members:
        start = max(lead.dropped, member.dropped)
        made = [call[0] for call in member.calls[start - member.dropped :]]
        due = expected[start - lead.dropped :][: len(made)]
        if made != due:
            turns.append(start + next(i for i, call in enumerate(made) if call != due[i]))
    if not turns:
        return []
    places = [(member, min(turns) - member.dropped) for member in members]
    return _rarest_first([member.calls[at] for member, at in places if 0 <= at < len(member.calls)])


def _by_op_count(members: list[_Member]) -> list[_Call]:
    """Lines may be missing, so two ranks differ only if each has a call under some opCount that the other lacks."""
    members = [member for member in members if not member.sends]
    made = [{call[:2] for call in member.calls} for member in members]
    lead = max(made, key=len, default=set())
    counts = [{count for _, count in lead - own} & {count for _, count in own - lead} for own in made]
    if not any(counts):
        return []
    first = min(set.union(*counts), key=lambda count: (len(count), count))
    common = set.intersection(*(calls for own in made if (calls := {call for call in own if call[1] == first})))
    odd = [[call for call in member.calls if call[1] == first and call[:2] not in common] for member in members]
    return _rarest_first([calls[0] for calls in odd if calls])


def _rarest_first(calls: list[_Call]) -> list[_Call]:
    camps = defaultdict(list)
    for call in calls:
        camps[call[0]].append(call)
    return [call for camp in sorted(camps.values(), key=len)[:4] for call in camp[:3]]

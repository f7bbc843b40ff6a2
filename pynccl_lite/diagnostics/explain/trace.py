"""Following the calls that ranks log under NCCL_DEBUG_SUBSYS=COLL, communicator by communicator."""

import itertools
import re
from collections import Counter, defaultdict, deque

from ...advice.rule import BANNER
from ...comm.arrays.dtypes import to_numpy
from ...nccl import DataType
from .calls import WIDTH, Call, Member, by_op_count, by_position
from .finding import Line
from .reading import CHUNK, Block

_AN_INIT, _THINNED = "- Init COMPLETE", " across cluster]"  # Ray drops lines that look alike
_CALLS = (" sendbuff 0", " sendbuff (nil)")
PHRASES = (*_CALLS, _AN_INIT, _THINNED)

# This runs on every line, so it only cuts. Few calls are distinct, and `_SHAPE` reads each of those once.
_CALL = re.compile(
    rb":([0-9]{1,10}:[0-9]{1,10} \[[^:]{1,40}): opCount ([^ ]{1,16}) sendbuff [^ ]{1,18} recvbuff [^ ]{1,18}"
    rb"( [^\]]{1,150})\]"
)
_UNNUMBERED = re.compile(_CALL.pattern.replace(b"opCount ([^ ]{1,16})", b"opCount [^ ]{1,16}"))
_PROCESS = rb"(\d{1,10}):\d{1,10} \[(\d{1,3})\] NCCL INFO "
_SHAPE = re.compile(_PROCESS + rb"(\w+) count (\d+) datatype (\d+) op (-?\d+) root (-?\d+) comm (\w+) \[nranks=(\d+)")
_INIT = re.compile(b":" + _PROCESS + rb"(?:\w{1,40} )?comm (\w{1,18}) rank (\d{1,7}) nranks (\d{1,7}) (.*)")
_ORIGIN = re.compile(rb"commId (\w{1,18})|parent (\w{1,18}) (\w{5}Count \d{1,9} color \d{1,10})")
_REDUCING = {b"AllReduce", b"ReduceScatter", b"Reduce"}
_MOVING = {b"AllGather", b"Broadcast", b"AlltoAll", b"Gather", b"Scatter"}
_BYTES = {int(code): to_numpy(code).itemsize for code in DataType}
_CALLS_HELD, _MEMBERS_HELD, _LONGEST_LINE = 60_000, 20_000, 600
# Ranks that differ hardly ever go on, so the middle of a long trace is only counted, at a third of the cost.
_FIRST_BLOCKS, _LAST_BLOCKS = (32 << 20) // CHUNK, (8 << 20) // CHUNK

_Route = tuple[Member | None, bytes]  # whose a collective is, and what it does


class Trace:
    def __init__(self) -> None:
        self.worked = False  # whether a rank got past its first collective
        self._members: dict[tuple[bytes, bytes, bytes], Member] = {}  # by pid, GPU and the communicator's address
        self._routes: dict[bytes, _Route] = {}
        self._differences: dict[tuple[bytes, bytes], list[Call]] = {}
        self._blurred: set[bytes] = set()  # communicators of which two ranks look alike
        self._begun: set[str] = set()  # files that hold the start of a job
        self._lossy = False
        self._waiting: deque[tuple[Block, bool, bool]] = deque()  # with whether it has calls, and Init lines
        self._blocks = self._held = 0

    def read(self, block: Block, phrases: set[str]) -> None:
        self._lossy = self._lossy or (_THINNED in phrases and _THINNED.encode() in block.text)
        if BANNER.phrase in phrases and b"+cuda" in block.text:
            self._begun.add(block.file)
        traced = bool(phrases.intersection(_CALLS)) and b": opCount " in block.text
        if traced or _AN_INIT in phrases:
            if self._waiting and self._waiting[-1][0].file != block.file:
                self._end_file()
            self._blocks += 1
            self._waiting.append((block, traced, _AN_INIT in phrases))
            if len(self._waiting) > _LAST_BLOCKS:
                self._take(skim=self._blocks > _FIRST_BLOCKS + _LAST_BLOCKS)

    def _end_file(self) -> None:
        while self._waiting:
            self._take(skim=False)
        self._blocks = 0

    def _take(self, skim: bool) -> None:
        block, traced, inits = self._waiting.popleft()
        if not traced:
            before = block.text.split(_AN_INIT.encode())[:-1]
            for line in dict.fromkeys(text[-_LONGEST_LINE:].rpartition(b"\n")[2] for text in before):
                self._read_init(line)
        elif skim and not inits:
            self._count_calls(block)
        else:
            self._read_lines(block)
        if self._held > _CALLS_HELD or max(len(self._members), len(self._routes) // 4) > _MEMBERS_HELD:
            self._compare()
            self._forget()

    def _count_calls(self, block: Block) -> None:
        if self._held:
            self._compare()
            self._held = 0
        calls = Counter(_UNNUMBERED.findall(block.text))
        self._lossy = self._lossy or calls.total() != block.text.count(b" [nranks=")
        for (head, tail), number in calls.items():
            member, _ = self._routes.get(head + tail) or self._route(head + tail, block.file)
            if member:
                member.keep_last(0)
                member.dropped += number

    def _read_lines(self, block: Block) -> None:
        routes, file, lines = self._routes, block.file, block.text.split(b"\n")
        if max(map(len, lines)) > _LONGEST_LINE:
            self._lossy = self._lossy or any(line[:-_LONGEST_LINE].count(b": opCount ") for line in lines)
            lines = [line[-_LONGEST_LINE:] for line in lines]
        others = 0
        for number, line, match in zip(itertools.count(block.first), lines, map(_CALL.search, lines)):
            if match:
                head, count, tail = match.groups()
                member, what = routes.get(head + tail) or self._route(head + tail, file)
                if member:
                    member.fields += what, count, file, number, line
                continue
            others += 1
            if line.find(b"- Init COMPLETE") >= 0:
                self._read_init(line)
            elif line.find(b" [nranks=") >= 0:  # other output has broken into it
                self._lossy = True
        self._held += len(lines) - others

    def _route(self, text: bytes, file: str) -> _Route:
        route: _Route = None, b""
        if match := _SHAPE.fullmatch(text):
            pid, gpu, name, count, dtype, op, root, address, size = match.groups()
            if (member := self._members.get((pid, gpu, address))) is None:
                member = self._members[pid, gpu, address] = Member(size, whole=file in self._begun)
            if name in _REDUCING:  # an op above 4 is a handle, which differs between ranks
                route = member, b" ".join((name, root, count, dtype, op if len(op) == 1 and op < b"5" else b""))
            elif name in _MOVING:  # some libraries pass these as bytes
                route = member, b"%b %b %d" % (name, root, int(count) * _BYTES.get(int(dtype), 1))
            else:
                member.sends = True
        else:
            self._lossy = True
        self._routes[text] = route
        return route

    def _read_init(self, line: bytes) -> None:
        if (match := _INIT.search(line)) is None:
            return
        pid, gpu, address, rank, size, more = match.groups()
        name = b""
        if origin := _ORIGIN.search(more):
            parent = self._members.get((pid, gpu, origin[2]))
            name = origin[1] or (parent.communicator[-200:] + origin[3] if parent and parent.communicator else b"")
        before = self._members.get((pid, gpu, address))
        if before and before.communicator == name and before.rank != rank and len(self._blurred) < _MEMBERS_HELD:
            self._blurred.add(name)
        self._members[pid, gpu, address] = Member(size, name, rank)
        self._routes.clear()  # an address is used again once its communicator has gone

    def _communicators(self) -> dict[tuple[bytes, bytes], list[Member]]:
        """Ranks that name no communicator are taken for one, if their number and their processes allow that."""
        groups, places = defaultdict(list), defaultdict(set)
        for (pid, gpu, _), member in self._members.items():
            if member.fields or member.dropped or member.sends:
                groups[member.communicator, member.size].append(member)
                places[member.communicator, member.size].add((pid, gpu))
        return {
            (name, size): members
            for (name, size), members in groups.items()
            if len(places[name, size]) == len(members) <= int(size) and name not in self._blurred
        }

    def _compare(self) -> None:
        self.worked = self.worked or any(
            member.held > 1 or member.fields[1::WIDTH] not in ([], [b"0"]) for member in self._members.values()
        )
        for key, members in self._communicators().items():
            if len(members) > 1 and key not in self._differences and len(self._differences) < 100:
                whole = not self._lossy and all(member.whole for member in members)
                if calls := by_position(members) if whole else by_op_count(members):
                    self._differences[key] = calls

    def _forget(self) -> None:
        self._routes.clear()
        if len(self._members) > _MEMBERS_HELD:
            self._members = dict(list(self._members.items())[-_MEMBERS_HELD // 2 :])
        busy = [member for member in self._members.values() if member.fields]
        for member in busy:
            member.keep_last(_CALLS_HELD // 3 // len(busy))
        self._held = sum(member.held for member in busy)

    def finish(self) -> list[Line]:
        """The lines of the first call on which ranks differ."""
        self._end_file()
        self._compare()
        sure = self._communicators()
        calls = next((calls for key, calls in self._differences.items() if key in sure), [])
        return [Line.of(call.file, call.number, call.line) for call in calls]

"""Following the calls that ranks log under NCCL_DEBUG_SUBSYS=COLL, communicator by communicator."""

import itertools
import re
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from ...advice.rule import VERSION_BANNER
from ...nccl import DataType
from .finding import LogLine
from .rank_trace import RankTrace, TracedCall, first_difference_by_op_count, first_difference_by_position
from .reading import CHUNK_BYTES, TextBlock

_INIT_PHRASE = "- Init COMPLETE"
_DEDUPLICATED_PHRASE = " across cluster]"  # Ray drops lines that look alike, and says so.
_CALL_PHRASES = (" sendbuff 0", " sendbuff (nil)")
PHRASES = (*_CALL_PHRASES, _INIT_PHRASE, _DEDUPLICATED_PHRASE)

# This runs on every line, so it only cuts out the opCount and the parts before and after the buffers' addresses.
# Those parts are the same for many calls, and `_CALL_FIELDS` parses each different pair once.
_CALL = re.compile(
    rb":([0-9]{1,10}:[0-9]{1,10} \[[^:]{1,40}): opCount ([^ ]{1,16}) sendbuff [^ ]{1,18} recvbuff [^ ]{1,18}"
    rb"( [^\]]{1,150})\]"
)
_CALL_WITHOUT_OP_COUNT = re.compile(_CALL.pattern.replace(b"opCount ([^ ]{1,16})", b"opCount [^ ]{1,16}"))
_PID_AND_GPU = rb"(\d{1,10}):\d{1,10} \[(\d{1,3})\] NCCL INFO "
_CALL_FIELDS = re.compile(
    _PID_AND_GPU + rb"(\w+) count (\d+) datatype (\d+) op (-?\d+) root (-?\d+) comm (\w+) \[nranks=(\d+)"
)
_INIT = re.compile(b":" + _PID_AND_GPU + rb"(?:\w{1,40} )?comm (\w{1,18}) rank (\d{1,7}) nranks (\d{1,7}) (.*)")
_ID_OR_PARENT = re.compile(rb"commId (\w{1,18})|parent (\w{1,18}) (\w{5}Count \d{1,9} color \d{1,10})")

_REDUCTIONS = {b"AllReduce", b"ReduceScatter", b"Reduce"}
_COPIES = {b"AllGather", b"Broadcast", b"AlltoAll", b"Gather", b"Scatter"}
_ITEM_SIZES = {int(code): int(re.findall(r"\d+", code.name)[0]) // 8 for code in DataType}  # A name gives its bits.

# These bound the memory that is needed.
_MOST_CALLS = 60_000
_MOST_RANKS = 20_000
_MOST_DIFFERENCES = 100
_LONGEST_LINE = 600
# Ranks that differ hardly ever go on. So the calls in the middle of a long trace are only counted, at a third of the
# cost of comparing them.
_FIRST_BLOCKS = (32 << 20) // CHUNK_BYTES
_LAST_BLOCKS = (8 << 20) // CHUNK_BYTES

_RankKey = tuple[bytes, bytes, bytes]  # The pid, the GPU and the communicator's address.
_CommunicatorKey = tuple[bytes, bytes]  # Its name and its size.
_ParsedCall = tuple[RankTrace | None, bytes]  # The rank, which is None for all but collectives, and the signature.


class _QueuedBlock(NamedTuple):
    """A block that waits until it is known whether it is among the last of its file."""

    block: TextBlock
    has_calls: bool
    has_inits: bool


class TraceComparer:
    """Reads the traces of all ranks, and finds the first collective on which a communicator's ranks differ.

    Attributes:
        progressed: Whether a rank got past its first collective. It is up to date after `finish`.
    """

    def __init__(self) -> None:
        self.progressed = False
        self._ranks: dict[_RankKey, RankTrace] = {}
        self._parsed_calls: dict[bytes, _ParsedCall] = {}
        self._differences: dict[_CommunicatorKey, list[TracedCall]] = {}
        self._ambiguous: set[bytes] = set()  # Communicators in which two ranks have the same pid, GPU and address.
        self._files_with_banner: set[str] = set()  # These hold the start of a job.
        self._lines_lost = False
        self._queue: deque[_QueuedBlock] = deque()
        self._blocks_in_file = 0
        self._stored_calls = 0

    def read(self, block: TextBlock, phrases: set[str]) -> None:
        """Take in one block.

        Args:
            block: The next block of a file.
            phrases: Those that the prefilter has not ruled out for it. It must know `PHRASES`.
        """
        if _DEDUPLICATED_PHRASE in phrases and _DEDUPLICATED_PHRASE.encode() in block.text:
            self._lines_lost = True
        if VERSION_BANNER.phrase in phrases and b"+cuda" in block.text:
            self._files_with_banner.add(block.file)
        has_calls = not phrases.isdisjoint(_CALL_PHRASES) and b": opCount " in block.text
        has_inits = _INIT_PHRASE in phrases
        if not (has_calls or has_inits):
            return
        if self._queue and self._queue[-1].block.file != block.file:
            self._end_file()
        self._blocks_in_file += 1
        self._queue.append(_QueuedBlock(block, has_calls, has_inits))
        if len(self._queue) > _LAST_BLOCKS:
            self._process_oldest(count_only=self._blocks_in_file > _FIRST_BLOCKS + _LAST_BLOCKS)

    def finish(self) -> list[LogLine]:
        """Compare the ranks, once all files have been read.

        Returns:
            The lines of the first call on which ranks differ, or none.
        """
        self._end_file()
        self._compare()
        communicators = self._communicators()  # Later lines may have shown that some ranks do not belong together.
        for key, calls in self._differences.items():
            if key in communicators:
                return [LogLine.from_bytes(call.file, call.line_number, call.line) for call in calls]
        return []

    def _end_file(self) -> None:
        while self._queue:
            self._process_oldest(count_only=False)
        self._blocks_in_file = 0

    def _process_oldest(self, count_only: bool) -> None:
        block, has_calls, has_inits = self._queue.popleft()
        if not has_calls:
            self._read_inits(block)
        elif count_only and not has_inits:
            self._count_calls(block)
        else:
            self._read_lines(block)
        too_many_ranks = max(len(self._ranks), len(self._parsed_calls) // 4) > _MOST_RANKS
        if self._stored_calls > _MOST_CALLS or too_many_ranks:
            self._compare()
            self._drop_oldest()

    def _read_inits(self, block: TextBlock) -> None:
        before_each_init = block.text.split(_INIT_PHRASE.encode())[:-1]
        for line in dict.fromkeys(text[-_LONGEST_LINE:].rpartition(b"\n")[2] for text in before_each_init):
            self._read_init(line)

    def _count_calls(self, block: TextBlock) -> None:
        """Keep the ranks' positions right, without storing their calls."""
        if self._stored_calls:
            self._compare()
            self._stored_calls = 0
        calls = Counter(_CALL_WITHOUT_OP_COUNT.findall(block.text))
        self._lines_lost = self._lines_lost or calls.total() != block.text.count(b" [nranks=")
        for (head, tail), count in calls.items():
            rank, _ = self._parsed_calls.get(head + tail) or self._parse_call(head + tail, block.file)
            if rank:
                rank.keep_last(0)
                rank.dropped += count

    def _read_lines(self, block: TextBlock) -> None:
        lines = block.text.split(b"\n")
        if max(map(len, lines)) > _LONGEST_LINE:
            self._lines_lost = self._lines_lost or any(b": opCount " in line[:-_LONGEST_LINE] for line in lines)
            lines = [line[-_LONGEST_LINE:] for line in lines]
        # This loop sets the speed on a trace, hence the local names and `find`.
        parsed_calls = self._parsed_calls
        file = block.file
        other_lines = 0
        for number, line, match in zip(itertools.count(block.first_line), lines, map(_CALL.search, lines)):
            if match:
                head, op_count, tail = match.groups()
                rank, signature = parsed_calls.get(head + tail) or self._parse_call(head + tail, file)
                if rank:
                    rank.fields += signature, op_count, file, number, line
                continue
            other_lines += 1
            if line.find(b"- Init COMPLETE") >= 0:
                self._read_init(line)
            elif line.find(b" [nranks=") >= 0:  # Other output has broken into a call's line.
                self._lines_lost = True
        self._stored_calls += len(lines) - other_lines

    def _parse_call(self, text: bytes, file: str) -> _ParsedCall:
        parsed: _ParsedCall = None, b""
        if match := _CALL_FIELDS.fullmatch(text):
            pid, gpu, op_name, count, dtype, op, root, address, world_size = match.groups()
            rank = self._ranks.get((pid, gpu, address))
            if rank is None:
                rank = RankTrace(world_size, from_the_start=file in self._files_with_banner)
                self._ranks[pid, gpu, address] = rank
            if op_name in _REDUCTIONS:
                is_built_in = len(op) == 1 and op < b"5"  # Any other is a handle, which differs between ranks.
                parsed = rank, b" ".join((op_name, root, count, dtype, op if is_built_in else b""))
            elif op_name in _COPIES:
                # Only the size in bytes must agree, since some libraries pass any dtype as bytes.
                parsed = rank, b"%b %b %d" % (op_name, root, int(count) * _ITEM_SIZES.get(int(dtype), 1))
            else:
                rank.has_sends = True
        else:
            self._lines_lost = True
        self._parsed_calls[text] = parsed
        return parsed

    def _read_init(self, line: bytes) -> None:
        match = _INIT.search(line)
        if match is None:
            return
        pid, gpu, address, rank, world_size, rest = match.groups()
        name = self._communicator_name(pid, gpu, rest)
        earlier = self._ranks.get((pid, gpu, address))
        if earlier and earlier.communicator == name and earlier.rank != rank and len(self._ambiguous) < _MOST_RANKS:
            self._ambiguous.add(name)
        self._ranks[pid, gpu, address] = RankTrace(world_size, name, rank)
        self._parsed_calls.clear()  # An address is used again once its communicator has gone.

    def _communicator_name(self, pid: bytes, gpu: bytes, rest_of_init: bytes) -> bytes:
        """Its id; or for a split, its parent's name with the split's number and colour; or nothing."""
        origin = _ID_OR_PARENT.search(rest_of_init)
        if origin is None:
            return b""
        unique_id, parent_address, split = origin.groups()
        if unique_id:
            return unique_id
        parent = self._ranks.get((pid, gpu, parent_address))
        if parent and parent.communicator:
            return parent.communicator[-200:] + split
        return b""

    def _communicators(self) -> dict[_CommunicatorKey, list[RankTrace]]:
        """Group the ranks. Those without a name count as one communicator, if their number and processes allow it."""
        groups = defaultdict(list)
        devices = defaultdict(set)
        for (pid, gpu, _), rank in self._ranks.items():
            if rank.fields or rank.dropped or rank.has_sends:
                groups[rank.communicator, rank.world_size].append(rank)
                devices[rank.communicator, rank.world_size].add((pid, gpu))
        return {
            (name, world_size): ranks
            for (name, world_size), ranks in groups.items()
            if len(devices[name, world_size]) == len(ranks) <= int(world_size) and name not in self._ambiguous
        }

    def _compare(self) -> None:
        self.progressed = self.progressed or any(
            rank.stored > 1 or rank.op_counts not in ([], [b"0"]) for rank in self._ranks.values()
        )
        for key, ranks in self._communicators().items():
            if len(ranks) < 2 or key in self._differences or len(self._differences) >= _MOST_DIFFERENCES:
                continue
            if not self._lines_lost and all(rank.from_the_start for rank in ranks):
                calls = first_difference_by_position(ranks)
            else:
                calls = first_difference_by_op_count(ranks)
            if calls:
                self._differences[key] = calls

    def _drop_oldest(self) -> None:
        self._parsed_calls.clear()
        if len(self._ranks) > _MOST_RANKS:
            self._ranks = dict(list(self._ranks.items())[-_MOST_RANKS // 2 :])
        with_calls = [rank for rank in self._ranks.values() if rank.fields]
        for rank in with_calls:
            rank.keep_last(_MOST_CALLS // 3 // len(with_calls))
        self._stored_calls = sum(rank.stored for rank in with_calls)

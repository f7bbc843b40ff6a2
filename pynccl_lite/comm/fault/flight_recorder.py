"""The flight recorder: a communicator's last calls, which ranks compare after a failure. Users know it as `history()`.

Ranks pair their calls by track and turn. All collectives are on one track, and there is one more for the sends to each
peer and for the receives from each. A call's turn is its number on its track, from 0. The host never sees the
replays of plain graphs, so their calls are counted on tracks of their own, and appear only in reports.
"""

import itertools
import operator
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

CAPACITY = 2000
COLLECTIVES = "all"  # their track; the others are like "send 3" and "recv 0"
REPLAYED = "replayed "  # before any of those, for the calls of plain graphs' replays

# What a rank is doing with its communicator.
IDLE = "idle"
WAITING = "waiting"  # in a call, on the host or on the GPU
QUEUED = "queued"  # it has made a call, but its GPU is busy with earlier work
EXCHANGING = "exchanging"  # it waits for the same ranks, though in no call of ours
LEFT = "left"  # it has closed its communicator

_ONE_WAY = (
    *("send", "send_blocks", "broadcast", "broadcast_bytes", "broadcast_json"),
    *("reduce", "gather", "scatter", "all_to_all", "replay"),
)
_ENDLESS = 2**62
SIZES_SHOWN = 16  # of an uneven call's, in a message


class OpInfo(NamedTuple):
    """What a call does, whatever its memory. Counts and sizes are in elements. Its fields are keys in saved records."""

    operation: str
    count: int | None = None  # type: ignore[assignment]
    dtype: str | None = None
    nbytes: int | None = None
    op: str | None = None
    root: int | None = None
    peer: int | None = None
    sizes: tuple[int, ...] | None = None
    recv_sizes: tuple[int, ...] | None = None
    graph: str | None = None  # a checksum of the calls that a replay makes, for the replay or for one of them
    track: str = COLLECTIVES
    # JSON leaves out a None in the fields from here on.
    windows: str | None = None  # where its arrays lie, if in symmetric windows
    algorithm: str | None = None  # "low_latency" or "nccl", for an all-reduce once the former is enabled
    row_length: int | None = None  # of all_reduce_rms_norm; or of one block, over all its pools

    def __str__(self) -> str:
        if self.operation == "replay":
            return f"replay of graph {self.graph} ({self.count} {'call' if self.count == 1 else 'calls'})"
        words = [self.operation]
        if self.dtype:
            words.append(f"of {self.count} {self.dtype}")
        if self.row_length:
            words.append(f"in rows of {self.row_length}")
        if self.op:
            words.append(f"({self.op})")
        if self.root is not None:
            words.append(f"with root {self.root}")
        if self.peer is not None:
            words.append(f"{'to' if self.operation.startswith('send') else 'from'} rank {self.peer}")
        if self.sizes:
            words.append(f"in parts of {_shortened(self.sizes)}")
        if self.recv_sizes:
            words.append(f"receiving {_shortened(self.recv_sizes)}")
        if self.windows:
            words.append(f"with {self.windows}")
        if self.algorithm:
            words.append(f"by {self.algorithm}")
        if self.graph:
            words.append(f"in graph {self.graph}")
        return " ".join(words)

    def signature(self, strict: bool = True) -> tuple[Any, ...]:
        """What all ranks must have alike. Unless `strict`, data that is only moved may differ in dtype."""
        optional = [each for each in self[REQUIRED_FIELDS:] if each]
        if not (strict or self.op or self.sizes or self.graph):
            return self.operation, self.root, self.nbytes, *optional
        # In an uneven all_to_all each rank has sizes of its own.
        amount = "uneven" if self.recv_sizes else self.sizes or self.count
        return self.operation, self.root, amount, self.dtype, self.op, self.graph, *optional

    def fingerprint(self) -> object:
        """What a call and those that it meets on other ranks have alike, though they were not compared beforehand."""
        if self.peer is None:
            return self.signature(strict=False)
        if self.operation.endswith("_blocks"):  # these never meet a plain send or recv
            return "blocks", self.nbytes
        # A whole replay has no size, but a checksum of its messages'.
        return self.graph if self.operation == "replay" else self.nbytes

    def as_list(self) -> list[Any]:
        """For a message. `from_json` is the way back."""
        fields = list(self)
        while len(fields) > REQUIRED_FIELDS and fields[-1] is None:
            fields.pop()
        return fields

    def as_json(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for index, (name, value) in enumerate(zip(self._fields, self, strict=True))
            if index < REQUIRED_FIELDS or value
        }

    @classmethod
    def from_json(cls, fields: list[Any]) -> "OpInfo":
        values: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
        return cls(*values)


REQUIRED_FIELDS = OpInfo._fields.index("windows")
_TYPES: dict[str, type[Any]] = dict.fromkeys(("operation", "track", "dtype", "op", "graph", "windows"), str)
_TYPES.update(algorithm=str, sizes=list, recv_sizes=list)
# Each field's type in JSON, and whether it may be null.
JSON_FIELDS: dict[str, tuple[type[Any], bool]] = {
    name: (_TYPES.get(name, int), name not in ("operation", "track")) for name in OpInfo._fields
}


def _shortened(sizes: tuple[int, ...]) -> str:
    shown = ", ".join(map(str, sizes[:SIZES_SHOWN]))
    return f"[{shown}, ...]" if len(sizes) > SIZES_SHOWN else f"[{shown}]"


def replay_of(calls: Sequence[OpInfo]) -> list[OpInfo]:
    """What to record for each replay of a graph of these calls: one turn on each track that they use."""
    by_track: dict[str, list[OpInfo]] = defaultdict(list)
    for call in calls:
        by_track[call.track].append(call)
    return [
        OpInfo("replay", len(own), peer=own[0].peer, graph=checksum(own), track=track)
        for track, own in by_track.items()
    ]


def peer_of(track: str) -> int | None:
    """The rank at the other end of a track's sends or receives. None for collectives."""
    last_word = track.rpartition(" ")[2]
    return int(last_word) if last_word.isdecimal() and len(last_word) < 12 else None


def checksum(calls: list[OpInfo]) -> str:
    # A send and its recv have only their size in common.
    signatures = [call.signature(strict=False) if call.peer is None else call.nbytes for call in calls]
    return f"{zlib.crc32(repr(signatures).encode()):08x}"


Entry = tuple[OpInfo, int, int, float]  # a call, its number among all of this rank's, its turn, and the time
Turns = dict[str, int]  # how many calls each track has had
Position = tuple[str, int]  # a call's track and turn


class Replayed(NamedTuple):
    """What the replays of plain graphs add to a report."""

    turns: Turns
    calls: list[tuple[OpInfo, int]]  # those that a replay under way has begun, each with its turn
    quiet: float  # seconds since one was last seen to move


class FlightRecorder:
    """A ring of this rank's last calls. One thread writes, and any may read."""

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=CAPACITY)
        self.pending: OpInfo | None = None  # a collective that ranks are comparing, and so has not been made yet
        self._sequence = itertools.count()
        # These run over ranges, which unlike itertools.count can tell how far they have got.
        self._turns: dict[str, Iterator[int]] = defaultdict(lambda: iter(range(_ENDLESS)))

    def write(self, call: OpInfo) -> None:
        self.entries.append((call, next(self._sequence), next(self._turns[call.track]), time.time()))

    def writer(self, call: OpInfo) -> Iterator[None]:
        """An iterator whose every `next` is a `write` of this call. It runs no Python, and so costs half as much."""
        times = itertools.starmap(time.time, itertools.repeat(()))
        return map(self.entries.append, zip(itertools.repeat(call), self._sequence, self._turns[call.track], times))

    def history(self) -> list[dict[str, Any]]:
        return [
            {"sequence": sequence, **call.as_json(), "turn": turn, "time": when}
            for call, sequence, turn, when in list(self.entries)
        ]

    def made(self) -> Turns:
        """How many calls have been written on each track."""
        turns = {track: _ENDLESS - operator.length_hint(counter) for track, counter in list(self._turns.items())}
        turns.setdefault(COLLECTIVES, 0)
        return turns

    def turns(self) -> Turns:
        """Like `made`, but a pending collective counts, since this rank has arrived at it."""
        turns = self.made()
        if self.pending is not None:
            turns[COLLECTIVES] += 1
        return turns

    def snapshot(self, activity: str, replayed: Replayed | None = None) -> "RankReport":
        """The record as it stands, with a pending collective and what plain graphs are replaying."""
        pending = self.pending
        entries = list(self.entries)
        turns = self.turns()
        calls = [(call, turn) for call, _, turn, _ in entries]
        quiet = time.time() - entries[-1][3] if entries else 0
        if replayed and replayed.turns:
            turns |= replayed.turns
            calls += replayed.calls
            quiet = min(quiet, replayed.quiet)
        if pending:
            calls.append((pending, turns[COLLECTIVES] - 1))
        last = (calls[-1][0].track, str(calls[-1][0])) if calls else None
        return RankReport(activity, turns, {(call.track, turn): call for call, turn in calls}, quiet, last)

    def peers_may_lack_data(self) -> bool:
        """Whether a call that can finish before a peer has begun it came after the last one that cannot."""
        for call, *_ in reversed(list(self.entries)):
            if call.operation not in ("recv", "recv_blocks"):
                return call.operation in _ONE_WAY
        return False


class RankReport(NamedTuple):
    """One rank's flight recorder and activity. The coordinator's copy has only the calls that it has fetched."""

    activity: str
    turns: Turns
    calls: dict[Position, OpInfo]  # oldest first
    quiet: float = 0  # seconds since the last call
    last: tuple[str, str] | None = None  # that call's track, and the call in words

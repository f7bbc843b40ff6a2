"""The last calls of a communicator."""

import itertools
import operator
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

CAPACITY = 2000
COLLECTIVES = "all"
_ENDLESS = 2**62
_SIZES_IN_A_REPORT = 100_000


class OpInfo(NamedTuple):
    """What a call does, whatever its memory. Counts and sizes are in elements."""

    operation: str
    count: int | None = None  # type: ignore[assignment]
    dtype: str | None = None
    nbytes: int | None = None
    op: str | None = None
    root: int | None = None
    peer: int | None = None
    sizes: tuple[int, ...] | None = None
    recv_sizes: tuple[int, ...] | None = None
    graph: str | None = None  # a checksum of the calls that a replay makes
    # Ranks pair their calls by their turn on a track: that of all collectives, or "send 3", or "recv 0".
    track: str = COLLECTIVES

    def __str__(self) -> str:
        if self.graph:
            return f"replay of graph {self.graph} ({self.count} call{'s' * (self.count != 1)})"
        parts = (
            self.operation,
            self.dtype and f"of {self.count} {self.dtype}",
            self.op and f"({self.op})",
            self.root is not None and f"with root {self.root}",
            self.peer is not None and f"{'to' if self.operation == 'send' else 'from'} rank {self.peer}",
            self.sizes and f"in parts of {_shortened(self.sizes)}",
            self.recv_sizes and f"receiving {_shortened(self.recv_sizes)}",
        )
        return " ".join(part for part in parts if part)

    def essence(self, strict: bool = True) -> tuple[Any, ...]:
        """What all ranks must have alike. Unless `strict`, what is only moved may differ in dtype."""
        amount = "uneven" if self.recv_sizes else self.sizes or self.count
        if not (strict or self.op or self.sizes or self.graph):
            return self.operation, self.root, self.nbytes
        return self.operation, self.root, amount, self.dtype, self.op, self.graph

    def as_json(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in self._asdict().items()}

    @classmethod
    def from_json(cls, fields: list[Any]) -> "OpInfo":
        return cls._make(tuple(field) if isinstance(field, list) else field for field in fields)


_TYPES = {"operation": str, "track": str, "dtype": str, "op": str, "graph": str, "sizes": list, "recv_sizes": list}
# Each field's type in JSON, and whether it may be null.
JSON_FIELDS: dict[str, tuple[type[Any], bool]] = {
    name: (_TYPES.get(name, int), name not in ("operation", "track")) for name in OpInfo._fields
}


def _shortened(sizes: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, sizes[:16]))}{', ...' * (len(sizes) > 16)}]"


def replay_of(calls: Sequence[OpInfo]) -> list[OpInfo]:
    """A replay takes one turn on each track that its graph uses."""
    tracks: dict[str, list[OpInfo]] = {}
    for call in calls:
        tracks.setdefault(call.track, []).append(call)

    def checksum(calls: list[OpInfo]) -> str:
        essences = [call.essence(strict=False) if call.peer is None else call.nbytes for call in calls]
        return f"{zlib.crc32(repr(essences).encode()):08x}"

    return [
        OpInfo("replay", len(each), peer=each[0].peer, graph=checksum(each), track=track)
        for track, each in tracks.items()
    ]


Entry = tuple[OpInfo, int, int, float]  # with its sequence number, its turn and the time


class FlightRecorder:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=CAPACITY)
        self.pending: OpInfo | None = None  # a collective that is being checked, and so has not been made yet
        self._sequence = itertools.count()
        # Over ranges, since those can tell how far they have got.
        self._turns: dict[str, Iterator[int]] = defaultdict(lambda: iter(range(_ENDLESS)))

    def writer(self, about: OpInfo) -> Iterator[None]:
        """Each step is a `write` of this call, at half the cost, since it runs no Python."""
        turns = self._turns[about.track]
        times = itertools.starmap(time.time, itertools.repeat(()))
        return map(self.entries.append, zip(itertools.repeat(about), self._sequence, turns, times))

    def write(self, about: OpInfo) -> None:
        self.entries.append((about, next(self._sequence), next(self._turns[about.track]), time.time()))

    def history(self) -> list[dict[str, Any]]:
        return [
            {"sequence": sequence, **about.as_json(), "turn": turn, "time": when}
            for about, sequence, turn, when in list(self.entries)
        ]

    def turns(self) -> dict[str, int]:
        """How many calls each track has had."""
        taken = {track: _ENDLESS - operator.length_hint(turns) for track, turns in list(self._turns.items())}
        return taken | {COLLECTIVES: taken.get(COLLECTIVES, 0) + (self.pending is not None)}

    def report(self, activity: str) -> dict[str, Any]:
        """The record as a message for `RankReport.from_json`, with each distinct call spelt out once."""
        pending, entries, turns = self.pending, list(self.entries), self.turns()
        kinds: dict[OpInfo, int] = {pending: 0} if pending else {}
        calls = [(0, turns[COLLECTIVES] - 1)] if pending else []
        room = _SIZES_IN_A_REPORT
        for about, _, turn, _ in reversed(entries):
            if about not in kinds and (room := room - len(about.sizes or ())) < 0:
                break
            calls.append((kinds.setdefault(about, len(kinds)), turn))
        quiet = time.time() - entries[-1][3] if entries else 0
        return {"activity": activity, "turns": turns, "kinds": list(kinds), "calls": calls[::-1], "quiet": quiet}


# What a rank is doing about its communicator.
IDLE, WAITING, LEFT = "idle", "waiting", "left"
QUEUED = "queued"  # it has made a call, but its GPU is busy with earlier work


class RankReport(NamedTuple):
    """One rank's record, as another sees it."""

    activity: str
    turns: dict[str, int]
    calls: dict[tuple[str, int], OpInfo]  # by track and turn, oldest first
    quiet: float = 0  # seconds since the last

    @classmethod
    def from_json(cls, message: dict[str, Any]) -> "RankReport":
        kinds = [OpInfo.from_json(fields) for fields in message["kinds"]]
        calls = {(kinds[kind].track, turn): kinds[kind] for kind, turn in message["calls"]}
        return cls(message["activity"], dict(message["turns"]), calls, float(message["quiet"]))

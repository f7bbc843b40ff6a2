"""Reading call records, and comparing those of one communicator's ranks."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...comm.fault import diagnosis
from ...comm.fault.flight_recorder import CAPACITY, COLLECTIVES, IDLE, JSON_FIELDS, OpInfo, RankReport
from ...errors import CollectiveTimeoutError, MismatchError, PeerLostError
from .finding import Line
from .reading import BadInput

_VERSION = 1
_LARGEST = 128 << 20
_FORMAT = "pynccl_lite call record"
# Tools that sort keys put the calls first.
_START = re.compile(rb'[\s\xef\xbb\xbf\xff\xfe]{0,99}\{\s{0,99}"(format"\s?:\s?"pynccl_lite|calls"\s?:\s?\[)')
_NEXT = re.compile(r"[^\s\ufeff\ufffd\x1a]")


class Saved(NamedTuple):
    file: str
    communicator: str
    rank: int
    size: int
    error: str  # the name of its class, or "" if it did not fail
    message: str
    report: RankReport


def is_record(file: str, start: bytes) -> bool:
    named = re.search(r"pynccl_lite-[^/]*-rank-\d+-[^/]*\.json(\.gz)?$", file)
    return bool(named or _START.match(start) or (start.lstrip()[:1] == b"{" and f'"{_FORMAT}"'.encode() in start))


def read_records(file: str, chunks: Iterable[bytes]) -> Iterator[Saved]:
    """Several records may follow each other, as from `cat`."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) > _LARGEST:
            raise BadInput(f"starts like a call record, but has over {_LARGEST >> 20} MiB")
    text, end = held.decode(errors="replace"), 0
    try:
        while start := _NEXT.search(text, end):
            content, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            yield _saved(file, content)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"is a damaged call record: {error}") from None


def _field(content: Any, key: str, kind: type, optional: bool = False) -> Any:
    value = content.get(key) if isinstance(content, dict) else None
    if not (type(value) is kind or (optional and value is None)):
        raise ValueError(f"{key} is {'missing' if value is None else repr(value)[:40]}, expected {kind.__name__}")
    return value


def _saved(file: str, content: Any) -> Saved:
    if _field(content, "format", str) != _FORMAT:
        raise ValueError(f"format is {content['format'][:40]!r}, expected {_FORMAT!r}")
    if (version := _field(content, "version", int)) != _VERSION:
        raise BadInput(f"is a call record of version {version}, expected {_VERSION}. A later pynccl_lite may read it")
    rank, size = _field(content, "rank", int), _field(content, "world_size", int)
    if not 0 <= rank < size:
        raise ValueError(f"rank is {rank}, expected one of {size}")
    kinds: dict[OpInfo, OpInfo] = {}
    calls = {}
    for call in _field(content, "calls", list):
        about = _about(call, size)
        calls[about.track, _field(call, "turn", int)] = kinds.setdefault(about, about)
    report = RankReport(IDLE, {track: turn + 1 for track, turn in calls}, calls)
    failure = _field(content, "failure", dict, optional=True)
    error, message = (_field(failure, key, str) if failure else "" for key in ("error", "message"))
    return Saved(file, _field(content, "communicator", str), rank, size, error, message, report)


def _about(call: Any, size: int) -> OpInfo:
    about = OpInfo.from_json([_field(call, key, kind, optional) for key, (kind, optional) in JSON_FIELDS.items()])
    for sizes in filter(None, (about.sizes, about.recv_sizes)):
        if len(sizes) != size or set(map(type, sizes)) != {int}:
            raise ValueError(f"a call has the sizes {repr(sizes)[:40]}, expected {size} numbers")
    return about


class Records:
    def __init__(self) -> None:
        self._communicators: dict[tuple[str, int], dict[int, Saved]] = defaultdict(dict)

    def add(self, saved: Saved) -> None:
        """Of two records of one rank, the later is kept."""
        ranks = self._communicators[saved.communicator, saved.size]
        both = (saved, ranks.get(saved.rank, saved))
        ranks[saved.rank] = max(both, key=lambda each: (bool(each.error), sum(each.report.turns.values())))

    def differences(self) -> Iterator[Line]:
        for ranks in self._communicators.values():
            # For trouble other than a timeout, the verdict is a mismatch if and only if calls differ.
            trouble = diagnosis.RankFailure(min(ranks), PeerLostError.__name__, "", [])
            verdict = diagnosis.diagnose(trouble, {rank: saved.report for rank, saved in sorted(ranks.items())}, ())
            if verdict.error == MismatchError.__name__:
                file = ranks[min(verdict.ranks)].file
                yield from (Line(file, 0, text.strip()[:800]) for text in verdict.text.splitlines()[1:])

    def absences(self) -> Iterator[Line]:
        """The calls that ranks timed out on and others never made. A communicator from a bare id cannot tell that."""
        for ranks in self._communicators.values():
            others = dict(sorted(ranks.items()))
            for rank, waiter in sorted(ranks.items()):
                for other, late in list(others.items()) if waiter.error == CollectiveTimeoutError.__name__ else ():
                    place = diagnosis.first_unmatched_call(rank, waiter.report.turns, other, late.report.turns)
                    # A track that has left the other's record may still have had its calls.
                    if place and place in waiter.report.calls and (place[1] or len(late.report.calls) < CAPACITY):
                        name = "collective" if place[0] == COLLECTIVES else place[0].split()[0]
                        call = f"{name} {place[1]}, {waiter.report.calls[place]}"
                        yield Line(late.file, 0, f"rank {other} has no call to meet rank {rank}'s {call}"[:800])
                        del others[other]

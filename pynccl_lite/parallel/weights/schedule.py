"""Dividing a sync into rounds, in each of which no rank sends or receives more than one buffer.

All ranks make the same rounds, and each keeps its own part. So they run them in one order, and cannot deadlock.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..packing import ALIGNMENT, cut
from ..sharding.layout import ShardSpec
from ..sharding.resharding import Rectangle, StridedView, Subarray, intersection, subarrays_of
from .inventory import Entry
from .matching import Match, Replicas, Source

_PIECES_PER_BUFFER = 8  # at least. Smaller pieces leave less of a round empty, but take more copies.


class Piece(NamedTuple):
    """A rectangle of one of this rank's tensors, and where it lies in a buffer."""

    name: str
    view: StridedView  # in this rank's shard, were that contiguous
    dtype: torch.dtype  # in the buffer
    offset: int  # in the buffer, in bytes


class Round(NamedTuple):
    """A rank's part of one round."""

    messages: dict[int, slice]  # by peer: its bytes of the buffer
    pieces: list[Piece]
    nbytes: int


class Batch(NamedTuple):
    """A rank's part of some rounds, after which some tensors are complete. It refers to no tensor."""

    rounds: list[Round]
    targets: list[Entry]  # what a receiver has then, in the senders' order


Schedule = list[Batch]


class _Move(NamedTuple):
    """A rectangle that goes from one rank to another. Each pair is of the sender's and the receiver's."""

    ranks: tuple[int, int]
    names: tuple[str, str]
    subarrays: tuple[Subarray, Subarray]
    rectangle: Rectangle
    dtype: torch.dtype
    nbytes: int


def make_schedule(match: Match, rank: int, buffer_bytes: int) -> Schedule:
    """Plan a sync for this rank. `buffer_bytes` is a multiple of the alignment."""
    schedule = []
    for names in _batches(match, buffer_bytes):
        targets = [entry for name in names for entry in match.targets.get(rank, {}).get(name, ())]
        schedule.append(Batch(_rounds([match.sources[name] for name in names], match, rank, buffer_bytes), targets))
    return schedule


def _rounds(sources: list[Source], match: Match, rank: int, buffer_bytes: int) -> list[Round]:
    """Spread each pair's bytes evenly over as many rounds as the busiest rank needs, so that all links work at once."""

    def moves() -> Iterator[_Move]:  # made twice, since thousands of pairs have too many to keep
        return (move for source in sources for move in _moves(source, match, buffer_bytes))

    pair_bytes: Counter[tuple[int, int]] = Counter()
    for move in moves():
        pair_bytes[move.ranks] += move.nbytes
    rank_bytes: Counter[int] = Counter()
    for pair, nbytes in pair_bytes.items():
        rank_bytes.update(dict.fromkeys(pair, nbytes))
    most_bytes = max(rank_bytes.values(), default=0)

    drafts: dict[int, _RoundDraft] = defaultdict(lambda: _RoundDraft(rank, buffer_bytes))
    placed_bytes: Counter[tuple[int, int]] = Counter()
    last_rounds: Counter[tuple[int, int]] = Counter()
    for move in moves():
        pair = move.ranks
        # A pair that has placed a third of its bytes goes on no earlier than a third of the way through the rounds.
        index = max(last_rounds[pair], placed_bytes[pair] * most_bytes // (pair_bytes[pair] * buffer_bytes))
        while not drafts[index].add(move):
            index += 1
        last_rounds[pair] = index
        placed_bytes[pair] += move.nbytes
    rounds = (drafts[index].finish() for index in sorted(drafts))
    return [each for each in rounds if each.messages]


def _batches(match: Match, buffer_bytes: int) -> list[list[str]]:
    """The sources' names in one batch; or for functions, in batches that fit the largest tensor or else one buffer.

    No rank needs another's later batch to finish its own, so the functions may wait for each other.
    """
    if not match.functions:
        return [list(match.sources)]
    wholes = match.targets[match.functions[0]]
    sizes = {name: whole.spec.numel * whole.dtype.itemsize for name, (whole,) in wholes.items()}
    max_bytes = max(buffer_bytes, *sizes.values())
    batches: list[list[str]] = [[]]
    used = 0
    for name, nbytes in sizes.items():
        if used + nbytes > max_bytes:
            batches.append([])
            used = 0
        batches[-1].append(name)
        used += nbytes
    return batches


def _moves(source: Source, match: Match, buffer_bytes: int) -> Iterator[_Move]:
    @functools.cache  # for replicas
    def pieces(spec: ShardSpec, itemsize: int) -> list[tuple[Replicas, Subarray, Rectangle, int]]:
        return [
            (replicas, wanted, rectangle, math.prod(rectangle[1]) * itemsize)
            for wanted in subarrays_of(spec)
            for part, replicas in source.parts
            if (common := intersection(part, wanted.rectangle))
            for rectangle in cut(*common, max(1, buffer_bytes // _PIECES_PER_BUFFER // itemsize))
        ]

    name = source.names[0]
    for index, (receiver, targets) in enumerate(match.targets.items()):
        for target in targets[name]:
            for replicas, wanted, rectangle, nbytes in pieces(target.spec, target.dtype.itemsize):
                sender, held = replicas[index % len(replicas)]  # replicas share the receivers among them
                yield _Move(
                    (sender, receiver), (name, target.names[0]), (held, wanted), rectangle, target.dtype, nbytes
                )


class _RoundDraft:
    """A round that is being filled. A pair of ranks has one message in it."""

    def __init__(self, rank: int, buffer_bytes: int) -> None:
        self._rank = rank
        self._buffer_bytes = buffer_bytes
        self._message_bytes: Counter[tuple[int, int]] = Counter()  # by sender and receiver
        self._used_bytes: Counter[int] = Counter()  # of each rank's buffer, where messages begin aligned
        self._own: list[tuple[int, Piece]] = []  # each with its peer, and an offset that counts from its message

    def add(self, move: _Move) -> bool:
        """Take the move if both its ranks have room, and say whether they had."""
        length = self._message_bytes[move.ranks]
        start = _round_up(length, move.dtype.itemsize)
        stop = start + move.nbytes
        growth = _round_up(stop, ALIGNMENT) - _round_up(length, ALIGNMENT)
        sender, receiver = move.ranks
        if max(self._used_bytes[sender], self._used_bytes[receiver]) + growth > self._buffer_bytes:
            return False
        self._message_bytes[move.ranks] = stop
        for side, rank in enumerate(move.ranks):
            self._used_bytes[rank] += growth
            if rank == self._rank:
                view = move.subarrays[side].view_of(*move.rectangle)
                self._own.append((move.ranks[1 - side], Piece(move.names[side], view, move.dtype, start)))
        return True

    def finish(self) -> Round:
        """Lay this rank's messages one after another."""
        messages, end = {}, 0
        for (sender, receiver), nbytes in self._message_bytes.items():
            if self._rank in (sender, receiver):
                messages[receiver if sender == self._rank else sender] = slice(end, end + nbytes)
                end += _round_up(nbytes, ALIGNMENT)
        pieces = [piece._replace(offset=messages[peer].start + piece.offset) for peer, piece in self._own]
        return Round(messages, pieces, end)


def _round_up(nbytes: int, multiple: int) -> int:
    return nbytes + -nbytes % multiple

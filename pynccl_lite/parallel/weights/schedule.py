"""Dividing a sync into rounds, in each of which no rank sends or receives more than one buffer.

All ranks make the same rounds, and each keeps its own part. So they run them in one order, and cannot deadlock.
Tensors go in the senders' order, so a function gets each whole before the next begins.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..packing import ALIGNMENT, Shape, cut
from ..sharding.resharding import StridedView, Subarray, intersection, subarrays_of
from .inventory import Entry
from .matching import Match, Source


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


class Schedule(NamedTuple):
    """A rank's part of a sync. It refers to no tensor."""

    rounds: list[Round]
    targets: list[Entry]  # what a receiver gets, in order


class _Move(NamedTuple):
    """A rectangle that goes from one rank to another. Each pair is of the sender's and the receiver's."""

    ranks: tuple[int, int]
    names: tuple[str, str]
    subarrays: tuple[Subarray, Subarray]
    origin: Shape
    shape: Shape
    dtype: torch.dtype


def make_schedule(match: Match, rank: int, buffer_bytes: int) -> Schedule:
    """Plan a sync for this rank. `buffer_bytes` is a multiple of the alignment."""
    rounds = []
    draft = _RoundDraft(rank, buffer_bytes)
    for source in match.sources.values():
        for move in _moves(source, match, buffer_bytes):
            if not draft.add(move):
                rounds.append(draft.finish())
                draft = _RoundDraft(rank, buffer_bytes)
                draft.add(move)
    rounds.append(draft.finish())
    own_targets = match.targets.get(rank, {})
    targets = [entry for name in match.sources for entry in own_targets.get(name, ())]
    return Schedule([each for each in rounds if each.messages], targets)


def _moves(source: Source, match: Match, buffer_bytes: int) -> Iterator[_Move]:
    name = source.names[0]
    for index, (receiver, targets) in enumerate(match.targets.items()):
        for target in targets[name]:
            for wanted in subarrays_of(target.spec):
                for part, replicas in source.parts:
                    common = intersection(part, wanted.rectangle)
                    if common is None:
                        continue
                    sender, held = replicas[index % len(replicas)]  # replicas share the receivers among them
                    ends = (sender, receiver), (name, target.names[0]), (held, wanted)
                    for rectangle in cut(*common, buffer_bytes // target.dtype.itemsize):
                        yield _Move(*ends, *rectangle, target.dtype)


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
        stop = start + math.prod(move.shape) * move.dtype.itemsize
        growth = _round_up(stop, ALIGNMENT) - _round_up(length, ALIGNMENT)
        if any(self._used_bytes[rank] + growth > self._buffer_bytes for rank in move.ranks):
            return False
        self._message_bytes[move.ranks] = stop
        for side, rank in enumerate(move.ranks):
            self._used_bytes[rank] += growth
            if rank == self._rank:
                view = move.subarrays[side].view_of(move.origin, move.shape)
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

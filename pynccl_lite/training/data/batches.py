"""Rows of tokens in one order, whatever the number of ranks, and each rank's part of every batch of them."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import ArgumentError
from ..config.plan import Batch
from ..config.schema import Data
from .corpus import pieces
from .tokenizer import Ids, Tokenizer

IGNORED = -100  # a target that counts for nothing, as torch's losses have it
_WIDTH_STEP = 16


class Row(NamedTuple):
    ids: Ids  # each but the first is the target of the one before
    masked: int = 0  # so many at its start are no targets

    @property
    def targets(self) -> int:
        return len(self.ids) - max(1, self.masked)


class Position(NamedTuple):
    """Where a window of rows begins, and how many of them have been used."""

    epoch: int = 0
    file: int = 0
    piece: int = 0
    unpacked: tuple[int, ...] = ()  # tokens read before it that filled no row
    used: int = 0


class Share(NamedTuple):
    """A rank's part of a batch, as accumulation x micro-batch x tokens."""

    inputs: Ids
    targets: Ids
    tokens: int  # that are targets, on all ranks together
    position: Position  # after it


@dataclass(frozen=True)
class Source:
    data: Data
    tokenizer: Tokenizer
    seed: int = 0

    def _windows(self, files: list[str], start: Position, size: int) -> Iterator[tuple[Position, list[Row]]]:
        """To the end of the epoch."""
        length, rest, rows = self.data.seq_len, np.array(start.unpacked, np.int32), []
        first, after = start.file, start.piece
        for file, name in itertools.islice(enumerate(files), first, None):
            for number, ids, masked in pieces(Path(name), self.data, self.tokenizer, after * (file == first)):
                if masked is None:
                    rest = np.concatenate([rest, ids])
                    cuts = range(0, len(rest) - length, length)
                    rows += [Row(rest[at : at + length + 1]) for at in cuts]
                    rest = rest[len(cuts) * length :]
                elif (row := Row(ids, masked)).targets > 0:
                    rows.append(row)
                if len(rows) >= size:
                    yield start, rows
                    start, rows = Position(start.epoch, file, number, tuple(rest.tolist())), []
        yield start, rows + [Row(rest)] * (len(rest) > 1)

    def once(self, files: list[str]) -> Iterator[Row]:
        empty = True
        for _, rows in self._windows(files, Position(), 1):
            empty &= not rows
            yield from rows
        if empty:
            raise ArgumentError(f"{', '.join(files[:3])}: there is no text in it")

    def endless(self, position: Position) -> Iterator[tuple[Row, Position]]:
        """Each training row, and the position after it."""
        files, size = self.data.train, self.data.shuffle_window
        next(self.once(files))
        while True:
            for start, rows in self._windows(files, position, max(1, size)):
                if size:
                    random.Random(repr((self.seed, *start[:3]))).shuffle(rows)
                for index in range(start.used, len(rows)):
                    yield rows[index], Position(*start[:4], index + 1)
            position = Position(position.epoch + 1)

    def training(self, position: Position, batch: Batch, rank: int, trim: bool) -> Iterator[Share]:
        rows = self.endless(position)
        while True:
            taken = list(itertools.islice(rows, batch.rows))
            yield self._share([row for row, _ in taken], batch, rank, trim, taken[-1][1])

    def evaluation(self, most: int | None, batch: Batch, rank: int, trim: bool) -> Iterator[Share]:
        rows = itertools.islice(self.once(self.data.eval), most)
        while taken := list(itertools.islice(rows, batch.ranks * batch.micro)):
            yield self._share(taken, batch._replace(accumulation=1), rank, trim, Position())

    def _share(self, rows: list[Row], batch: Batch, rank: int, trim: bool, position: Position) -> Share:
        """Padding is on the right, where a causal model needs no mask for it."""
        width = self.data.seq_len
        if trim:
            width = min(width, -(-max(len(row.ids) - 1 for row in rows) // _WIDTH_STEP) * _WIDTH_STEP)
        inputs = np.zeros((batch.accumulation * batch.micro, width), np.int32)
        targets = np.full_like(inputs, IGNORED)
        for index, (ids, masked) in enumerate(rows[rank :: batch.ranks]):
            inputs[index, : len(ids) - 1] = ids[:-1]
            targets[index, max(1, masked) - 1 : len(ids) - 1] = ids[max(1, masked) :]
        shape = batch.accumulation, batch.micro, width
        return Share(inputs.reshape(shape), targets.reshape(shape), sum(row.targets for row in rows), position)

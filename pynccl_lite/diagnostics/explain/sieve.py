"""Which of many phrases a text may hold, in one pass.

A search for each phrase would cost more with every rule. This looks only at the 8 bytes that start at each multiple of
4: a phrase covers at least one such word wherever it lies, if it has 11 bytes or more.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

SHORTEST = 11
_STEP, _BITS = 4, 16


def _words(text: bytes) -> NDArray[np.uint64]:
    return np.ndarray(max(len(text) // _STEP - 1, 0), np.uint64, text, strides=_STEP).copy()


def _slots(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    hashes = words * np.uint64(0x9E3779B97F4A7C15)
    hashes >>= np.uint64(64 - _BITS)
    return hashes.view(np.int64)


class Sieve:
    def __init__(self, phrases: Iterable[str]) -> None:
        ways = [(phrase, _words(phrase[skip:].encode())) for phrase in sorted(set(phrases)) for skip in range(_STEP)]
        self._table = np.zeros(1 << _BITS, np.uint64)
        for _, words in ways:
            self._table[_slots(words)] = words
        # A word that has lost its slot to another is not asked for, which can only let more through.
        self._needs = [(phrase, self._known(words)) for phrase, words in ways]

    def _known(self, words: NDArray[np.uint64]) -> set[int]:
        slots = _slots(words)
        return set(np.flatnonzero(np.bincount(slots[self._table.take(slots) == words]) > 0).tolist())

    def sift(self, text: bytes) -> set[str]:
        """Every phrase that is in the text, and now and then one that is not."""
        known = self._known(_words(text))
        return {phrase for phrase, needed in self._needs if needed <= known}

"""Which of many phrases a text may hold, in one pass.

A search for each phrase would cost more with every rule. This looks only at the 8 bytes that start at each multiple of
4: a phrase covers at least one such word wherever it lies, if it has 11 bytes or more.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_STEP, _BITS = 4, 16
_BATCH = 8192  # words. Larger temporaries go back to the system each time, which costs five times the work.


def _words(text: bytes) -> NDArray[np.uint64]:
    return np.ndarray(max(len(text) // _STEP - 1, 0), np.uint64, text, strides=_STEP)


def _slots(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    return ((words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _BITS)).view(np.int64)


class Sieve:
    def __init__(self, phrases: Iterable[str]) -> None:
        # A word that loses its slot to a later one is not asked for. Long phrases can best spare one.
        ordered = sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase))
        ways = [(phrase, _words(phrase[skip:].encode())) for phrase in ordered for skip in range(_STEP)]
        self._table = np.zeros(1 << _BITS, np.uint64)
        for _, words in ways:
            self._table[_slots(words)] = words
        self._needs = [(phrase, self._known(words)) for phrase, words in ways]

    def _known(self, words: NDArray[np.uint64]) -> set[int]:
        seen = np.zeros(len(self._table), bool)
        for start in range(0, len(words), _BATCH):
            batch = words[start : start + _BATCH].copy()
            slots = _slots(batch)
            seen[slots[self._table.take(slots) == batch]] = True
        return set(np.flatnonzero(seen).tolist())

    def sift(self, text: bytes) -> set[str]:
        """Every phrase that is in the text, and now and then one that is not."""
        known = self._known(_words(text))
        return {phrase for phrase, needed in self._needs if needed <= known}

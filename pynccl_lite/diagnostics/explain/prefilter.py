"""Which of many phrases a text may hold, in one pass.

A search for each phrase would cost more with every rule. This looks only at "words": the 8 bytes that start at each
multiple of 4. A phrase of 11 bytes or more covers at least one whole word, wherever it lies.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_STRIDE = 4
_TABLE_BITS = 16
# Larger temporary arrays go back to the system each time, which costs five times as much as the work.
_BATCH_WORDS = 8192


def _words(text: bytes) -> NDArray[np.uint64]:
    return np.ndarray(max(len(text) // _STRIDE - 1, 0), np.uint64, text, strides=_STRIDE)


def _hash_slots(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    return ((words * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _TABLE_BITS)).view(np.int64)


class Prefilter:
    """A hash table of the words of some phrases, which rules most of them out for any one text.

    Args:
        phrases: What to look for.
    """

    def __init__(self, phrases: Iterable[str]) -> None:
        # A word that loses its slot to a later one is not required. Long phrases go first, since they can spare one.
        ordered = sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase))
        alignments = [(phrase, _words(phrase[skip:].encode())) for phrase in ordered for skip in range(_STRIDE)]
        self._table = np.zeros(1 << _TABLE_BITS, np.uint64)
        for _, words in alignments:
            self._table[_hash_slots(words)] = words
        self._required_slots = [(phrase, self._matching_slots(words)) for phrase, words in alignments]

    def _matching_slots(self, words: NDArray[np.uint64]) -> set[int]:
        """The slots of the table that hold one of these words."""
        seen = np.zeros(len(self._table), bool)
        for start in range(0, len(words), _BATCH_WORDS):
            batch = words[start : start + _BATCH_WORDS].copy()
            slots = _hash_slots(batch)
            seen[slots[self._table.take(slots) == batch]] = True
        return set(np.flatnonzero(seen).tolist())

    def candidates(self, text: bytes) -> set[str]:
        """Tell which phrases are worth searching for.

        Args:
            text: A block of a log.

        Returns:
            Every phrase that is in the text, and now and then one that is not.
        """
        present = self._matching_slots(_words(text))
        return {phrase for phrase, required in self._required_slots if required <= present}

"""Text as token ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Tokenizer:
    """By default a token is a byte of UTF-8, and 0 ends a document."""

    size: int = 256
    start: tuple[int, ...] = ()  # of a document
    end: tuple[int, ...] = (0,)
    encoder: Any = None  # from Hugging Face's transformers or tokenizers

    def encode(self, text: str, *, starts: bool = False, ends: bool = False) -> Ids:
        if self.encoder is None:
            ids = np.frombuffer(text.encode(), np.uint8)
        else:
            ids = self._ids(text) if starts else self._going_on(text)
        return np.concatenate([np.array(part, np.int32) for part in (self.start * starts, ids, self.end * ends)])

    def _ids(self, text: str) -> Any:
        encoded = self.encoder.encode(text, add_special_tokens=False)
        return getattr(encoded, "ids", encoded)

    def _going_on(self, text: str) -> Any:
        """SentencePiece puts a space before a text, so this one gets another before it."""
        before, both = self._ids("a"), self._ids("a" + text)
        return both[len(before) :] if both[: len(before)] == before else self._ids(text)

"""Text as token ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]


@dataclass(frozen=True)
class Tokenizer:
    """Encodes documents, or parts of them. By default a token is a byte of UTF-8, and 0 ends a document.

    Attributes:
        size: The size of the vocabulary.
        start: The special tokens that begin a document.
        end: Those that end one.
        encoder: A tokenizer of Hugging Face's transformers or tokenizers, or None for bytes.
    """

    size: int = 256
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = (0,)
    encoder: Any = None

    def encode(self, text: str, *, starts: bool = False, ends: bool = False) -> TokenIds:
        """Tokenize a part of a document.

        Args:
            text: The part.
            starts: Whether it is the first part.
            ends: Whether it is the last.

        Returns:
            Its tokens, with the special ones of a document's start and end where they belong.
        """
        if self.encoder is None:
            ids = np.frombuffer(text.encode(), np.uint8)
        elif starts:
            ids = self._encode_plain(text)
        else:
            ids = self._encode_continuation(text)
        parts = (self.start if starts else (), ids, self.end if ends else ())
        return np.concatenate([np.array(part, np.int32) for part in parts])

    def _encode_plain(self, text: str) -> Any:
        encoded = self.encoder.encode(text, add_special_tokens=False)
        return getattr(encoded, "ids", encoded)

    def _encode_continuation(self, text: str) -> Any:
        """SentencePiece puts a space before every text. So encode this one behind a dummy letter, and drop that."""
        dummy = self._encode_plain("a")
        both = self._encode_plain("a" + text)
        if both[: len(dummy)] == dummy:
            return both[len(dummy) :]
        return self._encode_plain(text)

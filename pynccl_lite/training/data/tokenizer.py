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
            encoded = self.encoder.encode(text, add_special_tokens=False)
            ids = getattr(encoded, "ids", encoded)
        return np.concatenate([np.array(part, np.int32) for part in (self.start * starts, ids, self.end * ends)])

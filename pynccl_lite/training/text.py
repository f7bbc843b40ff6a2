"""Opening a text file as people save it."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ..errors import ArgumentError

# A mark in the place of bytes that are no text, since the decoder's own error does not know the line.
_MARKING, _MARK = "pynccl_lite.mark", "\udfff"
_NO_TEXT = re.compile(f"[\0{_MARK}]")
codecs.register_error(_MARKING, lambda error: (_MARK, error.end))


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """UTF-8, -16 or -32, with or without a BOM or gzip. Every line ends in a line feed."""
    try:
        with path.open("rb") as raw:
            stream = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), _MARKING) as file:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        raise ArgumentError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def require_text(text: str, path: Path, first_line: int) -> None:
    if found := _NO_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise ArgumentError(f"{path}:{line}: it has bytes that are no text, expected a file in UTF-8 or UTF-16")

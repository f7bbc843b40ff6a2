"""A file as people save it, as blocks of UTF-8 of bounded size."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...textfile import decompressed, detect_encoding
from .finding import Line

CHUNK = 1 << 18
_OVERLAP = 2048  # more than any wording needs
_BEFORE, _AFTER = 300, 500  # how much of a line is quoted, around the place that matched
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,40}[@-~]|\([A-Z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))")
_ARCHIVES = (b"PK\3\4", b"\xfd7zXZ", b"BZh91AY", b"\x28\xb5\x2f\xfd")
_CONTROLS = bytes([*range(7), *range(14, 27), *range(28, 32)])
_LINE_OF_TEXT = re.compile(rb"[\r\n](?<=[ -~]{24}[\r\n])")
_PRINTABLE_AS_X = bytes.maketrans(bytes(range(32, 127)), b"x" * 95)
_SWALLOWED_LINE_FEED = re.compile(rb"\xe0[\xa8-\xab]")  # U+0A00 to U+0AFF, in UTF-8


class BadInput(Exception):
    """Its text follows the file's name."""


class Block(NamedTuple):
    """Whole lines. A line that is too long for one block goes on in the next, which repeats a little of it."""

    file: str
    first: int  # the number of its first line, or 0 for text that has no place in the file
    text: bytes
    spare: int = 0  # a wording that starts in so many last bytes is left to the next block, which has all of it

    def quote(self, at: int, below: int = 0) -> list[Line]:
        """The line around a place, and some after it."""
        start = max(self.text.rfind(b"\n", 0, at) + 1, self.text.rfind(b"\r", 0, at) + 1, at - _BEFORE)
        number = self.first + self.text.count(b"\n", 0, at)
        lines = enumerate(self.text[start : at + _AFTER].split(b"\n")[: below + 1], number)
        return [Line.of(self.file, self.first and i, raw.partition(b"\r")[0]) for i, raw in lines if raw.strip()]


def chunks(stream: io.BufferedReader) -> Iterator[bytes]:
    """The text, unpacked and in UTF-8, cut anywhere."""
    blank = True
    for chunk in map(_as_utf8, _read(decompressed(stream))):
        if blank and chunk.strip(b" \t\r\n\xef\xbb\xbf\xff\xfe"):
            _require_text(chunk)
            blank = False
        yield chunk
    if blank:
        raise BadInput("is empty, expected a log or a call record")


def _read(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """In pieces of one even size, which keeps UTF-16 aligned. `read` would lose what came just before any damage."""
    held = bytearray()
    try:
        while more := stream.read1(CHUNK - len(held)):
            held += more
            if len(held) == CHUNK:
                yield bytes(held)
                held.clear()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        yield bytes(held)
        how = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
        raise BadInput(f"is a gzip file that {how}, and was read only that far") from None
    yield bytes(held)


def _as_utf8(raw: bytes) -> bytes:
    """Convert a chunk of a log to UTF-8.

    Every message that we look for is ASCII, and ASCII in any encoding is what is left once the NULs are dropped. That
    also gets past holes, stray bytes and parts in different encodings. Decoding only adds the other characters.
    """
    if b"\0" not in raw:
        return raw
    without_nuls = raw.translate(None, b"\0")
    if without_nuls.isascii():
        return without_nuls
    # A chunk may begin anywhere, but the sample must begin with a whole ASCII character. So it begins at a space.
    space = (raw.find(b"\0 \0") + 1) // 2 * 2
    encoding = detect_encoding(raw[space : space + 4])
    if not encoding.startswith("utf-16"):
        return without_nuls
    decoded = raw.decode(encoding, "replace").encode().replace(b"\0", b"")
    return without_nuls if _loses_text(raw, decoded) else decoded


def _loses_text(raw: bytes, decoded: bytes) -> bool:
    """Whether decoding garbles a part of the chunk: one of plain ASCII, or one that a stray byte has shifted."""
    if b"x" * 24 in raw.translate(_PRINTABLE_AS_X):
        return True
    return b"\n" not in decoded or bool(_SWALLOWED_LINE_FEED.search(decoded))


def _require_text(chunk: bytes) -> None:
    if chunk.startswith(_ARCHIVES):
        raise BadInput("is an archive of another kind than gzip, expected a log or a call record. Unpack it first")
    controls = len(chunk) - len(chunk.translate(None, _CONTROLS))
    # A libnccl holds every one of its messages.
    if chunk.startswith(b"\x7fELF") or (controls > len(chunk) / 20 and not _LINE_OF_TEXT.search(chunk)):
        raise BadInput("is a binary file, expected a log or a call record")


def blocks(file: str, pieces: Iterable[bytes]) -> Iterator[Block]:
    number, rest, fed = 1, b"", False
    try:
        for piece in pieces:
            # Among line feeds, a lone carriage return is a progress bar's, and starts no line for grep.
            fed = fed or b"\n" in piece
            text = rest + (piece if fed else piece.replace(b"\r", b"\n"))
            end = text.rfind(b"\n") + 1
            if len(text) - end > _OVERLAP:
                rest, spare = text[-_OVERLAP:], _OVERLAP // 2
            else:
                text, rest, spare = text[:end], text[end:], 0
            yield _block(file, number, text, spare)
            number += text.count(b"\n")
    except BadInput:
        yield _block(file, number, rest)
        raise
    yield _block(file, number, rest)


def _block(file: str, number: int, text: bytes, spare: int = 0) -> Block:
    if b"\xc2" in text:
        text = text.replace(b"\xc2\xa0", b" ")  # no-break spaces, from a web page or a chat
    return Block(file, number, _ESCAPE.sub(b"", text) if b"\x1b" in text else text, spare)

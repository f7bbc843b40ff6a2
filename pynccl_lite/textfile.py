"""Text files as people save them: plain or gzipped, in UTF-8, UTF-16 or UTF-32."""

import gzip
import io
import json

_GZIP_MAGIC = b"\x1f\x8b"


def detect_encoding(start: bytes) -> str:
    """Name the encoding of a text, with or without a byte-order mark.

    Args:
        start: The first bytes of the text. Four are enough.

    Returns:
        The name of one of Python's codecs for UTF-8, UTF-16 or UTF-32.
    """
    return json.detect_encoding(start)


def decompressed(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """Unpack a file as it is read, if it is gzipped.

    Args:
        file: A file or pipe from which nothing has been read yet.

    Returns:
        A stream of the unpacked bytes, or `file` itself if it is not gzipped.
    """
    start = file.peek(2)[:2]  # A pipe may have only one byte ready.
    if start and _GZIP_MAGIC.startswith(start):
        return gzip.GzipFile(fileobj=file)
    return file

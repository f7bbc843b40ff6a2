"""A data file as a series of pieces of tokens."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from ...errors import ArgumentError
from ..config.schema import Data
from ..text import open_text, require_text
from .tokenizer import Ids, Tokenizer

_CHARACTERS = 1 << 15  # in a piece of text. Checkpoints count pieces, so it can never change.
_LONGEST_RECORD = 1 << 26
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".npy", ".bin", ".zip", ".zst", ".xz", ".bz2", ".tar"}


class Piece(NamedTuple):
    number: int  # in its file, from 1. For a record that is its line.
    ids: Ids
    masked: int | None = None  # the length of its prompt. Without one it is packed.


def pieces(path: Path, data: Data, tokenizer: Tokenizer, after: int = 0) -> Iterator[Piece]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise ArgumentError(f"{path} is a {suffix} file, expected text or JSON Lines, plain or with gzip")
    with open_text(path) as file:
        if suffix in _JSON_LINES:
            yield from _records(file, path, data, tokenizer, after)
        else:
            texts = enumerate(itertools.pairwise(itertools.chain(_texts(file, path), [""])), 1)
            for number, (text, following) in itertools.islice(texts, after, None):
                if number == 1 and suffix != ".txt" and re.match(r'\{\s*"\w+"\s*:', text):
                    raise ArgumentError(f"{path}:1: it looks like JSON Lines; name it .jsonl, or .txt if it is text")
                yield Piece(number, tokenizer.encode(text, starts=number == 1, ends=not following))


def _texts(file: TextIO, path: Path) -> Iterator[str]:
    """Without the blank lines at either end. A cut comes before white space, where tokenizers cut too."""
    line, held, first = 1, "", True
    while more := file.read(_CHARACTERS):
        require_text(more, path, line)
        line += more.count("\n")
        text = (held + more).lstrip("\n") if first else held + more
        last = max(text.rfind(" "), text.rfind("\n"))
        cut = len(text[:last].rstrip()) if last > 0 else 0
        cut = cut or len(text) * (len(text) > 2 * _CHARACTERS)
        if cut:
            first = False
            yield text[:cut]
        held = text[cut:]
    if held.strip():
        yield held.rstrip("\n")


def _records(file: TextIO, path: Path, data: Data, tokenizer: Tokenizer, after: int) -> Iterator[Piece]:
    lines = enumerate(iter(lambda: file.readline(_LONGEST_RECORD + 1), ""), 1)
    for number, line in itertools.islice(lines, after, None):
        require_text(line, path, number)
        if line := line.lstrip("\ufeff").strip():  # files that were joined each bring a BOM
            try:
                yield Piece(number, *_encoded(_parsed(line), data, tokenizer))
            except ArgumentError as error:
                raise ArgumentError(f"{path}:{number}: {error}") from None


def _parsed(line: str) -> dict[str, object]:
    if len(line) > _LONGEST_RECORD:
        raise ArgumentError(f"the line has more than {_LONGEST_RECORD} characters, expected one record a line")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = re.sub(r":? line 1 (column \d+).*", r" at \1", str(error))
        problem = "it begins a JSON array" if line in ("[", "[{") else f"it is not JSON ({cause})"
        raise ArgumentError(f"{problem}, expected one whole object a line") from None
    if not isinstance(record, dict):
        raise ArgumentError(f"it holds {record!r:.40}, expected one object a line")
    return record


def _encoded(record: dict[str, object], data: Data, tokenizer: Tokenizer) -> tuple[Ids, int | None]:
    def text(key: str) -> str:
        if not isinstance(value := record.get(key), str):
            raise ArgumentError(f"{key!r} is {f'{value!r:.40}' if key in record else 'missing'}, expected a string")
        if re.search("[\ud800-\udfff]", value):
            raise ArgumentError(f"{key!r} has half of a surrogate pair, which is no character")
        return value

    if record.get(data.completion_key) is None and data.text_key in record:
        document = text(data.text_key)
        return tokenizer.encode(document, starts=bool(document), ends=bool(document)), None
    if not record.keys() & {data.prompt_key, data.completion_key}:
        expected = f"{data.text_key!r}, or {data.prompt_key!r} and {data.completion_key!r}"
        remedy = "data.text_key, prompt_key and completion_key name others"
        raise ArgumentError(f"its keys are {list(record)!r:.100}, expected {expected}; {remedy}")
    # As one text, since tokenizers treat the start of one differently. A token that spans both parts is a target.
    prompt = tokenizer.encode(text(data.prompt_key), starts=True)
    ids = tokenizer.encode(text(data.prompt_key) + text(data.completion_key), starts=True, ends=True)
    shortest = min(len(prompt), len(ids) - 1)
    masked = int(np.logical_and.accumulate(prompt[:shortest] == ids[:shortest]).sum())
    if (excess := len(ids) - 1 - data.seq_len) <= 0:
        return ids, masked
    if not data.truncate:
        remedy = "raise it, or set data.truncate: true"
        raise ArgumentError(f"the example needs a data.seq_len of {len(ids) - 1}, not {data.seq_len}; {remedy}")
    dropped = max(0, min(excess, masked - max(1, data.seq_len // 2)))  # so that something is left to learn
    return ids[dropped : dropped + data.seq_len + 1], masked - dropped

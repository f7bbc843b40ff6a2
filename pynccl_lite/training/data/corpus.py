"""Reading and tokenizing one data file, a segment at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from ...errors import ArgumentError
from ..config.schema import DataConfig
from ..text import open_text, require_text
from .tokenizer import TokenIds, Tokenizer

_SEGMENT_CHARACTERS = 1 << 15  # Checkpoints count segments, so this can never change.
_LONGEST_RECORD = 1 << 26
_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".npy", ".bin", ".zip", ".zst", ".xz", ".bz2", ".tar"}


class TokenSegment(NamedTuple):
    """The tokens of one JSON record, or of a stretch of a text file."""

    number: int  # In its file, from 1. For a record, this is its line.
    ids: TokenIds
    masked: int | None = None  # The length of its prompt. None for plain text, which is packed with its neighbours.


def read_segments(path: Path, config: DataConfig, tokenizer: Tokenizer, skip: int = 0) -> Iterator[TokenSegment]:
    """Read a text or JSON Lines file, as its suffix tells.

    Args:
        path: The file, which may be gzipped.
        config: The keys of a record, and what to do with one that is too long.
        tokenizer: Turns the text into tokens.
        skip: The number of the last segment to leave out, for resuming.

    Yields:
        The segments in order.

    Raises:
        ArgumentError: If the file has another format, cannot be read, or has a bad line.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise ArgumentError(f"{path} is a {suffix} file, expected text or JSON Lines, plain or with gzip")
    with open_text(path) as file:
        if suffix in _JSON_LINES:
            yield from _read_records(file, path, config, tokenizer, skip)
            return
        with_following = itertools.pairwise(itertools.chain(_split_text(file, path), [""]))
        for number, (text, following) in itertools.islice(enumerate(with_following, 1), skip, None):
            if number == 1 and suffix != ".txt" and re.match(r'\{\s*"\w+"\s*:', text):
                raise ArgumentError(f"{path}:1: it looks like JSON Lines; name it .jsonl, or .txt if it is text")
            yield TokenSegment(number, tokenizer.encode(text, starts=number == 1, ends=not following))


def _split_text(file: TextIO, path: Path) -> Iterator[str]:
    """A file's text in stretches, without the blank lines at either end of the file."""
    line = 1
    rest = ""
    at_the_start = True
    while more := file.read(_SEGMENT_CHARACTERS):
        require_text(more, path, line)
        line += more.count("\n")
        text = rest + more
        if at_the_start:
            text = text.lstrip("\n")
        # Cut before the last run of white space, where tokenizers cut too. A very long word is cut anywhere.
        last_space = max(text.rfind(" "), text.rfind("\n"))
        cut = len(text[:last_space].rstrip()) if last_space > 0 else 0
        if cut == 0 and len(text) > 2 * _SEGMENT_CHARACTERS:
            cut = len(text)
        if cut:
            at_the_start = False
            yield text[:cut]
        rest = text[cut:]
    if rest.strip():
        yield rest.rstrip("\n")


def _read_records(
    file: TextIO, path: Path, config: DataConfig, tokenizer: Tokenizer, skip: int
) -> Iterator[TokenSegment]:
    lines = iter(lambda: file.readline(_LONGEST_RECORD + 1), "")
    for number, line in itertools.islice(enumerate(lines, 1), skip, None):
        require_text(line, path, number)
        line = line.lstrip("\ufeff").strip()  # Files that were joined may each have brought a byte-order mark.
        if not line:
            continue
        try:
            ids, masked = _encode_record(_parse_record(line), config, tokenizer)
        except ArgumentError as error:
            raise ArgumentError(f"{path}:{number}: {error}") from None
        yield TokenSegment(number, ids, masked)


def _parse_record(line: str) -> dict[str, object]:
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


def _string_at(record: dict[str, object], key: str) -> str:
    value = record.get(key)
    if not isinstance(value, str):
        found = f"{value!r:.40}" if key in record else "missing"
        raise ArgumentError(f"{key!r} is {found}, expected a string")
    if re.search("[\ud800-\udfff]", value):
        raise ArgumentError(f"{key!r} has half of a surrogate pair, which is no character")
    return value


def _encode_record(record: dict[str, object], config: DataConfig, tokenizer: Tokenizer) -> tuple[TokenIds, int | None]:
    """A record's tokens, and the length of its prompt if it has one."""
    if record.get(config.completion_key) is None and config.text_key in record:
        text = _string_at(record, config.text_key)
        return tokenizer.encode(text, starts=bool(text), ends=bool(text)), None
    if config.prompt_key not in record and config.completion_key not in record:
        expected = f"{config.text_key!r}, or {config.prompt_key!r} and {config.completion_key!r}"
        remedy = "data.text_key, prompt_key and completion_key name others"
        raise ArgumentError(f"its keys are {list(record)!r:.100}, expected {expected}; {remedy}")
    # The two parts are encoded as one text, since tokenizers treat the start of a text differently. The prompt is
    # then what that has in common with the prompt alone, so a token that spans both parts is a target.
    prompt = _string_at(record, config.prompt_key)
    prompt_ids = tokenizer.encode(prompt, starts=True)
    ids = tokenizer.encode(prompt + _string_at(record, config.completion_key), starts=True, ends=True)
    compared = min(len(prompt_ids), len(ids) - 1)
    masked = int(np.logical_and.accumulate(prompt_ids[:compared] == ids[:compared]).sum())
    excess = len(ids) - 1 - config.seq_len
    if excess <= 0:
        return ids, masked
    if not config.truncate:
        remedy = "raise it, or set data.truncate: true"
        raise ArgumentError(f"the example needs a data.seq_len of {len(ids) - 1}, not {config.seq_len}; {remedy}")
    # Drop the prompt's start until the prompt fills only half the row, and then the completion's end.
    dropped = max(0, min(excess, masked - max(1, config.seq_len // 2)))
    return ids[dropped : dropped + config.seq_len + 1], masked - dropped

"""SLURM's node lists, such as "a,b[001-003,7],r[1-2]n[1-2]". scontrol, which expands them, is rarely in a container."""

import re
from collections.abc import Iterator

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_ENTRY = rf"(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])+"
_MOST_BRACKETS = 16


def hosts(text: str) -> Iterator[str]:
    """In order, one at a time, since a list may be huge. A malformed one is a ValueError at once."""
    if not re.fullmatch(rf"{_ENTRY}(?:,{_ENTRY})*", text, re.ASCII):
        raise ValueError("expected names such as a,b[01-03,7]")
    for first, last in (pair for inside in re.findall(r"\[(.*?)\]", text) for pair in _ranges(inside)):
        if int(last) < int(first):
            raise ValueError(f"expected the range {first}-{last} to rise")
    entries = re.findall(_ENTRY, text, re.ASCII)
    if any(entry.count("[") > _MOST_BRACKETS for entry in entries):
        raise ValueError(f"expected at most {_MOST_BRACKETS} brackets in a name")
    return (host for entry in entries for host in _expanded(entry))


def _ranges(inside: str) -> list[tuple[str, str]]:
    return [(each.partition("-")[0], each.rpartition("-")[2]) for each in inside.split(",")]


def _expanded(entry: str) -> Iterator[str]:
    prefix, bracket, rest = entry.partition("[")
    if not bracket:
        yield entry
        return
    inside, _, rest = rest.partition("]")
    for first, last in _ranges(inside):
        for number in range(int(first), int(last) + 1):
            for suffix in _expanded(rest):
                yield f"{prefix}{number:0{len(first)}}{suffix}"

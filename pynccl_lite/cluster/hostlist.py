"""SLURM's node lists, such as "a,b[001-003,7],r[1-2]n[1-2]". scontrol, which expands them, is rarely in a container."""

import re
from collections.abc import Iterator

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_ENTRY = rf"(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])+"
_MAX_BRACKETS = 16  # in one entry, since each is a level of recursion


def hosts(text: str) -> Iterator[str]:
    """Expand a node list.

    Args:
        text: The list, as SLURM's variables have it.

    Returns:
        The host names in order, made one at a time, since a list may be huge.

    Raises:
        ValueError: The list is malformed. It is raised here, and not while iterating.
    """
    if not re.fullmatch(rf"{_ENTRY}(?:,{_ENTRY})*", text, re.ASCII):
        raise ValueError("expected names such as a,b[01-03,7]")
    for bracketed in re.findall(r"\[(.*?)\]", text):
        for first, last in _ranges(bracketed):
            if int(last) < int(first):
                raise ValueError(f"expected the range {first}-{last} to rise")
    entries = re.findall(_ENTRY, text, re.ASCII)
    if any(entry.count("[") > _MAX_BRACKETS for entry in entries):
        raise ValueError(f"expected at most {_MAX_BRACKETS} brackets in a name")
    return (host for entry in entries for host in _expand(entry))


def _ranges(bracketed: str) -> Iterator[tuple[str, str]]:
    """Read "01-03,7" as ("01", "03") and ("7", "7"). They stay strings, since leading zeros give the width."""
    for item in bracketed.split(","):
        first, _, last = item.partition("-")
        yield first, last or first


def _expand(entry: str) -> Iterator[str]:
    prefix, bracket, rest = entry.partition("[")
    if not bracket:
        yield entry
        return
    bracketed, _, rest = rest.partition("]")
    for first, last in _ranges(bracketed):
        for number in range(int(first), int(last) + 1):
            for suffix in _expand(rest):
                yield f"{prefix}{number:0{len(first)}}{suffix}"

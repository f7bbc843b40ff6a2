"""The line by which a rank says that its error is due to other ranks, and how it reaches the supervisor.

It is text, since `launch` knows a rank's error only from its stderr.
"""

import functools
import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from types import TracebackType

from ...errors import PeerLostError, RankError, name_ranks
from ..job import PORT_VARIABLE

_LINE = re.compile(r"this error is due to (?:another rank|ranks? \d+(?:, \d+)*)")


def blame_line(ranks: Collection[int]) -> str:
    """Spell the line.

    Args:
        ranks: Those at fault, if they are known.

    Returns:
        The line, without a line feed.
    """
    return f"this error is due to {name_ranks(ranks) if ranks else 'another rank'}"


def blamed_in(text: str) -> list[int] | None:
    """Read the line.

    Args:
        text: A rank's error.

    Returns:
        The ranks that it names, which may be none. None if the text has no such line.
    """
    found = _LINE.search(text)
    return [int(rank) for rank in re.findall(r"\d+", found[0])] if found else None


def blame_for(error: BaseException, rank: int) -> str:
    """Spell the line for an error that has `.ranks`.

    Args:
        error: Any exception.
        rank: The rank that raised it.

    Returns:
        The line, or the empty string if the fault may be this rank's.
    """
    if isinstance(error, PeerLostError) or (isinstance(error, RankError) and error.ranks and rank not in error.ranks):
        return blame_line(error.ranks)
    return ""


def print_blame(error: BaseException) -> None:
    """Print the line to stderr, if the error has one and `launch` has started this process.

    Args:
        error: The exception that ends the process.
    """
    rank = os.environ.get("RANK", "")
    if PORT_VARIABLE in os.environ and rank.isdecimal() and (line := blame_for(error, int(rank))):
        with suppress(OSError, ValueError):  # stderr is closed
            print(f"pynccl_lite: {line}", file=sys.stderr, flush=True)


@functools.cache  # once is enough
def print_blame_after_tracebacks() -> None:
    """Under `launch`, have `print_blame` follow the traceback of an uncaught exception."""
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous_hook(kind, error, traceback)
        print_blame(error)

    if PORT_VARIABLE in os.environ:
        sys.excepthook = hook

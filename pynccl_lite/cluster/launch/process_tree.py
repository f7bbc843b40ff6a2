"""This process's descendants: starting a helper, adopting orphans, and finding and signalling them all."""

import ctypes
import os
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT  # that are passed on

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36

_prctl = ctypes.CDLL(None).prctl


def python_running(code: str, *arguments: object) -> list[str]:
    """A command that finds this package, and takes no file in the current folder for a module, as -m and -c would."""
    home = str(Path(__file__).parents[3])
    prelude = f"import sys; sys.path[:] = [*filter(None, sys.path), {home!r}]\n"
    return [sys.executable, "-c", prelude + code, *map(str, arguments)]


def adopt_orphans(adopting: bool = True) -> None:
    """Then a descendant stays one, even if its parent has gone."""
    _prctl(_SET_CHILD_SUBREAPER, int(adopting), 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def descendants() -> list[int]:
    children = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has just ended
            children[int(Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[1])].append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


def signal_descendants(number: int) -> None:
    for pid in descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)

"""This process's descendants: starting a helper, adopting orphans, and finding and signalling them all."""

import ctypes
import os
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

# The signals that the launcher forwards to its ranks.
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl


def python_command(code: str, *arguments: object) -> list[str]:
    """Make a command that runs Python code which imports this package.

    Unlike a plain `python -c` or `-m`, it takes no file in the current folder for a module.

    Args:
        code: The statements to run.
        *arguments: What the code finds in `sys.argv[1:]`, as strings.

    Returns:
        The command, for `subprocess`.
    """
    package_parent = str(Path(__file__).parents[3])
    prelude = f"import sys; sys.path[:] = [*filter(None, sys.path), {package_parent!r}]\n"
    return [sys.executable, "-c", prelude + code, *map(str, arguments)]


def adopt_orphans(adopting: bool = True) -> None:
    """Become the parent of any descendant whose own parent ends, so that a daemon stays a descendant.

    Args:
        adopting: False turns it off again.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, int(adopting), 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def descendants() -> list[int]:
    """Find this process's children, their children, and so on.

    Returns:
        Their process ids, parents first. Zombies and adopted orphans are among them.
    """
    # psutil's own children() raises if any process on the machine is unreadable, as where /proc has hidepid=1.
    children = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # it has just ended, or is another user's
            children[psutil.Process(pid).ppid()].append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:  # the list grows as it is walked
        found.extend(children.pop(pid, []))
    return found


def signal_descendants(number: int) -> None:
    """Signal every descendant that this process is allowed to.

    Args:
        number: The signal.
    """
    for pid in descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)

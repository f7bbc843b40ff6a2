"""This process's descendants: starting a helper, adopting orphans, and finding and signalling them all."""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from .exec_rank import PR_SET_CHILD_SUBREAPER, prctl

# The signals that the launcher forwards to its ranks.
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT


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
    prctl(PR_SET_CHILD_SUBREAPER, int(adopting), 0, 0, 0)


def descendants(spared: Collection[int] = ()) -> list[int]:
    """Find this process's children, their children, and so on.

    Args:
        spared: The ids of children to leave out, with their descendants.

    Returns:
        Their process ids, parents first. Zombies and adopted orphans are among them.
    """
    # psutil's own children() raises if any process on the machine is unreadable, as where /proc has hidepid=1.
    children = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):  # it has just ended, or is another user's
            children[psutil.Process(pid).ppid()].append(pid)
    found = [pid for pid in children.pop(os.getpid(), []) if pid not in spared]
    for pid in found:  # the list grows as it is walked
        found.extend(children.pop(pid, []))
    return found


def signal_descendants(number: int, spared: Collection[int] = ()) -> None:
    """Signal every descendant that this process is allowed to.

    Args:
        number: The signal.
        spared: The ids of children to leave out, with their descendants.
    """
    for pid in descendants(spared):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)

"""A script that prepares a rank's process, and then becomes the rank's command.

It does the work of a `preexec_fn`, which can deadlock in the child of a process that has threads, as the supervisor
does. It imports only the standard library, so that it starts in milliseconds.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

prctl = ctypes.CDLL(None).prctl


def rank_command(command: list[str], adopt_orphans: bool) -> list[str]:
    """Wrap a command so that it dies with this process, and has none of its blocked signals.

    Args:
        command: What the rank runs.
        adopt_orphans: Whether the rank becomes the parent of its descendants' orphans, for as long as it lives.

    Returns:
        The command for `subprocess`. Start it from the main thread, since it dies with the thread that did.
    """
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(int(adopt_orphans)), *command]


def _main(parent: str, adopt_orphans: str, *command: str) -> None:
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != int(parent):  # it has died already
        sys.exit(1)
    prctl(PR_SET_CHILD_SUBREAPER, int(adopt_orphans), 0, 0, 0)
    # A shell starts background jobs with the first ignored, and this interpreter has ignored the others.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execvp(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])

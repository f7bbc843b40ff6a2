"""This process's limit on open files, of which a job takes one for each peer."""

import os
import resource

from ..errors import Error

_SPARE = 256  # for the program's own


def reserve(count: int, purpose: str) -> None:
    """Raise the soft limit if `count` more files would come near it. Raises an Error if the hard one leaves no room."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except OSError:  # not even one is left for that
        in_use = soft
    if in_use + count > hard:
        raise Error(
            f"{purpose}: too many open files. This process has {in_use} and needs {count} more, but its hard limit is "
            f"{hard}. Keep fewer communicators open, or raise `ulimit -Hn`."
        )
    if in_use + count + _SPARE > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * (in_use + count + _SPARE), hard), hard))

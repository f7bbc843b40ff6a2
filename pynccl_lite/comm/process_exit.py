"""The last moment of a process, after Python has finished and flushed its files."""

import ctypes

_arranged = False


def skip_c_exit_hooks(status: int | None = None) -> None:
    """At exit, leave before the hooks of C libraries run, and with `status` if there is one. The first call stands."""
    global _arranged
    if _arranged:
        return
    _arranged = True
    libc = ctypes.CDLL(None)
    # C runs its hooks latest first: these flush, and then call _exit. A hook of on_exit is given the process's
    # status, and one of __cxa_atexit its own argument.
    if status is None:
        libc.on_exit(libc["_exit"], None)
    else:
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)
    libc["__cxa_atexit"](libc.fflush, None, None)

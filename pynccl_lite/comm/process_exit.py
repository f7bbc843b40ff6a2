"""The last moment of a process, after Python has finished and flushed its files."""

import ctypes

_arranged = False


def leave_abruptly(status: int | None = None) -> None:
    """Skip the exit hooks of C libraries, and exit with `status` if there is one. The first request stands."""
    global _arranged
    if _arranged:
        return
    _arranged = True
    libc = ctypes.CDLL(None)
    # C runs its hooks latest first. One of on_exit is given the status, and one of __cxa_atexit its own argument.
    if status is None:
        libc.on_exit(libc._exit, None)
    else:
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)
    libc["__cxa_atexit"](libc.fflush, None, None)

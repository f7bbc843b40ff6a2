"""The processes that NVML says use a GPU. In a container its ids may be the host's, and mean something else here."""

import os
import pwd
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...cluster.deadline import Deadline
from ...errors import ArgumentError, Error

_EXIT_SECONDS = 5.0


class Process(NamedTuple):
    pid: int
    used: int | None  # bytes, where the driver says
    verified: bool  # the process of that id here has an NVIDIA device open
    user: str | None = None
    command: str | None = None
    started: str | None = None  # tells it from a later process with the same id

    def __str__(self) -> str:
        return f"process {self.pid} " + (f"of {self.user}: {self.command}" if self.verified else "(not verified)")


def identify(pid: int, used: int | None) -> Process:
    with suppress(OSError):
        if (started := _started(pid)) and _has_a_gpu_open(pid):
            command = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
            return Process(pid, used, True, _user(os.stat(f"/proc/{pid}").st_uid), command.strip()[:120], started)
    return Process(pid, used, False)


def _has_a_gpu_open(pid: int) -> bool:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith("/dev/nvidia"):
                return True
    return False


def _started(pid: int) -> str | None:
    """None once it has ended."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, threads, started = fields[0], int(fields[17]), fields[19]
        return None if state == b"Z" and threads <= 1 else started.decode()  # the last thread frees the GPU
    return None


def _user(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def terminate(pid: int, listed: Iterable[Process], confirm: Callable[[Process], bool]) -> bool:
    """Send SIGTERM, if the user confirms it, and tell whether they did."""
    if (process := next((each for each in listed if each.pid == pid), None)) is None:
        raise ArgumentError(f"--terminate: process {pid} is not listed as using a GPU")
    if not process.verified:
        raise ArgumentError(
            f"--terminate: process {pid} is not verified: it is another user's, or in another container"
        )
    if process.user != (own := _user(os.getuid())):
        raise ArgumentError(f"--terminate: process {pid} belongs to {process.user}, expected one of {own}")
    if not confirm(process):
        return False
    with suppress(ProcessLookupError):
        if _started(pid) == process.started:  # it may have ended while the user thought
            os.kill(pid, signal.SIGTERM)
    deadline = Deadline(_EXIT_SECONDS)
    while _started(pid) == process.started:
        if deadline.passed:
            raise Error(f"process {pid} is still running {deadline} after SIGTERM")
        time.sleep(0.05)
    return True

"""The processes that NVML says use a GPU. In a container its ids may be the host's, and mean something else here."""

import os
import pwd
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ...cluster.deadline import Deadline
from ...errors import ArgumentError, Error

_EXIT_SECONDS = 5.0
_LONGEST_COMMAND = 120


class GpuProcess(NamedTuple):
    """A process that uses a GPU. Only a verified one has a user, a command and a start time."""

    pid: int
    used: int | None  # Bytes of GPU memory, if the driver says.
    verified: bool  # Whether the process that has this id here really has an NVIDIA device open.
    user: str | None = None
    command: str | None = None
    started: str | None = None  # Tells it from a later process with the same id.

    def __str__(self) -> str:
        if self.verified:
            return f"process {self.pid} of {self.user}: {self.command}"
        return f"process {self.pid} (not verified)"


def identify(pid: int, used: int | None) -> GpuProcess:
    """Look up a process that NVML lists.

    Args:
        pid: Its id, as NVML gives it.
        used: The bytes of GPU memory that it holds, if known.

    Returns:
        The process. It is not verified if it cannot be inspected, or has no NVIDIA device open.
    """
    with suppress(OSError, psutil.Error):
        started = _start_time(pid)
        if started and _has_a_gpu_open(pid):
            process = psutil.Process(pid)
            command = os.fsencode(" ".join(process.cmdline())).decode(errors="replace").strip()
            user = _user_name(process.uids().effective)
            return GpuProcess(pid, used, True, user, command[:_LONGEST_COMMAND], started)
    return GpuProcess(pid, used, False)


def _has_a_gpu_open(pid: int) -> bool:
    # psutil's open_files() leaves out devices.
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith("/dev/nvidia"):
                return True
    return False


def _start_time(pid: int) -> str | None:
    """When a process started, or None if it has ended. It is in ticks since boot, which setting the clock leaves."""
    try:
        process = psutil.Process(pid)
        # A process counts as a zombie once its main thread has ended, but it holds the GPU until its last one has.
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            return None
        return str(round((process.create_time() - psutil.boot_time()) * os.sysconf("SC_CLK_TCK")))
    except psutil.Error:
        return None


def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def terminate(pid: int, listed: Iterable[GpuProcess], confirm: Callable[[GpuProcess], bool]) -> bool:
    """Send SIGTERM to one of this user's processes on a GPU, and wait for it to end.

    Args:
        pid: The process to end.
        listed: The processes that use a GPU. No other is ever signalled.
        confirm: Asks the user whether to go ahead.

    Returns:
        True once the process has ended, or False if the user declined.

    Raises:
        ArgumentError: If the process is not listed, not verified, or another user's.
        Error: If it does not end.
    """
    process = next((each for each in listed if each.pid == pid), None)
    if process is None:
        raise ArgumentError(f"--terminate: process {pid} is not listed as using a GPU")
    if not process.verified:
        raise ArgumentError(
            f"--terminate: process {pid} is not verified: it is another user's, or in another container"
        )
    this_user = _user_name(os.getuid())
    if process.user != this_user:
        raise ArgumentError(f"--terminate: process {pid} belongs to {process.user}, expected one of {this_user}")
    if not confirm(process):
        return False
    # While the user was thinking, the process may have ended and another one taken its id.
    with suppress(ProcessLookupError):
        if _start_time(pid) == process.started:
            os.kill(pid, signal.SIGTERM)
    deadline = Deadline(_EXIT_SECONDS)
    while _start_time(pid) == process.started:
        if deadline.passed:
            raise Error(f"process {pid} is still running {deadline} after SIGTERM")
        time.sleep(0.05)
    return True

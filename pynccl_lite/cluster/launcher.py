"""Starting a program once for each rank, on this machine.

The ranks are children of a keeper (`keeper.py`), so that something is left to end them if this process is killed.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from ..errors import Error
from . import environment, wire
from .address import LOOPBACK
from .job import OUR_LAUNCHER, Job, detect
from .keeper import SIGNALS
from .placement import Placement


class Outcome(NamedTuple):
    status: int  # for this process to exit with
    failed_rank: int | None
    statuses: list[int | None]  # by rank; negative for a signal
    timed_out: bool = False


@contextmanager
def reserved_port() -> Iterator[int]:
    """Bound but not listening: Linux gives it to no one else, yet rank 0 can listen on it, as often as it likes."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def jobs_of(place: Placement, port: int) -> list[Job]:
    """Of the ranks to start here: all, or under another launcher just this one."""
    if place.launched:
        return [detect()]
    return [Job(rank, rank, place.ranks, LOOPBACK, port, "pynccl-lite", place.ranks) for rank in range(place.ranks)]


def variables_of(place: Placement, job: Job) -> dict[str, str]:
    """Those by which a plain `init()` joins the job, on the device that was asked for."""
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", OUR_LAUNCHER, "LOCAL_WORLD_SIZE"
    variables = {} if place.launched else dict(zip(names, map(str, job), strict=True))
    if place.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif place.share_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        variables |= environment.sharing_a_gpu(job.rank)
    return variables


def run(
    command: Sequence[str], variables: dict[int, dict[str, str]], *, grace: float, timeout: float | None = None,
    output: IO[bytes] | None = None,
) -> Outcome:  # fmt: skip
    """Run the command with each rank's variables, and pass on this process's signals. For the main thread."""
    shared = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ}
    if OUR_LAUNCHER in variables.get(0, ()):  # a job of our own
        shared.setdefault(wire.TOKEN_VARIABLE, os.urandom(32).hex())
        shared.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    ours, theirs = socket.socketpair()
    keeper_command = [sys.executable, "-m", f"{__package__}.keeper", str(theirs.fileno())]
    before: dict[int, Any] = {}
    # The keeper inherits the mask, so it loses no signal that comes while it starts.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        with theirs:
            keeper = subprocess.Popen(
                keeper_command,
                env=shared,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                before[number] = signal.signal(number, lambda number, _: keeper.send_signal(number))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        with ours, ours.makefile("rw") as line:
            orders = {"command": command, "variables": variables, "grace": grace, "timeout": timeout}
            print(json.dumps(orders), file=line, flush=True)
            answer = line.readline()
    except ConnectionError:
        answer = ""
    finally:
        keeper.wait()
        for known, handler in before.items():
            signal.signal(known, handler)
    if not answer:
        raise Error(f"the process that keeps the ranks ended with status {keeper.returncode}, and they with it")
    return Outcome(**json.loads(answer))

"""Starting a program once for each rank, on this machine.

The ranks are children of a keeper (`keeper.py`), so that something is left to end them if this process is killed.
"""

import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from ...errors import Error
from .. import environment
from ..address import LOOPBACK
from ..job import OUR_PORT, Job, detect
from ..rendezvous import framing
from . import process_tree
from .placement import Placement
from .process_tree import SIGNALS


class Outcome(NamedTuple):
    status: int  # for this process to exit with
    failed_rank: int | None
    statuses: list[int | None]  # by rank; negative for a signal
    timed_out: bool = False


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Bound but not listening: Linux gives it to no one else, yet rank 0 can listen on it, as often as it likes."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


@contextmanager
def planned(place: Placement) -> Iterator[dict[Job, dict[str, str]]]:
    """The ranks to start here, each with the variables by which a plain `init()` joins the job on the right device.

    Under another launcher that is just this rank.
    """
    if place.launched:
        job = detect()
        yield {job: device_variables(place, job.rank)}
        return
    # Two, so that a script can use torch.distributed as well.
    with _reserved_port() as ours, _reserved_port() as torchs:
        size = str(place.ranks)
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(torchs)}
        yield {
            Job(rank, rank, place.ranks, LOOPBACK, ours, "pynccl-lite", place.ranks): (
                {"RANK": str(rank), "LOCAL_RANK": str(rank), **shared, OUR_PORT: str(ours)}
                | device_variables(place, rank)
            )
            for rank in range(place.ranks)
        }


def device_variables(place: Placement, rank: int) -> dict[str, str]:
    if place.device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return {"CUDA_VISIBLE_DEVICES": first, **environment.sharing_a_gpu(rank)} if place.share_gpu else {}


def run(
    command: Sequence[str], variables: dict[int, dict[str, str]], *, grace: float, timeout: float | None = None,
    output: IO[bytes] | None = None,
) -> Outcome:  # fmt: skip
    """Run the command with each rank's variables, and pass on this process's signals.

    It is for the main thread of a process that has no other children.
    """
    shared = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ}
    if OUR_PORT in variables.get(0, ()):  # a job of our own
        shared.setdefault(framing.TOKEN_VARIABLE, os.urandom(32).hex())
        shared = {name: value for name, value in shared.items() if not name.startswith("TORCHELASTIC_")}
    ours, theirs = socket.socketpair()
    keeper_command = process_tree.python_running(f"from {__package__}.supervisor import main; main()", theirs.fileno())
    before: dict[int, Any] = {}
    process_tree.adopt_orphans()  # in case it is the keeper that gets killed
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
        process_tree.adopt_orphans(False)
    outcome = json.loads(answer) if answer else {"error": f"their keeper ended with status {keeper.returncode}"}
    if "error" in outcome:
        process_tree.signal_descendants(signal.SIGKILL)
        raise Error(f"the ranks could not be run to their end: {outcome['error']}")
    return Outcome(**outcome)

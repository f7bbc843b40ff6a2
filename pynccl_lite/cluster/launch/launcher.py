"""Starting a program once for each rank, on this machine.

The ranks are children of a supervisor process, so that something is left to end them if this process is killed.
"""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import IO, Any, NamedTuple

from ...errors import Error
from .. import respawn
from ..address import LOOPBACK
from ..job import PORT_VARIABLE, Job, detect
from ..rendezvous import framing
from ..sharing import shared_gpu_variables
from . import process_tree
from .placement import Placement


class LaunchResult(NamedTuple):
    """How a launched job ended.

    Attributes:
        status: What the launcher should exit with.
        failed_rank: The rank that caused a failure, or None.
        statuses: The exit status of each rank's last process, negative for a signal, or None if it could not be killed.
        timed_out: Whether the job was ended because its timeout had passed.
    """

    status: int
    failed_rank: int | None
    statuses: list[int | None]
    timed_out: bool = False


@contextmanager
def plan_ranks(place: Placement) -> Iterator[dict[Job, dict[str, str]]]:
    """Choose the ranks to start here, and reserve the job's ports for as long as the block lasts.

    Args:
        place: How many ranks, and on which devices.

    Yields:
        For each rank, its `Job`, and the variables by which a plain `init()` joins that on the right device. Under
        another launcher there is just this process's rank.
    """
    if place.launched:
        job = detect()
        yield {job: device_variables(place, job.rank)}
        return
    # Two ports, so that a script can use torch.distributed as well.
    with _reserved_port() as our_port, _reserved_port() as torch_port:
        ranks = {}
        for rank in range(place.ranks):
            job = Job(
                rank=rank,
                local_rank=rank,
                world_size=place.ranks,
                master_addr=LOOPBACK,
                master_port=our_port,
                launcher="pynccl-lite",
                local_world_size=place.ranks,
            )
            ranks[job] = {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(place.ranks),
                "LOCAL_WORLD_SIZE": str(place.ranks),
                "MASTER_ADDR": LOOPBACK,
                "MASTER_PORT": str(torch_port),
                PORT_VARIABLE: str(our_port),
                **device_variables(place, rank),
            }
        yield ranks


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Bind a port without listening. Linux then gives it to no one else, yet rank 0 can listen on it many times."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def device_variables(place: Placement, rank: int) -> dict[str, str]:
    """Choose the variables that put a rank on its device.

    Args:
        place: The job's devices.
        rank: The rank.

    Returns:
        Variables that hide all GPUs, or all but the shared one. Ranks with a GPU each need none.
    """
    if place.device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    if not place.share_gpu:
        return {}
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return {"CUDA_VISIBLE_DEVICES": first_gpu, **shared_gpu_variables(place.share_gpu, rank)}


def run(
    command: Sequence[str],
    variables: dict[int, dict[str, str]],
    *,
    grace: float,
    timeout: float | None = None,
    output: IO[bytes] | None = None,
    respawns: int = 0,
) -> LaunchResult:
    """Run a command once for each rank, and forward this process's signals to them until all have ended.

    Call it from the main thread of a process that has no other children.

    Args:
        command: What each rank runs.
        variables: Each rank's own environment variables, by rank.
        grace: The seconds that ranks get to save after SIGUSR2 or SIGTERM.
        timeout: The seconds after which the job is ended, or None.
        output: A file for the ranks' stdout and stderr. By default they go to this process's.
        respawns: How many times each rank is started again if it dies.

    Returns:
        How the job ended.

    Raises:
        Error: The ranks could not be started, or the supervisor died. What was running has been killed.
    """
    launcher_end, supervisor_end = socket.socketpair()
    previous_handlers: dict[int, Any] = {}
    process_tree.adopt_orphans()  # in case it is the supervisor that gets killed
    # The supervisor inherits the mask, so it loses no signal that comes while it starts.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, process_tree.SIGNALS)
    try:
        with supervisor_end:
            supervisor = _start_supervisor(supervisor_end, _shared_environment(variables), output)
        for number in process_tree.SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:  # under nohup
                continue
            previous_handlers[number] = signal.signal(number, lambda number, _: supervisor.send_signal(number))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    try:
        with (
            launcher_end,
            launcher_end.makefile("rw") as channel,
            tempfile.TemporaryDirectory(prefix="pynccl_lite-respawn-", ignore_cleanup_errors=True)
            if respawns
            else nullcontext() as folder,
        ):
            request = {"command": command, "variables": variables, "grace": grace, "timeout": timeout}
            print(json.dumps(request | {"respawns": respawns, "folder": folder}), file=channel, flush=True)
            answer = channel.readline()
    except ConnectionError:
        answer = ""
    finally:
        supervisor.wait()
        for handled, handler in previous_handlers.items():
            signal.signal(handled, handler)
        process_tree.adopt_orphans(False)

    result = json.loads(answer) if answer else {"error": f"their supervisor ended with status {supervisor.returncode}"}
    if "error" in result:
        process_tree.signal_descendants(signal.SIGKILL)
        raise Error(f"the ranks could not be run to their end: {result['error']}")
    return LaunchResult(**result)


def _shared_environment(variables: dict[int, dict[str, str]]) -> dict[str, str]:
    """The environment of the supervisor, which all ranks inherit."""
    shared = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **os.environ}
    for name in respawn.VARIABLES:  # those of a launch around this one
        shared.pop(name, None)
    is_our_job = PORT_VARIABLE in variables.get(0, {})
    if not is_our_job:
        return shared
    shared.setdefault(framing.TOKEN_VARIABLE, os.urandom(32).hex())
    # With torchrun's variables, the ranks would look for its agent.
    return {name: value for name, value in shared.items() if not name.startswith("TORCHELASTIC_")}


def _start_supervisor(
    channel: socket.socket, variables: dict[str, str], output: IO[bytes] | None
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        process_tree.python_command(f"from {__package__}.supervisor import main; main()", channel.fileno()),
        env=variables,
        stdout=output,
        stderr=output,
        pass_fds=[channel.fileno()],
        start_new_session=True,
    )

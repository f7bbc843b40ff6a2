"""Run a test's function in fresh rank processes, since an engine and its plugin are set up once in a process."""

import ast
import faulthandler
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

from pynccl_lite.cluster.sharing import shared_gpu_variables

from ..programs import ROOT, free_port

GRACE_SECONDS = 20  # for the others, once a rank that was meant to live has failed


class Ended(NamedTuple):
    """How a rank ended."""

    status: int | None  # negative for a signal, and None if it was still running and the runner killed it
    output: str  # stdout and stderr together
    time: float  # by time.monotonic(), which all processes share

    def time_of(self, event):
        """When the rank called `mark(event)`."""
        found = re.search(rf"\[{re.escape(event)} at ([\d.]+)\]", self.output)
        assert found, f"the rank never reached {event!r}, and ended with {self.status}:\n{self.output}"
        return float(found[1])


def mark(event):
    """In a rank: note the time, for `Ended.time_of`."""
    print(f"[{event} at {time.monotonic():.3f}]", flush=True)


def our_lines(output):
    return re.findall(r"pynccl_lite: .*", output)


def run_ranks(function, device, *args, size=2, env=None, rank_env=None, lost=(), seconds=200):
    """Run `function(rank, size, port, device, *args)` on each rank, and return each one's `Ended`.

    `function` is at the top level of a module, and `args` are literals. On "cuda" all ranks share the first GPU.
    `env` is for all ranks, and `rank_env` maps a rank to more of its own. A value of None unsets a variable.
    Nobody waits for the ranks in `lost`, which are killed once the others have ended. So is any rank after `seconds`.
    """
    port, target = free_port(), f"{function.__module__}:{function.__name__}"
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("a+", errors="replace")) for _ in range(size)]
        processes = []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-u", "-m", __name__, target, repr((rank, size, port, device, *args))]
            variables = _environment((env or {}) | (rank_env or {}).get(rank, {}))
            process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        times = _wait(processes, set(range(size)) - set(lost), seconds)
        ended = []
        for rank, (process, log) in enumerate(zip(processes, logs, strict=True)):
            log.seek(0)
            ended.append(Ended(process.returncode, log.read(), times.get(rank, time.monotonic())))
            print(f"--- rank {rank} ended with {process.returncode}\n{ended[-1].output}")  # pytest shows it on failure
        return ended


def run_to_the_end(function, device, *args, **options):
    """As `run_ranks`, where every rank must succeed. Returns their outputs."""
    ended = run_ranks(function, device, *args, **options)
    assert [rank.status for rank in ended] == [0] * len(ended)
    return [rank.output for rank in ended]


def _environment(variables):
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    merged = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": 1, "PYNCCL_LITE_PLUGIN": None, **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def _wait(processes, awaited, seconds):
    """Return the time at which each rank ended, if it did. Any that is overdue prints its stacks."""
    deadline, times = time.monotonic() + seconds, {}
    while awaited - times.keys() and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank, process in enumerate(processes):
            if rank not in times and process.poll() is not None:
                times[rank] = time.monotonic()
                if process.returncode and rank in awaited:
                    deadline = min(deadline, times[rank] + GRACE_SECONDS)
    for rank in awaited - times.keys():
        os.kill(processes[rank].pid, signal.SIGUSR2)
        time.sleep(0.5)
    return times


def _be_rank(target, arguments):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    function = pkgutil.resolve_name(target)  # first, since with torch imported the libnccl is torch's
    rank, _, _, device, *_ = arguments
    if device == "cuda":
        os.environ.update(shared_gpu_variables(True, rank))
    function(*arguments)


if __name__ == "__main__":
    _be_rank(sys.argv[1], ast.literal_eval(sys.argv[2]))

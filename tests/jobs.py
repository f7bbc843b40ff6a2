"""Ranks for tests of failure: `spawn` would end them all as soon as one dies."""

import functools
import importlib
import multiprocessing
import os
import subprocess
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.comm import bootstrap
from pynccl_lite.nccl import Library

from .programs import free_port

ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
JOB_SECONDS = 60


def short_timeout(device):
    """For a call that is meant to time out. A healthy one fits in it while other ranks take turns on the same GPU."""
    return 1 if device == "cpu" else 4


@contextmanager
def patient_start():
    """A block in which ranks have JOB_SECONDS to meet and connect, however short their communicator's timeout."""
    first, later = bootstrap.from_rendezvous, bootstrap.from_view
    with mock.patch.multiple(
        bootstrap,
        from_rendezvous=lambda *arguments: first(*arguments[:-1], JOB_SECONDS),
        from_view=lambda *arguments: later(*arguments[:4], JOB_SECONDS, *arguments[5:]),
    ):
        yield


def patient(comm):
    """A block in which calls have JOB_SECONDS: for first connections and captures, which are not under test."""
    faults = comm._core.faults
    return mock.patch.object(faults, "options", faults.options._replace(timeout=JOB_SECONDS))


class Rank:
    def __init__(self, number, size, device, gate):
        self.number, self.size, self.device, self.gate = number, size, device, gate

    @property
    def xp(self):
        return importlib.import_module("numpy" if self.device == "cpu" else "cupy")

    def meet(self):
        """Wait for all ranks, without a communicator."""
        self.gate.wait(JOB_SECONDS)

    def join(self, **options):
        with patient_start():
            return pl.init(**self.where, **options)

    @functools.cached_property
    def where(self):
        return {"device": self.device, "share_gpu": self.device == "cuda" and cuda.device_count() < self.size}

    def wait_elsewhere(self):
        """A wait that is not ours, and has no deadline."""
        if self.device == "cuda":
            self.xp.cuda.Device().synchronize()


def _be_rank(function, rank, port, pipe, args):
    os.environ.update(RANK=str(rank.number), WORLD_SIZE=str(rank.size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    importlib.import_module("pynccl_lite.comm.backends.host.backend")
    if rank.device == "cuda":
        rank.xp.cuda.Device(0 if rank.where["share_gpu"] else rank.number).use()
        rank.xp.zeros(1)
    rank.meet()
    try:
        pipe.send((True, function(rank, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def run_job(function, size, device, *args, lost=(), status=0, seconds=JOB_SECONDS):
    """Run function(rank, *args) on each rank. All but the `lost` must end by themselves; return their results."""
    context, port = multiprocessing.get_context("spawn"), free_port()
    gate, pipes = context.Barrier(size), [context.Pipe() for _ in range(size)]
    processes = [
        context.Process(target=_be_rank, args=(function, Rank(number, size, device, gate), port, pipe[1], args))
        for number, pipe in enumerate(pipes)
    ]
    for process in processes:
        process.start()
    end, results, problems = time.monotonic() + seconds, {}, []
    try:
        for number in sorted(set(range(size)) - set(lost)):
            processes[number].join(max(0, end - time.monotonic()))
            passed, results[number] = pipes[number][0].recv() if pipes[number][0].poll() else (status != 0, None)
            if not passed or processes[number].exitcode != status:
                problems.append(f"rank {number} of {size} {args}: {processes[number].exitcode=}\n{results[number]}")
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert not problems, "\n".join(problems)
    return results


def fresh(comm, **options):
    """Another communicator of the same ranks, with options of its own, that a test may ruin."""
    address = comm.broadcast_json(f"127.0.0.1:{free_port()}")
    options = {"timeout": short_timeout(comm.device)} | options
    with patient_start():
        return pl.connect(address, comm.rank, comm.world_size, device=comm.device, **options)


@contextmanager
def ends_with(error, seconds, ranks=None, match=None, after=0):
    began = time.monotonic()
    with pytest.raises(error, match=match) as caught:
        yield
    took = time.monotonic() - began
    assert after <= took < seconds, f"{took:.2f} s: {caught.value}"
    assert ranks is None or caught.value.ranks == ranks, f"{caught.value.ranks}: {caught.value}"


def until(condition, seconds=10):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def suspend(seconds, *pids):
    """Stop these processes, or else this one, as a scheduler would. Returns once they run again."""
    names = " ".join(map(str, pids or [os.getpid()]))
    subprocess.run(["sh", "-c", f"kill -STOP {names}; sleep {seconds}; kill -CONT {names}"], check=True)


def let_the_watchdog_look(comm, times=2):
    """Return when it has looked at the GPU so often, from start to end."""
    watchdog = comm._core.backend.watchdog
    with mock.patch.object(watchdog, "_poll_async_error", wraps=watchdog._poll_async_error) as after_each_look:
        until(lambda: after_each_look.call_count > times)


def needs_nccl(version):
    """Marks a GPU test, and skips it under an older NCCL."""
    too_old = cuda.device_count() and Library().version_code < version
    return lambda test: pytest.mark.gpu(pytest.mark.skipif(too_old, reason=f"needs NCCL {version}")(test))


def meet_as_threads(size, **options):
    """With `fake`: the communicators of all ranks of a job, in this one process."""
    address = f"127.0.0.1:{free_port()}"

    def join(rank):
        return pl.connect(address, rank, size, device=rank % 2, **{"timeout": 20} | options)

    variables = {"FAKE_VERSION": "23207", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    with mock.patch.dict(os.environ, variables), patient_start(), ThreadPoolExecutor(size) as threads:
        return list(threads.map(join, range(size)))

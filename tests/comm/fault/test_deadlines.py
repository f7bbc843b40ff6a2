"""What starts a clock and what does not, and how a failure reaches the program."""

import contextlib
import ctypes
import json
import logging
import math
import os
import re
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite import timing

from ...fakes import modules
from ...jobs import ends_with, fresh, let_the_watchdog_look, patient, short_timeout, until
from ..backends.test_nccl import X, interface

pytestmark = pytest.mark.sizes(2)
DRAIN_SECONDS = 0.03  # that a stopped kernel spins before it looks at NCCL's abort flag
SPIN = """extern "C" __global__ void spin(long long nanoseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
}"""


def ones(comm, size=4):
    return __import__("numpy" if comm.device == "cpu" else "cupy").ones(size)


def once_in_a_call(comm, action):
    """A thread that acts when the communicator's first call has begun to wait for its peer."""
    recorder = comm._core.faults.recorder

    def run():
        until(lambda: recorder.entries or recorder.pending)
        time.sleep(0.1)  # from the record to the wait, which has no event
        action()

    return threading.Thread(target=run)


def test_ranks_that_all_idle_or_compute_for_long_have_not_failed(comm):
    x = ones(comm)
    with fresh(comm, timeout=1.5 if comm.engine == "nccl" else 0.5) as own:
        with patient(own):
            own.all_reduce(x)
        if comm.engine == "nccl":
            import cupy

            cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(2.5e9),))  # between two calls that are both enqueued
            own.all_reduce(x)
            own.synchronize()
        else:
            own.all_reduce(x)
        time.sleep(2 if comm.engine == "nccl" else 1)
        comm.barrier()
        assert own.all_reduce(x).tolist() == [8] * 4


def test_barrier_may_wait_longer_than_the_communicator(comm):
    with fresh(comm) as own:
        time.sleep((short_timeout(comm.device) + 0.7) * (comm.rank == 0))
        own.barrier(timeout=30)
        assert own.history()[-1]["operation"] == "barrier"


def test_failure_is_logged_saved_and_called_back_on_an_idle_rank_too(comm):
    heard = []
    own = fresh(comm, on_failure=heard.append)
    with mock.patch.object(logging.getLogger("pynccl_lite"), "error") as log:
        comm.barrier()
        if comm.rank == 0:
            with ends_with(pl.CollectiveTimeoutError, 5, [1], after=0.3):
                own.barrier(timeout=0.3)
            assert heard
        until(lambda: heard)
    own.close()
    assert [(type(error), error.ranks) for error in heard] == [(pl.CollectiveTimeoutError, [1])]
    assert own.failure is heard[0]
    ((text, *values),) = (call.args for call in log.call_args_list)
    line = text % tuple(values)
    assert "garbage" in line and str(heard[0]) in line
    saved = json.loads(Path(re.search(r"on record in (.*)", line)[1]).read_text())
    assert saved["failure"] == {"error": "CollectiveTimeoutError", "message": str(heard[0]), "ranks": [1]}
    assert [call["operation"] for call in saved["calls"]] == ["barrier"] * (1 - comm.rank)
    assert len(set(comm.all_gather_json(saved["communicator"]))) == 1


@pytest.mark.parametrize("wait", ["barrier", "first recv", "checked call"])
def test_ctrl_c_ends_a_wait_and_the_peers_hear_of_it(comm, wait):
    own, x = fresh(comm, timeout=math.inf, check=wait == "checked call"), ones(comm)
    comm.barrier()
    if comm.rank == 1:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        once_in_a_call(own, lambda: os.kill(os.getpid(), signal.SIGINT)).start()
        with ends_with(KeyboardInterrupt, 2):
            own.barrier() if wait == "barrier" else own.recv(x, 0) if wait == "first recv" else own.all_reduce(x)
        signal.signal(signal.SIGINT, before)
        pytest.raises(pl.Error, own.barrier).match("has failed: KeyboardInterrupt")
    else:
        until(lambda: own.failure)
        with ends_with(pl.PeerLostError, 2, [1], "rank 1 (failed:|gave up after) KeyboardInterrupt"):
            own.barrier()
    own.close()


def test_abort_from_another_thread_ends_a_wait_and_fails_the_peers(comm):
    own, x = fresh(comm, timeout=math.inf), ones(comm)
    comm.barrier()
    if comm.rank == 1:
        (timer := once_in_a_call(own, own.abort)).start()
        with ends_with(pl.ClosedError, 3):
            own.recv(x, 0)
        timer.join()
    else:
        until(lambda: own.failure)
        pytest.raises(pl.PeerLostError, own.send, x, 1).match("rank 1 aborted its communicator")
    own.close()


@pytest.mark.sizes(3)
def test_rank_at_the_end_of_a_chain_of_waits_is_the_one_named(comm):
    own, x = fresh(comm), ones(comm)
    if comm.rank < 2:
        with ends_with(pl.CollectiveTimeoutError, 8, [2], "rank 2 never arrived at rank 1's recv 0, recv of 4 float64"):
            own.recv(x, comm.rank + 1)
            own.synchronize()
    comm.barrier()
    own.close()


@pytest.mark.sizes(3)
@pytest.mark.parametrize("check", [False, True])
def test_rank_that_has_closed_is_named_and_one_that_is_only_behind_is_not(comm, check):
    own = fresh(comm, timeout=math.inf, check=check)
    if comm.rank == 1:
        own.close()
    if comm.rank == 0:
        with ends_with(pl.PeerLostError, 5, [1]):
            own.all_reduce(ones(comm))
            own.synchronize()
    comm.barrier()
    own.close()


@pytest.mark.host
@pytest.mark.sizes(3)
def test_goodbyes_reach_a_rank_0_that_is_not_reading(comm):
    with fresh(comm, timeout=30) as own:
        for size in range(2000):  # a long record
            own.broadcast(np.ones(size, "int8"))
        own.barrier()
        if comm.rank == 0:
            ctypes.PyDLL(None).sleep(2)  # with the GIL held
            time.sleep(2 * timing.DEATH_GRACE)  # in which a lost goodbye would be taken for a death
            own.synchronize()


def test_unwatched_communicator_has_no_record_and_keeps_its_own_deadlines(comm):
    own = fresh(comm, watch=False)
    with patient(own):
        assert own.all_reduce(ones(comm)).tolist() == [2] * 4
    assert own.history() == []
    pytest.raises(pl.ArgumentError, own.save_history).match("watch=False")
    pytest.raises(pl.ArgumentError, own.recover).match("watch=False")
    if comm.rank == 0:
        pytest.raises(pl.CollectiveTimeoutError, own.barrier, timeout=0.2)
    comm.barrier()
    own.abort()


@pytest.mark.gpu
@pytest.mark.parametrize("wait", ["item", "synchronize", "full queue", "empty_cache", "new kernel"])
@pytest.mark.slow
def test_watchdog_frees_a_program_that_waits_in_torch(comm, wait):
    import torch

    own, x, large = fresh(comm, timeout=1.5), torch.ones(4, device=comm.device), torch.empty(1 << 26, device="cuda")
    call = own.prepare("all_reduce", x.add_(0))
    with patient(own):
        call()
        own.synchronize()
    for _ in range(100 if wait == "item" else 0):  # enough to share a span
        call()
    comm.barrier()
    if comm.rank == 0:
        with ends_with(pl.CollectiveTimeoutError, 1.5 + 5, [1], after=1.5):
            call()
            del large
            {
                "item": x[0].item,
                "synchronize": torch.cuda.synchronize,
                "full queue": lambda: [x.add_(1) for _ in range(5000)],
                "empty_cache": torch.cuda.empty_cache,
                "new kernel": lambda: (torch.special.i1e(x), x.cummax(0), x.tolist()),
            }[wait]()
            own.close()  # the last chance to say that x is garbage
    else:
        until(lambda: own.failure)
    own.close()


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.slow
def test_backlog_of_stuck_calls_drains(comm):
    import cupy

    own, x = fresh(comm, timeout=1.5), ones(comm)
    with patient(own):
        own.all_reduce(x)
        comm.barrier()
    if comm.rank == 0:
        with ends_with(pl.CollectiveTimeoutError, 1.5 + 5 + 100 * DRAIN_SECONDS, [1]):
            for _ in range(100):
                own.all_reduce(x)
            cupy.cuda.Device().synchronize()
            own.synchronize()
    else:
        until(lambda: own.failure)
    own.close()


@pytest.mark.gpu
def test_bare_id_has_deadlines_but_no_names(comm):
    uid, x = bytes.fromhex(comm.broadcast_json(pl.unique_id().hex() if comm.rank == 0 else None)), ones(comm)
    own = pl.Communicator(uid, comm.rank, 2, timeout=60)
    own._core.backend.set_timeout(2)
    if comm.rank == 0:
        with ends_with(pl.CollectiveTimeoutError, 2 + 5, [], "all_reduce of 4 float64", after=2):
            own.all_reduce(x)
            x.tolist()
            own.all_reduce(x)
        with ends_with(pl.CollectiveTimeoutError, 1 + 5, [], "init: not all ranks arrived"):
            pl.Communicator(pl.unique_id(), 0, 2, timeout=1)
        until(lambda: not any(thread.name == "pynccl_lite call" for thread in threading.enumerate()))
    comm.barrier()
    own.abort()


@pytest.mark.gpu
@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("how", ["ours", "torch", "cupy"])
def test_watchdog_leaves_a_long_capture_alone(comm, how):
    import cupy
    import torch

    with fresh(comm, timeout=math.inf) as own:
        x, stream = torch.zeros(1, device=comm.device), cupy.cuda.Stream.from_external(own.stream)
        own.stream.wait_stream(torch.cuda.current_stream())

        def work(calls):
            for _ in range(calls):
                own.all_reduce(x, op="max", stream=own.stream)

        def slowly():
            x.add_(1)
            work(2)
            let_the_watchdog_look(own, 3)
            work(2)

        with torch.cuda.stream(own.stream):
            x.add_(0)
            work(20)  # the captured calls now join a span of these
            if how == "ours":
                with pl.capture(own) as graph:
                    slowly()
                replay = graph.replay
            elif how == "torch":
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                slowly()
                graph.capture_end()
                replay = graph.replay
            else:
                stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
                slowly()
                graph = stream.end_capture()
                replay = lambda: graph.launch(stream)  # noqa: E731
            replay()
            assert x.item() == 1
        let_the_watchdog_look(own)
        own.barrier()
        graph = replay = None


@pytest.mark.gpu
@pytest.mark.sizes(1, 2)
def test_nvtx_range_goes_round_each_call(comm):
    import torch

    with fresh(comm, nvtx=True) as own:
        assert nvtx_ranges_of_two_calls(own, torch.ones(1, device=comm.device)) == EXPECTED_RANGES


def test_nvtx_needs_neither_torch_nor_cupy(fake):
    with modules(torch=None, cupy=None):
        assert nvtx_ranges_of_two_calls(fake.comm(nvtx=True), interface(X, (4,))) == EXPECTED_RANGES


def test_missing_nvtx_shows_before_any_other_rank_is_involved(fake):
    with modules(nvtx=None):
        pytest.raises(ImportError, fake.comm, nvtx=True).match("nvtx")
    assert fake.calls() == []


EXPECTED_RANGES = ["pynccl_lite.all_reduce", "end", "pynccl_lite.broadcast", "end"]


def nvtx_ranges_of_two_calls(comm, x):
    import nvtx

    seen, annotate = [], nvtx.annotate

    @contextlib.contextmanager
    def noted(name):
        seen.append(name)
        with annotate(name):
            yield
        seen.append("end")

    with mock.patch.object(nvtx, "annotate", noted):
        comm.all_reduce(x)
        comm.prepare("broadcast", x)()
    return seen

"""Time in which a process is suspended counts against no timeout."""

import functools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pynccl_lite as pl
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.comm import internal
from pynccl_lite.comm.backends.host.sockets import connect_peers, private_listener
from pynccl_lite.training.data.prefetch import prefetch

from ...fakes import Array
from ...jobs import ON_EACH_DEVICE, patient, run_job, short_timeout, suspend, until
from ..backends.test_nccl import X
from .test_replays import graph_of_sums

CATCHING_UP = 0.6  # long enough for the watchdog's strikes


def suspended_while_one_waits(rank):
    timeout = short_timeout(rank.device) + 1
    with rank.join(timeout=timeout) as comm:
        x = rank.xp.ones(4)
        with patient(comm):
            pids = comm.all_gather_json(os.getpid())
            comm.all_reduce(x)
            comm.barrier()
        for call in (lambda: comm.all_reduce(x), comm.barrier):
            if rank.number == 1:
                time.sleep(0.3)
                suspend(timeout + 0.5, *pids)
                time.sleep(CATCHING_UP)
            call()
            comm.synchronize()
        return x.tolist()


@ON_EACH_DEVICE
def test_job_that_is_suspended_for_longer_than_its_timeout_goes_on(device):
    assert run_job(suspended_while_one_waits, 2, device) == {0: [4] * 4, 1: [4] * 4}


@pytest.mark.parametrize("wait", ["call", "replay", "exchange"])
def test_watchdog_counts_only_the_time_in_which_the_process_ran(fake, wait):
    comm = fake.comm(timeout=1.5)
    if wait == "exchange":
        watching = internal.exchange_watch(comm).watch("broadcast", 1.5)
        watching.__enter__()
    elif wait == "replay":
        graph_of_sums(fake, comm, 4, 5).replay(stops_at_marker=2)
    else:
        fake.set(FAKE_STUCK_AFTER=fake.records() + 1)  # the span's start is reached
        comm.all_reduce(Array(X, (4,)))
    time.sleep(0.2)
    suspend(2)
    time.sleep(CATCHING_UP)
    assert comm.failure is None
    until(lambda: comm.failure, 2)
    assert isinstance(comm.failure, pl.CollectiveTimeoutError)


def test_host_engine_goes_on_connecting_after_a_suspension(fake):
    fake.comm()  # holds the clock
    with private_listener(2) as listener, socket.socket(socket.AF_UNIX) as peer, ThreadPoolExecutor(1) as thread:
        peer.connect(listener.getsockname())
        connecting = thread.submit(connect_peers, listener, ["", ""], 0, Deadline(1))
        time.sleep(0.1)
        suspend(1.2)
        time.sleep(0.1)
        peer.sendall((1).to_bytes(4, "big"))
        connecting.result()[1].connection.close()


def read_across_a_suspension(trainer):
    time.sleep(0.1)
    suspend(1.2, trainer, os.getpid())
    time.sleep(0.1)
    yield "batch"
    time.sleep(60)


@pytest.mark.host
@pytest.mark.sizes(1)
def test_wait_for_training_data_goes_on_after_a_suspension(comm):
    with prefetch(functools.partial(read_across_a_suspension, os.getpid()), 1, "fork", 1) as items:
        assert next(items) == "batch"

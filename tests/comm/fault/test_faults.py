"""Every kind of fault ends on every other rank, in time, with the guilty rank named."""

import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pynccl_lite as pl

from ...jobs import ON_EACH_DEVICE, ends_with, patient, run_job, short_timeout, until

DIFFERENT = (pl.MismatchError, pl.CollectiveTimeoutError)  # NCCL may see nothing wrong, and hang
FAULTS = {
    "killed": (pl.PeerLostError, "rank {0} has died"),
    "killed rank 0": (pl.PeerLostError, "rank 0 has died"),
    "stopped": (pl.CollectiveTimeoutError, "rank {0} did not answer: .* stopped"),
    "stopped rank 0": (pl.CollectiveTimeoutError, "rank 0 did not answer: .* stopped"),
    "absent": (pl.CollectiveTimeoutError, "rank {0} of . did not arrive"),
    "late": (pl.CollectiveTimeoutError, r"rank {0} never arrived at collective \d+, {1}.*: alive but elsewhere"),
    "left early": (pl.PeerLostError, r"rank {0} never arrived at collective \d+, {1}.*: closed its communicator"),
    "other collective": (DIFFERENT, r"(?s)first differ at collective \d+:.*rank {0}: (broadcast|replay)"),
    "other size": (DIFFERENT, r"(?s)first differ at collective \d+:.*rank {0}: (all_reduce of 1000000 |replay)"),
}


def let_the_majority_call_first(rank, comm, culprit):
    """A mismatch that is seen before the third rank has made its call is a tie, in which each side names the other."""
    made = len(comm.history())

    def meet_once_it_has_called():
        until(lambda: len(comm.history()) > made)
        rank.meet()

    if rank.number == culprit:
        rank.meet()
    else:
        threading.Thread(target=meet_once_it_has_called, daemon=True).start()


def suffer(rank, fault, culprit, replay):
    # A rank that has gone must be noticed with no deadline at all.
    timeout = math.inf if fault.startswith(("killed", "left")) else short_timeout(rank.device)
    error, message = FAULTS[fault]
    message = message.format(culprit, "replay" if replay else "all_reduce of 256 float32")
    expected = ends_with(error, 5 + (timeout if timeout < math.inf else 0), [culprit], message)
    if fault == "absent":
        if rank.number != culprit:
            with expected:
                pl.init(**rank.where, timeout=timeout)
        return
    comm, x, large = rank.join(timeout=timeout), rank.xp.ones(256, "float32"), rank.xp.ones(10**6, "float32")
    calls = {
        "usual": lambda: comm.all_reduce(x),
        "other collective": lambda: comm.broadcast(x),
        "other size": lambda: comm.all_reduce(large),
    }
    with patient(comm):
        for name, call in calls.items():
            call()
            if replay:
                with pl.capture(comm) as graph:
                    call()
                calls[name] = graph.replay
        comm.synchronize()
    rank.meet()
    if fault in calls:
        let_the_majority_call_first(rank, comm, culprit)
    if rank.number == culprit:
        if fault.startswith(("killed", "stopped")):
            os.kill(os.getpid(), signal.SIGKILL if fault.startswith("killed") else signal.SIGSTOP)
        if fault == "left early":
            return
        if fault == "late":
            until(lambda: comm.failure)
        expected = ends_with(error, timeout + 5, [0] if fault in calls and rank.size == 2 else [culprit])
    with expected:
        calls.get(fault if rank.number == culprit else "usual", calls["usual"])()
        rank.wait_elsewhere()
        comm.barrier()
    with ends_with(error, 1, match="all_gather: the communicator has failed"):
        comm.all_gather(x)
    assert isinstance(comm.failure, error)
    began = time.monotonic()
    comm.close()
    assert time.monotonic() - began < 5


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "fault", [each if each in ("killed", "late") else pytest.param(each, marks=pytest.mark.slow) for each in FAULTS]
)
def test_fault_ends_in_time_and_names_the_rank(device, fault):
    def job(size, replay):
        culprit = 0 if fault.endswith("rank 0") else size - 1
        lost = [culprit] if fault.startswith(("killed", "stopped")) else []
        return run_job(suffer, size, device, fault, culprit, replay, lost=lost)

    ways = (False, True) if device == "cuda" and fault != "absent" else (False,)
    with ThreadPoolExecutor(4) as threads:
        for future in [threads.submit(job, size, replay) for size in (2, 3) for replay in ways]:
            assert future.result()


def serve_for_ever(rank):
    comm, x = rank.join(timeout=math.inf), rank.xp.zeros(4)
    rank.meet()
    if rank.number == 2:
        if not os.fork():  # like a DataLoader's worker, it outlives the rank, with copies of its descriptors
            time.sleep(8)
            os._exit(0)
        time.sleep(1.5)
        os.kill(os.getpid(), signal.SIGKILL)
    with ends_with(pl.PeerLostError, 1.5 + 5, [2], after=1):
        comm.recv(x, 2)  # on a GPU this is a first connection, which blocks inside NCCL
        rank.wait_elsewhere()
        comm.synchronize()


@ON_EACH_DEVICE
def test_server_with_no_deadline_notices_a_dead_peer(device):
    assert run_job(serve_for_ever, 3, device, lost=[2]) == {0: None, 1: None}


def die_in_a_part(rank):
    with rank.join(timeout=math.inf) as world:
        part = world.split(0 if rank.number else None, key=-rank.number)
    if part is None:
        return
    x = part.all_reduce(rank.xp.ones(1))
    part.synchronize()
    if part.rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with ends_with(pl.PeerLostError, 1 + 5, [1]):
        part.all_reduce(x)
        part.synchronize()


@ON_EACH_DEVICE
def test_part_names_its_own_ranks_after_the_parent_and_rank_0_have_gone(device):
    assert len(run_job(die_in_a_part, 4, device, lost=[2])) == 3


def go_on_without_rank_0(rank):
    comm, x = rank.join(timeout=math.inf), rank.xp.full(1, rank.number)
    if rank.number == 0:
        return
    until(comm._core.faults.control._disconnected.is_set, 30)  # rank 0's process has ended
    comm.send(x, 2) if rank.number == 1 else comm.recv(x, 1)
    assert x.tolist() == [1]
    time.sleep(0.5)
    with ends_with(pl.PeerLostError, 5, [0], "rank 0 never arrived .* closed its communicator or exited"):
        comm.recv(x, 0)
        comm.synchronize()


@ON_EACH_DEVICE
def test_others_go_on_after_rank_0_has_exited_until_they_need_it(device):
    assert len(run_job(go_on_without_rank_0, 3, device)) == 3


def exit_on_failure(rank):
    comm, x = rank.join(on_failure="exit"), rank.xp.ones(1)
    comm.all_reduce(x)
    comm.synchronize()
    rank.meet()
    if rank.number == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank.number == 2:
        comm.all_reduce(x)
        rank.wait_elsewhere()
        os._exit(0)  # with garbage in x
    time.sleep(600)


@ON_EACH_DEVICE
def test_exit_policy_ends_busy_and_idle_ranks_alike(device, capfd):
    run_job(exit_on_failure, 3, device, lost=[1], status=1)
    assert capfd.readouterr().err.count("PeerLostError: rank 1 has died") == 2


def be_late(comm):
    time.sleep(600 * (comm.rank == 1))
    comm.barrier()


def test_spawn_names_the_late_rank_and_not_one_that_exited_over_it():
    with ends_with(pl.CollectiveTimeoutError, 30, [1]):
        pl.spawn(be_late, 3, device="cpu", timeout=2, on_failure="exit")

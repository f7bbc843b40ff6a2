"""The control plane with many ranks, or many communicators."""

import logging
import resource
import threading
import time

import numpy as np
import psutil
import pytest

import pynccl_lite as pl

from ...crew import Crew, all_do, results
from ...jobs import fresh, until
from ...programs import ROOT, python

SLACK = 2  # for a loaded machine. benchmarks/control_plane.py gives the figures.


@pytest.mark.parametrize(("fault", "seconds"), [("killed", 1), ("late", 1), ("different", 1), ("stopped", 2.5)])
def test_right_rank_of_1024_is_named_in_time_while_rank_0_runs_python(fault, seconds):
    table = python(ROOT / "benchmarks" / "control_plane.py", "--ranks=1024", "--rounds=1", "--faults", fault).stdout
    ranks, took, megabytes = map(float, table.splitlines()[-1].strip("|").split("|"))
    assert (ranks, took < seconds + SLACK, megabytes < 100) == (1024, True, True), table


def test_ranks_answer_only_after_a_long_queue_and_none_is_called_silent():
    """Each answer comes within REPORT_WAIT of the one before, and the last after more than the ranks' own wait."""
    with Crew() as crew:
        ranks = crew.job(6, timeout=0.5)
        for worker in ranks[1:5]:
            worker.stop()
        ranks[0].begin(sum_without_rank_5)
        for worker in ranks[1:5]:
            time.sleep(0.9)
            worker.begin(sum_without_rank_5).resume()
        errors = results(ranks[:5])
        assert all("did not answer" not in str(error) and 5 in error.ranks for error in errors), errors


def sum_without_rank_5(hand):
    hand.comm.all_reduce(np.ones(1))


def limit_files(hand, soft, hard=None):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def split_often(hand, count):
    """What each split has cost this rank in TCP sockets and in threads."""

    def use():
        return np.array([len(psutil.Process().net_connections("tcp")), threading.active_count()])

    before = use()
    parts = [hand.comm.split(0) for _ in range(count)]
    cost = (use() - before).tolist()
    assert [part.all_reduce(np.ones(1))[0] for part in parts] == [hand.comm.world_size] * count
    return cost


def test_splits_cost_no_control_socket_and_no_thread_and_raise_the_soft_limit():
    with Crew() as crew:
        ranks = crew.job(4)
        all_do(ranks, limit_files, 64)
        assert all_do(ranks, split_often, 60) == [[0, 0]] * 4


def test_hard_limit_on_open_files_is_named_on_all_ranks():
    with Crew() as crew:
        ranks = crew.job(3)
        ranks[0].do(limit_files, 64, 64)
        for error in all_do(ranks, split_often, 60):
            assert "split: too many open files" in str(error) and "its hard limit is 64" in str(error), repr(error)


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@pytest.mark.host
@pytest.mark.sizes(2)
def test_failure_under_a_mesh_is_announced_once_though_its_axes_of_one_rank_fail_too(comm):
    log, calls = Lines(), []
    own = fresh(comm, on_failure=calls.append)
    mesh = pl.Mesh(own)
    logging.getLogger("pynccl_lite").addHandler(log)
    try:
        comm.barrier()
        if comm.rank == 1:
            own.abort()
        else:
            until(lambda: calls)
            assert (len(log.lines), calls) == (1, [own.failure]) and "on rank 0 of 2" in log.lines[0]
            pytest.raises(pl.PeerLostError, mesh["tp"].barrier).match("its mesh has failed")
    finally:
        logging.getLogger("pynccl_lite").removeHandler(log)
        mesh.close()
        own.abort()

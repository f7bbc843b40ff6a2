"""Recovery after any ranks have died, before it or during it."""

import ctypes
import os
import signal
import time
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite.comm import bootstrap
from pynccl_lite.comm.fault.control_client import ControlClient
from pynccl_lite.comm.membership.member import Member

from ...crew import Crew, all_do, pids, results
from ...jobs import ON_EACH_DEVICE, until
from ...programs import free_port


@ON_EACH_DEVICE
def test_rank_0_dies_again_and_again_with_no_token(device):
    with Crew(device, token="") as crew:
        ranks = crew.job(4)
        for generation in (1, 2, 3):
            ranks.pop(0).kill()
            expected = generation, list(range(1, len(ranks) + 1)), pids(ranks)
            assert all_do(ranks, "recover") == [expected] * len(ranks)


@pytest.mark.parametrize("quorum", [False, True])
def test_one_survivor_of_five_needs_no_grace_and_no_majority(quorum):
    with Crew() as crew:
        ranks = crew.job(5)
        for rank in (0, 1, 2, 4):
            ranks[rank].kill()
        began = time.monotonic()
        assert ranks[3].do("recover", quorum=quorum) == (1, [3], [ranks[3].pid])
        assert time.monotonic() - began < 2


MOMENTS = {
    "before it asks": (Member, "next_view"),
    "once it has been chosen": (bootstrap, "from_view"),
    "before it says hello": (ControlClient, "meet"),
    "as the backend connects": (bootstrap._Engine, "connect"),
    "once the others may have started": (Member, "note_started"),
}


def signal_at(hand, moment, number):
    def end(*_):
        os.kill(os.getpid(), number)

    owner, name = MOMENTS[moment]
    mock.patch.object(owner, name, property(end) if owner is bootstrap._Engine else end).start()


def recover_until_it_holds(hand, **options):
    """A rank whose start had succeeded finds the second death in its first call."""
    while True:
        try:
            return hand.recover(**options)[2]
        except pl.PeerLostError:
            assert hand.comm.failure


def second_death(device, moment, second):
    with Crew(device) as crew:
        ranks = crew.job(4)
        ranks.pop(0).kill()
        victim = ranks.pop(second)
        victim.do(signal_at, moment, signal.SIGKILL)
        victim.begin("recover")
        began = time.monotonic()
        assert all_do(ranks, recover_until_it_holds) == [pids(ranks)] * 2
        assert time.monotonic() - began < (5 if device == "cpu" else 20)  # the timeout is 60 s
        first, other = all_do(ranks, "check")
        assert first == other


@pytest.mark.parametrize("second", [0, 2], ids=["the new leader", "another"])
@pytest.mark.parametrize("moment", MOMENTS)
def test_second_death_during_recovery_costs_no_timeout(moment, second):
    second_death("cpu", moment, second)


@pytest.mark.gpu
@pytest.mark.parametrize("second", [0, 2], ids=["the new leader", "another"])
def test_second_death_while_nccl_connects(second):
    second_death("cuda", "as the backend connects", second)


def test_rank_that_stops_once_it_has_been_chosen_is_left_out_after_the_timeout():
    with Crew() as crew:
        first, second = crew.job(2)
        second.do(signal_at, "once it has been chosen", signal.SIGSTOP)
        second.begin("recover")
        assert first.do("recover", 1) == (1, [0], [first.pid])


def hold_the_gil_and_recover(hand):
    time.sleep(1)
    ctypes.PyDLL(None).sleep(5)
    return hand.recover()


@pytest.mark.parametrize("busy", [0, 2])
def test_rank_that_holds_the_gil_before_it_recovers_is_waited_for(busy):
    with Crew() as crew:
        ranks = crew.job(3)
        for rank, worker in enumerate(ranks):
            worker.begin(hold_the_gil_and_recover if rank == busy else "recover")
        assert results(ranks) == [(1, [0, 1, 2], pids(ranks))] * 3


def close_the_old_one_during_the_start(hand):
    old, real = hand.comm, ControlClient.meet
    with mock.patch.object(ControlClient, "meet", lambda *arguments: old.close() or real(*arguments)):
        hand.recover()
    return hand.recover()


def test_closing_the_old_communicator_once_more_does_not_end_its_recovery():
    with Crew() as crew:
        ranks = crew.job(2)
        assert all_do(ranks, close_the_old_one_during_the_start) == [(2, [0, 1], pids(ranks))] * 2


def count_callbacks(hand, address, rank):
    hand.calls = []
    hand.connect(address, rank, 3, on_failure=hand.calls.append)


def callbacks(hand, count):
    until(lambda: len(hand.calls) >= count)
    return [error.ranks for error in hand.calls]


def test_start_that_is_tried_again_does_not_call_on_failure_and_the_new_communicator_does():
    with Crew() as crew:
        ranks, address = [crew.hire() for _ in range(3)], f"127.0.0.1:{free_port()}"
        results([worker.begin(count_callbacks, address, rank) for rank, worker in enumerate(ranks)])
        ranks[2].do(signal_at, "before it says hello", signal.SIGKILL)
        ranks[2].begin("recover")
        assert all_do(ranks[:2], callbacks, 1) == [[[2]]] * 2
        assert all_do(ranks[:2], "recover") == [(1, [0, 1], pids(ranks[:2]))] * 2
        ranks[1].kill()
        assert ranks[0].do(callbacks, 2) == [[2], [1]]


def keep_only_a_part(hand):
    with hand.comm as whole:
        hand.comm = whole.split(whole.rank % 2, -whole.rank)
    return hand.check()[2]


def test_part_recovers_from_the_death_of_its_rank_0_when_its_parent_has_closed():
    with Crew() as crew:
        ranks = crew.job(5)
        even, odd = ranks[::-2], ranks[3::-2]
        assert all_do(ranks, keep_only_a_part)[:2] == [pids(even), pids(odd)]
        even.pop(0).kill()
        assert all_do(even, "recover") == [(1, [1, 2], pids(even))] * 2
        assert all_do(odd, "check") == [(0, [0, 1], pids(odd))] * 2


def test_ranks_that_differ_in_their_arguments_are_told_and_can_try_again():
    with Crew() as crew:
        ranks = crew.job(3)
        errors = results([worker.begin("recover", quorum=worker is ranks[1]) for worker in ranks])
        assert [(type(error), error.ranks) for error in errors] == [(pl.MismatchError, [1])] * 3
        assert "recover(replace=False, quorum=True) on rank 1" in str(errors[0])
        assert all_do(ranks, "recover") == [(1, [0, 1, 2], pids(ranks))] * 3

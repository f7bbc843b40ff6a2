"""Two sides that cannot reach each other never both go on. A stopped rank looks like one that is cut off."""

import itertools
import time
from contextlib import ExitStack, closing

import pytest

import pynccl_lite as pl
from pynccl_lite.cluster.rendezvous.router import Router
from pynccl_lite.comm.membership.view import View, require_right_to_go_on

from ...crew import Crew, Proxy, all_do, pids, results


@pytest.fixture
def cut_job():
    """Makes a job, and cuts these ranks off from rank 0. Returns its workers and the proxies."""
    with ExitStack() as stack:

        def make(size, cut_off):
            proxies = {rank: stack.enter_context(closing(Proxy())) for rank in cut_off}
            ranks = stack.enter_context(Crew()).job(size, through=proxies)
            for proxy in proxies.values():
                proxy.cut = True
            return ranks, proxies.values()

        yield make


def assert_refused(error, ranks, text):
    assert (type(error), error.ranks, text in str(error)) == (pl.PeerLostError, ranks, True), repr(error)


def test_rank_0s_side_goes_on_however_small_and_a_closed_connection_is_no_exit(cut_job):
    ranks, proxies = cut_job(3, [1, 2])
    first, *others = all_do(ranks, "recover")
    assert first == (1, [0], [ranks[0].pid])
    for error in others:
        assert_refused(error, [0], "rank 0 does not answer, and is not known to have exited")
    for proxy in proxies:
        proxy.close()
    for error in all_do(ranks[1:], "recover"):
        assert "went on without this rank" in str(error)


@pytest.mark.parametrize("size", [2, 3])
def test_with_a_quorum_the_majority_goes_on_or_the_half_with_the_lowest_rank(cut_job, size):
    ranks, _ = cut_job(size, range(1, size))
    first, *others = all_do(ranks, "recover", quorum=True)
    if size == 2:
        assert first == (1, [0], [ranks[0].pid])
        assert_refused(others[0], [0], "no quorum")
    else:
        assert_refused(first, [1, 2], "no quorum")
        assert others == [(1, [1, 2], pids(ranks[1:]))] * 2


def test_stopped_rank_0_is_left_behind_only_with_a_quorum_and_knows_it_when_all_have_exited():
    with Crew() as crew:
        first, *others = crew.job(3)
        first.stop()
        for error in all_do(others, "recover"):
            assert_refused(error, [0], "recovery cannot be had")
        assert all_do(others, "recover", quorum=True) == [(1, [1, 2], pids(others))] * 2
        for worker in others:
            worker.kill()
        first.resume()
        assert "went on without this rank" in str(first.do("recover", quorum=True))


def test_no_rank_takes_over_from_a_stopped_successor_until_that_has_exited():
    with Crew() as crew:
        ranks = crew.job(3)
        ranks[1].stop()
        ranks[0].kill()
        assert_refused(ranks[2].do("recover"), [1], "rank 1 does not answer")
        ranks[1].kill()
        assert ranks[2].do("recover") == (1, [2], [ranks[2].pid])


@pytest.mark.parametrize("quorum", [False, True])
def test_exit_of_a_rank_0_that_was_silent_gives_no_right_while_those_that_went_on_with_it_are(cut_job, quorum):
    ranks, (proxy,) = cut_job(3, [1])
    ranks[1].do(cannot_reach, [2])
    outcomes = all_do(ranks, "recover", quorum=quorum)
    assert outcomes[0] == outcomes[2] == (1, [0, 2], pids(ranks[::2]))
    assert type(outcomes[1]) is pl.PeerLostError
    ranks[0].kill()
    proxy.close()
    assert ranks[2].do("recover", quorum=quorum) == (2, [1], [ranks[2].pid])
    assert_refused(ranks[1].do("recover", quorum=quorum), [2], "no quorum" if quorum else "silent before it exited")


def cannot_reach(hand, ranks):
    """For channels that pass through no proxy."""
    core = hand.comm._core
    router, lost = core.member.router, [core.view.addresses[rank] for rank in ranks]
    router.send = lambda peers, message: Router.send(router, [peer for peer in peers if peer not in lost], message)


def test_all_ranks_of_a_side_that_was_refused_remember_who_was_silent():
    with Crew() as crew:
        ranks = crew.job(5)
        all_do(ranks[:2], cannot_reach, [2, 3, 4])
        all_do(ranks[2:], cannot_reach, [0, 1])
        outcomes = all_do(ranks, "recover", quorum=True)
        assert outcomes[4] == (1, [2, 3, 4], pids(ranks[2:]))
        for rank in (0, 2, 3):
            ranks[rank].kill()
        ranks[1].do(cannot_reach, [4])
        assert_refused(ranks[1].do("recover", quorum=True), [4], "no quorum")


def test_leader_hears_who_was_silent_to_another_rank():
    with Crew() as crew:
        ranks = crew.job(4)
        ranks[0].stop()
        ranks[3].stop()
        assert_refused(ranks[2].do("recover"), [0], "does not answer")
        ranks[0].kill()
        for error in all_do(ranks[1:3], "recover"):
            assert_refused(error, [3], "rank 0 was silent before it exited")


def test_rank_that_was_stopped_during_a_takeover_does_not_go_on_alone_later():
    with Crew() as crew:
        ranks = crew.job(3)
        ranks[2].stop()
        ranks[0].kill()
        assert ranks[1].do("recover") == (1, [1], [ranks[1].pid])
        ranks[1].kill()
        ranks[2].resume()
        assert "rank 1 went on without this rank" in str(ranks[2].do("recover"))


def test_leader_that_stops_while_the_others_wait_for_it_is_left_behind():
    with Crew() as crew:
        first, *others = crew.job(3)
        for worker in others:
            worker.begin("recover", quorum=True)
        time.sleep(1)
        first.stop()
        assert results(others) == [(1, [1, 2], pids(others))] * 2


def may_go_on(views, side, gone, quorum):
    try:
        require_right_to_go_on(views, min(side), side, gone, quorum)
    except pl.PeerLostError:
        return False
    return True


@pytest.mark.parametrize("quorum", [False, True])
def test_of_any_two_sides_exactly_one_may_go_on(quorum):
    for size in range(2, 7):
        view = View.first("name", list("abcdef"[:size]))
        for places in itertools.product(range(3), repeat=size):
            one, other, gone = (
                {a for a, place in zip(view.addresses, places, strict=True) if place == n} for n in range(3)
            )
            if one and other:
                winner = min((one, other), key=lambda side: (-len(side) * quorum, min(side)))
                assert [may_go_on([view], side, gone, quorum) for side in (one, other)] == [
                    one is winner,
                    other is winner,
                ]


def test_view_that_may_not_have_started_makes_no_majority_out_of_a_minority():
    views = [View.first("old", list("abcde")), View.first("new", list("abc"))]
    assert may_go_on(views[1:], {"a", "b"}, (), True) and not may_go_on(views, {"a", "b"}, (), True)

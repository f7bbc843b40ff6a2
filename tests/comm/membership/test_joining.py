"""Taking in new processes."""

import os
import signal
import time
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite import timing
from pynccl_lite.cluster.rendezvous import router
from pynccl_lite.comm import bootstrap, compatibility, recovery
from pynccl_lite.comm.membership import newcomer

from ...crew import Crew, all_do, pids, results
from ...jobs import ON_EACH_DEVICE, fresh
from ...programs import python, script
from .test_deaths import signal_at


@ON_EACH_DEVICE
def test_each_rank_is_replaced_in_turn_through_the_address_from_before_its_death(device):
    with Crew(device) as crew:
        ranks = crew.job(3)
        spares = [crew.hire() for _ in ranks]
        for victim, spare in enumerate(spares):
            address = ranks[victim].do("address")
            ranks[victim].kill()
            ranks[victim] = spare
            for worker in ranks:
                worker.begin("join", address) if worker is spare else worker.begin("recover", replace=True)
            previous = [None if rank == victim else rank for rank in range(3)]
            assert results(ranks) == [(victim + 1, previous, pids(ranks))] * 3


def options_in_force(hand):
    options = hand.comm._core.faults.options
    return options.check, options.config, options.timeout


@ON_EACH_DEVICE
def test_job_of_one_grows_and_newcomers_take_its_options(device):
    with Crew(device) as crew:
        (first,) = crew.job(1, check=True, max_ctas=2)
        newcomers = [crew.hire().begin("join", first.do("address"), timeout=50) for _ in range(2)]
        generation, previous, order = first.do("grow", 2)
        assert (generation, previous, order[0], sorted(order[1:])) == (1, [0, None, None], first.pid, pids(newcomers))
        assert results(newcomers) == [(generation, previous, order)] * 2
        assert newcomers[0].do(options_in_force) == (True, {"maxCTAs": 2}, 60)


def test_spare_follows_the_job_when_all_ranks_at_its_address_have_gone():
    with Crew() as crew:
        (first,) = crew.job(1)
        address = first.do("address")
        second = crew.hire().begin("join", address)
        assert first.do("grow", 1) == second.result()
        spare = crew.hire()
        spare.do("address")  # it has started
        spare.begin("join", address)
        time.sleep(1)
        first.kill()
        assert second.do("recover", replace=True) == spare.result() == (2, [None, 1], [spare.pid, second.pid])


def test_job_loses_nothing_when_no_newcomer_comes():
    with Crew() as crew:
        ranks = crew.job(3)
        for error in all_do(ranks, "grow", 2, 0.1):
            assert (type(error), error.ranks) == (pl.CollectiveTimeoutError, [3, 4])
        errors = results([worker.begin("grow", count) for worker, count in zip(ranks, (1, 2, 0), strict=True)])
        assert list(map(type, errors)) == [pl.MismatchError, pl.MismatchError, pl.ArgumentError]
        assert all_do(ranks, "check") == [(0, [0, 1, 2], pids(ranks))] * 3
        ranks.pop(1).kill()
        for error in all_do(ranks, "recover", 0.1, replace=True):
            assert (error.ranks, str(error)) == ([1], "recover: too few newcomers joined in time for rank 1: 0 came")
        assert all_do(ranks, "recover") == [(1, [0, 2], pids(ranks))] * 2


@pytest.mark.parametrize("victim", [0, 2])
def test_death_of_a_rank_ends_a_grow_and_the_others_recover(victim):
    with Crew() as crew:
        ranks = crew.job(3)
        for worker in ranks:
            worker.begin("grow", 1)
        time.sleep(0.5)
        ranks.pop(victim).kill()
        assert [(type(error), error.ranks) for error in results(ranks)] == [(pl.PeerLostError, [victim])] * 2
        assert [outcome[2] for outcome in all_do(ranks, "recover")] == [pids(ranks)] * 2


@pytest.mark.parametrize("call", ["grow", "replace"])
@pytest.mark.parametrize("moment", ["once it has been chosen", "as the backend connects"])
def test_newcomer_that_dies_while_it_joins_is_followed_by_the_next(moment, call):
    with Crew() as crew:
        ranks = crew.job(2)
        address, doomed, good = ranks[0].do("address"), crew.hire(), crew.hire()
        doomed.do(signal_at, moment, signal.SIGKILL)
        doomed.begin("join", address)
        if call == "replace":  # so it would have been rank 0
            ranks.pop(0).kill()
        for worker in ranks:
            worker.begin("grow", 1) if call == "grow" else worker.begin("recover", replace=True)
        doomed.process.join(30)
        assert doomed.process.exitcode == -signal.SIGKILL
        order = pids([*ranks, good] if call == "grow" else [good, *ranks])
        previous = [0, 1, None] if call == "grow" else [None, 1]
        assert [good.do("join", address), *results(ranks)] == [(1, previous, order)] * len(order)


def stick(hand, where):
    """As when CUDA does not start. Its control thread goes on answering."""
    owner, name = (recovery, "_take_device") if where == "before its coordinator" else (bootstrap, "_engine")
    mock.patch.object(owner, name, lambda *_: time.sleep(1000)).start()


def shorten_the_meeting(hand):
    timing.MEET_WAIT = 1.5


@pytest.mark.parametrize("how", ["stopped", "before its coordinator", "before it says hello"])
def test_newcomer_that_sticks_in_the_place_of_rank_0_is_passed_over(how):
    with Crew() as crew:
        dead, survivor = crew.job(2)
        address, stuck, good = dead.do("address"), crew.hire(), crew.hire()
        survivor.do(shorten_the_meeting)
        stuck.do(signal_at, "before it says hello", signal.SIGSTOP) if how == "stopped" else stuck.do(stick, how)
        stuck.begin("join", address)
        dead.kill()
        survivor.begin("recover", replace=True)
        time.sleep(1)
        assert good.do("join", address) == survivor.result() == (1, [None, 1], [good.pid, survivor.pid])


def test_spares_reach_a_leader_that_is_not_at_their_address():
    with Crew() as crew:
        ranks = crew.job(9)
        address, spares = ranks[0].do("address"), [crew.hire() for _ in range(4)]
        for worker in ranks[:4]:
            worker.stop()
        for spare in spares:
            spare.begin("join", address)
        outcomes = all_do(ranks[4:], "recover", replace=True, quorum=True) + results(spares)
        assert {tuple(previous) for _, previous, _ in outcomes} == {(None, None, None, None, 4, 5, 6, 7, 8)}


def die_before_telling_newcomers(hand):
    core = hand.comm._core
    send = core.member.router.send

    def send_to_ranks_alone(peers, message):
        if message["say"] != "view":
            return send(peers, message)
        send(core.view.addresses[1:2], message)
        os.kill(os.getpid(), signal.SIGKILL)

    core.member.router.send = send_to_ranks_alone


def test_newcomer_is_not_stranded_by_a_leader_that_dies_as_it_decides():
    with Crew() as crew:
        leader, survivor, dead = crew.job(3)
        address = leader.do("address")
        dead.kill()
        leader.do(die_before_telling_newcomers)
        first = crew.hire().begin("join", address)
        leader.begin("recover", replace=True)
        survivor.begin("recover", 20, replace=True)
        leader.process.join(30)
        second = crew.hire().begin("join", address)
        assert {tuple(outcome[1]) for outcome in results([survivor, first, second])} == {(None, 1, None)}


def take_the_port(hand, port):
    real, ports = newcomer.listen, iter([port, 0])
    mock.patch.object(newcomer, "listen", lambda address, who: real(address._replace(port=next(ports)), who)).start()


def test_newcomer_that_gets_a_dead_ranks_port_is_not_taken_for_it():
    with Crew() as crew:
        dead, survivor = crew.job(2)
        address, spare = dead.do("address"), crew.hire()
        dead.kill()
        spare.do(take_the_port, int(address.split(",")[0].split(":")[1]))
        spare.begin("join", address)
        time.sleep(0.5)
        assert survivor.do("recover", replace=True) == spare.result() == (1, [None, 1], [spare.pid, survivor.pid])


def wait_for_a_late_rank(hand):
    pytest.raises(pl.CollectiveTimeoutError, hand.comm.barrier, timeout=0.5)
    return hand.recover(5)


def test_late_rank_is_left_out_after_a_grow_that_came_to_nothing():
    with Crew() as crew:
        ranks = crew.job(3)
        doomed = crew.hire()
        doomed.do(signal_at, "before it says hello", signal.SIGKILL)
        doomed.begin("join", ranks[0].do("address"))
        assert {type(error) for error in all_do(ranks, "grow", 1, 2)} == {pl.CollectiveTimeoutError}
        assert all_do(ranks[:2], wait_for_a_late_rank) == [(1, [0, 1], pids(ranks[:2]))] * 2


def pretend(hand, difference):
    real = compatibility.describe_process
    if difference == "protocol":
        mock.patch.object(router, "PROTOCOL", "pynccl_lite rendezvous 99").start()
    elif difference == "token":
        os.environ["PYNCCL_LITE_TOKEN"] = "another"
    elif difference == "late":  # what only rank 0's decision shows
        describe = compatibility.describe_host_rank
        mock.patch.object(compatibility, "describe_host_rank", lambda *a: describe(*a) | {"check": "?"}).start()
    else:
        mock.patch.object(compatibility, "describe_process", lambda library: real(library) | difference).start()


def test_newcomers_that_differ_or_are_stopped_do_not_take_the_job_down():
    with Crew() as crew:
        ranks = crew.job(2)
        address, stopped = ranks[1].do("address"), crew.hire()
        stopped.do("address")
        stopped.begin("join", address)
        time.sleep(1)
        stopped.stop()
        for worker in ranks:
            worker.begin("grow", 1)
        for difference, error, text in [
            ("protocol", pl.Error, "does not speak 'pynccl_lite rendezvous"),
            ("token", pl.Error, "has another PYNCCL_LITE_TOKEN"),
            ({"engine": "nccl"}, pl.MismatchError, "the engine is host in the job, and nccl here"),
            ({"machine": "another"}, pl.MismatchError, "one machine only"),
            ("late", pl.MismatchError, "the check is False on ranks 0, 1; ? on rank 2"),
        ]:
            odd = crew.hire()
            odd.do(pretend, difference)
            refusal = odd.do("join", address)
            assert (type(refusal), text in str(refusal)) == (error, True), repr(refusal)
        good = crew.hire()
        assert [good.do("join", address), *results(ranks)] == [(1, [0, 1, None], pids([*ranks, good]))] * 3


def test_newcomer_with_another_nccl_is_refused():
    job = {"engine": "nccl", "nccl": "2.28.9"}
    with pytest.raises(pl.MismatchError, match=r"the nccl is 2\.28\.9 in the job, and 2\.32\.7 here"):
        compatibility.require_newcomer_fits(job, job | {"nccl": "2.32.7"})


@pytest.mark.gpu
def test_newcomer_on_the_cpu_is_refused_by_a_job_on_gpus():
    with Crew("cuda") as crew:
        ranks = crew.job(2)
        assert "nccl in the job, and host here" in str(crew.hire().do("join", ranks[0].do("address"), device="cpu"))
        assert all_do(ranks, "check") == [(0, [0, 1], pids(ranks))] * 2


def test_join_needs_a_token_on_both_sides_and_a_job_that_takes_it_in(monkeypatch):
    with pl.connect("127.0.0.1:1", 0, 1, device="cpu") as open_job:
        for call in (
            lambda: pl.join(open_job.address),
            lambda: open_job.grow(1),
            lambda: open_job.recover(replace=True),
        ):
            pytest.raises(pl.ArgumentError, call).match("PYNCCL_LITE_TOKEN")
        assert open_job.failure is None
        monkeypatch.setenv("PYNCCL_LITE_TOKEN", "secret")
        pytest.raises(pl.Error, pl.join, open_job.address).match("another PYNCCL_LITE_TOKEN, or none")
    with pl.connect("127.0.0.1:1", 0, 1, device="cpu") as job:
        pytest.raises(pl.CollectiveTimeoutError, pl.join, f" {job.address}\n", timeout=0.3).match("did not call grow")
    pytest.raises(pl.PeerLostError, pl.join, job.address).match("no rank of the job is left")


@pytest.mark.parametrize("address", [None, "", "127.0.0.1:80", "name:80/abc", "127.0.0.1:80/", "127.0.0.1:80,/abc", 5])
def test_address_that_is_no_communicators_is_refused(address):
    pytest.raises(pl.ArgumentError, pl.join, address).match("expected the `address` of")


@pytest.mark.sizes(2)
def test_communicator_without_a_control_channel_has_no_address(comm):
    with fresh(comm, watch=False) as own:
        assert (own.address, own.generation, own.previous_ranks) == (None, 0, [0, 1])
        pytest.raises(pl.ArgumentError, own.grow, 1).match("watch=False")


RESPAWNED = """
    import os, signal, sys
    import numpy as np
    import pynccl_lite as pl

    comm = pl.init(device="cpu", timeout=30)
    deaths = eval(sys.argv[1])
    while True:
        try:
            total = comm.all_reduce(np.full(1, int(os.environ["RANK"]) * 10**comm.rank))
            comm.barrier()
            if comm.generation == len(deaths):
                break
            if comm.rank in deaths[comm.generation] and (comm.generation or "PYNCCL_LITE_RESPAWNS" not in os.environ):
                os.kill(os.getpid(), signal.SIGKILL)
            if "PYNCCL_LITE_RESPAWNS" in os.environ and not comm.generation:
                break
            comm.barrier()
        except pl.PeerLostError:
            if sys.argv[2] == "finish":
                sys.exit()
            comm = comm.recover(replace=True)
    print("done", comm.generation, comm.previous_ranks, total[0])
    comm.close()
"""


def launch(folder, deaths, then="recover", status=0):
    program = script(folder, RESPAWNED)
    return python(
        "-m", "pynccl_lite", "launch", "--ranks=3", "--device=cpu", "--respawn=2", program, deaths, then, status=status
    )


def test_ranks_that_the_launcher_starts_again_get_their_own_numbers_back(tmp_path):
    assert launch(tmp_path, [[0], [1], [0, 2]]).stdout.count("done 3 [None, 1, None] 210") == 3


def test_job_whose_ranks_have_all_died_starts_afresh(tmp_path):
    done = launch(tmp_path, [[0, 1, 2]])
    assert done.stdout.count("done 0 [0, 1, 2] 210") == done.stderr.count("so it starts a new job") == 3


def test_rank_that_is_started_again_does_not_wait_for_ranks_that_have_finished(tmp_path):
    assert "the other ranks have finished without it" in launch(tmp_path, [[1]], "finish", status=1).stderr

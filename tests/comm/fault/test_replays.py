"""Watching the replays of plain graphs, with a stand-in for CUDA that runs their markers."""

import functools
import gc
import math
import re
import time

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite import timing
from pynccl_lite.comm.backends.low_latency import abi
from pynccl_lite.comm.fault import markers

from ...fakes import Array, Stream
from ...fakes.emulation import Emulated, emulated_ranks
from ...jobs import ends_with, meet_as_threads, until
from ...programs import python

STREAM = 77


def array_of(comm, length=4):
    return Array(0x71_12_3456_7000, (length,), device=comm.device.index)


class PlainGraph:
    def __init__(self, fake, comm, function):
        self.fake, self.gpu = fake, comm._core.backend.gpu
        self.gpu.begin_capture(STREAM)
        with Stream(STREAM):
            function()
        self.handle = self.gpu.end_capture(STREAM)

    def replay(self, stops_at_marker=0):
        self.fake.set(FAKE_REPLAY_STOPS_AT=stops_at_marker)
        self.gpu.launch_graph(self.handle, STREAM)

    def destroy(self):
        self.gpu.destroy_graph(self.handle)


def graph_of_sums(fake, comm, *lengths):
    return PlainGraph(fake, comm, lambda: [comm.all_reduce(array_of(comm, length)) for length in lengths])


def failure_of(comm):
    until(lambda: comm.failure, 4)
    return comm.failure


@pytest.mark.parametrize("way", ["eager", "prepared", "group", "after a shared span"])
def test_call_at_which_a_replay_stands_is_named(fake, way):
    comm = fake.comm(timeout=0.3)
    x, watchdog = array_of(comm, 5), comm._core.backend.watchdog

    def grouped():
        with comm.group():
            comm.all_reduce(x)

    graph_of_sums(fake, comm, 4, 5, 6)
    with Stream(STREAM):
        second = {"prepared": comm.prepare("all_reduce", x), "group": grouped}.get(way, lambda: comm.all_reduce(x))
    with watchdog._look_lock:
        if way == "after a shared span":
            watchdog._own_spans_left = 0
            with Stream(STREAM):
                second()
            assert STREAM in watchdog.joinable
        graph = PlainGraph(
            fake, comm, lambda: [comm.all_reduce(array_of(comm)), second(), comm.all_reduce(x, op="max")]
        )
    expected = r"all_reduce of 5 float32 \(sum\), call 2 of 3 in a replay of graph \w{8} \(capture 2\), .* within 0.3 s"
    with ends_with(pl.CollectiveTimeoutError, 2.3, match=expected, after=0.3):
        graph.replay(stops_at_marker=2)
        raise failure_of(comm)
    until(lambda: "ncclCommAbort" in fake.unread())
    pytest.raises(pl.CollectiveTimeoutError, comm.close)  # the replay's results are garbage


def test_no_alarm_from_graphs_that_are_many_busy_idle_or_destroyed(fake):
    comm = fake.comm(timeout=0.3)
    graphs = [graph_of_sums(fake, comm, 4, 5) for _ in range(300)]
    for graph in graphs:
        graph.replay()
    replays, busy, end = comm._core.faults.activity.replays, 0, time.monotonic() + 1.5
    while time.monotonic() < end:  # each look finds it at the same call
        graphs[0].replay(stops_at_marker=1)
        time.sleep(0.02)
        graphs[0].replay()
        busy += 1
    for graph in graphs[100:]:
        graph.destroy()
    time.sleep(1)
    assert comm.failure is None
    assert replays.turns() == {"replayed all": 2 * (300 + busy)}


def test_slots_of_destroyed_graphs_are_used_again_and_too_many_graphs_are_refused(fake):
    comm = fake.comm()
    replays, used = comm._core.faults.activity.replays, 0
    for _ in range(20):
        graph = graph_of_sums(fake, comm, 4)
        graph.replay()
        graph.destroy()
        replays.running()
        gc.collect()
        used = used or markers._board._used
    assert markers._board._used == used and replays.turns() == {"replayed all": 20}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(pl.Error, match=f"{used} graphs are watched already"):
        patch.setattr(markers, "MAX_CHAINS", used)
        for _ in range(used + 1):
            graph_of_sums(fake, comm, 4)
    graph.gpu.end_capture(STREAM)


def test_only_the_communicator_whose_call_was_reached_has_its_clock_running(fake):
    hasty, patient = fake.comm(timeout=0.2), fake.comm(timeout=1.5)
    graph = PlainGraph(fake, hasty, lambda: [each.all_reduce(array_of(each)) for each in (hasty, patient, hasty)])
    graph.replay(stops_at_marker=2)
    assert "call 1 of 1 in a replay" in str(failure_of(patient))
    assert hasty.failure is None


@pytest.mark.parametrize("order", [1, -1])
def test_every_communicator_of_a_group_has_its_clock_running(fake, order):
    hasty, patient = fake.comm(timeout=0.2), fake.comm(timeout=math.inf)
    first, second = (hasty, patient)[::order]

    def grouped():
        with first.group(), second.group():
            first.all_reduce(array_of(first))
            second.all_reduce(Array(0x71_12_3456_8000, (4,), device=second.device.index))

    PlainGraph(fake, hasty, grouped).replay(stops_at_marker=2)
    assert "call 1 of 1 in a replay" in str(failure_of(hasty))


def test_no_marker_without_watching_at_one_rank_or_in_our_own_capture(fake):
    for comm in (fake.comm(watch=False), fake.comm(rank=0, world_size=1)):
        graph_of_sums(fake, comm, 4)
        assert fake.calls("marker") == []
    with pl.capture(comm := fake.comm()):
        comm.all_reduce(array_of(comm))
    assert fake.calls("marker") == []
    graph_of_sums(fake, comm, 4, 4)
    assert fake.calls("marker") == [("marker", STREAM)] * 3


def ranks_with_graphs(fake, size, timeout=0.5):
    comms = meet_as_threads(size, timeout=timeout)
    graphs = [graph_of_sums(fake, comm, 4, 5, 6) for comm in comms]
    for graph in graphs * 2:
        graph.replay()
    return comms, graphs


@pytest.mark.parametrize("culprit", [0, 2])
def test_rank_that_leaves_out_a_replay_is_named_on_all(fake, culprit, tmp_path):
    comms, graphs = ranks_with_graphs(fake, 3)
    for rank in {0, 1, 2} - {culprit}:
        graphs[rank].replay(stops_at_marker=1)
    for comm in comms:
        assert failure_of(comm).ranks == [culprit]
        assert f"rank {culprit} never arrived at replayed collective 6, all_reduce of 4 float32 (sum) in graph " in str(
            comm.failure
        )
        assert "alive but elsewhere" in str(comm.failure)
    (log := tmp_path / "server.log").write_text(f"CollectiveTimeoutError: {comms[1].failure}")
    assert f"rank {culprit} never arrived" in python("-m", "pynccl_lite", "explain", log).stdout


def test_rank_that_is_stuck_between_calls_is_named_though_it_times_out_first(fake):
    comms, graphs = ranks_with_graphs(fake, 3, timeout=1)
    graphs[1].replay(stops_at_marker=1)
    time.sleep(0.5)
    for rank in (0, 2):
        graphs[rank].replay(stops_at_marker=2)
    assert failure_of(comms[0]).ranks == [1]
    assert "on rank 1, " in str(comms[0].failure) and "its GPU is still at all_reduce of 4" in str(comms[0].failure)


def test_rank_that_makes_an_eager_call_in_place_of_the_replay_is_named(fake):
    comms, graphs = ranks_with_graphs(fake, 2, timeout=1)
    fake.set(FAKE_STUCK_AFTER=fake.records() + 1)
    comms[1].all_reduce(array_of(comms[1]))
    time.sleep(0.5)
    graphs[0].replay(stops_at_marker=1)
    assert failure_of(comms[0]).ranks == [1]


def test_rank_that_replays_another_graph_is_named(fake):
    comms, graphs = ranks_with_graphs(fake, 3)
    others = [graph_of_sums(fake, comm, 8) for comm in comms]
    for graph in graphs[0], others[1], graphs[2]:
        graph.replay(stops_at_marker=1)
    assert failure_of(comms[0]).ranks == [1]
    assert "first differ at replayed collective 6:\n  ranks 0, 2: all_reduce of 4" in str(comms[0].failure)


@pytest.mark.parametrize("closer", [0, 1])
def test_replay_fails_at_once_only_if_it_needs_a_rank_that_has_closed(fake, closer):
    comms, graphs = ranks_with_graphs(fake, 2, timeout=math.inf)
    stays = 1 - closer
    graphs[closer].replay()
    graphs[stays].replay(stops_at_marker=3)
    comms[closer].close()
    time.sleep(1.5)
    assert comms[stays].failure is None
    graphs[stays].replay()
    graphs[stays].replay(stops_at_marker=1)
    assert isinstance(failure_of(comms[stays]), pl.PeerLostError) and comms[stays].failure.ranks == [closer]


@pytest.mark.parametrize("closer", [1, 0])
def test_closed_rank_is_named_if_nccl_misses_it_before_the_replay_has_reached_a_marker(fake, closer):
    comms, _ = ranks_with_graphs(fake, 2, timeout=math.inf)
    comms[closer].close()
    fake.set(FAKE_ASYNC_ERROR=6)
    failure = failure_of(comms[1 - closer])
    assert isinstance(failure, pl.PeerLostError) and failure.ranks == [closer]
    assert "ncclRemoteError" in str(failure) and f"rank {closer} closed its communicator" in str(failure)


def test_no_alarm_while_a_closing_rank_may_still_have_replays_queued(fake):
    comms, graphs = ranks_with_graphs(fake, 2, timeout=math.inf)
    graphs[0].replay(stops_at_marker=1)
    comms[1]._core.faults.control.announce_closing()
    time.sleep(4 * timing.STUCK_POLL)
    assert comms[0].failure is None


@pytest.mark.parametrize("sender", [0, 1])
@pytest.mark.parametrize("has_a_graph_too", [False, True])
def test_no_alarm_when_a_replay_receives_what_a_closed_rank_sent_eagerly(fake, sender, has_a_graph_too):
    comms = meet_as_threads(2, timeout=math.inf)
    closes, stays = comms[sender], comms[1 - sender]
    graph = PlainGraph(fake, stays, lambda: stays.recv(array_of(stays), sender))
    if has_a_graph_too:
        PlainGraph(fake, closes, lambda: closes.send(array_of(closes), stays.rank))
    closes.send(array_of(closes), stays.rank)
    graph.replay(stops_at_marker=1)  # as in slow work after the receive
    closes._core.shutdown.end()  # with a graph of its own, close() would wait for a peer that cannot tell
    time.sleep(4 * timing.STUCK_POLL)
    assert stays.failure is None


def test_replayed_receive_names_the_sender(fake):
    first, second, third = meet_as_threads(3, timeout=0.5)
    PlainGraph(fake, third, lambda: third.send(array_of(third), 1))
    PlainGraph(fake, second, lambda: second.recv(array_of(second), 2)).replay(stops_at_marker=1)
    assert "rank 2 never arrived at rank 1's replayed recv 0, recv of 4 float32 from rank 2 in" in str(
        failure_of(first)
    )


def test_low_latency_calls_share_a_marker_and_a_kernel_that_gives_up_names_the_graph(fake):
    def step(comm, x):
        for op in ("sum", "sum", "max", "sum"):  # NCCL takes the maximum
            comm.all_reduce(x, op=op)

    with emulated_ranks(fake, 3) as on_all:
        on_all(pl.Communicator.enable_low_latency)
        comms = on_all.comms
        arrays = [Emulated(comm).put(np.ones(4, "float32")) for comm in comms]
        graphs = []
        for comm, x in zip(comms, arrays, strict=True):
            fake.calls()
            graphs.append(PlainGraph(fake, comm, functools.partial(step, comm, x)))
            assert len(fake.calls("marker")) == 3
        for rank in (0, 2):
            graphs[rank].replay(stops_at_marker=1)
            until(comms[rank]._core.faults.activity.replays.running)
        with comms[0]._core.backend.watchdog._look_lock, comms[2]._core.backend.watchdog._look_lock:
            for rank in (0, 2):  # their kernels give up, and they run through unequal backlogs
                status = comms[rank]._core.backend.team._status
                status.headers[rank], status.absent = abi.Shape(4, pl.nccl.DataType.float32, 0).packed(), 0b010
                status.failure = abi.Failure.TIMED_OUT
                for _ in range(5 - 2 * rank):
                    graphs[rank].replay()
        assert failure_of(comms[1]).ranks == [1]
        assert re.search(r"in a replay of graph \w{8} \(capture 1\), .* nothing from rank 1", str(comms[1].failure))
        assert "rank 1 never arrived at replayed collective 0" in str(comms[1].failure)


def test_overdue_replay_asks_its_low_latency_kernel_for_the_rank(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(pl.Communicator.enable_low_latency)
        comms = on_all.comms
        for comm in comms:  # both stand at the one marker, so the counts of replayed calls name no rank
            x = Emulated(comm).put(np.ones(4, "float32"))
            PlainGraph(fake, comm, lambda comm=comm, x=x: [comm.all_reduce(x) for _ in range(3)]).replay(1)
        for comm in comms:
            comm._core.backend.set_timeout(0.5)
        status = comms[0]._core.backend.team._status
        until(lambda: status.timeout_ns == 0, 4)
        status.headers[0], status.absent = abi.Shape(4, pl.nccl.DataType.float32, 0).packed(), 0b10
        status.failure = abi.Failure.TIMED_OUT
        assert failure_of(comms[0]).ranks == failure_of(comms[1]).ranks == [1]

"""A rank that closes waits for its peers to finish their side of its calls: its NCCL may still hold their data."""

import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite import timing
from pynccl_lite.comm import shutdown
from pynccl_lite.comm.backends.nccl.handle import Handle
from pynccl_lite.comm.fault.control_client import ControlClient

from ...fakes import Array
from ...jobs import ends_with, let_the_watchdog_look, meet_as_threads, run_job, until


def array_of(comm):
    return Array(0x71_12_3456_7000, (4,), device=comm.device.index)


def in_thread(function):
    return ThreadPoolExecutor(1).submit(function)


def still_waits(closing, seconds=0.5):
    time.sleep(seconds)
    return not closing.done()


@pytest.mark.parametrize("closer", [0, 1])
@pytest.mark.parametrize("operation", ["send", "broadcast", "group"])
def test_close_waits_until_the_peer_has_made_its_call_and_its_gpu_has_run_it(fake, closer, operation):
    comms = meet_as_threads(2)
    sender, receiver = comms[closer], comms[1 - closer]
    x, y = array_of(sender), array_of(receiver)
    sender.broadcast(x, closer) if operation == "broadcast" else sender.send(x, 1 - closer)
    closing = in_thread(sender.close)
    assert still_waits(closing)
    fake.set(FAKE_BUSY=1)
    if operation == "group":  # in which it is not the last call
        with receiver.group():
            receiver.recv(y, closer)
            receiver.send(Array(y.data.ptr + 64, (4,), device=y.data.device_id), 1 - closer)
            receiver.recv(Array(y.data.ptr + 128, (4,), device=y.data.device_id), 1 - closer)
    else:
        receiver.broadcast(y, closer) if operation == "broadcast" else receiver.recv(y, closer)
    assert still_waits(closing) and "ncclCommDestroy" not in fake.unread()
    fake.set(FAKE_BUSY=0)
    closing.result(5)
    assert "ncclCommDestroy" in fake.unread() and receiver.failure is None


def test_with_nothing_outstanding_close_does_not_wait_for_a_peer_that_stays(fake):
    first, second, third = meet_as_threads(3, timeout=math.inf)
    for comm in (first, second, third):
        comm.all_reduce(array_of(comm))
    second.send(array_of(second), 2)  # which is no concern of the first
    in_thread(first.close).result(5)
    assert second.failure is None


@pytest.mark.parametrize("delivered", [True, False])
def test_where_one_event_stands_for_several_receives_destroy_decides(fake, delivered):
    """The server may be waiting for its next client, or may not have got to this one's data."""
    server, client, _ = meet_as_threads(3, timeout=math.inf)
    client.send(array_of(client), 0)
    client.synchronize()
    fake.set(FAKE_STUCK_AFTER=fake.records() + 1)
    with server._core.backend.watchdog._look_lock:
        for peer in (1, 2) if delivered else (2, 1, 2):
            server.recv(array_of(server), peer)
    assert len(server._core.faults.activity.spans) == 1
    drained = threading.Event()
    with (
        mock.patch.object(client._core.backend, "wait"),
        mock.patch.object(Handle, "destroy", lambda _: delivered or drained.wait(30)),
    ):
        closing = in_thread(client.close)
        if not delivered:
            assert still_waits(closing, timing.DELIVERY_WAIT + 4)
            drained.set()
        closing.result(timing.DELIVERY_WAIT + 5)


def capture_plainly(comm, call):
    gpu, stream = comm._core.backend.gpu, comm.stream.ptr
    gpu.begin_capture(stream)
    call(stream)
    gpu.end_capture(stream)


@pytest.mark.parametrize("plain", [True, False])
def test_receives_that_a_graph_hides_are_no_reason_to_fail(fake, plain):
    sender, receiver = meet_as_threads(2, timeout=3)
    if plain:
        capture_plainly(receiver, lambda stream: receiver.recv(array_of(receiver), 0, stream=stream))
    else:
        with pl.capture(receiver):
            receiver.recv(array_of(receiver), 0)
    for _ in range(3):
        sender.send(array_of(sender), 1)
    sender.close()
    assert sender.failure is None


def test_at_exit_a_peer_that_is_stuck_on_one_communicator_does_not_wait_for_another(fake):
    (stuck, older), (receiver, newer) = (meet_as_threads(2, timeout=math.inf) for _ in range(2))
    newer.send(array_of(newer), 0)
    with mock.patch.object(shutdown, "_open", dict.fromkeys([older._core.shutdown, newer._core.shutdown])):
        exiting = in_thread(shutdown._exit_all)
        assert still_waits(exiting)
        fake.set(FAKE_STUCK_AFTER=fake.records() + 1)
        stuck.all_reduce(array_of(stuck))
        until(lambda: stuck.failure)
        assert stuck.failure.ranks == [1]
        receiver.abort()
        exiting.result(10)


def test_a_receiver_that_never_comes_is_named_on_all_ranks(fake):
    sender, receiver = meet_as_threads(2, timeout=1)
    sender.send(array_of(sender), 1)
    with ends_with(
        pl.CollectiveTimeoutError, 5, [1], "(?s)close: rank 1 did not.*never arrived at rank 0's send 0", after=1
    ):
        sender.close()
    until(lambda: receiver.failure)
    assert receiver.failure.ranks == [1]


def test_ranks_that_close_with_unmatched_calls_do_not_wait_for_each_other(fake):
    comms = meet_as_threads(2, timeout=math.inf)
    for comm in comms:
        comm.send(array_of(comm), 1 - comm.rank)
    for closing in [in_thread(comm.close) for comm in comms]:
        closing.result(5)


def test_a_peer_that_needs_more_of_a_closing_rank_fails_with_no_deadline(fake):
    first, second = meet_as_threads(2, timeout=math.inf)
    first.send(array_of(first), 1)
    closing = in_thread(first.close)
    assert still_waits(closing)
    fake.set(FAKE_STUCK_AFTER=fake.records() + 1)
    second.all_reduce(array_of(second))
    until(lambda: second.failure)
    assert isinstance(second.failure, pl.PeerLostError) and second.failure.ranks == [0]
    closing.result(10)


@pytest.mark.parametrize("one_way", [False, True])
def test_a_silent_peer_is_waited_for_only_if_it_may_lack_our_data(fake, one_way):
    first, second = meet_as_threads(2)
    for comm in (first, second):
        comm.broadcast(array_of(comm)) if one_way else comm.all_reduce(array_of(comm))
    let_the_watchdog_look(second)
    awake, real = threading.Event(), ControlClient._send_progress
    control = second._core.faults.control
    with mock.patch.object(control, "_send_progress", lambda kind: awake.wait(30) and real(control, kind)):
        closing = in_thread(first.close)
        assert still_waits(closing, timing.REPORT_WAIT + timing.GOODBYE_WAIT + 1) == one_way
        awake.set()
        closing.result(5)


@pytest.mark.parametrize("plain_graph", [False, True])
def test_from_a_bare_id_destroy_gets_the_timeout_after_a_send_unless_a_graph_may_hold_it(fake, plain_graph):
    comm, drained = fake.comm(timeout=30), threading.Event()
    if plain_graph:
        capture_plainly(comm, lambda stream: comm.all_reduce(array_of(comm), stream=stream))
    with comm.group():  # as in a ring
        comm.send(array_of(comm), 2)
        comm.recv(Array(0x71_00_0000_0000, (4,)), 0)
    with mock.patch.object(Handle, "destroy", lambda _: drained.wait(30)):
        closing = in_thread(comm.close)
        assert still_waits(closing, timing.CLOSE_WAIT + 1) != plain_graph
        drained.set()
        closing.result(5)


def send_to_a_late_receiver(rank, how):
    comm, x = rank.join(timeout=30), rank.xp.arange(1 << 24 if how == "exit unfinished" else 256)
    comm.send(x, 1) if rank.number == 0 else comm.recv(rank.xp.zeros_like(x), 0)  # connects them
    comm.barrier()
    pids = comm.all_gather_json(os.getpid())
    if rank.number == 0:
        comm.send(x, 1)
        if how == "close":
            comm.close()
        return time.monotonic()
    time.sleep(timing.EXIT_WORK_WAIT + timing.EXIT_TEARDOWN_WAIT + 2)
    with open(f"/proc/{pids[0]}/stat") as stat:
        assert stat.read().rpartition(")")[2].split()[0] != "Z"  # the sender has not exited
    began = time.monotonic()
    assert (comm.recv(rank.xp.zeros_like(x), 0) == x).all()
    comm.synchronize()
    return began


@pytest.mark.gpu
@pytest.mark.slow
def test_a_late_receiver_gets_what_a_rank_sent_before_it_ended():
    with ThreadPoolExecutor() as threads:
        ways = "close", "exit", "exit unfinished"
        closed, *exited = threads.map(lambda how: run_job(send_to_a_late_receiver, 2, "cuda", how), ways)
    assert closed[0] > closed[1] and all(times[0] < times[1] for times in exited)

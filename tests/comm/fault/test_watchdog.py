"""The watchdog and the stopping of NCCL, seen through the recording stand-ins."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite.cluster import clock
from pynccl_lite.comm.fault import announce

from ...fakes import UID, Array, Stream
from ...jobs import ends_with, let_the_watchdog_look, until
from ...programs import python
from ..backends.test_nccl import END, OUT, START, STREAM, X, interface
from ..ops.test_launch import ways_to_all_reduce


def names(calls):
    return [call[0].removeprefix("nccl") for call in calls]


def is_waiting_for_close(comm):
    """Whether its teardown thread has nothing more to do for now."""
    return bool(comm._core.faults.lifecycle._changed._waiters)


@pytest.mark.parametrize("way", ["eager", "side stream", "prepared", "group", "foreign", "replay", "last of many"])
def test_call_that_does_not_finish_is_stopped_and_freed_only_at_close(fake, way):
    heard = []
    comm, x = fake.comm(timeout=0.3, on_failure=heard.append), Array(X, (4,))
    ways = ways_to_all_reduce(comm, x)
    ways |= {"foreign": lambda: comm.all_reduce(interface(X, (4,))), "last of many": ways["eager"]}
    call = ways[way]
    if way == "last of many":
        comm._core.backend.watchdog._own_spans_per_tick = 0
    call()
    until(lambda: not comm._core.faults.activity.spans)  # it has finished, so no clock runs
    let_the_watchdog_look(comm, 1)
    assert not heard
    for _ in range(5 * (way == "last of many")):
        call()
    fake.set(FAKE_STUCK_AFTER=fake.records() + (way != "last of many"))  # the span's start is reached
    began = time.monotonic()
    call()
    fake.calls()
    until(lambda: heard, 2)
    assert time.monotonic() - began > 0.3
    with ends_with(pl.CollectiveTimeoutError, 1, [], "has failed: (all_reduce of 4|replay).* within 0.3 s"):
        call()
    until(lambda: "ncclCommAbort" in fake.unread() and is_waiting_for_close(comm))
    assert fake.calls() == [START, ("ncclCommAbort", comm.handle)]
    comm.close()
    assert fake.calls() == [END]


def test_split_adds_two_threads(fake):
    comm = fake.comm()
    before = set(threading.enumerate())
    with comm.split(0):
        expected = ["pynccl_lite teardown", "pynccl_lite watchdog"]
        until(lambda: sorted(thread.name for thread in set(threading.enumerate()) - before) == expected, 2)


def test_slow_diagnosis_holds_up_no_other_communicator(fake):
    slow, other, go_on = fake.comm(timeout=0.02), fake.comm(timeout=0.02), threading.Event()
    fake.set(FAKE_BUSY=1)
    with mock.patch.object(slow._core.faults, "diagnose_and_fail", side_effect=lambda _: go_on.wait(10)) as diagnose:
        slow.all_reduce(Array(X, (4,)))
        until(lambda: diagnose.called)
        other.all_reduce(Array(X, (4,)))
        until(lambda: other.failure, 3)
        go_on.set()
    assert diagnose.call_count == 1


def test_call_is_timed_out_where_no_thread_can_start(fake):
    comm, slept = fake.comm(timeout=0.02, on_failure=lambda _: sleep()), []

    def sleep():
        began = clock.now()
        time.sleep(0.7)
        slept.append(clock.now() - began)

    comm.all_reduce(Array(X, (4,)))
    fake.set(FAKE_BUSY=1)
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        comm.all_reduce(Array(X, (4,)))
        until(lambda: slept, 4)
    assert slept[0] > 0.69  # though the clock's own thread was busy


def test_clock_lets_go_of_a_closed_communicators_watchdog(fake):
    with fake.comm() as comm:
        check = comm._core.backend.watchdog._check_clocks
        assert check in clock.checks
    assert check not in clock.checks


def test_call_behind_other_work_gets_ten_timeouts(fake):
    comm = fake.comm(timeout=0.15)
    fake.set(FAKE_BUSY=1)
    with ends_with(pl.CollectiveTimeoutError, 4, match="waited 1.5 s for earlier work on its stream", after=1.5):
        comm.all_reduce(Array(X, (4,)))
        until(lambda: comm.failure)
        comm.close()  # nothing else has told the program
    comm.close()


def test_error_inside_nccl_is_noticed_with_no_deadline_and_no_call(fake):
    comm = fake.comm(timeout=math.inf)
    fake.set(FAKE_ASYNC_ERROR=6)
    until(lambda: comm.failure, 2)
    comm.close()  # no result was lost
    assert "CommAbort" in names(fake.calls())


@pytest.mark.parametrize("first", [True, False])
def test_call_blocked_inside_nccl_is_ended_and_not_freed_under(fake, first):
    comm, x = fake.comm(timeout=0.2), Array(X, (4,))
    if not first:
        comm.recv(x, 0)
    fake.calls()
    fake.set(FAKE_STALL=1)
    with ends_with(pl.CollectiveTimeoutError, 3, after=0.2):
        comm.recv(x, 0)
        comm.synchronize()
    comm.close()
    assert names(fake.calls()) == ["GroupStart", "CommAbort", "Returned", "Recv", "GroupEnd"]


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("new.so", ["GroupStart", "CommAbort", "Returned", "AllReduce", "GroupEnd"]),
        ("old.so", ["Returned", "AllReduce", "CommAbort"]),
    ],
)
def test_abort_from_another_thread_frees_only_after_the_call_has_returned(fake, library, expected):
    fake.set(PYNCCL_LITE_NCCL_PATH=fake.folder / library)
    comm, x = fake.comm(watch=False), Array(X, (4,))
    for _ in range(2):
        comm.all_reduce(x)
    fake.calls()
    fake.set(FAKE_STALL=1)
    with ThreadPoolExecutor() as threads:
        stalled = threads.submit(comm.all_reduce, x)
        until(lambda: "stalled" in fake.unread())
        handle = comm._core.backend.handle
        with mock.patch.object(handle, "wait_until_unused", wraps=handle.wait_until_unused) as waiting:
            aborted = threads.submit(comm.abort)
            until(lambda: waiting.called)
        fake.set(FAKE_STALL=0)
        stalled.result()
        aborted.result()
    assert names(fake.calls()) == expected


def test_no_communicator_of_a_group_is_freed_under_its_first_connection(fake):
    first, second = fake.comm(timeout=0.2), fake.comm(timeout=0.2)
    fake.set(FAKE_STALL=1)
    with pytest.raises(pl.CollectiveTimeoutError), first.group(), second.group():
        for _ in range(8):  # each takes a while to notice the abort
            first.send(Array(X, (4,)), 0)
        second.recv(Array(OUT, (4,)), 0)
    second.close()
    assert [name for name in names(fake.calls()) if name in ("Recv", "GroupEnd")] == ["Recv", "GroupEnd", "GroupEnd"]


def test_kernels_are_stopped_only_after_the_failure_is_in_the_log(fake):
    fake.comm()
    seen = []
    with mock.patch.object(announce.log, "error", lambda *_: time.sleep(0.6) or seen.append(fake.calls())):
        fake.set(FAKE_ASYNC_ERROR=6)
        until(lambda: seen)
    assert seen == [[]]
    until(lambda: "CommAbort" in names(fake.calls()))


@pytest.mark.parametrize(("watch", "seconds"), [(True, 1.5), (False, 0.15)])
def test_wait_for_other_work_is_long_unless_that_may_be_an_unwatched_call(fake, watch, seconds):
    comm = fake.comm(timeout=0.15, watch=watch)
    fake.set(FAKE_BUSY=1)
    with ends_with(pl.CollectiveTimeoutError, seconds + 1, match=f"streams did not finish within {seconds} s"):
        comm.synchronize()


@pytest.mark.parametrize(("work", "status"), [("", 0), ("comm.all_reduce(x); wait_for_failure()", 1)])
def test_exit_status_tells_of_garbage_and_not_of_other_work(fake_libraries, work, status):
    program = f"""if True:
        import ctypes, os, time, types
        ctypes.CDLL({str(fake_libraries / "libcuda.so.1")!r})
        import pynccl_lite as pl
        x = types.SimpleNamespace(__cuda_array_interface__={interface(X, (4,)).__cuda_array_interface__})
        comm = pl.Communicator(bytes(128), 0, 2, device=0, timeout=0.05)
        def wait_for_failure():
            while comm.failure is None:
                time.sleep(0.01)
        os.environ["FAKE_BUSY"] = "1"
        {work}
        print("flushed", end="")
    """
    variables = {"PYNCCL_LITE_NCCL_PATH": fake_libraries / "new.so", "CUDA_VISIBLE_DEVICES": 0}
    result = python("-c", program, env=variables, status=status)
    assert (result.stdout, bool(result.stderr)) == ("flushed", bool(status))


@pytest.mark.parametrize("stuck", [0, 1])
def test_exit_hooks_of_c_are_skipped_only_while_nccl_is_still_busy(fake_libraries, tmp_path, stuck):
    program = f"""if True:
        import ctypes, os, pathlib, sys, threading, types
        ctypes.CDLL({str(fake_libraries / "libcuda.so.1")!r})
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"hook")), None)
        import pynccl_lite as pl
        comm = pl.Communicator(bytes(128), 0, 2, device=0)
        os.environ["FAKE_STALL"] = "{stuck}"
        x = types.SimpleNamespace(__cuda_array_interface__={interface(X, (4,)).__cuda_array_interface__})
        thread = threading.Thread(target=comm.recv, args=(x, 1), daemon=True)
        thread.start()
        while thread.is_alive() and "stalled" not in pathlib.Path(os.environ["FAKE_LOG"]).read_text():
            thread.join(0.01)
        libc.puts(b"buffered")
        sys.exit(7)
    """
    variables = {"PYNCCL_LITE_NCCL_PATH": fake_libraries / "old.so", "CUDA_VISIBLE_DEVICES": 0}
    variables["FAKE_LOG"] = tmp_path / "log"
    assert python("-c", program, env=variables, status=7).stdout == "buffered\n" + "hook\n" * (1 - stuck)


def test_init_or_split_that_fails_or_stalls_is_aborted(fake):
    def ending():
        seen = []
        until(lambda: seen.extend(names(fake.calls())) or "GroupEnd" in seen)
        return [name for name in seen if name.startswith(("Comm", "Returned"))]

    comm = fake.comm(timeout=0.2)
    fake.set(FAKE_RESULT_ncclCommInitRankConfig=2)
    pytest.raises(pl.NcclError, fake.comm).match("ncclSystemError")
    assert ending() == ["CommInitRankConfig", "CommAbort"]
    fake.set(FAKE_STALL_INIT=1)
    pytest.raises(pl.CollectiveTimeoutError, fake.comm, timeout=0.2).match("not all ranks arrived within 0.2 s")
    assert ending() == ["CommInitRankConfig", "CommAbort", "Returned"]
    pytest.raises(pl.CollectiveTimeoutError, comm.split, 0)
    comm.close()
    assert ending() == ["CommSplit", "CommAbort", "CommAbort", "Returned"]


def test_captured_call_joins_no_span_whose_event_is_asked_about(fake):
    comm, x, stream = fake.comm(), Array(X, (4,)), Stream(STREAM)
    gpu, comm._core.backend.watchdog._own_spans_per_tick = comm._core.backend.gpu, 0
    comm.all_reduce(x)
    let_the_watchdog_look(comm)
    with stream:
        for _ in range(3):
            comm.all_reduce(x)
        gpu.begin_capture(STREAM)
        comm.all_reduce(x)
        let_the_watchdog_look(comm, 3)
        comm.all_reduce(x)
        let_the_watchdog_look(comm)
        gpu.end_capture(STREAM)
    until(lambda: comm._core.faults.activity.overall() == "idle")
    assert fake.calls("invalidated") == []
    comm.barrier()


def test_unwatched_calls_record_no_event(fake):
    comm, x = fake.comm(watch=False), Array(X, (4,))
    call, before = comm.prepare("all_reduce", x), fake.records()
    for _ in range(3):
        comm.all_reduce(x)
        call()
    assert fake.records() == before


def test_communicators_that_share_resources_fail_together(fake):
    for shared in (0, 1):
        parent = fake.comm(split_share=shared)
        parent.split(0).abort()
        assert ("failed" in repr(parent)) == bool(shared)


def test_sharing_of_resources_may_be_set_in_nccls_file(fake, tmp_path):
    fake.set(NCCL_CONF_FILE=tmp_path / "nccl.conf")
    for shared in (0, 1):
        (tmp_path / "nccl.conf").write_text(f"NCCL_COMM_SPLIT_SHARE_RESOURCES={shared}\n")
        parent = fake.comm(split_share=1 - shared)
        parent.split(0).abort()
        assert ("failed" in repr(parent)) == bool(shared)


def test_bare_id_refuses_what_needs_a_rendezvous(fake):
    pytest.raises(pl.ArgumentError, pl.Communicator, UID, 0, 2, check=True).match("over a rendezvous")
    comm = fake.comm()
    pytest.raises(pl.ArgumentError, comm.recover).match("bare id")
    comm.all_reduce(Array(OUT, (4,)))
    assert names(fake.calls()) == ["AllReduce"]


def test_call_keeps_its_clock_when_another_threads_synchronize_ends_just_after_it(fake):
    comm, x = fake.comm(timeout=0.5), Array(0x7000_0000, (4,))
    for _ in range(2):
        comm.all_reduce(x)
    backend = comm._core.backend

    def make_a_call_that_sticks():
        if threading.current_thread() is waiter:
            fake.set(FAKE_STUCK_AFTER=fake.records() + 1)
            comm.all_reduce(x)

    waiter = threading.Thread(target=comm.synchronize)
    with mock.patch.object(backend, "_poll_own_kernels", make_a_call_that_sticks):
        waiter.start()
        waiter.join()
    try:
        until(lambda: isinstance(comm.failure, pl.CollectiveTimeoutError))
    finally:
        fake.set(FAKE_STUCK_AFTER=10**9)

"""One thread at a time in a communicator: the second is refused, and the first is not disturbed."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite.comm import internal

from ...fakes import Array, Stream
from ...jobs import fresh, until
from ..backends.test_nccl import OUT, X
from .test_launch import EACH_WAY, ways_to_all_reduce


def in_another_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def refused(call, *args, why="another thread is in a call"):
    pytest.raises(pl.ArgumentError, call, *args).match(why)


def all_calls(comm, x):
    """By name, each kind of call that both engines have. Each has run twice, and so takes its fastest path."""

    def grouped():
        with comm.group():
            comm.all_reduce(x)

    calls = {
        "eager": lambda: comm.all_reduce(x),
        "prepared": comm.prepare("all_reduce", x),
        "group": grouped,
        "barrier": comm.barrier,
        "json": lambda: comm.all_gather_json(1),
        "metrics": lambda: pl.reduce_metrics(1.0, comm),
        "compare": lambda: internal.compare_without_waiting(comm, "compare", ""),
        "split": lambda: comm.split(None),
        "window": lambda: comm.register(x, symmetric=True).close(),
    }
    for call in 2 * list(calls.values()):
        call()
    return calls


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("first", ["eager", "prepared", "group", "barrier", "split"])
def test_second_thread_is_refused_while_the_first_waits_for_a_peer(comm, first, check):
    with fresh(comm, timeout=10, check=check) as own, ThreadPoolExecutor(1) as thread:
        x, y = np.ones(4), np.ones(4)
        call, others = all_calls(own, x)[first], all_calls(own, y)
        x[:] = y[:] = 1
        recorded = len(own.history())
        if comm.rank == 0:
            with mock.patch.object(own._core.faults, "deadline", wraps=own._core.faults.deadline) as waits:
                running = thread.submit(call)
                until(lambda: waits.called)
            for other in others.values():
                refused(other)
            refused(own.prepare, "all_reduce", y)
            refused(own.register, y)
            refused(own.enable_low_latency)
            own.synchronize()
            comm.barrier()
            running.result()
        else:
            comm.barrier()
            call()
        assert len(own.history()) == recorded + 1
        assert x[0] == (1 if first in ("barrier", "split") else 2)
        assert own.all_reduce(y)[0] == 2


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("prepared", [False, True])
def test_threads_that_race_get_right_sums_or_are_refused(comm, prepared):
    def work(own):
        x, sums = np.empty(50_000), []
        call = own.prepare("all_reduce", x) if prepared else lambda: own.all_reduce(x)
        yield
        while len(sums) < 100:
            x[:] = 1
            with suppress(pl.ArgumentError):
                sums.append(call().sum())
        yield sums

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with fresh(comm, timeout=10) as own, ThreadPoolExecutor(2) as threads:
            workers = [work(own), work(own)]
            list(map(next, workers))
            assert list(threads.map(next, workers)) == [[100_000] * 100] * 2
    finally:
        sys.setswitchinterval(interval)


@contextmanager
def held_in(owner, method, call):
    """A block during which another thread makes the call, and stands in a method that it uses."""
    real, arrived, go_on = getattr(owner, method), threading.Event(), threading.Event()

    def stand(*args, **kwargs):
        if not arrived.is_set():
            arrived.set()
            go_on.wait(10)
        return real(*args, **kwargs)

    with mock.patch.object(owner, method, stand), ThreadPoolExecutor(1) as thread:
        running = thread.submit(call)
        try:
            assert arrived.wait(10)
            yield
        finally:
            go_on.set()
        running.result()


@EACH_WAY
def test_refused_call_reaches_neither_the_record_nor_the_gpu(fake, way):
    comm = fake.comm(timeout=5)  # short enough for each call to have a span of its own
    calls = ways_to_all_reduce(comm, Array(X, (4,)))
    for call in 2 * list(calls.values()):
        call()
    with held_in(comm._core.backend.watchdog, "open_span", calls[way]):
        fake.calls()
        history = comm.history()
        for call in (*calls.values(), comm.barrier, pl.capture(comm).__enter__):
            refused(call)
        assert (fake.calls(("nccl", "cuGraphLaunch")), comm.history()) == ([], history)
        assert comm._core.faults.activity.launching
    for call in calls.values():
        call()


def test_launch_on_two_communicators_is_refused_before_either_records_it(fake):
    free, busy, x = fake.comm(), fake.comm(), Array(X, (4,))
    with pl.capture(free, busy) as graph:
        free.all_reduce(x)
        busy.all_reduce(x)
    queue = internal.CallQueue()
    with free.group(), busy.group():
        free.all_reduce(x)
        busy.all_reduce(Array(OUT, (4,)))
    queue.close()
    history = free.history()
    with held_in(busy._core.backend, "wait", busy.barrier):
        refused(graph.replay)
        refused(queue.launch)
        assert free.history() == history
        in_another_thread(free.barrier)


def test_group_keeps_its_communicators_until_the_outermost_has_launched(fake):
    outer, inner, x = fake.comm(), fake.comm(), Array(X, (4,))
    with outer.group():
        with inner.group():
            inner.all_reduce(x)
            refused(in_another_thread, inner.group().__enter__)
            in_another_thread(inner.synchronize)
        refused(in_another_thread, inner.all_reduce, x)
    assert len(fake.calls("ncclAllReduce")) == 1
    in_another_thread(inner.all_reduce, x)


def test_call_does_not_slip_into_another_threads_prepare(fake):
    comm = fake.comm()
    with held_in(comm, "all_reduce", lambda: comm.prepare("all_reduce", Array(X, (4,)))()):
        refused(comm.broadcast, Array(OUT, (4,)))
    assert [call["operation"] for call in comm.history()] == ["all_reduce"]


def test_capture_takes_another_threads_call_only_if_its_current_stream_is_captured(fake):
    comm, second, x = fake.comm(), fake.comm(), Array(X, (4,))

    def like_autograd(stream):
        with stream:
            comm.all_reduce(x)

    with pl.capture(comm, second) as graph:
        for call in (
            lambda: comm.all_reduce(x),
            lambda: comm.all_reduce(x, stream=comm.stream),
            comm.group().__enter__,
            second.barrier,
        ):
            refused(in_another_thread, call, why="another thread is capturing")
        in_another_thread(like_autograd, Stream.current())
    graph.replay()
    assert comm.history()[-1]["count"] == 1
    in_another_thread(comm.all_reduce, x)


def test_call_does_not_slip_in_while_a_capture_begins(fake):
    comm = fake.comm()

    def capture():
        with pl.capture(comm):
            pass

    with held_in(sys.modules[pl.capture.__module__], "_meet_other_threads", capture):
        refused(comm.all_reduce, Array(X, (4,)))


def test_failure_comes_before_the_refusal(fake):
    comm, x = fake.comm(), Array(X, (4,))
    with comm.group():
        refused(in_another_thread, comm.all_reduce, x)
        fake.set(FAKE_ASYNC_ERROR=6)
        until(lambda: comm.failure)
        for call in (lambda: comm.all_reduce(x), comm.barrier):
            pytest.raises(pl.NcclError, in_another_thread, call).match("the communicator has failed")

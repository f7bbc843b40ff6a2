"""A communicator's states, and `comm.failure`."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pynccl_lite as pl
from pynccl_lite.comm.lifecycle import TRANSITIONS, Lifecycle

from ..fakes import Array
from ..jobs import fresh, until
from ..programs import ROOT
from .backends.test_nccl import X

EVENTS = {
    "start": Lifecycle.start,
    "fail": lambda lifecycle: lifecycle.fail(pl.Error()),
    "begin_close": Lifecycle.begin_close,
    "finish_close": lambda lifecycle: lifecycle.finish_close(abort=False),
    "finish_abort": lambda lifecycle: lifecycle.finish_close(abort=True),
    "forked": Lifecycle.forked,
}


def test_events_make_the_transitions_in_the_manual_and_no_others():
    rows = re.findall(r"^\| `([A-Z]+)` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [state for state, _ in rows] == [state.name for state in TRANSITIONS]
    documented = {(state, then) for state, text in rows for then in re.findall(r"`([A-Z]+)`", text)}
    made = set()
    for events in itertools.product(EVENTS.values(), repeat=4):
        lifecycle, states = Lifecycle(), []
        for event in events:
            states.append(lifecycle.state.name)
            event(lifecycle)
        states.append(lifecycle.state.name)
        made |= {pair for pair in itertools.pairwise(states) if pair[0] != pair[1]}
        assert (lifecycle.failure is not None) == ("FAILED" in states)
    assert made == documented


def test_of_threads_that_race_to_fail_and_to_close_one_wins():
    def race(lifecycle, gate, error):
        gate.wait()
        return lifecycle.fail(error), lifecycle.begin_close()

    errors = [pl.Error(str(number)) for number in range(8)]
    with ThreadPoolExecutor(len(errors)) as threads:
        for _ in range(100):
            lifecycle, gate = Lifecycle(), threading.Barrier(len(errors))
            futures = [threads.submit(race, lifecycle, gate, error) for error in errors]
            failed, closed = zip(*(future.result() for future in futures), strict=True)
            assert (sum(failed), sum(closed)) == (1, 1)
            assert lifecycle.failure is errors[failed.index(True)]


@pytest.mark.sizes(2)
def test_failure_is_none_until_there_is_one_and_then_stays(comm):
    with fresh(comm) as closed:
        pytest.raises(pl.ArgumentError, closed.all_reduce, None)
    assert closed.failure is None
    own = fresh(comm, timeout=30)
    assert own.failure is None
    comm.barrier()
    if comm.rank == 1:
        own.abort()
        assert own.failure is None  # it chose to, and has not failed
        return
    until(lambda: own.failure)  # with no call made
    failure = own.failure
    assert (type(failure), failure.ranks, str(failure)) == (pl.PeerLostError, [1], "rank 1 aborted its communicator")
    assert repr(own).endswith(", failed>")
    pytest.raises(pl.PeerLostError, own.barrier).match(f"barrier: the communicator has failed: {failure}")
    own.close()
    assert own.failure is failure and str(failure) == "rank 1 aborted its communicator"
    assert repr(own).endswith(", closed>")
    pytest.raises(AttributeError, setattr, own, "failure", None)


def test_reading_the_failure_does_not_silence_the_warning_of_garbage(fake):
    comm = fake.comm(timeout=0.02)
    fake.set(FAKE_BUSY=1)
    comm.all_reduce(Array(X, (4,)))
    until(lambda: comm.failure)
    assert pytest.raises(pl.CollectiveTimeoutError, comm.close).value is comm.failure


def test_change_of_mode_does_not_reopen_a_failed_communicator(fake):
    comm, x = fake.comm(), Array(X, (4,))
    calls = [lambda: comm.all_reduce(x), comm.prepare("all_reduce", x)]
    comm.all_reduce(x)
    with comm.change_state(enable=False):
        fake.set(FAKE_ASYNC_ERROR=6)
        until(lambda: comm.failure)
    fake.calls()
    for call in calls:
        pytest.raises(pl.NcclError, call).match("all_reduce: the communicator has failed")
    assert fake.calls("ncclAllReduce") == []

"""The order of the launch sequence, in `Launcher.launch` and in its copy for prepared calls."""

import threading
from unittest import mock

import pytest

import pynccl_lite as pl
from pynccl_lite.comm.fault.activity import Activity

from ...fakes import Array, Stream
from ...jobs import until
from ..backends.test_nccl import OUT, STREAM, X

EACH_WAY = pytest.mark.parametrize("way", ["eager", "side stream", "prepared", "group", "replay"])


def ways_to_all_reduce(comm, x):
    """By name, a function for each way in which a call reaches the launch sequence."""

    def grouped():
        with comm.group():
            comm.all_reduce(x)

    with pl.capture(comm) as graph:
        comm.all_reduce(x)
    return {
        "eager": lambda: comm.all_reduce(x),
        "side stream": lambda: comm.all_reduce(x, stream=Stream(STREAM)),
        "prepared": comm.prepare("all_reduce", x),
        "group": grouped,
        "replay": graph.replay,
    }


def call_for(comm, way):
    """A function that makes one all_reduce. It has run twice, so it is past its first connection."""
    call = ways_to_all_reduce(comm, Array(X, (4,)))[way]
    call()
    call()
    return call


def on_launching(comm, action):
    """Call action(value) after each change of the `launching` flag."""

    class Observed(Activity):
        def __setattr__(self, name, value):
            changed = name == "launching" and value != self.launching
            super().__setattr__(name, value)
            if changed:
                action(value)

    comm._core.faults.activity.__class__ = Observed


def note_steps(fake, comm):
    """Write the steps that run in Python into the stand-ins' log, between the C calls."""

    def note(line):
        with fake.log.open("a") as log:
            log.write(f"{line}\n")

    watchdog, entries = comm._core.backend.watchdog, comm._core.faults.recorder.entries
    before, open_span = len(entries), watchdog.open_span
    watchdog.open_span = lambda *args, **kwargs: note(f"span {len(entries) - before}") or open_span(*args, **kwargs)
    on_launching(comm, lambda value: note(f"launching {int(value)} {len(entries) - before}"))
    fake.calls()


def steps(fake):
    calls = fake.calls(("launching", "span", "cuEventRecord", "ncclAllReduce", "cuGraphLaunch"))
    return ["enqueue" if name in ("ncclAllReduce", "cuGraphLaunch") else (name, *rest) for name, *rest in calls]


@EACH_WAY
def test_steps_come_in_order(fake, way):
    comm = fake.comm(timeout=5)  # short enough for each call to have a span of its own
    call, event = call_for(comm, way), ("cuEventRecord", STREAM if way == "side stream" else 0)
    note_steps(fake, comm)
    call()
    assert steps(fake) == [("launching", 1, 0), ("span", 1), event, "enqueue", event, ("launching", 0, 1)]


def test_group_on_two_streams_is_recorded_once_and_timed_on_both(fake):
    comm = fake.comm(timeout=5)
    note_steps(fake, comm)
    with comm.group():
        comm.all_reduce(Array(X, (4,)), stream=Stream(11))
        comm.all_reduce(Array(OUT, (4,)), stream=Stream(12))
    first, *middle, last = steps(fake)
    assert (first, last) == (("launching", 1, 0), ("launching", 0, 2))
    assert middle[4:6] == ["enqueue"] * 2
    assert sorted(middle[:4]) == [("cuEventRecord", 11), ("cuEventRecord", 12), ("span", 2), ("span", 2)]
    assert sorted(middle[6:]) == [("cuEventRecord", 11), ("cuEventRecord", 12)]


@EACH_WAY
@pytest.mark.parametrize("watch", [True, False])
def test_call_that_loses_the_race_with_an_abort_never_reaches_nccl(fake, way, watch):
    comm = fake.comm(watch=watch)
    call, recorded = call_for(comm, way), len(comm.history())
    aborting = threading.Thread(target=comm.abort)

    def abort_just_now(launching):
        if launching:
            aborting.start()
            comm._core.faults.lifecycle.wait_until_closed()

    on_launching(comm, abort_just_now)
    fake.calls()
    pytest.raises(pl.ClosedError, call).match("the communicator is closed$")
    aborting.join()
    assert [name for name, *_ in fake.calls(("nccl", "cuGraphLaunch"))] == [
        "ncclGroupStart",
        "ncclCommAbort",
        "ncclGroupEnd",  # which frees it, and so shows that the flag was cleared
    ]
    assert len(comm.history()) == recorded


@EACH_WAY
def test_rank_is_still_launching_while_its_error_is_diagnosed(fake, way):
    comm, seen = fake.comm(), []
    call, faults = call_for(comm, way), comm._core.faults
    real = faults.diagnose_and_fail
    fake.set(FAKE_RESULT_ncclAllReduce=2, FAKE_RESULT_cuGraphLaunch=2)
    with mock.patch.object(faults, "diagnose_and_fail", lambda e: seen.append(faults.activity.launching) or real(e)):
        error = pytest.raises(pl.Error, call).value
    assert seen[0] and not faults.activity.launching
    assert str(comm.failure) == str(error)
    pytest.raises(type(error), call).match("the communicator has failed")


@EACH_WAY
def test_call_that_is_refused_in_another_thread_leaves_the_flag_to_the_launch_that_set_it(fake, way):
    """As when `on_failure` tries a call while the program's thread is inside NCCL, or just leaving it."""
    comm = fake.comm()
    call, faults = call_for(comm, way), comm._core.faults
    faults.fail_quietly(pl.Error("it has failed"))
    faults.activity.launching = True
    pytest.raises(pl.Error, call)
    assert faults.activity.launching  # or it could be freed under that thread

    require_open = faults.require_open

    def other_thread_leaves_meanwhile(op_name):
        faults.activity.launching = False
        require_open(op_name)

    with mock.patch.object(faults, "require_open", other_thread_leaves_meanwhile):
        pytest.raises(pl.Error, call)
    assert not faults.activity.launching  # or it would never be freed
    comm.close()
    until(lambda: "ncclGroupEnd" in fake.unread().partition("ncclCommAbort")[2], 1)

"""What the coordinator and a control client read from each other. Each must outlive nonsense, and blame its sender."""

import json
import queue
import socket
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pynccl_lite as pl
from pynccl_lite import timing
from pynccl_lite.cluster.address import Address
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import framing
from pynccl_lite.cluster.rendezvous.protocol import Rendezvous
from pynccl_lite.comm.fault import control_client
from pynccl_lite.comm.fault.activity import Activity
from pynccl_lite.comm.fault.flight_recorder import IDLE, FlightRecorder, OpInfo
from pynccl_lite.comm.lifecycle import Lifecycle

from .tools import altered, fewer

SECONDS = 20
UNEVEN = OpInfo("all_to_all", 3, "int8", 3, sizes=(1, 2), recv_sizes=(1, 1))


def record_of(*calls):
    record = FlightRecorder()
    for call in calls:
        record.write(call)
    return record


@contextmanager
def facing(rank, messages):
    """The control client of one of two ranks, with the queue of its failures. The other has sent it these messages."""
    ours, theirs = socket.socketpair()
    theirs.sendall(b"".join(map(framing.pack, messages)))
    lifecycle, failures, crashes = Lifecycle(), queue.Queue(), []
    met = Rendezvous({}, "name", {1 - rank: ours}, "127.0.0.1", b"")
    sent = OpInfo("send", 1, "int8", 1, peer=1 - rank, track=f"send {1 - rank}")
    before = set(threading.enumerate())
    with (
        mock.patch.object(threading, "excepthook", crashes.append),
        mock.patch.multiple(timing, DEATH_GRACE=0, COORDINATOR_TICK=0.001, STUCK_POLL=0.001),
    ):
        own = control_client.ControlClient(met, rank, 2, lifecycle, record_of(UNEVEN, sent), Activity(), failures.put)
        try:
            yield own, theirs, failures
        finally:
            lifecycle.begin_close()
            own.say_goodbye(None)
            theirs.close()
            for thread in set(threading.enumerate()) - before:
                thread.join(SECONDS)
                assert not thread.is_alive()
            if crashes:
                raise crashes[0].exc_value


def assert_clear(error):
    assert isinstance(error, pl.Error)
    assert all(isinstance(text, str) for text in error.args)
    assert all(isinstance(rank, int) for rank in getattr(error, "ranks", ()))


def as_sent(**messages):
    return {say: json.loads(json.dumps({"say": say, **message})) for say, message in messages.items()}


def sequences(messages):
    sound = st.sampled_from(list(messages.values()))
    return st.tuples(st.lists(sound, max_size=1), sound.flatmap(altered)).map(lambda pair: [*pair[0], pair[1]])


TURNS = {"all": 1, "recv 0": 0}
TO_THE_COORDINATOR = as_sent(
    report={"report": record_of(UNEVEN._replace(sizes=(1, 1), recv_sizes=(2, 1))).report(IDLE) | {"quiet": 1.5}},
    check={"call": UNEVEN},
    trouble={"trouble": [1, "MismatchError", "they differ", [0]]},
    goodbye={"turns": TURNS, "why": None},
    waiting={"turns": TURNS},
    recover={"address": "127.0.0.1:1", "patience": 5.0},
    here={},
)
REPORT = TO_THE_COORDINATOR["report"]


def outcome_on_rank_0(messages):
    """Rank 0 times out in a checked call. A last report, unless there is one, spares the wait for a silent rank."""
    last = [REPORT] * all(message.get("say") != "report" for message in messages)
    with mock.patch.object(timing, "report_wait", lambda _: 0.5), facing(0, messages + last) as (own, _, failures):
        own.start()
        with suppress(pl.CollectiveTimeoutError):
            own.check(UNEVEN, Deadline(0))
        own.send_failure(pl.CollectiveTimeoutError("it took too long"))
        return failures.get(timeout=SECONDS)


@fewer(2)
@given(sequences(TO_THE_COORDINATOR) | altered(REPORT).map(lambda report: [report]))
@example([REPORT | {"report": REPORT["report"] | {"quiet": float("nan")}}])
@example([REPORT | {"report": REPORT["report"] | {"calls": [[7, 0]]}}])
@example([TO_THE_COORDINATOR["check"] | {"call": UNEVEN._replace(sizes=(1,), recv_sizes=(2,))}])
@example([TO_THE_COORDINATOR["recover"] | {"patience": 10**400}])
def test_coordinator_reaches_a_diagnosis_whatever_a_rank_says(messages):
    error = outcome_on_rank_0(messages)
    assert_clear(error)
    assert "has died" not in str(error)
    if "makes no sense" in str(error):
        assert (type(error), error.ranks) == (pl.PeerLostError, [1])


@pytest.mark.parametrize("say", TO_THE_COORDINATOR)
def test_coordinator_finds_sense_in_each_unaltered_message(say):
    assert str(outcome_on_rank_0([TO_THE_COORDINATOR[say]])).startswith("on rank ")


DIAGNOSIS = ["MismatchError", "they differ", [0, 1], [[0], [1]], [], True]
FROM_THE_COORDINATOR = as_sent(
    verdict={"verdict": DIAGNOSIS},
    checked={"verdict": DIAGNOSIS},
    left={"rank": 0, "turns": TURNS},
    recovered={"survivors": [0, 1], "address": "127.0.0.1:1"},
    inquire={},
    ping={},
) | {"kept waiting": {"say": "recovered", "absent": [0]}}


def outcomes_on_rank_1(messages):
    """Of each question that a program can put, once the coordinator has said all this and hung up."""
    with facing(1, [FROM_THE_COORDINATOR["ping"], *messages]) as (own, theirs, failures):
        theirs.shutdown(socket.SHUT_WR)
        own.start()
        outcomes = []
        for ask in (
            lambda: (found := own.check(UNEVEN, Deadline(SECONDS))) and found.error_on(1),
            lambda: own.diagnose(pl.CollectiveTimeoutError("it took too long")),
            lambda: own.find_survivors(Address("127.0.0.1", 2), Deadline(SECONDS)),
        ):
            try:
                outcomes.append(ask())
            except pl.Error as error:
                outcomes.append(error)
    return [*outcomes, *failures.queue]


@fewer(2)
@given(sequences(FROM_THE_COORDINATOR))
def test_control_client_gives_an_answer_or_a_clear_error_whatever_the_coordinator_says(messages):
    for outcome in filter(None, outcomes_on_rank_1(messages)):
        if isinstance(outcome, tuple):
            assert 1 in outcome[0] and all(isinstance(rank, int) for rank in outcome[0])
        else:
            assert_clear(outcome)


def test_control_client_finds_sense_in_the_unaltered_messages_and_names_rank_0_for_others():
    checked, explained, survivors, *_ = outcomes_on_rank_1(
        [FROM_THE_COORDINATOR[say] for say in ("inquire", "left", "checked", "verdict", "recovered")]
    )
    assert [(type(each), str(each), each.ranks) for each in (checked, explained)] == [
        (pl.MismatchError, "they differ", [0])
    ] * 2
    assert survivors == ([0, 1], ("127.0.0.1", 1))
    assert "did not call it in time" in str(outcomes_on_rank_1([FROM_THE_COORDINATOR["kept waiting"]])[2])
    failure = outcomes_on_rank_1([{"say": "verdict"}])[-1]
    assert (str(failure), failure.ranks) == ("rank 0 sent a message that makes no sense", [0])

"""What the hub and a liaison read from each other. Either must outlive nonsense, and blame only who sent it."""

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
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import framing
from pynccl_lite.cluster.rendezvous.handshake import Meeting
from pynccl_lite.comm.fault import control_client, coordinator
from pynccl_lite.comm.fault.flight_recorder import IDLE, WAITING, FlightRecorder, OpInfo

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
    """The liaison of one of two ranks, with the queue of its failures. The other rank has sent it these messages."""
    ours, theirs = socket.socketpair()
    theirs.sendall(b"".join(map(framing.pack, messages)))
    meeting, failures, crashes = Meeting({}, "name", {1 - rank: ours}, "127.0.0.1", b""), queue.Queue(), []
    sent = OpInfo("send", 1, "int8", 1, peer=1 - rank, track=f"send {1 - rank}")
    before = set(threading.enumerate())
    with (
        mock.patch.object(threading, "excepthook", crashes.append),
        mock.patch.multiple(coordinator, MOURNING_SECONDS=0, _TICK_SECONDS=0.001),
        mock.patch.multiple(control_client, MOURNING_SECONDS=0, _TICK_SECONDS=0.001),
    ):
        own = control_client.Liaison(meeting, rank, 2, record_of(UNEVEN, sent), lambda: WAITING, failures.put)
        try:
            yield own, theirs, failures
        finally:
            own.leave(None)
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
TO_THE_HUB = as_sent(
    report={"report": record_of(UNEVEN._replace(sizes=(1, 1), recv_sizes=(2, 1))).report(IDLE) | {"quiet": 1.5}},
    check={"call": UNEVEN},
    trouble={"trouble": [1, "MismatchError", "they differ", [0]]},
    goodbye={"turns": TURNS, "why": None},
    waiting={"turns": TURNS},
    recover={"address": "127.0.0.1:1", "patience": 5.0},
    here={},
)
REPORT = TO_THE_HUB["report"]


def outcome_on_rank_0(messages):
    """Rank 0 times out in a checked call. A last report, unless there is one, spares the wait for a silent rank."""
    last = [REPORT] * all(message.get("say") != "report" for message in messages)
    with mock.patch.object(coordinator, "INQUIRY_SECONDS", 0.5), facing(0, messages + last) as (own, _, failures):
        own.start()
        with suppress(pl.CollectiveTimeoutError):
            own.check(UNEVEN, Deadline(0))
        own.tell(pl.CollectiveTimeoutError("it took too long"))
        return failures.get(timeout=SECONDS)


@fewer(2)
@given(sequences(TO_THE_HUB) | altered(REPORT).map(lambda report: [report]))
@example([REPORT | {"report": REPORT["report"] | {"quiet": float("nan")}}])
@example([REPORT | {"report": REPORT["report"] | {"calls": [[7, 0]]}}])
@example([TO_THE_HUB["check"] | {"call": UNEVEN._replace(sizes=(1,), recv_sizes=(2,))}])
@example([TO_THE_HUB["recover"] | {"patience": 10**400}])
def test_hub_reaches_a_verdict_whatever_a_rank_says(messages):
    error = outcome_on_rank_0(messages)
    assert_clear(error)
    assert "has died" not in str(error)
    if "makes no sense" in str(error):
        assert (type(error), error.ranks) == (pl.PeerLostError, [1])


@pytest.mark.parametrize("say", TO_THE_HUB)
def test_hub_finds_sense_in_each_unaltered_message(say):
    assert str(outcome_on_rank_0([TO_THE_HUB[say]])).startswith("on rank ")


VERDICT = ["MismatchError", "they differ", [0, 1], [[0], [1]], [], True]
FROM_THE_HUB = as_sent(
    verdict={"verdict": VERDICT},
    checked={"verdict": VERDICT},
    left={"rank": 0, "turns": TURNS},
    recovered={"survivors": [0, 1], "address": "127.0.0.1:1"},
    inquire={},
    ping={},
) | {"kept waiting": {"say": "recovered", "absent": [0]}}


def outcomes_on_rank_1(messages):
    """Of each question that a program can put, once the hub has said all this and hung up."""
    with facing(1, [FROM_THE_HUB["ping"], *messages]) as (own, theirs, failures):
        theirs.shutdown(socket.SHUT_WR)
        own.start()
        outcomes = []
        for ask in (
            lambda: (verdict := own.check(UNEVEN, Deadline(SECONDS))) and verdict.error_on(1),
            lambda: own.explain(pl.CollectiveTimeoutError("it took too long")),
            lambda: own.survivors(Deadline(SECONDS)),
        ):
            try:
                outcomes.append(ask())
            except pl.Error as error:
                outcomes.append(error)
    return [*outcomes, *failures.queue]


@fewer(2)
@given(sequences(FROM_THE_HUB))
def test_liaison_gives_an_answer_or_a_clear_error_whatever_the_hub_says(messages):
    for outcome in filter(None, outcomes_on_rank_1(messages)):
        if isinstance(outcome, tuple):
            assert 1 in outcome[0] and all(isinstance(rank, int) for rank in outcome[0])
        else:
            assert_clear(outcome)


def test_liaison_finds_sense_in_the_unaltered_messages_and_names_rank_0_for_others():
    checked, explained, survivors, *_ = outcomes_on_rank_1(
        [FROM_THE_HUB[say] for say in ("inquire", "left", "checked", "verdict", "recovered")]
    )
    assert [(type(each), str(each), each.ranks) for each in (checked, explained)] == [
        (pl.MismatchError, "they differ", [0])
    ] * 2
    assert survivors == ([0, 1], ("127.0.0.1", 1))
    assert "did not call it in time" in str(outcomes_on_rank_1([FROM_THE_HUB["kept waiting"]])[2])
    failure = outcomes_on_rank_1([{"say": "verdict"}])[-1]
    assert (str(failure), failure.ranks) == ("rank 0 sent a message that makes no sense", [0])

"""What ranks read from each other on a control channel. Each must outlive nonsense, and blame its sender."""

import json
import queue
import socket
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pynccl_lite as pl
from pynccl_lite import timing
from pynccl_lite.cluster.address import Address, listen
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import framing, router
from pynccl_lite.comm.fault import digests, protocol
from pynccl_lite.comm.fault.activity import Activity
from pynccl_lite.comm.fault.announce import Identity
from pynccl_lite.comm.fault.control_client import ControlClient
from pynccl_lite.comm.fault.flight_recorder import IDLE, FlightRecorder, OpInfo
from pynccl_lite.comm.lifecycle import Lifecycle
from pynccl_lite.comm.membership.member import Member
from pynccl_lite.comm.membership.protocol import Request
from pynccl_lite.comm.membership.view import View

from .tools import altered, fewer

SECONDS = 20
UNEVEN = OpInfo("all_to_all", 3, "int8", 3, sizes=(1, 2), recv_sizes=(1, 1))
OTHER = "127.0.0.1:1"
COORDINATOR, CLIENT = protocol.topics("name")


def record_of(*calls):
    record = FlightRecorder()
    for call in calls:
        record.write(call)
    return record


@contextmanager
def router_facing(topic, messages):
    """A router that has not started, and the other end of its one channel, which has sent these messages."""
    ours, theirs = socket.socketpair()
    theirs.sendall(b"".join(framing.pack(message | {"to": topic}) for message in messages))
    own = router.Router(listen(Address("127.0.0.1", 0)), b"key", {OTHER: ours})
    with (
        theirs,
        mock.patch.object(router.log, "exception") as crashed,
        mock.patch.object(own, "_channel_to", lambda peer: own._by_peer.get(peer, [None])[0]),  # it connects to no one
        mock.patch.multiple(timing, DEATH_GRACE=0, STUCK_POLL=0.001, REPORT_WAIT=0.2, RECOVERY_GRACE=0.01),
    ):
        try:
            yield own, theirs
        finally:
            for subscribed in list(own._subscribers):
                own.unsubscribe(subscribed)
    crashed.assert_not_called()


@contextmanager
def facing(rank, messages):
    """The control client of one of two ranks, with the queue of its failures. The other sends it these messages."""
    with router_facing(CLIENT if rank else COORDINATOR, messages) as (own, theirs):
        addresses = [OTHER, own.address] if rank else [own.address, OTHER]
        record = record_of(UNEVEN, OpInfo("send", 1, "int8", 1, peer=1 - rank, track=f"send {1 - rank}"))
        failures = queue.Queue()
        client = ControlClient(own, addresses, Identity("name", rank, 2), Lifecycle(), record, Activity(), failures.put)
        own.start()
        yield client, theirs, failures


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
THEIR_RECORD = record_of(UNEVEN._replace(sizes=(1, 1), recv_sizes=(2, 1))).snapshot(IDLE)
THEIR_CALLS = digests.calls_on(THEIR_RECORD, ["0 all"])
TO_THE_COORDINATOR = as_sent(
    hello={"info": {"engine": "host"}},
    report={"report": digests.summary(THEIR_RECORD, 1, 2) | {"quiet": 1.5, "calls": THEIR_CALLS}},
    calls={"calls": THEIR_CALLS},
    check={"call": UNEVEN},
    failure={"failure": [1, "MismatchError", "they differ", [0]]},
    goodbye={"turns": TURNS, "why": None},
    waiting={"turns": TURNS},
    sleeping={"number": 1, "root": 0},
    arrived={"number": 1},
)
REPORT = TO_THE_COORDINATOR["report"]


def outcome_on_rank_0(messages):
    """Rank 0 times out in a checked call. A last report, unless there is one, spares the wait for a silent rank."""
    last = [REPORT] * all(message.get("say") != "report" for message in messages)
    with facing(0, messages + last) as (own, _, failures):
        with suppress(pl.CollectiveTimeoutError):
            own.check(UNEVEN, Deadline(0))
        own.send_failure(pl.CollectiveTimeoutError("it took too long"))
        return failures.get(timeout=SECONDS)


@fewer(2)
@given(sequences(TO_THE_COORDINATOR) | altered(REPORT).map(lambda report: [report]))
@example([REPORT | {"report": REPORT["report"] | {"quiet": float("nan")}}])
@example([REPORT | {"report": REPORT["report"] | {"calls": [[7, 0]]}}])
@example([TO_THE_COORDINATOR["check"] | {"call": UNEVEN._replace(sizes=(1,), recv_sizes=(2,))}])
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
    decision={"decision": {}},
    wake={},
    **{"arrived?": {"number": 1}, "report?": {}, "calls?": {"pages": ["0 all"], "whole": [["all", 0]]}},
)


def outcomes_on_rank_1(messages):
    """Of each question that a program can put, once the coordinator has said all this and hung up."""
    with facing(1, messages) as (own, theirs, failures):
        theirs.shutdown(socket.SHUT_WR)
        outcomes = []
        for ask in (
            lambda: (found := own.check(UNEVEN, Deadline(SECONDS))) and found.error_on(1),
            lambda: own.diagnose(pl.CollectiveTimeoutError("it took too long")),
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
        assert_clear(outcome)


def test_control_client_finds_sense_in_the_unaltered_messages_and_names_rank_0_for_others():
    checked, explained, *_ = outcomes_on_rank_1(
        [FROM_THE_COORDINATOR[say] for say in ("decision", "report?", "calls?", "left", "checked", "verdict")]
    )
    assert [(type(each), str(each), each.ranks) for each in (checked, explained)] == [
        (pl.MismatchError, "they differ", [0])
    ] * 2
    failure = outcomes_on_rank_1([{"say": "verdict"}])[-1]
    assert (str(failure), failure.ranks) == ("rank 0 sent a message that makes no sense", [0])


STARTED = {"started": [0, "name"]}
TO_A_MEMBER = as_sent(
    request=STARTED | {"request": Request(False, False, 0, 1.0, 1, 0), "void": []},
    view=STARTED | {"view": View("next", 1, 1, [OTHER], [1]), "gone": []},
    refusal=STARTED | {"error": "PeerLostError", "text": "no", "ranks": [1]},
    join={"rank": 1},
    **dict.fromkeys(("ping", "withdraw", "knock"), STARTED),
)


def outcome_of_recover(messages):
    with router_facing("name", messages) as (own, _):
        member = Member(own, "name", View.first("name", [own.address, OTHER]), {"a": "job"})
        own.start()
        try:
            return member.next_view(Request(False, False, 0, 0.01, 0, 0), Deadline(0.01))
        except pl.Error as error:
            return error


@fewer(2)
@given(sequences(TO_A_MEMBER))
@example([TO_A_MEMBER["request"] | {"request": [False, False, 10**30, 1.0, 1, 1, 0]}])
def test_leader_decides_or_gives_a_clear_error_whatever_a_rank_says(messages):
    outcome = outcome_of_recover(messages)
    if not isinstance(outcome, View):
        assert_clear(outcome)


def test_leader_finds_sense_in_the_unaltered_request_and_view():
    assert outcome_of_recover([TO_A_MEMBER["request"]]).previous_ranks == [0, 1]
    assert "rank 1 went on without this rank" in str(outcome_of_recover([TO_A_MEMBER["view"]]))

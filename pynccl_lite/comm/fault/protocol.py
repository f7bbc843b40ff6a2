"""The messages between a rank's control client and the coordinator, and parsers for their fields.

A message is a JSON object whose "say" is one of `Kind`. Its strings are part of the rendezvous's PROTOCOL: change them
only together with that version, so that a rank of another release is refused and not misunderstood.
"""

from typing import Any

from ...cluster.rendezvous.framing import ProtocolError, field, list_of, parse_seconds
from ...errors import RANK_ERRORS
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import JSON_FIELDS, REQUIRED_FIELDS, SIZES_SHOWN, OpInfo, Position, RankReport, Turns


def topics(name: str) -> tuple[str, str]:
    """Those of a communicator's coordinator, and of its control clients."""
    return f"{name} coordinator", f"{name} client"


class Kind:
    """Each kind of message, with its fields. "->" goes from a rank to the coordinator, and "<-" back to all ranks."""

    # Starting, for a communicator that had no rendezvous of its own
    INVITATION = "invitation"  # <- The coordinator has started. A rank that was there before it says HELLO again.
    HELLO = "hello"  # -> info: a RankInfo
    ALL_HERE = "all here"  # <- To rank 0 alone.
    DECISION = "decision"  # -> decision. From rank 0, and then <- to all.

    # After a failure on any rank
    FAILURE = "failure"  # -> failure: a RankFailure
    REQUEST_REPORT = "report?"  # <- To the ranks that have sent none.
    REPORT = "report"  # -> report: a `summary`. It also comes unasked, before FAILURE and after GOODBYE.
    REQUEST_CALLS = "calls?"  # <- pages, whole: for `calls_on`. To one rank.
    CALLS = "calls"  # -> calls
    KEEPALIVE = "keepalive"  # <- Also ->, where it only opens the channel.
    DIAGNOSIS = "verdict"  # <- verdict: a Diagnosis. A communicator gets one at most.

    # Before each collective, with check=True
    CHECK = "check"  # -> call: an OpInfo
    CHECK_RESULT = "checked"  # <- verdict: a Diagnosis, or null if all calls match

    # Before a collective whose place in the windows was not foreseen
    CHECK_WINDOWS = "windows"  # -> turn, call. If all ranks match, a CHECK_RESULT follows, and else a DIAGNOSIS.

    # Before `broadcast_bytes` or a JSON call with a timeout of its own. These "<-" go to some ranks.
    SLEEPING = "sleeping"  # -> number: of that call; root: the rank that it waits for, or null for all
    REQUEST_ARRIVAL = "arrived?"  # <- number
    ARRIVED = "arrived"  # -> number: of its last such call. It also comes unasked, before GOODBYE.
    WAKE = "wake"  # <-

    # How far ranks have got. These "<-" go to one rank.
    REQUEST_PROGRESS = "progress?"  # <-
    PROGRESS = "progress"  # -> made, finished, perhaps: turns, as `Activity` tells them
    CLOSING = "closing"  # -> the same. It is sent again until no rank is awaited.
    AWAITED = "awaited"  # <- ranks: those that it must wait for; silent, unsure: whether all of them are

    # Closing
    RANK_CLOSING = "a rank closes"  # <- Sent for the first CLOSING.
    GOODBYE = "goodbye"  # -> turns; why: null, or the reason for an abort, which fails all ranks
    RANK_LEFT = "left"  # <- rank, turns. Sent for the first rank to close, and for rank 0.
    STUCK = "waiting"  # -> turns. After RANK_LEFT or RANK_CLOSING, from a rank whose call goes on waiting.
    GOODBYE_HEARD = "goodbye heard"  # <- To that rank, after its last word.


def parse_turns(value: Any) -> Turns:
    list_of(list(field(value, dict).values()), int)
    return dict(value)


def parse_call(value: Any, *lengths: int) -> OpInfo:
    """`lengths` are those that its lists of sizes may have."""
    if not REQUIRED_FIELDS <= len(field(value, list)) <= len(JSON_FIELDS):
        raise ProtocolError
    for part, (kind, optional) in zip(value, JSON_FIELDS.values(), strict=False):
        if part is not None or not optional:
            field(part, kind)
        if type(part) is list and len(list_of(part, int)) not in lengths:
            raise ProtocolError
    return OpInfo.from_json(value)


def parse_calls(value: Any, world_size: int) -> dict[Position, OpInfo]:
    calls = {}
    for fields, turns in value:
        call = parse_call(fields, world_size, min(world_size, SIZES_SHOWN + 1))
        calls.update({(call.track, turn): call for turn in list_of(turns, int)})
    return calls


def parse_position(value: Any) -> Position:
    track, turn = value
    return field(track, str), field(turn, int)


def parse_summary(value: Any) -> tuple[RankReport, dict[str, int], dict[Position, int]]:
    """The report without its calls, the digests by page, and the balances."""
    last = None
    if value["last"] is not None:
        track, text = list_of(value["last"], str)
        last = track, text
    turns, quiet = parse_turns(value["turns"]), parse_seconds(value["quiet"])
    balances = {parse_position(position): field(balance, int) for *position, balance in value["balances"]}
    return RankReport(field(value["activity"], str), turns, {}, quiet, last), parse_turns(value["digests"]), balances


def parse_failure(value: Any) -> RankFailure:
    rank, error, text, ranks = value
    return RankFailure(field(rank, int), field(error, str), field(text, str), list_of(ranks, int))


def parse_diagnosis(value: Any) -> Diagnosis:
    error, text, ranks, tied, absent, explains = value
    if error not in RANK_ERRORS:
        raise ProtocolError
    groups = [list_of(group, int) for group in tied]
    return Diagnosis(error, field(text, str), list_of(ranks, int), groups, list_of(absent, int), field(explains, bool))

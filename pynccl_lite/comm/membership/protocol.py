"""The messages about membership, and parsers for their fields. They are part of the rendezvous's PROTOCOL.

Each message of a member also has "started": the epoch and name of the newest view that it knows to have started,
and "void": the names of later ones that can start nowhere.
"""

from typing import Any, NamedTuple

from ...cluster.rendezvous.framing import ProtocolError, field, list_of, parse_name, parse_seconds
from ...errors import RANK_ERRORS, Error
from .view import View

MAX_EXTRA_RANKS = 2**16  # in one `grow`


class Kind:
    """Each kind of message, with its fields."""

    PING = "ping"
    PONG = "pong"

    # Between a member and its leader
    REQUEST = "request"  # request: a Request; silent: the ranks that did not answer during an earlier try
    WITHDRAW = "withdraw"
    VIEW = "view"  # view, gone. Also to newcomers that are taken in, and to ranks that are left out.
    REFUSAL = "refusal"  # error, text, ranks; silent

    # Between a newcomer and any member
    KNOCK = "knock"
    WELCOME = "welcome"  # job: what a newcomer must know; addresses; leader, or null. It comes again if they change.
    JOIN = "join"  # rank: the number that it would like, or null


class Request(NamedTuple):
    """One rank's call of `recover` or `grow`."""

    replace: bool
    quorum: bool
    extra_ranks: int  # 0 unless it is `grow`
    seconds: float  # that it has left
    rank: int  # in the communicator that it was called on
    generation: int  # of that one
    epoch: int = 0  # the greatest that the rank knows of

    def __str__(self) -> str:
        return (
            f"grow({self.extra_ranks})"
            if self.extra_ranks
            else f"recover(replace={self.replace}, quorum={self.quorum})"
        )

    @property
    def op_name(self) -> str:
        return "grow" if self.extra_ranks else "recover"


def parse_request(value: Any) -> Request:
    replace, quorum, count, seconds, *numbers = value
    rank, generation, epoch = list_of(numbers, int)
    replace, quorum = list_of([replace, quorum], bool)
    if not 0 <= field(count, int) <= MAX_EXTRA_RANKS:
        raise ProtocolError
    return Request(replace, quorum, count, parse_seconds(seconds), rank, generation, epoch)


def parse_view(value: Any) -> View:
    name, epoch, generation, addresses, previous = value
    if len(set(list_of(addresses, str))) != len(addresses) or len(field(previous, list)) != len(addresses):
        raise ProtocolError
    list_of([rank for rank in previous if rank is not None], int)
    return View(parse_name(name), field(epoch, int), field(generation, int), addresses, previous)


def parse_refusal(message: Any) -> Error:
    return RANK_ERRORS[message["error"]](field(message["text"], str), list_of(message["ranks"], int))

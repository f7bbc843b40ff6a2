"""Reading the parts of what ranks and the hub say to each other. One that makes no sense raises one of NONSENSE."""

import math
from itertools import chain
from typing import Any

from ...cluster.rendezvous.framing import ProtocolError, field, list_of
from ...errors import RANK_ERRORS
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import JSON_FIELDS, OpInfo, RankReport

NONSENSE = (ProtocolError, LookupError, OverflowError, TypeError, ValueError)


def seconds(value: Any) -> float:
    if not math.isfinite(value):
        raise ProtocolError
    return float(value)


def turns(value: Any) -> dict[str, int]:
    list_of(list(field(value, dict).values()), int)
    return dict(value)


def call(value: Any, world_size: int) -> OpInfo:
    for part, (kind, optional) in zip(field(value, list), JSON_FIELDS.values(), strict=True):
        if part is not None or not optional:
            field(part, kind)
        if type(part) is list and len(list_of(part, int)) != world_size:
            raise ProtocolError
    return OpInfo.from_json(value)


def report(value: Any, world_size: int) -> RankReport:
    for kind in value["kinds"]:
        call(kind, world_size)
    list_of(list(chain.from_iterable(value["calls"])), int)
    field(value["activity"], str)
    return RankReport.from_json(value)._replace(turns=turns(value["turns"]), quiet=seconds(value["quiet"]))


def trouble(value: Any) -> RankFailure:
    rank, error, text, ranks = value
    return RankFailure(field(rank, int), field(error, str), field(text, str), list_of(ranks, int))


def verdict(value: Any) -> Diagnosis:
    error, text, ranks, tied, absent, explains = value
    if error not in RANK_ERRORS:
        raise ProtocolError
    camps = [list_of(camp, int) for camp in tied]
    return Diagnosis(error, field(text, str), list_of(ranks, int), camps, list_of(absent, int), field(explains, bool))

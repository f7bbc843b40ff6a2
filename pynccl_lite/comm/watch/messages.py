"""Reading the parts of what ranks and the hub say to each other. One that makes no sense raises one of NONSENSE."""

import math
from itertools import chain
from typing import Any

from ...cluster.wire import Garbled, field, list_of
from ...errors import RANK_ERRORS
from .blame import Trouble, Verdict
from .record import JSON_FIELDS, About, Report

NONSENSE = (Garbled, LookupError, OverflowError, TypeError, ValueError)


def seconds(value: Any) -> float:
    if not math.isfinite(value):
        raise Garbled
    return float(value)


def turns(value: Any) -> dict[str, int]:
    list_of(list(field(value, dict).values()), int)
    return dict(value)


def call(value: Any, world_size: int) -> About:
    for part, (kind, optional) in zip(field(value, list), JSON_FIELDS.values(), strict=True):
        if part is not None or not optional:
            field(part, kind)
        if type(part) is list and len(list_of(part, int)) != world_size:
            raise Garbled
    return About.unpacked(value)


def report(value: Any, world_size: int) -> Report:
    for kind in value["kinds"]:
        call(kind, world_size)
    list_of(list(chain.from_iterable(value["calls"])), int)
    field(value["activity"], str)
    return Report.unpacked(value)._replace(turns=turns(value["turns"]), quiet=seconds(value["quiet"]))


def trouble(value: Any) -> Trouble:
    rank, error, text, ranks = value
    return Trouble(field(rank, int), field(error, str), field(text, str), list_of(ranks, int))


def verdict(value: Any) -> Verdict:
    error, text, ranks, tied, absent, explains = value
    if error not in RANK_ERRORS:
        raise Garbled
    camps = [list_of(camp, int) for camp in tied]
    return Verdict(error, field(text, str), list_of(ranks, int), camps, list_of(absent, int), field(explains, bool))

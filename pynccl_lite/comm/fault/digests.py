"""What a rank tells the coordinator of its flight recorder: digests first, and calls only when it is asked for them.

The calls of a track are cut into pages, at the same turns on every rank, and each page has a digest. An uneven
`all_to_all` has other sizes on each rank, so it also has a balance: a checksum of what the rank sends, less one of
what it expects. If all sizes fit, the ranks' balances add up to zero.
"""

import functools
import operator
import random
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from .flight_recorder import SIZES_SHOWN, OpInfo, Position, RankReport

PAGE_TURNS = 256
# An uneven call has a size for each rank. This bounds the work of a rank, a message, and all ranks' balances together.
_MAX_SIZES = 100_000


def page_of(position: Position) -> str:
    """The name of a call's page, such as "3 send 1"."""
    track, turn = position
    return f"{turn // PAGE_TURNS} {track}"


def summary(report: RankReport, rank: int, world_size: int, finished: int = 0) -> dict[str, Any]:
    """All of a report but its calls, as JSON. `finished` collectives are known to have finished."""
    pages: dict[str, list[int]] = defaultdict(list)
    uneven = []
    fingerprint = functools.cache(lambda call: zlib.crc32(repr(call.fingerprint()).encode()))
    for position, call in _newest(report):
        pages[page_of(position)] += position[1], fingerprint(call)
        if call.sizes and call.recv_sizes:
            uneven.append((position, call.sizes, call.recv_sizes))
    # A GPU hangs at its oldest unfinished call, however many have been enqueued since. A peer may be just ahead.
    count = 1 + _MAX_SIZES // (2 * world_size)
    unfinished = [each for each in uneven[count:] if each[0][1] >= finished - 2]
    balances = [[*position, _balance(rank, *sizes)] for position, *sizes in uneven[:count] + unfinished[-count:]]
    digests = {page: hash(tuple(numbers)) for page, numbers in pages.items()}
    return report._replace(calls={})._asdict() | {"calls": [], "digests": digests, "balances": balances}


def calls_on(report: RankReport, pages: Collection[str], whole: Collection[Position] = ()) -> list[Any]:
    """The calls on these pages and at these positions, as JSON: each distinct one, and then its turns.

    Only at the positions does an uneven all_to_all have more sizes than a message shows.
    """
    turns = defaultdict(list)
    for position, call in _newest(report):
        if position in whole:
            turns[call].append(position[1])
        elif page_of(position) in pages:
            turns[_cut_short(call)].append(position[1])
    return [[call.as_list(), its_turns] for call, its_turns in turns.items()]


def last_pages(report: RankReport) -> set[str]:
    """Those that a rank sends unasked as it closes, since it cannot be asked later."""
    return set(map(page_of, list(report.calls)[-PAGE_TURNS // 8 :]))


def _newest(report: RankReport) -> Iterable[tuple[Position, OpInfo]]:
    """Newest first, for as long as their distinct sizes fit."""
    distinct, room = set(), _MAX_SIZES
    for position, call in reversed(report.calls.items()):
        if call.sizes and call not in distinct:
            if room < 0:
                return
            distinct.add(call)
            room -= len(call.sizes)
        yield position, call


def _cut_short(call: OpInfo) -> OpInfo:
    if not (call.sizes and call.recv_sizes):
        return call
    return call._replace(sizes=call.sizes[: SIZES_SHOWN + 1], recv_sizes=call.recv_sizes[: SIZES_SHOWN + 1])


def _balance(rank: int, sizes: tuple[int, ...], recv_sizes: tuple[int, ...]) -> int:
    """Each size counts with its sender's weight times its receiver's, so that errors do not cancel out."""
    of_sender, of_receiver = _weights(len(sizes))
    sent = of_sender[rank] * sum(map(operator.mul, of_receiver, sizes))
    expected = of_receiver[rank] * sum(map(operator.mul, of_sender, recv_sizes))
    return int(sent - expected)


@functools.lru_cache(4)
def _weights(world_size: int) -> tuple[list[int], list[int]]:
    draw = random.Random(0).random  # the same on all ranks, in every version of Python
    weights = [1 + int(draw() * 2**29) for _ in range(2 * world_size)]
    return weights[::2], weights[1::2]

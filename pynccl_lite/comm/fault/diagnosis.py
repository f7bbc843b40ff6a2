"""From what each rank has called, to the ranks at fault. These are pure functions, with no thread or socket."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ...cluster.deadline import spell_seconds
from ...errors import RANK_ERRORS, CollectiveTimeoutError, Error, MismatchError, PeerLostError, name_ranks
from .flight_recorder import (
    COLLECTIVES,
    EXCHANGING,
    LEFT,
    QUEUED,
    REPLAYED,
    WAITING,
    OpInfo,
    Position,
    RankReport,
    peer_of,
)

# The ways to lose a rank, as they follow its name in a message.
DIED = "has died: its connection ended without a goodbye"
SENT_NONSENSE = "sent a message that makes no sense"

_ORDER_OF_BLOCKS = (
    "suspect the network, or the order of the calls: a group of blocks moves with all its peers in step, so each peer "
    "must meet it with one call or one group, and all ranks must come to such groups in the same order"
)

_MAX_LINES = 8  # of one kind in a message


class RankFailure(NamedTuple):
    """The error that one rank ran into. It starts a diagnosis, and that rank may be only a victim."""

    rank: int
    error: str  # the name of its class
    text: str
    ranks: list[int]  # that the error itself names

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "RankFailure":
        return cls(rank, type(error).__name__, str(error)[:2000], getattr(error, "ranks", []))


class Diagnosis(NamedTuple):
    """What all ranks are told: the error to raise, and the ranks at fault."""

    error: str  # the name of its class, a key of RANK_ERRORS
    text: str
    ranks: Collection[int]
    tied: Collection[Collection[int]] = ()  # groups of equal size whose calls differ; each blames the others
    absent: Collection[int] = ()  # ranks that a recovery need not wait for
    explains: bool = True  # False if the rank that failed learns more from its own error

    def error_on(self, rank: int) -> Error:
        own_group = next((group for group in self.tied if rank in group), ())
        return RANK_ERRORS[self.error](self.text, set(self.ranks) - set(own_group))


def diagnose_lost_ranks(lost: Mapping[int, str]) -> Diagnosis:
    """For ranks that have died or aborted, each in the way that its text says. It needs no reports."""
    return Diagnosis(PeerLostError.__name__, "; ".join(_lines_by_text(lost)), list(lost), absent=list(lost))


def diagnose(failure: RankFailure, reports: Mapping[int, RankReport], silent: Collection[int]) -> Diagnosis:
    """Explain one rank's failure, when no rank has died. `silent` ranks were asked for a report and gave none."""
    timed_out = failure.error == CollectiveTimeoutError.__name__
    # Until a deadline has passed, a living rank that is behind has done nothing wrong.
    suspects = [rank for rank, report in reports.items() if timed_out or report.activity == LEFT]
    in_exchange = _timed_out_in_exchange(failure, reports)
    behind = _ranks_behind(_first_waiter(failure, reports), reports, suspects)
    difference = next(itertools.chain(_differences(reports, ""), _differences(reports, REPLAYED)), None)
    if not timed_out and (behind or difference):  # that is cause enough, and the silent may only be slow
        silent = []

    lines = [f"on rank {failure.rank}, {failure.text or failure.error}"]
    if silent:
        lines.append(f"{name_ranks(silent)} did not answer: not known to be dead, but stopped, frozen or cut off")

    if difference:
        error: type[Error] = CollectiveTimeoutError if timed_out else MismatchError
        text = "\n".join([*lines, difference.text])
        return Diagnosis(error.__name__, text, [*difference.ranks, *silent], difference.tied, list(silent))

    # A rank that is itself waiting is held up by another, unless all are: then they wait for each other.
    blamed = behind
    if in_exchange and not silent:
        blamed = {rank: f"is not in it: {_describe_activity(report)}" for rank, report in reports.items()} | behind
    at_fault = {rank: why for rank, why in blamed.items() if reports[rank].activity not in (WAITING, EXCHANGING)}
    absent = [*at_fault, *silent]
    if timed_out and not absent:
        queued = [rank for rank, report in reports.items() if report.activity == QUEUED]
        at_fault = behind or dict.fromkeys(queued, "made the call, but earlier work on its stream has not finished")
        if not failure.ranks:
            at_fault = _last_in_replays(reports) or at_fault
        if in_blocks := _waiting_in_blocks(reports):
            lines.append(_ORDER_OF_BLOCKS)
            at_fault = at_fault or in_blocks  # on a GPU each has enqueued all its calls, so none is behind
    if at_fault or silent:
        any_left = any(reports[rank].activity == LEFT for rank in at_fault)
        error = CollectiveTimeoutError if timed_out and not any_left else PeerLostError
        text = "\n".join(lines + _lines_by_text(at_fault))
        return Diagnosis(error.__name__, text, [*at_fault, *silent], absent=absent)

    # The reports show nothing wrong.
    left = {rank: _describe_activity(report) for rank, report in reports.items() if report.activity == LEFT}
    if left and "ncclRemoteError" in failure.text:  # NCCL can find a socket closed before a replay reaches its marker
        return Diagnosis(PeerLostError.__name__, "\n".join(lines + _lines_by_text(left)), list(left), absent=list(left))
    if timed_out and not failure.ranks:  # a low-latency kernel names them itself
        lines.append("every rank is alive and made the same calls: suspect the network, a GPU, or another communicator")
    if failure.error in RANK_ERRORS:
        return Diagnosis(failure.error, "\n".join(lines), failure.ranks)
    cause = f"{failure.error}: {failure.text}" if failure.text else failure.error
    return Diagnosis(PeerLostError.__name__, f"rank {failure.rank} failed: {cause}", [failure.rank], explains=False)


# Ranks that are behind


def calls_to_quote(failure: RankFailure, reports: Mapping[int, RankReport]) -> set[tuple[int, Position]]:
    """The calls that `diagnose` may say that a rank never arrived at, each with the rank that has made it."""
    firsts = {_first_waiter(failure, reports), max(reports, key=lambda rank: _replayed(reports[rank]), default=0)}
    return {(waiter, position) for first in firsts for _, waiter, position in _waits(first, reports, reports)}


def _timed_out_in_exchange(failure: RankFailure, reports: Mapping[int, RankReport]) -> bool:
    timed_out = failure.error == CollectiveTimeoutError.__name__
    return timed_out and failure.rank in reports and reports[failure.rank].activity == EXCHANGING


def _first_waiter(failure: RankFailure, reports: Mapping[int, RankReport]) -> int:
    """A rank whose exchange has timed out may itself have left out a call, for which others wait."""
    if _timed_out_in_exchange(failure, reports):
        return next((rank for rank, report in reports.items() if report.activity == WAITING), failure.rank)
    return failure.rank


def first_unmatched_call(
    rank: int, turns: Mapping[str, int], other: int, its_turns: Mapping[str, int]
) -> Position | None:
    """The track and turn of the first call that `rank` has made, and `other` has not made its side of."""
    for prefix in (REPLAYED, ""):  # a replayed call has begun on the GPU, and any other may be queued behind it
        for track, its_track in _shared_tracks(rank, other):
            turn = its_turns.get(prefix + its_track, 0)
            if turns.get(prefix + track, 0) > turn:
                return prefix + track, turn
    return None


def needs_closed_rank(rank: int, turns: Mapping[str, int], other: int, its_turns: Mapping[str, int]) -> bool:
    """Whether `rank` has made a call whose other side `other`, which has closed, surely never made."""
    for track, its_track in _shared_tracks(rank, other):
        ahead = turns.get(track, 0) - its_turns.get(its_track, 0)
        # One rank may replay what the other calls eagerly. So replays count only if both captured and called alike.
        if ahead == 0 and REPLAYED + its_track in its_turns:
            ahead = turns.get(REPLAYED + track, 0) - its_turns[REPLAYED + its_track]
        if ahead > 0:
            return True
    return False


def _shared_tracks(rank: int, other: int) -> list[tuple[str, str]]:
    return [(COLLECTIVES, COLLECTIVES), (f"recv {other}", f"send {rank}"), (f"send {other}", f"recv {rank}")]


def _waits(
    first: int, reports: Mapping[int, RankReport], suspects: Collection[int]
) -> Iterator[tuple[int, int, Position]]:
    """The suspects that `first` waits for, and those that they wait for in turn; each with its waiter, and at what."""
    waiters = [first] if first in reports else []
    remaining = set(suspects) - {first}
    seen = -1, -1  # no remaining rank has made fewer collectives, or replayed fewer
    while waiters:
        waiter = waiters.pop()
        turns = reports[waiter].turns
        furthest = max(seen[0], turns.get(COLLECTIVES, 0)), max(seen[1], _replayed(reports[waiter]))
        candidates = remaining if furthest != seen else remaining.intersection(map(peer_of, turns))
        seen = furthest
        for rank in sorted(candidates):
            if position := first_unmatched_call(waiter, turns, rank, reports[rank].turns):
                yield rank, waiter, position
                remaining.remove(rank)
                if reports[rank].activity == WAITING:
                    waiters.append(rank)


def _ranks_behind(first: int, reports: Mapping[int, RankReport], suspects: Collection[int]) -> dict[int, str]:
    """Those ranks, each with its sentence."""
    found = {}
    for rank, waiter, position in _waits(first, reports, suspects):
        call = reports[waiter].calls.get(position, "which is no longer on record")
        found[rank] = f"never arrived at {_name_call(waiter, *position)}, {call}: {_describe_activity(reports[rank])}"
    return found


def _replayed(report: RankReport) -> int:
    return report.turns.get(REPLAYED + COLLECTIVES, 0)


def _last_in_replays(reports: Mapping[int, RankReport]) -> dict[int, str]:
    """The ranks that have begun the fewest replayed collectives. They may be the first to time out, in other work."""
    counts = {rank: _replayed(report) for rank, report in reports.items()}
    if len(set(counts.values())) <= 1:
        return {}
    fewest = min(counts.values())
    last = [rank for rank, count in counts.items() if count == fewest]
    return _ranks_behind(max(counts, key=counts.__getitem__), reports, last)


def _waiting_in_blocks(reports: Mapping[int, RankReport]) -> dict[int, str]:
    """The ranks that wait after a call of blocks, if there are several, which may then wait for each other."""
    found = {
        rank: f"is {_describe_activity(report)}"
        for rank, report in reports.items()
        if report.activity == WAITING and report.last and report.last[1].startswith(("send_blocks", "recv_blocks"))
    }
    return found if len(found) > 1 else {}


def _name_call(rank: int, track: str, turn: int) -> str:
    if track.endswith(COLLECTIVES):
        return f"{track.removesuffix(COLLECTIVES)}collective {turn}"
    return f"rank {rank}'s {track.rpartition(' ')[0]} {turn}"


def _describe_activity(report: RankReport) -> str:
    if report.activity == LEFT:
        return "closed its communicator or exited"
    if report.activity == EXCHANGING:
        return "alive, and waiting in its engine's own exchange"
    if report.last is None:
        return "alive but elsewhere, with no call made yet"
    track, last = report.last
    if track.startswith(REPLAYED):
        return f"alive, but its GPU is still at {last}, or at the work after it"
    if report.activity == WAITING:
        return f"alive and waiting too, after {last}"
    quiet = spell_seconds(round(report.quiet))
    if any(track.startswith(REPLAYED) for track in report.turns):
        return f"alive but elsewhere, {quiet} after its last call or replay"
    return f"alive but elsewhere, {quiet} after its last call, {last}"


# Calls that differ


def compare(calls: Mapping[int, OpInfo], strict: bool = True) -> Diagnosis | None:
    """How the ranks' calls for one collective differ, if they do. The most common call is taken to be right."""
    by_signature = defaultdict(list)
    for rank, call in sorted(calls.items()):
        by_signature[call.signature(strict)].append(rank)
    groups = sorted(by_signature.values(), key=len, reverse=True)
    if len(groups) <= 1:
        return _compare_uneven_sizes(calls)
    largest = [group for group in groups if len(group) == len(groups[0])]
    wrong, tied = (groups[1:], []) if len(largest) == 1 else (groups, largest)
    lines = [f"  {name_ranks(group)}: {calls[group[0]]}" for group in sorted(groups[:_MAX_LINES])]
    return Diagnosis(MismatchError.__name__, "\n".join(lines), [rank for group in wrong for rank in group], tied)


def _compare_uneven_sizes(calls: Mapping[int, OpInfo]) -> Diagnosis | None:
    """In an uneven all_to_all, what each rank sends another must be what that one expects."""
    uneven = [rank for rank, call in sorted(calls.items()) if call.sizes and call.recv_sizes]
    sent, received = [calls[rank].sizes or () for rank in uneven], [calls[rank].recv_sizes or () for rank in uneven]
    if not uneven or min(map(len, sent + received)) <= uneven[-1]:  # cut short, since they were only to be shown
        return None
    expected = list(zip(*received, strict=False))  # by sender
    for sender, sizes in zip(uneven, sent, strict=True):
        actual = tuple(map(sizes.__getitem__, uneven))
        if actual != expected[sender]:
            receiver = next(rank for rank, a, b in zip(uneven, actual, expected[sender], strict=True) if a != b)
            return _mismatched_pair(sender, calls[sender], receiver, calls[receiver])
    return None


def _mismatched_pair(sender: int, sent: OpInfo, receiver: int, received: OpInfo) -> Diagnosis:
    text = f"  rank {sender}: {sent}\n  rank {receiver}: {received}"
    return Diagnosis(MismatchError.__name__, text, [sender, receiver], [[sender], [receiver]])


def _differences(reports: Mapping[int, RankReport], prefix: str) -> Iterator[Diagnosis]:
    """The collectives on which ranks differ, earliest first; then the sends that differ from their receives."""
    collectives: dict[int, dict[int, OpInfo]] = defaultdict(dict)
    for rank, report in reports.items():
        for (track, turn), call in report.calls.items():
            if track == prefix + COLLECTIVES:
                collectives[turn][rank] = call
    for turn, calls in sorted(collectives.items()):
        distinct = set(calls.values())
        if len(distinct) == 1 and not distinct.pop().recv_sizes:  # the usual case, and much quicker than `compare`
            continue
        if found := compare(calls, strict=False):
            yield found._replace(text=f"the ranks first differ at {prefix}collective {turn}:\n{found.text}")
    for rank, report in reports.items():
        for (track, turn), sent in report.calls.items():
            if track.startswith(f"{prefix}send") and sent.peer is not None and sent.peer in reports:
                received = reports[sent.peer].calls.get((f"{prefix}recv {rank}", turn))
                if received and received.fingerprint() != sent.fingerprint():
                    found = _mismatched_pair(rank, sent, sent.peer, received)
                    where = _name_call(rank, track, turn)
                    yield found._replace(text=f"the ranks first differ at {where}:\n{found.text}")


def _lines_by_text(texts: Mapping[int, str]) -> list[str]:
    """One line for each distinct text, with the ranks that it is true of."""
    ranks_by_text = defaultdict(list)
    for rank, text in sorted(texts.items()):
        ranks_by_text[text].append(rank)
    lines = []
    for text, ranks in ranks_by_text.items():
        subject = f"each of {name_ranks(ranks)}" if len(ranks) > 1 else name_ranks(ranks)
        lines.append(f"{subject} {text}")
    if len(lines) > _MAX_LINES:
        return [*lines[:_MAX_LINES], "and more"]
    return lines

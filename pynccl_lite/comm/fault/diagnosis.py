"""From what each rank has called, to the ranks at fault."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ...cluster.deadline import spell_seconds
from ...errors import RANK_ERRORS, CollectiveTimeoutError, Error, MismatchError, PeerLostError, name_ranks
from .flight_recorder import COLLECTIVES, LEFT, QUEUED, WAITING, OpInfo, RankReport

DIED = "has died: its connection ended without a goodbye"
BABBLED = "sent a message that makes no sense"
_LINES = 8  # of one kind in a message


class RankFailure(NamedTuple):
    """The error that one rank ran into."""

    rank: int
    error: str  # the name of its class
    text: str
    ranks: list[int]

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "RankFailure":
        return cls(rank, type(error).__name__, str(error)[:2000], getattr(error, "ranks", []))


class Diagnosis(NamedTuple):
    error: str
    text: str
    ranks: Collection[int]
    tied: Collection[Collection[int]] = ()  # camps of equal size, each of which blames the others
    absent: Collection[int] = ()  # ranks that a recovery need not wait for
    explains: bool = True  # or else a rank's own error says more

    def error_on(self, rank: int) -> Error:
        own = next((camp for camp in self.tied if rank in camp), ())
        return RANK_ERRORS[self.error](self.text, set(self.ranks) - set(own))


def diagnose_lost_ranks(lost: Mapping[int, str]) -> Diagnosis:
    """The verdict on ranks that have gone, each in the way that its text says."""
    return Diagnosis(PeerLostError.__name__, "; ".join(_by_text(lost)), list(lost), absent=list(lost))


def compare(calls: Mapping[int, OpInfo], strict: bool = True) -> Diagnosis | None:
    """How the ranks' calls for one collective differ, if they do. The most common call is taken to be right."""
    by_essence = defaultdict(list)
    for rank, call in sorted(calls.items()):
        by_essence[call.essence(strict)].append(rank)
    camps = sorted(by_essence.values(), key=len, reverse=True)
    if len(camps) > 1:
        tied = [camp for camp in camps if len(camp) == len(camps[0])]
        odd = [rank for camp in camps[len(tied) == 1 :] for rank in camp]
        lines = [f"  {name_ranks(camp)}: {calls[camp[0]]}" for camp in sorted(camps[:_LINES])]
        return Diagnosis(MismatchError.__name__, "\n".join(lines), odd, tied)
    for sender, sent in sorted(calls.items()):  # only an uneven all_to_all gets past the next line
        for receiver, received in sorted(calls.items()) if sent.recv_sizes else ():
            if sent.sizes and received.recv_sizes and sent.sizes[receiver] != received.recv_sizes[sender]:
                return _pair(sender, sent, receiver, received)
    return None


def _pair(sender: int, sent: OpInfo, receiver: int, received: OpInfo) -> Diagnosis:
    text = f"  rank {sender}: {sent}\n  rank {receiver}: {received}"
    return Diagnosis(MismatchError.__name__, text, [sender, receiver], [[sender], [receiver]])


def diagnose(trouble: RankFailure, reports: Mapping[int, RankReport], silent: Collection[int]) -> Diagnosis:
    """Explain one rank's trouble, when no rank has died. `silent` ranks were asked for a report and gave none."""
    timed_out = trouble.error == CollectiveTimeoutError.__name__
    lines = [f"on rank {trouble.rank}, {trouble.text or trouble.error}"]
    # Until a deadline has passed, a living rank that is behind has done nothing wrong.
    behind = _behind(trouble.rank, reports, lambda report: timed_out or report.activity == LEFT)
    difference = next(_differences(reports), None)
    if not timed_out and (behind or difference):
        silent = []
    if silent:
        lines.append(f"{name_ranks(silent)} did not answer: not known to be dead, but stopped, frozen or cut off")
    if difference:
        error: type[Error] = CollectiveTimeoutError if timed_out else MismatchError
        text = "\n".join([*lines, difference.text])
        return Diagnosis(error.__name__, text, [*difference.ranks, *silent], difference.tied, list(silent))
    # A rank that is itself waiting is held up by another, unless all are: then they wait for each other.
    guilty = {rank: why for rank, why in behind.items() if reports[rank].activity != WAITING}
    absent = [*guilty, *silent]
    if not absent and timed_out:
        queued = [rank for rank, report in reports.items() if report.activity == QUEUED]
        guilty = behind or dict.fromkeys(queued, "made the call, but earlier work on its stream has not finished")
    if guilty or silent:
        left = any(reports[rank].activity == LEFT for rank in guilty)
        error = CollectiveTimeoutError if timed_out and not left else PeerLostError
        return Diagnosis(error.__name__, "\n".join(lines + _by_text(guilty)), [*guilty, *silent], absent=absent)
    if timed_out:
        lines.append("every rank is alive and made the same calls: suspect the network, a GPU, or another communicator")
    if trouble.error in RANK_ERRORS:
        return Diagnosis(trouble.error, "\n".join(lines), trouble.ranks)
    text = f"rank {trouble.rank} failed: {trouble.error}{': ' * bool(trouble.text)}{trouble.text}"
    return Diagnosis(PeerLostError.__name__, text, [trouble.rank], explains=False)


def first_unmatched_call(
    rank: int, turns: Mapping[str, int], other: int, its_turns: Mapping[str, int]
) -> tuple[str, int] | None:
    """The track and turn of the first call that `rank` has made, and `other` has not answered."""
    for ours, theirs in ((COLLECTIVES,) * 2, (f"recv {other}", f"send {rank}"), (f"send {other}", f"recv {rank}")):
        if turns.get(ours, 0) > (turn := its_turns.get(theirs, 0)):
            return ours, turn
    return None


def _behind(first: int, reports: Mapping[int, RankReport], counts: Callable[[RankReport], bool]) -> dict[int, str]:
    """The ranks that `first` waits for, and those that they wait for in turn, each with what there is to say."""
    found: dict[int, str] = {}
    waiters = [first] if first in reports else []
    others = {rank for rank, report in reports.items() if rank != first and counts(report)}
    while waiters:
        waiter = waiters.pop()
        for rank in sorted(others):
            if place := first_unmatched_call(waiter, reports[waiter].turns, rank, reports[rank].turns):
                call = reports[waiter].calls.get(place, "which is no longer on record")
                found[rank] = f"never arrived at {_name(waiter, *place)}, {call}: {_whereabouts(reports[rank])}"
                others.remove(rank)
                waiters += [rank] * (reports[rank].activity == WAITING)
    return found


def _name(rank: int, track: str, turn: int) -> str:
    return f"collective {turn}" if track == COLLECTIVES else f"rank {rank}'s {track.split()[0]} {turn}"


def _whereabouts(report: RankReport) -> str:
    if report.activity == LEFT:
        return "closed its communicator or exited"
    if not report.calls:
        return "alive but elsewhere, with no call made yet"
    last = next(reversed(report.calls.values()))
    if report.activity == WAITING:
        return f"alive and waiting too, after {last}"
    return f"alive but elsewhere, {spell_seconds(round(report.quiet))} after its last call, {last}"


def _differences(reports: Mapping[int, RankReport]) -> Iterator[Diagnosis]:
    collectives: dict[int, dict[int, OpInfo]] = defaultdict(dict)
    for rank, report in reports.items():
        for (track, turn), call in report.calls.items():
            if track == COLLECTIVES:
                collectives[turn][rank] = call
    for turn, calls in sorted(collectives.items()):
        if (len(set(calls.values())) > 1 or next(iter(calls.values())).recv_sizes) and (found := compare(calls, False)):
            yield found._replace(text=f"the ranks first differ at collective {turn}:\n{found.text}")
    for rank, report in reports.items():
        for (track, turn), sent in report.calls.items():
            if track.startswith("send") and sent.peer is not None and sent.peer in reports:
                received = reports[sent.peer].calls.get((f"recv {rank}", turn))
                if received and (received.nbytes, received.graph) != (sent.nbytes, sent.graph):
                    found = _pair(rank, sent, sent.peer, received)
                    yield found._replace(text=f"the ranks first differ at {_name(rank, track, turn)}:\n{found.text}")


def _by_text(texts: Mapping[int, str]) -> list[str]:
    ranks = defaultdict(list)
    for rank, text in sorted(texts.items()):
        ranks[text].append(rank)
    lines = [f"{'each of ' * (len(each) > 1)}{name_ranks(each)} {text}" for text, each in ranks.items()]
    return lines[:_LINES] + ["and more"] * (len(lines) > _LINES)

"""The coordinator's copy of the ranks' reports. It compares their digests, and fetches the calls where those differ."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ...errors import MismatchError
from . import diagnosis, protocol
from .diagnosis import RankFailure
from .digests import page_of
from .flight_recorder import COLLECTIVES, REPLAYED, Position, RankReport, peer_of


class Collector:
    """Holds what `diagnose` needs, which is few calls, however many ranks there are."""

    def __init__(self, failure: RankFailure, world_size: int) -> None:
        self.failure = failure
        self.reports: dict[int, RankReport] = {}
        self._world_size = world_size
        # By page and digest: the ranks that have it.
        self._versions: dict[str, dict[int, list[int]]] = defaultdict(dict)
        self._balances: dict[Position, int] = defaultdict(int)  # summed over the ranks
        self._balanced_by: dict[Position, list[int]] = defaultdict(list)

    def add_summary(self, rank: int, value: Any) -> None:
        """Raises one of MALFORMED if it makes no sense, as does `add_calls`."""
        report, digests, balances = protocol.parse_summary(value)
        report.calls.update(protocol.parse_calls(value["calls"], self._world_size))
        self.reports[rank] = report
        for page, digest in digests.items():
            self._versions[page].setdefault(digest, []).append(rank)
        for position, balance in balances.items():
            self._balances[position] += balance
            self._balanced_by[position].append(rank)

    def add_calls(self, rank: int, value: Any) -> None:
        self.reports[rank].calls.update(protocol.parse_calls(value, self._world_size))

    def wanted(self, connected: Collection[int]) -> dict[int, dict[str, list[Any]]]:
        """What to ask of which of these ranks: "pages", and the positions of the calls that are wanted "whole"."""
        wanted: dict[int, dict[str, list[Any]]] = defaultdict(lambda: {"pages": [], "whole": []})
        quoted = {(rank, page_of(at)) for rank, at in diagnosis.calls_to_quote(self.failure, self.reports)}
        for rank, page in quoted | set(self._pages_that_differ(connected)):
            wanted[rank]["pages"].append(page)
        if position := self._first_unbalanced():
            for rank in self._balanced_by[position]:
                wanted[rank]["whole"].append(position)
        return {rank: request for rank, request in wanted.items() if rank in connected}

    def _pages_that_differ(self, connected: Collection[int]) -> Iterator[tuple[int, str]]:
        """One rank stands for all that have the same page of collectives. A page of sends has only one counterpart."""
        for page, versions in self._versions.items():
            peer = peer_of(page)
            if peer is None and len(versions) > 1:
                for ranks in versions.values():
                    yield min(ranks, key=lambda rank: (rank not in connected, rank)), page
        messages = {
            (rank, page): digest
            for page, versions in self._versions.items()
            if peer_of(page) is not None
            for digest, ranks in versions.items()
            for rank in ranks
        }
        for (rank, page), digest in messages.items():
            start, is_send, _ = page.partition("send ")
            counterpart = peer_of(page) or 0, f"{start}recv {rank}"
            if is_send and messages.get(counterpart, digest) != digest:
                yield rank, page
                yield counterpart

    def _first_unbalanced(self) -> Position | None:
        """A call that some ranks have not made has no sum to go by. It is looked at only if a rank saw a mismatch."""
        partial = []
        for position, ranks in sorted(self._balanced_by.items()):
            if len(ranks) < self._world_size:
                partial.append(position)
            elif self._balances[position]:
                return position
        own = [position for position in partial if self.failure.rank in self._balanced_by[position]]
        return own[-1] if own and self.failure.error == MismatchError.__name__ else None

    def spread_first_differences(self) -> None:
        """At the first collective that differs, give each rank the call of the one that stood for it."""
        for track in (COLLECTIVES, REPLAYED + COLLECTIVES):
            fingerprints = defaultdict(set)
            for report in self.reports.values():
                for (its_track, turn), call in report.calls.items():
                    if its_track == track:
                        fingerprints[turn].add(call.fingerprint())
            differing = [turn for turn, found in fingerprints.items() if len(found) > 1]
            if not differing:
                continue
            first = track, min(differing)
            for ranks in self._versions[page_of(first)].values():
                records = [self.reports[rank].calls for rank in ranks]
                if fetched := next((calls[first] for calls in records if first in calls), None):
                    for calls in records:
                        calls.setdefault(first, fetched)

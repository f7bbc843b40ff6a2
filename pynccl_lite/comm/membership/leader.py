"""Deciding which processes go on together."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping

from ... import timing
from ...cluster.deadline import Deadline
from ...errors import CollectiveTimeoutError, MismatchError, PeerLostError, name_ranks
from .pings import Pings
from .protocol import Request
from .view import View
from .views import Views


class Round:
    """The leader's list of the ranks that have called `recover` or `grow`, from the first of them to its decision."""

    def __init__(self, leader: str, pings: Pings) -> None:
        self.requests: dict[str, Request] = {}
        self.pings = pings
        self._leader = leader
        self._deadlines: dict[str, Deadline] = {}  # the callers' own
        self._grace = Deadline(timing.RECOVERY_GRACE)

    def add(self, peer: str, request: Request) -> None:
        self.requests[peer] = request
        self._deadlines[peer] = Deadline(max(request.seconds, timing.RECOVERY_GRACE))
        self._grace = Deadline(timing.RECOVERY_GRACE)

    def remove(self, peer: str) -> None:
        self.requests.pop(peer, None)
        self._deadlines.pop(peer, None)

    def decide(
        self, views: Views, gone: Collection[str], blamed: Collection[str], newcomers: Mapping[str, int | None]
    ) -> View | None:
        """The next view, or None while it is too early to say. A RankError that it raises is for all the callers.

        `newcomers` have the ranks that they would like.
        """
        started, requests = views.started, self._requests_that_count()
        members = {address for view in views.that_count() for address in view.addresses}
        absent = members.difference(requests, gone)
        self.pings.ping(absent)
        # A start can fail on some ranks only. Those that have seen it succeed say what comes next.
        generation = max(request.generation for request in requests.values())
        leading = {peer: request for peer, request in requests.items() if request.generation == generation}
        wish = next(iter(leading.values()))
        awaited = absent & views.in_latest
        if awaited and not self._may_leave_out(awaited, blamed, started, wish):
            return None
        _require_same_call(leading, started)
        if wish.extra_ranks and (lost := started.ranks_of(members - requests.keys())):
            raise PeerLostError(f"grow: {name_ranks(lost)} left before it was done, so call recover() first", lost)
        try:
            views.require_right_to_go_on(self._leader, requests, gone, wish.quorum)
        except PeerLostError:
            if not self._grace.passed:  # ranks that were left out before may yet turn out to have exited
                return None
            views.were_silent |= absent
            raise

        slots = [address if address in requests else None for address in started.addresses] + [None] * wish.extra_ranks
        if (wish.replace or wish.extra_ranks) and not self._fill(slots, newcomers, wish):
            return None
        addresses = list(filter(None, slots))
        previous = [requests[address].rank if address in requests else None for address in addresses]
        epoch = max(views.greatest_epoch(), *(request.epoch for request in requests.values()))
        return View(os.urandom(4).hex(), epoch + 1, generation + 1, addresses, previous)

    def _requests_that_count(self) -> dict[str, Request]:
        """A `recover` fails the communicator, and so ends the calls of `grow` on it."""
        recovering = {request.generation for request in self.requests.values() if not request.extra_ranks}
        return {
            peer: request
            for peer, request in self.requests.items()
            if not (request.extra_ranks and request.generation in recovering)
        }

    def _may_leave_out(self, awaited: set[str], blamed: Collection[str], started: View, wish: Request) -> bool:
        """A rank that is blamed or silent gets a moment, and is then left out. A healthy one never is."""
        if not self._grace.passed:
            return False
        patient = not (wish.quorum or self._is_out_of_time())
        healthy = {each for each in awaited.difference(blamed) if not self.pings.is_silent(each, patient)}
        if self._is_out_of_time() and (ranks := started.ranks_of(set(filter(self.pings.has_answered, healthy)))):
            text = f"{wish.op_name}: {name_ranks(ranks)}, alive and not at fault, did not call it in time"
            raise CollectiveTimeoutError(text, ranks)
        return not healthy

    def _fill(self, slots: list[str | None], newcomers: Mapping[str, int | None], wish: Request) -> bool:
        """Put newcomers in the gaps, if enough of them answer: in the rank that each would like, or else in order."""
        self.pings.ping(newcomers)
        ready = list(filter(self.pings.has_answered, newcomers))
        gaps = [rank for rank, address in enumerate(slots) if address is None]
        if len(ready) < len(gaps):
            if self._is_out_of_time() and (len(newcomers) < len(gaps) or any(map(self.pings.is_slow, newcomers))):
                text = f"{wish.op_name}: too few newcomers joined in time for {name_ranks(gaps)}: {len(ready)} came"
                raise CollectiveTimeoutError(text, gaps)
            return False
        for address in list(ready):
            if (rank := newcomers[address]) in gaps:
                slots[rank] = address
                gaps.remove(rank)
                ready.remove(address)
        for rank, address in zip(gaps, ready, strict=False):
            slots[rank] = address
        return True

    def _is_out_of_time(self) -> bool:
        return any(deadline.passed for deadline in self._deadlines.values())


def _require_same_call(requests: Mapping[str, Request], started: View) -> None:
    callers = defaultdict(set)
    for peer, request in requests.items():
        callers[str(request)].add(peer)
    if len(callers) > 1:
        groups = sorted(((started.ranks_of(peers), call) for call, peers in callers.items()), key=lambda g: -len(g[0]))
        text = "; ".join(f"{call} on {name_ranks(ranks)}" for ranks, call in groups)
        odd = [rank for ranks, _ in groups[1:] for rank in ranks]
        raise MismatchError(f"the ranks make different calls, so none was made: {text}", odd)

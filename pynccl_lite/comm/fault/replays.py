"""How far the replays of one communicator's plain graphs have got, as their markers show. It never calls CUDA."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...cluster import clock
from .flight_recorder import CAPACITY, REPLAYED, OpInfo, Replayed, Turns, checksum
from .markers import Chain, Snapshot


class Running(NamedTuple):
    """A replay that has reached a call of this communicator, and not yet the next marker."""

    since: float
    number: int  # of its graph, among those that have captured the communicator, from 1
    calls: list[OpInfo]  # all that it makes on the communicator
    begun: int  # how many of them

    def graph(self) -> str:
        return f"graph {checksum(self.calls)} (capture {self.number})"

    def __str__(self) -> str:
        return f"{self.calls[self.begun - 1]}, call {self.begun} of {len(self.calls)} in a replay of {self.graph()}"


class Replays:
    """Any thread may use it, and each question takes a new look."""

    def __init__(self) -> None:
        # Once a low-latency kernel has given up, replays run through without their peers. The last look then stands.
        self.kernel_has_failed: Callable[[], bool] = lambda: False
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._chains: dict[int, tuple[Chain, int]] = {}  # by slot, each with its number
        self._seen = Snapshot(b"")
        self._last_change = 0.0
        self._since: dict[tuple[int, int, int], float] = {}  # by the slot, replays and begun calls of those under way
        self._of_destroyed: Counter[str] = Counter()  # the calls that graphs made which have since been destroyed

    def add(self, chain: Chain) -> None:
        with self._lock:
            if chain.slot not in self._chains:
                self._chains[chain.slot] = chain, next(self._numbers)

    def running(self) -> list[Running]:
        """Those under way now, the one that has stood still longest first."""
        with self._lock:
            self._look()
            found = []
            for (slot, _, begun), since in self._since.items():
                chain, number = self._chains[slot]
                if self in chain.owners_at[begun]:
                    found.append(Running(since, number, self._own(chain), len(self._own(chain, begun))))
            return sorted(found)

    def turns(self) -> Turns:
        """How many calls have begun on each track that a graph has captured, even if none has."""
        with self._lock:
            self._look()
            return self._counted()

    def report(self) -> Replayed:
        with self._lock:
            running = self.running()
            turns = {track: turn for track, turn in self._counted().items() if turn}
            quiet = clock.now() - self._last_change
        # The order of finished replays is not known. One that stands still has the latest turns, unless there are two.
        if len(running) != 1:
            return Replayed(turns, [], quiet)
        _, _, calls, begun = running[0]
        graph, earlier, newest_first = checksum(calls), Counter(turns), []
        for call in reversed(calls[:begun][-CAPACITY:]):
            track = REPLAYED + call.track
            earlier[track] -= 1
            newest_first.append((call._replace(track=track, graph=graph), earlier[track]))
        return Replayed(turns, newest_first[::-1], quiet)

    def awaited_turns(self) -> Turns:
        """`turns`, for only the tracks on which a call may be waiting now."""
        with self._lock:
            tracks = {REPLAYED + call.track for each in self.running() for call in each.calls[: each.begun]}
            return {track: turn for track, turn in self._counted().items() if track in tracks}

    def clear(self) -> None:
        """Give the slots up, when the communicator has ended."""
        with self._lock:
            self._chains, self._since = {}, {}

    def _look(self) -> None:
        if not self._chains:
            return
        chain, _ = next(iter(self._chains.values()))
        seen = chain.board.snapshot()
        if seen.data == self._seen.data or self.kernel_has_failed():  # asked after the snapshot, to vouch for it
            return
        now = clock.now()
        self._seen, self._last_change = seen, now
        for slot in self._chains.keys() & seen.destroyed():
            self._count(self._chains.pop(slot)[0], self._of_destroyed)
        places = [(slot, seen[slot].replays, seen[slot].begun) for slot in seen.under_way() if slot in self._chains]
        self._since = {place: self._since.get(place, now) for place in places}

    def _counted(self) -> Turns:
        turns = self._of_destroyed.copy()
        for chain, _ in self._chains.values():
            self._count(chain, turns)
        return dict(turns)

    def _count(self, chain: Chain, turns: Counter[str]) -> None:
        slot = self._seen[chain.slot]
        for index, (owner, call) in enumerate(chain.calls):
            if owner is self:
                turns[REPLAYED + call.track] += slot.replays + (index < slot.begun)

    def _own(self, chain: Chain, end: int | None = None) -> list[OpInfo]:
        return [call for owner, call in chain.calls[:end] if owner is self]

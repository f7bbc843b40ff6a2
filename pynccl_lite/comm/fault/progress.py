"""What the coordinator knows of how far each rank has got, and whom each closing rank must wait for.

Over a network, a send has finished once its data is in a buffer of the sender's NCCL, which ends with the
communicator. So a rank that closes first waits for its peers to finish their side of its calls.
"""

from collections.abc import Collection, Iterable

from ... import timing
from ...cluster import clock
from .flight_recorder import COLLECTIVES, Turns, peer_of


class Progress:
    """Ranks say how far they are when they are asked, and when they want to close."""

    def __init__(self, world_size: int) -> None:
        self.closing: dict[int, Turns] = {}  # ranks that will make no more calls, each with those that it has made
        self._finished: list[Turns] = [{} for _ in range(world_size)]
        self._perhaps: list[Turns | None] = [{} for _ in range(world_size)]
        # By a number of collectives: the ranks that owe their side of those. Closing ranks mostly share one.
        self._lagging: dict[int, set[int]] = {}
        self._asked_at: dict[int, float] = {}  # ranks that owe an answer

    def to_ask(self, ranks: Iterable[int]) -> list[int]:
        """Those of these ranks that owe no answer yet. They now do."""
        new = [rank for rank in ranks if rank not in self._asked_at]
        self._asked_at.update(dict.fromkeys(new, clock.now()))
        return new

    def note_answer(self, rank: int, finished: Turns, perhaps: Turns | None) -> None:
        self._finished[rank] = finished
        self._perhaps[rank] = perhaps
        self._asked_at.pop(rank, None)
        self._catch_up(rank)

    def note_closing(self, rank: int, made: Turns) -> None:
        self.closing[rank] = made
        self._catch_up(rank)

    def _catch_up(self, rank: int) -> None:
        for needed, ranks in self._lagging.items():
            if self._has_done(self._finished[rank], rank, COLLECTIVES, needed):
                ranks.discard(rank)

    def is_silent(self, rank: int) -> bool:
        return rank in self._asked_at and clock.now() - self._asked_at[rank] > timing.REPORT_WAIT

    def awaited_by(self, rank: int, connected: Collection[int]) -> list[int]:
        """The ranks that have yet to finish a collective that this closing rank has made, or to receive its sends."""
        needed, finished = self.closing[rank].get(COLLECTIVES, 0), self._finished
        if needed not in self._lagging:
            self._lagging[needed] = {
                other for other in connected if not self._has_done(finished[other], other, COLLECTIVES, needed)
            }
        peers = [peer for peer in map(peer_of, self.closing[rank]) if peer is not None and peer in connected]
        awaited = self._lagging[needed].union(peer for peer in peers if not self._covers(finished[peer], peer, rank))
        return sorted(other for other in awaited if other in connected and other != rank)

    def has_perhaps_finished(self, other: int, rank: int) -> bool:
        """Whether an awaited rank cannot tell if it has finished its side of that rank's calls."""
        perhaps = self._perhaps[other]
        return perhaps is None or self._covers(perhaps, other, rank)

    def _covers(self, its_turns: Turns, other: int, rank: int) -> bool:
        tracks = (COLLECTIVES, COLLECTIVES), (f"send {other}", f"recv {rank}")
        return all(self._has_done(its_turns, other, its, self.closing[rank].get(own, 0)) for own, its in tracks)

    def _has_done(self, its_turns: Turns, rank: int, track: str, needed: int) -> bool:
        if rank in self.closing:  # what it has not made by now, it never will
            needed = min(needed, self.closing[rank].get(track, 0))
        return its_turns.get(track, 0) >= needed

"""What the coordinator knows of which ranks have come to which message, and of who sleeps until they do.

NCCL waits for a rank by spinning on the GPU. So a rank that may wait for long, in `broadcast_bytes` or a JSON call,
first asks here. Each rank numbers those calls from 1, and says that it has come to one only if it is asked.
"""

from typing import NamedTuple


class _Wait(NamedTuple):
    """The ranks that sleep in one call, and those that they wait for."""

    sleeping: list[int]
    missing: set[int]


class Arrivals:
    """It sends nothing itself, and tells the coordinator whom to ask and whom to wake."""

    def __init__(self, world_size: int) -> None:
        self._arrived = [0] * world_size  # the last call that each rank is known to have come to
        self._waits: dict[tuple[int, int | None], _Wait] = {}  # by the call's number and its root

    def add_sleeper(self, rank: int, number: int, root: int | None) -> set[int]:
        """The rank waits for the root, or with None for all. Returns the ranks to ask. `note_arrival` follows."""
        if wait := self._waits.get((number, root)):
            wait.sleeping.append(rank)
            return set()
        needed = range(len(self._arrived)) if root is None else [root]
        missing = {other for other in needed if other != rank and self._arrived[other] < number}
        self._waits[number, root] = _Wait([rank], missing)
        return missing

    def note_arrival(self, rank: int, number: int) -> list[int]:
        """Returns the ranks to wake."""
        self._arrived[rank] = max(self._arrived[rank], number)
        to_wake = []
        for (its_number, root), wait in list(self._waits.items()):
            if its_number <= number:
                wait.missing.discard(rank)
            if not wait.missing:
                to_wake += self._waits.pop((its_number, root)).sleeping
        return to_wake

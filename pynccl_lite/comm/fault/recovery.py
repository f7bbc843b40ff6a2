"""Deciding which ranks go on together after a failure."""

from collections.abc import Collection
from typing import Any

from ...cluster.deadline import Deadline

GRACE_SECONDS = 2.0


class Recovery:
    def __init__(self) -> None:
        self.alive: set[int] = set()  # ranks that answered a ping
        self._addresses: dict[int, str] = {}  # of those that have called recover()
        self._grace = Deadline(GRACE_SECONDS)
        self._patience: list[Deadline] = []

    def arrive(self, rank: int, address: str, patience: float) -> None:
        self._addresses[rank] = address
        self._grace = Deadline(GRACE_SECONDS)
        self._patience.append(Deadline(max(patience, GRACE_SECONDS)))

    def outcome(self, connected: Collection[int], blamed: Collection[int]) -> dict[str, Any] | None:
        """The survivors and where they meet, or the ranks that keep them waiting; None while it is too early to say.

        A rank that is blamed or silent gets a moment, and is then left out. A sound one is never left out.
        """
        survivors = sorted(rank for rank in connected if rank in self._addresses)
        awaited = [rank for rank in connected if rank not in self._addresses]
        if not survivors or (awaited and not self._grace.passed):
            return None
        if sound := [rank for rank in awaited if rank in self.alive and rank not in blamed]:
            return {"absent": sound} if any(deadline.passed for deadline in self._patience) else None
        return {"survivors": survivors, "address": self._addresses[survivors[0]]}

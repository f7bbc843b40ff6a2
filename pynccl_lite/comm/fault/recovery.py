"""Deciding which ranks go on together after a failure."""

from collections.abc import Collection
from typing import Any

from ... import timing
from ...cluster.deadline import Deadline


class Recovery:
    """The coordinator's list of the ranks that have called `recover()`, and of those that could."""

    def __init__(self) -> None:
        self.alive: set[int] = set()  # ranks that answered a ping
        self._addresses: dict[int, str] = {}  # of those that have called it
        self._grace = Deadline(timing.RECOVERY_GRACE)
        self._deadlines: list[Deadline] = []  # the callers' own

    def arrive(self, rank: int, address: str, seconds_left: float) -> None:
        self._addresses[rank] = address
        self._grace = Deadline(timing.RECOVERY_GRACE)
        self._deadlines.append(Deadline(max(seconds_left, timing.RECOVERY_GRACE)))

    def outcome(self, connected: Collection[int], blamed: Collection[int]) -> dict[str, Any] | None:
        """The survivors and where they meet, or the ranks that keep them waiting; None while it is too early to say.

        A rank that is blamed or silent gets a moment, and is then left out. A healthy one is never left out.
        """
        survivors = sorted(rank for rank in connected if rank in self._addresses)
        awaited = [rank for rank in connected if rank not in self._addresses]
        if not survivors or (awaited and not self._grace.passed):
            return None
        healthy = [rank for rank in awaited if rank in self.alive and rank not in blamed]
        if not healthy:
            return {"survivors": survivors, "address": self._addresses[survivors[0]]}
        if any(deadline.passed for deadline in self._deadlines):
            return {"absent": healthy}
        return None

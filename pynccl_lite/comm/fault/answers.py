"""The coordinator's wait for many ranks' answers."""

from collections.abc import Callable, Iterable

from ... import timing
from ...cluster import clock
from ...cluster.rendezvous.router import Router


class PendingAnswers:
    """Calls `then` once, when all these ranks have answered, or when none has for REPORT_WAIT.

    So a long queue of answers, or a slow coordinator, does not count against the ranks whose turn has not come.
    """

    def __init__(self, router: Router, ranks: Iterable[int], then: Callable[[], None]) -> None:
        self.ranks = set(ranks)  # that still owe one
        self._router = router
        self._then: Callable[[], None] | None = then
        self._last_answer = clock.now()
        self._look_later()

    def note_answer(self, rank: int) -> None:
        if rank in self.ranks:
            self.ranks.remove(rank)
            self._last_answer = clock.now()
            if not self.ranks:
                self._look_later()

    def _look_later(self) -> None:
        unanswered = len(self.ranks)
        seconds = self._last_answer + timing.REPORT_WAIT - clock.now() if unanswered else 0
        self._router.call_later(seconds, lambda: self._look(unanswered))

    def _look(self, unanswered_before: int) -> None:
        if self.ranks and len(self.ranks) < unanswered_before:
            self._look_later()
        elif then := self._then:
            self._then = None
            then()

"""Which of several failed ranks caused the failure.

When one rank fails, the others soon fail too, and they may well be the first to exit. So the order of the failures
counts only among errors that are equally likely to be the cause.
"""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterable

from ... import timing
from ...errors import name_ranks
from ..deadline import Deadline
from .blame import blamed_in

# How we, NCCL and torch's gloo say that another rank has gone.
_LOST_PEER = re.compile(r"PeerLostError|ncclRemoteError|gloo.*Connection (?:closed|reset) by peer")
# A rank logs a lost peer even while it is on its way out with an error of its own, which a script shows in a traceback
# and a command after "error: ".
_LOGGED_LOST_PEER = re.compile(r"pynccl_lite: communicator .* PeerLostError: .*")
_RAISED = re.compile(r"Traceback \(most recent call last\)|^error: ", re.MULTILINE)


class _Suspicion(enum.IntEnum):
    """How likely it is that a rank's error caused the job's failure."""

    LOST_PEER = 0  # it only reports that another rank has gone
    BLAMES_OTHERS = 1  # it says that other ranks were late, differed, or had the problem
    NCCL_ERROR = 2  # NCCL fails by itself, but also when another rank's connection breaks
    OWN_FAULT = 3  # any other exception, an exit status, or a signal


class FailedRanks:
    """The ranks of a job that have failed, in the order in which their supervisor saw it.

    Args:
        error_text: Gives the text of a rank's error, with the name of its class. It is asked anew each time, since
            the output of a rank may still be arriving.
    """

    def __init__(self, error_text: Callable[[int], str]) -> None:
        self._error_text = error_text
        self._ranks: list[int] = []
        self._culprit_deadline: Deadline | None = None

    def __bool__(self) -> bool:
        return bool(self._ranks)

    def add(self, rank: int) -> None:
        """Record a failure. The first one starts the wait for the culprit.

        Args:
            rank: A rank that has failed by itself, and not because its supervisor ended it.
        """
        self._ranks.append(rank)
        if self._culprit_deadline is None:
            self._culprit_deadline = Deadline(timing.CULPRIT_WAIT)

    def is_decided(self) -> bool:
        """Tell whether to stop waiting for more failures, and end the job.

        Returns:
            True once a rank has failed by its own fault, or CULPRIT_WAIT after the first failure of any kind.
        """
        if self._culprit_deadline is None:
            return False
        return self._culprit_deadline.passed or self._suspicion(self.culprit()) is _Suspicion.OWN_FAULT

    def culprit(self, other_suspects: Iterable[int] = ()) -> int:
        """Choose the rank to blame, once at least one has failed.

        Args:
            other_suspects: More ranks to consider, as if they had failed last.

        Returns:
            The rank whose error is most likely the cause. Among ranks that blame others, that is the one most blamed
            itself, and among equals the one that failed first.
        """
        suspicions = {rank: self._suspicion(rank) for rank in (*self._ranks, *other_suspects)}
        accusers = [rank for rank, suspicion in suspicions.items() if suspicion is _Suspicion.BLAMES_OTHERS]
        votes = Counter(blamed for rank in accusers for blamed in blamed_in(self._error_text(rank)) or ())
        return max(suspicions, key=lambda rank: (suspicions[rank], votes[rank]))

    def spell_blame(self, rank: int) -> str:
        """Name the ranks that the culprit blames. They may never fail, as when one is late.

        Args:
            rank: The culprit.

        Returns:
            Such as ", and blames rank 2", to follow how it failed. Or else the empty string.
        """
        blamed = blamed_in(self._error_text(rank))
        return f", and blames {name_ranks(blamed)}" if blamed else ""

    def _suspicion(self, rank: int) -> _Suspicion:
        text = self._error_text(rank)
        if _RAISED.search(text):
            text = _LOGGED_LOST_PEER.sub("", text)
        if _LOST_PEER.search(text):
            return _Suspicion.LOST_PEER
        if blamed_in(text) is not None:
            return _Suspicion.BLAMES_OTHERS
        if "NcclError" in text:
            return _Suspicion.NCCL_ERROR
        return _Suspicion.OWN_FAULT

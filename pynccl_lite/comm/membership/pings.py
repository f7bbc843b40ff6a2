"""Which peers answer."""

from collections.abc import Callable, Iterable

from ... import timing
from ...cluster.deadline import Deadline


class Pings:
    """Pings the peers that it is asked about, now and then. One that has not answered for `seconds` is silent."""

    def __init__(self, send_ping: Callable[[list[str]], None], seconds: float, interval: float) -> None:
        self._send_ping = send_ping
        self._seconds = seconds
        self._interval = interval
        self._next: dict[str, Deadline] = {}
        self._unanswered: dict[str, Deadline] = {}  # from the first ping that a peer owes an answer to
        self._heard: set[str] = set()

    def ping(self, peers: Iterable[str]) -> None:
        """Those for which it is time."""
        due = [peer for peer in peers if peer not in self._next or self._next[peer].passed]
        if due:
            self._next.update(dict.fromkeys(due, Deadline(self._interval)))
            self._send_ping(due)
            self._unanswered = dict.fromkeys(due, Deadline(self._seconds)) | self._unanswered

    def note_answer(self, peer: str) -> None:
        self._unanswered.pop(peer, None)
        self._heard.add(peer)

    def note_lost(self, peer: str) -> None:
        """Try again soon, since only a refused connection shows that it has exited."""
        if peer in self._next:
            self._next[peer] = Deadline(timing.RECONNECT_PAUSE)

    def has_answered(self, peer: str) -> bool:
        """Its last ping."""
        return peer in self._next and peer not in self._unanswered

    def is_slow(self, peer: str) -> bool:
        return peer in self._unanswered and self._unanswered[peer].left() < self._seconds - self._interval

    def is_silent(self, peer: str, patient: bool) -> bool:
        """If `patient`, one that has ever answered is not: it may only be holding the GIL, to save its state."""
        return peer in self._unanswered and self._unanswered[peer].passed and not (patient and peer in self._heard)

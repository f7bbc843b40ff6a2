"""What one process knows of its job's communicators."""

from collections.abc import Collection

from .view import View, require_right_to_go_on

_NO_VIEW = View("", -1, -1, [], [])


class Views:
    """The last view that this process knows to have started with it, and those that a leader has chosen since.

    A start can succeed on some ranks and fail on others. So a chosen view counts until a later one has started, unless
    it is known to be void.
    """

    def __init__(self, own_address: str, view: View, started: bool) -> None:
        self.started = view if started else _NO_VIEW  # a newcomer has none
        self.chosen = [] if started else [view]
        self.void: set[str] = set()  # the names of those that can start nowhere, since some rank never connected
        self.newest_start = self.started.epoch, self.started.name  # on any rank, with or without this one
        self.were_silent: set[str] = set()  # ranks that did not answer during a recovery since that start
        self.known = set(view.addresses)  # the addresses in any of these views
        self.in_latest = set(view.addresses)  # those of `latest`, as a set: the leader looks up each request there
        self._own_address = own_address

    @property
    def latest(self) -> View:
        return self.chosen[-1] if self.chosen else self.started

    def that_count(self) -> list[View]:
        return [self.started, *(view for view in self.chosen if view.name not in self.void)]

    def require_right_to_go_on(
        self, leader: str, going_on: Collection[str], gone: Collection[str], quorum: bool
    ) -> None:
        require_right_to_go_on(self.that_count(), leader, going_on, gone, quorum, self.were_silent)

    def greatest_epoch(self) -> int:
        return max(view.epoch for view in (self.started, *self.chosen))

    def is_outdated(self) -> bool:
        """Whether a view has started that this process had no part in."""
        return self.newest_start[1] != self.started.name

    def is_left_out(self) -> bool:
        return self.is_outdated() or self._own_address not in self.in_latest

    def note_chosen(self, view: View) -> bool:
        """False if it comes from a leader that was itself left behind."""
        if view.epoch <= self.started.epoch:
            return False
        if view not in self.chosen:
            self.chosen.append(view)
            self.in_latest = set(view.addresses)
            self.known |= self.in_latest
        return True

    def note_started(self, epoch: int, name: str) -> bool:
        """On any rank. True if that is news, and the view has this process, which has then taken part in its start."""
        if epoch <= self.newest_start[0]:
            return False
        self.newest_start = epoch, name
        view = next((view for view in self.chosen if view.name == name), None)
        if view is None or self._own_address not in view.addresses:
            return False
        self.started, self.chosen = view, [later for later in self.chosen if later.epoch > epoch]
        self.void.clear()
        self.were_silent.clear()
        self.in_latest = set(self.latest.addresses)
        self.known = {address for each in (view, *self.chosen) for address in each.addresses}
        return True

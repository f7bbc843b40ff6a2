"""A rank's part in choosing the next communicator.

Each rank that calls `recover` or `grow` asks the leader, which is the lowest rank that has not exited. The leader
need not call it itself, since the router's thread answers for it. It sends all a view, which they then try to start.
If that fails they ask again, and until one is known to have started, each view that may have still counts.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from ... import timing
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.framing import MALFORMED, Message, field, list_of
from ...cluster.rendezvous.router import UNKNOWN, Loss, Router
from ...errors import ClosedError, Error, RankError, name_ranks
from . import protocol
from .leader import Round
from .pings import Pings
from .protocol import Kind, Request
from .view import View, require_right_to_go_on, silent_leader_error

CONTACTS = 4  # the lowest ranks, which a newcomer keeps in touch with: one of them will be the leader
_SPARE_CANDIDATES = 16  # that are pinged beside a leader that is slow, since a whole machine may be cut off

NO_VIEW = View("", -1, -1, [], [])  # what a newcomer has started


class Member:
    """This process in one job, through all its generations. A split is a job of its own.

    `about_job` is what newcomers are told, or None if the job has no token, and so takes none.
    """

    def __init__(self, router: Router, job: str, view: View, about_job: Message | None, started: bool = True) -> None:
        self.router = router
        self.job = job  # the name of its first communicator
        self.about_job = about_job
        self.blamed: Callable[[], Collection[str]] = tuple  # by the diagnosis of the last communicator
        self.in_use = threading.Lock()  # by a call of `recover` or `grow`
        self._views = [view] if started else [NO_VIEW, view]  # the last that has started, and those chosen since
        self._newest = self._views[0].epoch, self._views[0].name  # that any rank is known to have started
        self._gone: set[str] = set()  # processes known to have exited, or to have closed
        self._newcomers: dict[str, int | None] = {}  # that wait, each with the rank that it would like
        self._round: Round | None = None  # as the leader
        self._pings: Pings | None = None  # of the candidates for leader, while this rank asks
        self._leader: str | None = None  # the one that has its request
        self._answer: tuple[View, list[str]] | Error | None = None  # with a view come the ranks that have gone
        self._closed = False
        self._changed = threading.Condition()
        self._subscription = router.subscribe(job, job, self)

    def address(self, view: View) -> str:
        """For `join`. The last rank is likely on another machine than the first ones."""
        return f"{','.join(dict.fromkeys([*view.addresses[:CONTACTS], view.addresses[-1]]))}/{self.job}"

    def note_started(self, view: View) -> None:
        with self._changed:
            self._advance_to(view)

    def is_left_out(self) -> bool:
        return self._newest[1] != self._views[0].name or self.router.address not in self._views[-1].addresses

    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """The others take that for an exit."""
        with self._changed:
            self._closed, self._round = True, None
            self._changed.notify_all()
        self._subscription.close()

    # Asking, on the program's thread

    def next_view(self, request: Request, deadline: Deadline) -> View | None:
        """Wait for the leader's answer, which comes by the deadline. None if the deadline is cancelled first."""
        size = len(self._views[0].addresses)
        with self._changed:
            self._answer = None
            self._pings = Pings(self._send_ping, timing.diagnosis_wait(size), timing.keepalive_interval(size) / 2)
            try:
                while self._answer is None:
                    self._require_membership(request.op_name)
                    if deadline.is_cancelled and deadline.is_cancelled():
                        return None
                    self._ask(self._find_leader(self._pings, request), request._replace(seconds=deadline.remaining()))
                    self._changed.wait(timing.RECOVERY_TICK)
                if isinstance(self._answer, Error):
                    raise self._answer
                view, gone = self._answer
                # The leader may not have heard of every view that this rank has.
                earlier = [each for each in self._views if each is not view]
                require_right_to_go_on(earlier, self._leader or "", set(view.addresses), set(gone), request.quorum)
                return view
            finally:
                self._withdraw()
                self._pings = None

    def _require_membership(self, op_name: str) -> None:
        if self._closed:
            raise ClosedError(f"{op_name}: the communicator is closed")
        if self.is_left_out():
            ranks = [rank for rank in self._views[-1].previous_ranks if rank is not None]
            who = name_ranks(ranks) if self.router.address not in self._views[-1].addresses else "the others"
            raise Error(f"{op_name}: {who} went on without this rank, which came too late. It can join() them.")

    def _find_leader(self, pings: Pings, request: Request) -> str:
        """The lowest rank that has not gone. With a quorum, the lowest that answers."""
        addresses = self._views[0].addresses
        candidates = [each for each in addresses[: addresses.index(self.router.address)] if each not in self._gone]
        for index, candidate in enumerate(candidates):
            pings.ping([candidate])
            if not pings.is_silent(candidate):
                if request.quorum and pings.is_slow(candidate):
                    pings.ping(candidates[index : index + _SPARE_CANDIDATES])
                return candidate
            if not request.quorum:
                raise silent_leader_error(addresses.index(candidate))
        return self.router.address

    def _ask(self, leader: str, request: Request) -> None:
        if leader != self._leader:
            self._withdraw()
            self._leader = leader
            self._send([leader], Kind.REQUEST, request=request._replace(epoch=max(v.epoch for v in self._views)))

    def _withdraw(self) -> None:
        if self._leader and self._answer is None:
            self._send([self._leader], Kind.WITHDRAW)
        self._leader = None

    # Hearing, on the router's thread

    def on_message(self, peer: str, message: Message) -> None:
        with self._changed, suppress(*MALFORMED):  # a peer that says only nonsense counts as silent
            if message["say"] == UNKNOWN:
                self.on_lost(peer, Loss.REFUSED)
            elif not self._closed:
                self._handle(peer, message)
                self._changed.notify_all()

    def on_lost(self, peer: str, loss: Loss) -> None:
        with self._changed:
            self._newcomers.pop(peer, None)
            if loss is not Loss.BROKEN and any(peer in view.addresses for view in self._views):
                self._gone.add(peer)
            if self._round:
                self._round.remove(peer)
            for pings in self._all_pings():
                pings.note_lost(peer)
            if peer == self._leader and self._answer is None:
                self._leader = None  # it has lost the request too

    def _handle(self, peer: str, message: Message) -> None:
        epoch, name = message.get("started", (-1, ""))
        self._learn(field(epoch, int), field(name, str))
        for pings in self._all_pings():
            pings.note_answer(peer)
        match message["say"]:
            case Kind.PING:
                self._send([peer], Kind.PONG)
            case Kind.REQUEST:
                self._take_request(peer, protocol.parse_request(message["request"]), name)
            case Kind.WITHDRAW if self._round:
                self._round.remove(peer)
            case Kind.VIEW:
                self._note_view(peer, protocol.parse_view(message["view"]), list_of(message["gone"], str))
            case Kind.REFUSAL if peer == self._leader:
                self._answer = protocol.parse_refusal(message)
            case Kind.KNOCK if self.about_job:
                self._welcome([peer])
            case Kind.JOIN if self.about_job:
                self._newcomers[peer] = None if message["rank"] is None else field(message["rank"], int)

    def _learn(self, epoch: int, name: str) -> None:
        """That a view has started on another rank. This one is in it only if it has taken part in that start."""
        if epoch <= self._newest[0]:
            return
        self._newest = epoch, name
        for view in self._views:
            if view.name == name and self.router.address in view.addresses:
                self._advance_to(view)
                self._withdraw()  # its ranks are in another order

    def _advance_to(self, view: View) -> None:
        if view.epoch > self._views[0].epoch:
            self._views = [view, *(later for later in self._views if later.epoch > view.epoch)]
            self._newest = max(self._newest, (view.epoch, view.name))
            self._gone.intersection_update(address for each in self._views for address in each.addresses)
            for address in view.addresses:
                self._newcomers.pop(address, None)
            self._welcome(list(self._newcomers))

    def _note_view(self, peer: str, view: View, gone: list[str]) -> None:
        if view.epoch <= self._views[0].epoch:  # from a leader that was itself left behind
            return
        view = next((known for known in self._views if known.name == view.name), view)
        if view not in self._views:
            self._views.append(view)
        if peer == self._leader and self.router.address in view.addresses:
            self._answer = view, gone

    def _welcome(self, newcomers: list[str]) -> None:
        view = self._views[0] if self._views[0].addresses else self._views[-1]
        self._send(newcomers, Kind.WELCOME, job=self.about_job, addresses=view.addresses)

    # Leading, on the router's thread

    def _take_request(self, peer: str, request: Request, started: str) -> None:
        if started != self._views[0].name or started != self._newest[1]:
            self._send([peer], Kind.PONG)  # which tells it of the newer view
        elif peer not in self._views[-1].addresses:  # latecomers must not form a second communicator
            self._send([peer], Kind.VIEW, view=self._views[-1], gone=[])
        else:
            if self._round is None:
                pings = Pings(self._send_ping, timing.RECOVERY_GRACE, timing.PING_INTERVAL)
                self._round = Round(self.router.address, pings)
                self.router.call_later(0, self._lead)
            self._round.add(peer, request)

    def _lead(self) -> None:
        with self._changed:
            if self._round and self._round.requests and not self._decide(self._round):
                self.router.call_later(timing.RECOVERY_TICK * (1 + len(self._round.requests) / 200), self._lead)
            else:
                self._round = None

    def _decide(self, current: Round) -> bool:
        """Tell all, and return True, unless it is too early."""
        if self._newest[1] != self._views[0].name:  # others have gone on meanwhile
            self._send(current.requests, Kind.PONG)
            return True
        try:
            view = current.decide(self._views, self._gone, self.blamed(), self._newcomers)
        except RankError as error:
            self._send(current.requests, Kind.REFUSAL, error=type(error).__name__, text=str(error), ranks=error.ranks)
            return True
        if view is None:
            return False
        # A rank that is stopped finds this when it wakes, even if all the others have exited by then.
        left_out = set(self._views[-1].addresses) - set(view.addresses) - self._gone
        self._views.append(view)
        self._send([*left_out, *view.addresses], Kind.VIEW, view=view, gone=list(self._gone))
        return True

    # For any thread

    def _all_pings(self) -> list[Pings]:
        return [pings for pings in (self._pings, self._round and self._round.pings) if pings]

    def _send_ping(self, peers: list[str]) -> None:
        self._send(peers, Kind.PING)

    def _send(self, peers: Iterable[str], kind: str, /, **fields: object) -> None:
        self._subscription.send(peers, kind, started=self._newest, **fields)

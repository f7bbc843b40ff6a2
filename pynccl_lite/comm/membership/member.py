"""A rank's part in choosing the next communicator.

Each rank that calls `recover` or `grow` asks the leader, which is the lowest rank that has not exited. The leader
need not call it itself, since the router's thread answers for it. It sends all a view, which they then try to start.
If that fails they ask again.
"""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress

from ... import timing
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.framing import MALFORMED, Message, field, list_of
from ...cluster.rendezvous.router import UNKNOWN, Loss, Router
from ...errors import ClosedError, CollectiveTimeoutError, Error, RankError, name_ranks
from . import protocol
from .leader import Round
from .pings import Pings
from .protocol import Kind, Request
from .view import View, contacts_among, silent_leader_error
from .views import Views

_SPARE_CANDIDATES = 16  # that are pinged beside a leader that is slow, since a whole machine may be cut off


class Member:
    """This process in one job, through all its generations. A split is a job of its own.

    `about_job` is what newcomers are told, or None if the job has no token, and so takes none.
    """

    def __init__(self, router: Router, job: str, view: View, about_job: Message | None, started: bool = True) -> None:
        self.router = router
        self.job = job  # the name of its first communicator
        self.about_job = about_job
        self.in_use = threading.Lock()  # by a call of `recover` or `grow`
        # For the last communicator, and each start that has failed since: whom its diagnosis blames.
        self.blames: list[Callable[[], Collection[str]]] = []
        self._views = Views(router.address, view, started)
        self._gone: set[str] = set()  # processes known to have exited, or to have closed
        self._newcomers: dict[str, int | None] = {}  # that wait, each with the rank that it would like
        self._round: Round | None = None  # as the leader
        self._pings: Pings | None = None  # of the candidates for leader, while this rank asks
        self._leader: str | None = None  # the one that has its request
        self._leader_deadline = Deadline(0)
        self._answer: tuple[View, list[str]] | Error | None = None  # with a view come the ranks that have gone
        self._closed = False
        self._changed = threading.Condition()
        self._subscription = router.subscribe(job, job, self)

    def address(self, view: View) -> str:
        """For `join`."""
        return f"{','.join(contacts_among(view.addresses))}/{self.job}"

    def note_started(self, view: View) -> None:
        with self._changed:
            self._note_started(view.epoch, view.name)
            del self.blames[:-1]

    def note_void(self, view: View) -> None:
        """This rank has given the view up before it connected, so that it can start nowhere."""
        with self._changed:
            self._views.void.add(view.name)

    def is_left_out(self) -> bool:
        return self._views.is_left_out()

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
        size = len(self._views.started.addresses)
        with self._changed:
            self._answer = None
            self._pings = Pings(self._send_ping, timing.diagnosis_wait(size), timing.keepalive_interval(size) / 2)
            try:
                while self._answer is None:
                    self._require_membership(request.op_name)
                    if deadline.is_cancelled and deadline.is_cancelled():
                        return None
                    self._ask(self._find_leader(self._pings, request.quorum, deadline), request, deadline)
                    self._changed.wait(timing.RECOVERY_TICK)
                if isinstance(self._answer, Error):
                    raise self._answer
                view, gone = self._answer
                # The leader may not have heard of every view that this rank has.
                self._views.require_right_to_go_on(self._leader or "", set(view.addresses), set(gone), request.quorum)
                return view
            finally:
                self._withdraw()
                self._pings = None

    def _require_membership(self, op_name: str) -> None:
        if self._closed:
            raise ClosedError(f"{op_name}: the communicator is closed")
        if self._views.is_left_out():
            ranks = [rank for rank in self._views.latest.previous_ranks if rank is not None]
            who = "the others" if self.router.address in self._views.in_latest else name_ranks(ranks)
            raise Error(f"{op_name}: {who} went on without this rank, which came too late. It can join() them.")

    def _find_leader(self, pings: Pings, quorum: bool, deadline: Deadline) -> str:
        """The lowest rank that has not gone. With a quorum, the lowest that answers."""
        addresses = self._views.started.addresses
        for rank, candidate in enumerate(addresses):
            if candidate == self.router.address:
                break
            if candidate in self._gone:
                continue
            pings.ping([candidate])
            if not pings.is_silent(candidate, patient=not (quorum or deadline.passed)):
                if quorum and pings.is_slow(candidate):
                    pings.ping(addresses[rank : rank + _SPARE_CANDIDATES])
                return candidate
            self._views.were_silent.add(candidate)
            if not quorum:
                raise silent_leader_error(rank)
        return self.router.address

    def _ask(self, leader: str, request: Request, deadline: Deadline) -> None:
        started = self._views.started
        if leader != self._leader:
            self._withdraw()
            self._leader = leader
            margin = 2 * timing.RECOVERY_GRACE + timing.diagnosis_wait(len(started.addresses))
            self._leader_deadline = Deadline(deadline.remaining() + margin)
            request = request._replace(seconds=deadline.remaining(), epoch=self._views.greatest_epoch())
            self._send([leader], Kind.REQUEST, request=request, silent=list(self._views.were_silent))
            self._welcome(self._newcomers)
        elif self._leader_deadline.passed:
            ranks = started.ranks_of([leader])
            raise CollectiveTimeoutError(f"{request.op_name}: {name_ranks(ranks)} did not decide in time", ranks)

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
                if self._answer is not None:
                    self._changed.notify_all()

    def on_lost(self, peer: str, loss: Loss) -> None:
        with self._changed:
            self._newcomers.pop(peer, None)
            if loss is not Loss.BROKEN and peer in self._views.known:
                self._gone.add(peer)
            if self._round:
                self._round.remove(peer)
            for pings in self._all_pings():
                pings.note_lost(peer)
            if peer == self._leader and self._answer is None:
                self._leader = None  # it has lost the request too

    def _handle(self, peer: str, message: Message) -> None:
        epoch, name = message.get("started", (-1, ""))
        if self._note_started(field(epoch, int), field(name, str)) and self._answer is None:
            self._withdraw()  # the ranks are now in another order
        if name == self._views.started.name:
            self._views.were_silent.update(list_of(message.get("silent", []), str))
        self._views.void.update(list_of(message.get("void", []), str))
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
                view, gone = protocol.parse_view(message["view"]), list_of(message["gone"], str)
                # The leader may die before it has told them.
                self._send(self._newcomers.keys() & view.addresses, Kind.VIEW, view=view, gone=gone)
                if self._note_chosen(view) and peer == self._leader and self.router.address in view.addresses:
                    self._answer = view, gone
            case Kind.REFUSAL if peer == self._leader:
                self._answer = protocol.parse_refusal(message)
            case Kind.KNOCK if self.about_job:
                self._welcome([peer])
            case Kind.JOIN if self.about_job and peer not in self._views.known:
                self._newcomers[peer] = None if message["rank"] is None else field(message["rank"], int)

    def _note_chosen(self, view: View) -> bool:
        is_current = self._views.note_chosen(view)
        self._newcomers = {peer: rank for peer, rank in self._newcomers.items() if peer not in self._views.known}
        return is_current

    def _note_started(self, epoch: int, name: str) -> bool:
        if not self._views.note_started(epoch, name):
            return False
        self._gone &= self._views.known
        self._welcome(self._newcomers)
        return True

    def _welcome(self, newcomers: Collection[str]) -> None:
        addresses = self._views.started.addresses or self._views.latest.addresses
        self._send(newcomers, Kind.WELCOME, job=self.about_job, addresses=addresses, leader=self._leader)

    # Leading, on the router's thread

    def _take_request(self, peer: str, request: Request, its_start: str) -> None:
        if its_start != self._views.started.name or self._views.is_outdated():
            self._send([peer], Kind.PONG)  # which tells it of the newer view
        elif peer not in self._views.in_latest:  # latecomers must not form a second communicator
            self._send([peer], Kind.VIEW, view=self._views.latest, gone=[])
        else:
            if self._round is None:
                pings = Pings(self._send_ping, timing.RECOVERY_GRACE, timing.PING_INTERVAL)
                self._round = Round(self.router.address, pings)
                self.router.call_later(0, self._lead)
            self._round.add(peer, request)

    def _lead(self) -> None:
        with self._changed:
            if self._round and self._round.requests and not self._decide(self._round):
                pause = timing.RECOVERY_TICK * (1 + len(self._views.known) / 200)  # each look goes through all ranks
                self.router.call_later(pause, self._lead)
            else:
                self._round = None

    def _decide(self, current: Round) -> bool:
        """Tell all, and return True, unless it is too early."""
        if self._views.is_outdated():
            self._send(current.requests, Kind.PONG)
            return True
        blamed = {address for blame in self.blames for address in blame()}
        try:
            view = current.decide(self._views, self._gone, blamed, self._newcomers)
        except RankError as error:
            refusal = {"error": type(error).__name__, "text": str(error), "ranks": error.ranks}
            self._send(current.requests, Kind.REFUSAL, **refusal, silent=list(self._views.were_silent))
            return True
        if view is None:
            return False
        # A rank that is stopped finds this when it wakes, even if all the others have exited by then.
        left_out = self._views.in_latest - set(view.addresses) - self._gone
        self._note_chosen(view)
        self._send([*left_out, *view.addresses], Kind.VIEW, view=view, gone=list(self._gone))
        return True

    # For any thread

    def _all_pings(self) -> list[Pings]:
        return [pings for pings in (self._pings, self._round and self._round.pings) if pings]

    def _send_ping(self, peers: list[str]) -> None:
        self._send(peers, Kind.PING)

    def _send(self, peers: Collection[str], kind: str, /, **fields: object) -> None:
        if peers:
            common = {"started": self._views.newest_start, "void": list(self._views.void)}
            self._subscription.send(peers, kind, **common, **fields)

"""The part of rank 0 that hears from every rank, its own included, and tells them all one diagnosis."""

from collections.abc import Iterable, Sequence
from typing import Any

from ... import timing
from ...cluster.rendezvous.framing import MALFORMED, Message, ProtocolError, field, list_of
from ...cluster.rendezvous.protocol import RankInfo
from ...cluster.rendezvous.router import Loss, Router
from ...errors import CollectiveTimeoutError, MismatchError, PeerLostError, name_ranks
from . import diagnosis, protocol
from .answers import PendingAnswers
from .arrivals import Arrivals
from .collector import Collector
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import COLLECTIVES, LEFT, OpInfo, RankReport, Turns
from .progress import Progress
from .protocol import Kind


class Coordinator:
    """Rank 0's end of all control channels. It runs on the router's thread.

    It has two ways to a diagnosis. If ranks are lost, it names them. If a rank reports a failure, it asks all for their
    flight recorders and compares those. It serves until every rank has gone, so it can outlive rank 0's communicator.
    """

    def __init__(self, router: Router, name: str, addresses: Sequence[str]) -> None:
        self.infos: dict[int, RankInfo] = {}  # of the ranks that have said hello
        self._expects_hellos = False
        self._world_size = len(addresses)
        self._ranks = {address: rank for rank, address in enumerate(addresses)}
        # Rank 0 is told last, since it may exit on what it hears.
        self._connected = dict(reversed(list(enumerate(addresses))))
        self._checks: dict[int, OpInfo] = {}
        self._window_checks: dict[int, tuple[int, OpInfo]] = {}  # each rank's turn and call
        self._polls_absent_ranks = False
        self._progress = Progress(self._world_size)
        self._arrivals = Arrivals(self._world_size)
        self._left: dict[int, RankReport] = {}  # ranks that closed, each with its turns, in case no full report comes
        self._lost: dict[int, str] = {}  # ranks that died or aborted, and how
        self._early_reports: dict[int, Any] = {}  # from before a failure, and not parsed yet
        self._collector: Collector | None = None  # from the first failure that is reported
        self._pending: PendingAnswers | None = None  # waits for the reports, and then for the calls
        self._silent: list[int] | None = None  # the ranks that sent no report, once the time for those is over
        self._diagnosis: Diagnosis | None = None
        self._router = router
        self._subscription = router.subscribe(*protocol.topics(name), self)

    def invite(self) -> None:
        """For a communicator without a rendezvous. It also connects to each rank, whose death would else go unseen."""
        self._expects_hellos = True
        self._subscription.send(list(self._ranks), Kind.INVITATION)

    def on_message(self, peer: str, message: Message) -> None:
        rank = self._ranks.get(peer, -1)
        if rank not in self._connected:
            return
        try:
            self._handle(rank, message)
        except MALFORMED:
            self._send(rank, Kind.DIAGNOSIS, verdict=diagnosis.diagnose_lost_ranks({rank: diagnosis.SENT_NONSENSE}))
            self._lose(rank, diagnosis.SENT_NONSENSE)

    def on_lost(self, peer: str, loss: Loss) -> None:
        if (rank := self._ranks.get(peer, -1)) in self._connected:
            self._lose(rank, diagnosis.DIED)

    def _lose(self, rank: int, how: str) -> None:
        if rank not in self._left:
            if not self._lost:  # others may be lost with it
                self._router.call_later(timing.DEATH_GRACE, self._name_lost_ranks)
            self._lost[rank] = how
        self._drop(rank)

    def _handle(self, rank: int, message: Message) -> None:
        match message["say"]:
            case Kind.HELLO:
                self._note_hello(rank, field(message["info"], dict))
            case Kind.DECISION if rank == 0:
                self._send_to_all(Kind.DECISION, decision=message["decision"])
            case Kind.FAILURE:
                self._request_reports(protocol.parse_failure(message["failure"]))
            case Kind.REPORT:
                self._note_report(rank, message["report"])
            case Kind.CALLS if self._collector and rank in self._collector.reports:
                self._collector.add_calls(rank, message["calls"])
                self._note_answer(rank)
            case Kind.CHECK:
                self._checks[rank] = protocol.parse_call(message["call"], self._world_size)
                if len(self._checks) == self._world_size:
                    calls, self._checks = self._checks, {}
                    self._send_to_all(Kind.CHECK_RESULT, verdict=diagnosis.compare(calls))
            case Kind.CHECK_WINDOWS:
                self._check_windows(
                    rank, field(message["turn"], int), protocol.parse_call(message["call"], self._world_size)
                )
            case Kind.SLEEPING:
                self._note_sleeper(rank, field(message["number"], int), message["root"])
            case Kind.ARRIVED:
                self._note_arrival(rank, field(message["number"], int))
            case Kind.PROGRESS:
                self._notice_skipped_check(self._note_progress(rank, message))
            case Kind.CLOSING:
                self._answer_closing(rank, self._note_progress(rank, message))
            case Kind.GOODBYE if message["why"]:
                # No grace here: its kernels are about to be stopped, and may send garbage as they end.
                self._lost[rank] = str(message["why"])
                self._name_lost_ranks()
                self._dismiss(rank)
            case Kind.GOODBYE:
                turns = protocol.parse_turns(message["turns"])
                if rank == 0 or not self._left:
                    self._send_to_all(Kind.RANK_LEFT, rank=rank, turns=turns)
                self._left[rank] = RankReport(LEFT, turns, {})
            case Kind.STUCK:
                turns = protocol.parse_turns(message["turns"])
                gone = self._progress.closing | {other: last.turns for other, last in self._left.items()}
                gone.pop(rank, None)
                if any(diagnosis.needs_closed_rank(rank, turns, other, last) for other, last in gone.items()):
                    error = PeerLostError("a call waits for a rank that has gone")
                    self._request_reports(RankFailure.of(rank, error))

    def _note_hello(self, rank: int, info: RankInfo) -> None:
        list_of(list(info.values()), str)
        if self._diagnosis:  # it was not there yet to hear it
            self._send(rank, Kind.DIAGNOSIS, verdict=self._diagnosis)
        elif rank not in self.infos:
            self.infos[rank] = info
            if len(self.infos) == self._world_size:
                self._send(0, Kind.ALL_HERE)

    # Ranks that sleep until others come to a call

    def _note_sleeper(self, rank: int, number: int, root: int | None) -> None:
        if root is not None and not 0 <= field(root, int) < self._world_size:
            raise ProtocolError
        if to_ask := self._arrivals.add_sleeper(rank, number, root):
            self._send_to(to_ask, Kind.REQUEST_ARRIVAL, number=number)
        self._note_arrival(rank, number)

    def _note_arrival(self, rank: int, number: int) -> None:
        if to_wake := self._arrivals.note_arrival(rank, number):
            self._send_to(to_wake, Kind.WAKE)

    # Windows

    def _check_windows(self, rank: int, turn: int, call: OpInfo) -> None:
        if not self._polls_absent_ranks:
            self._polls_absent_ranks = True
            self._router.call_later(timing.STUCK_POLL, self._poll_absent_ranks)
        self._window_checks[rank] = turn, call
        if len(self._window_checks) < self._world_size:
            return
        if len({(its_turn, its_call.windows) for its_turn, its_call in self._window_checks.values()}) > 1:
            self._fail_over_windows()
        else:
            self._window_checks = {}
            self._send_to_all(Kind.CHECK_RESULT, verdict=None)

    def _poll_absent_ranks(self) -> None:
        """A rank that has not asked for the check may be late, or may have made its call at the foreseen place."""
        self._polls_absent_ranks = bool(self._window_checks and self._connected and self._diagnosis is None)
        if self._polls_absent_ranks:
            self._request_progress(self._connected)
            self._router.call_later(timing.STUCK_POLL, self._poll_absent_ranks)

    def _notice_skipped_check(self, made: Turns) -> None:
        if any(made.get(COLLECTIVES, 0) > turn for turn, _ in self._window_checks.values()):
            self._fail_over_windows()

    def _fail_over_windows(self) -> None:
        first = min(self._window_checks, key=lambda rank: self._window_checks[rank][0])
        error = MismatchError(
            "a collective was held back, since its arrays must be in the same symmetric window on all ranks, at the "
            "same offset. With mem_pool, all ranks must allocate and drop its tensors alike."
        )
        self._request_reports(RankFailure.of(first, error))

    # Closing

    def _answer_closing(self, rank: int, made: Turns) -> None:
        if not self._progress.closing:  # from now on, ranks say when they are stuck
            self._send_to_all(Kind.RANK_CLOSING)
        self._progress.note_closing(rank, made)
        awaited = self._progress.awaited_by(rank, self._connected)
        self._request_progress(awaited)
        silent = all(map(self._progress.is_silent, awaited))
        unsure = all(self._progress.has_perhaps_finished(other, rank) for other in awaited)
        self._send(rank, Kind.AWAITED, ranks=awaited, silent=silent, unsure=unsure)

    def _note_progress(self, rank: int, message: Message) -> Turns:
        """Returns the calls that the rank has made."""
        perhaps = None if message["perhaps"] is None else protocol.parse_turns(message["perhaps"])
        self._progress.note_answer(rank, protocol.parse_turns(message["finished"]), perhaps)
        return protocol.parse_turns(message["made"])

    def _request_progress(self, ranks: Iterable[int]) -> None:
        self._send_to(self._progress.to_ask(ranks), Kind.REQUEST_PROGRESS)

    # Failures. Lost ranks come first: whatever failures the others report then are only a consequence.

    def _name_lost_ranks(self) -> None:
        self._announce(diagnosis.diagnose_lost_ranks(self._lost))

    def _request_reports(self, failure: RankFailure) -> None:
        if self._collector or self._diagnosis or self._lost:
            return
        absent = [rank for rank in range(self._world_size) if self._expects_hellos and rank not in self.infos]
        if absent and failure.error == CollectiveTimeoutError.__name__:
            text = f"on rank {failure.rank}, {failure.text}\n{name_ranks(absent)} did not come"
            self._announce(Diagnosis(failure.error, text, absent, absent=absent))
            return
        self._collector = Collector(failure, self._world_size)
        for rank, report in self._early_reports.items():
            try:
                self._collector.add_summary(rank, report)
            except MALFORMED:
                self._announce(diagnosis.diagnose_lost_ranks({rank: diagnosis.SENT_NONSENSE}))
                return
        asked = [rank for rank in self._connected if rank not in self._early_reports]
        self._early_reports.clear()
        self._send_to(asked, Kind.REQUEST_REPORT)
        self._router.call_later(timing.keepalive_interval(self._world_size), self._keep_ranks_waiting)
        self._pending = PendingAnswers(self._router, asked, self._request_calls)

    def _note_report(self, rank: int, report: Any) -> None:
        is_last_word = report["activity"] == LEFT
        if self._collector is None:
            self._early_reports[rank] = report
        elif rank not in self._collector.reports and self._silent is None:
            self._collector.add_summary(rank, report)
            self._note_answer(rank)
        if is_last_word:
            self._dismiss(rank)

    def _request_calls(self) -> None:
        if self._collector is None or self._lost:
            return
        reports = self._collector.reports
        self._silent = sorted(self._connected.keys() - reports.keys() - self._left.keys())
        for rank, last in self._left.items():
            reports.setdefault(rank, last)
        for rank in (self._progress.closing.keys() | self._left.keys()) & reports.keys():
            reports[rank] = reports[rank]._replace(activity=LEFT)
        wanted = self._collector.wanted(self._connected.keys() - self._left.keys())
        for rank, request in wanted.items():
            self._send(rank, Kind.REQUEST_CALLS, **request)
        self._pending = PendingAnswers(self._router, wanted, self._diagnose)

    def _diagnose(self) -> None:
        if self._collector is None or self._lost:
            return
        self._collector.spread_first_differences()
        reports = dict(sorted(self._collector.reports.items()))
        self._announce(diagnosis.diagnose(self._collector.failure, reports, self._silent or []))

    def _announce(self, found: Diagnosis) -> None:
        if self._diagnosis is None:
            self._diagnosis, self._collector = found, None
            self._send_to_all(Kind.DIAGNOSIS, verdict=found)
            self._router.call_later(timing.MEET_WAIT, self._subscription.close)  # a stopped rank may never say goodbye

    def _note_answer(self, rank: int) -> None:
        if self._pending:
            self._pending.note_answer(rank)

    def _keep_ranks_waiting(self) -> None:
        if self._diagnosis is None and self._connected:
            self._send_to_all(Kind.KEEPALIVE)
            self._router.call_later(timing.keepalive_interval(self._world_size), self._keep_ranks_waiting)

    # Channels

    def _send(self, rank: int, kind: str, /, **fields: object) -> None:
        self._send_to([rank], kind, **fields)

    def _send_to(self, ranks: Iterable[int], kind: str, /, **fields: object) -> None:
        self._subscription.send([self._connected[rank] for rank in ranks if rank in self._connected], kind, **fields)

    def _send_to_all(self, kind: str, /, **fields: object) -> None:
        self._subscription.send(self._connected.values(), kind, **fields)

    def _dismiss(self, rank: int) -> None:
        self._send(rank, Kind.GOODBYE_HEARD)
        self._drop(rank)

    def _drop(self, rank: int) -> None:
        self._connected.pop(rank, None)
        self._note_answer(rank)
        if not self._connected:
            self._subscription.close()

"""The thread on rank 0 that hears from every rank, its own included, and tells them all one diagnosis."""

import selectors
import socket
import threading
from collections.abc import Iterable
from typing import Any

from ... import timing
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.channel import ControlChannel
from ...cluster.rendezvous.framing import Message, field
from ...errors import MismatchError, PeerLostError
from . import diagnosis, protocol
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import COLLECTIVES, LEFT, OpInfo, RankReport, Turns
from .progress import Progress
from .protocol import Kind
from .recovery import Recovery


class Coordinator:
    """Rank 0's end of all control channels.

    It has two ways to a diagnosis. If ranks are lost, it names them. If a rank reports a failure, it asks all for their
    flight recorders and compares those. It serves until every rank has gone, so it can outlive rank 0's communicator.
    """

    def __init__(self, connections: dict[int, socket.socket]) -> None:
        # Rank 0 is told last, since it may exit on what it hears.
        self._channels = {rank: ControlChannel(connections[rank]) for rank in sorted(connections, reverse=True)}
        self._world_size = len(connections)
        self._selector = selectors.DefaultSelector()
        self._checks: dict[int, OpInfo] = {}
        self._window_checks: dict[int, tuple[int, OpInfo]] = {}  # each rank's turn and call
        self._progress = Progress(self._world_size)
        self._next_poll = Deadline(0)  # of the ranks that a check of windows still lacks
        self._left: dict[int, RankReport] = {}  # ranks that closed, each with its turns, in case no full report comes
        self._lost: dict[int, str] = {}  # ranks that died or aborted, and how
        self._lost_deadline: Deadline | None = None  # for others to be lost with them
        self._failure: tuple[RankFailure, Deadline] | None = None  # the first reported, and the deadline for reports
        self._reports: dict[int, dict[str, Any]] = {}  # not parsed yet
        self._diagnosis: Diagnosis | None = None
        self._recovery: Recovery | None = None
        self._recovered = False  # only once: latecomers must not form a second communicator
        for rank, channel in self._channels.items():
            self._selector.register(channel, selectors.EVENT_READ, rank)
        threading.Thread(target=self._serve, name="pynccl_lite coordinator", daemon=True).start()

    def _serve(self) -> None:
        try:
            while self._channels:
                for key, _ in self._selector.select(timing.COORDINATOR_TICK if self._has_deadline() else None):
                    self._read(key.data)
                if self._diagnosis is None:
                    self._poll_absent_ranks()
                    self._diagnose_if_ready()
                else:
                    self._recover_if_ready(self._diagnosis)
        finally:
            for rank in list(self._channels):
                self._drop(rank)
            self._selector.close()

    def _has_deadline(self) -> bool:
        if self._diagnosis is None:
            return self._lost_deadline is not None or self._failure is not None or bool(self._window_checks)
        return self._recovery is not None

    def _read(self, rank: int) -> None:
        try:
            message = self._channels[rank].read()
            if message is not None:
                self._handle(rank, message)
        except EOFError:
            self._lose(rank, diagnosis.DIED)
        except protocol.MALFORMED:
            self._lose(rank, diagnosis.SENT_NONSENSE)

    def _lose(self, rank: int, how: str) -> None:
        if rank not in self._left:
            self._lost[rank] = how
            if self._lost_deadline is None:
                self._lost_deadline = Deadline(timing.DEATH_GRACE)
        self._drop(rank)

    def _handle(self, rank: int, message: Message) -> None:
        match message["say"]:
            case Kind.FAILURE:
                self._request_reports(protocol.parse_failure(message["trouble"]))
            case Kind.REPORT:
                self._reports[rank] = message["report"]
                if message["report"]["activity"] == LEFT:  # its last word
                    self._drop(rank)
            case Kind.CHECK:
                self._checks[rank] = protocol.parse_call(message["call"], self._world_size)
                if len(self._checks) == self._world_size:
                    calls, self._checks = self._checks, {}
                    self._send_to_all(Kind.CHECK_RESULT, verdict=diagnosis.compare(calls))
            case Kind.CHECK_WINDOWS:
                self._check_windows(
                    rank, field(message["turn"], int), protocol.parse_call(message["call"], self._world_size)
                )
            case Kind.PROGRESS:
                self._notice_skipped_check(self._note_progress(rank, message))
            case Kind.CLOSING:
                self._answer_closing(rank, self._note_progress(rank, message))
            case Kind.GOODBYE if message["why"]:
                # No grace here: its kernels are about to be stopped, and may send garbage as they end.
                self._lost[rank] = str(message["why"])
                self._lost_deadline = Deadline(0)
                self._diagnose_if_ready()
                self._drop(rank)
            case Kind.GOODBYE:
                turns = protocol.parse_turns(message["turns"])
                if rank == 0 or not self._left:
                    self._send_to_all(Kind.RANK_LEFT, rank=rank, turns=turns)
                self._left[rank] = RankReport(LEFT, turns, {})
                self._reports.pop(rank, None)
            case Kind.STUCK:
                turns = protocol.parse_turns(message["turns"])
                gone = self._progress.closing | {other: last.turns for other, last in self._left.items()}
                gone.pop(rank, None)
                if any(diagnosis.needs_closed_rank(rank, turns, other, last) for other, last in gone.items()):
                    error = PeerLostError("a call waits for a rank that has gone")
                    self._request_reports(RankFailure.of(rank, error))
            case Kind.RECOVER if not self._recovered:
                if self._recovery is None:
                    self._recovery = Recovery()
                    self._send_to_all(Kind.PING)
                self._recovery.arrive(rank, field(message["address"], str), protocol.parse_seconds(message["patience"]))
            case Kind.PONG if self._recovery:
                self._recovery.alive.add(rank)

    # Windows

    def _check_windows(self, rank: int, turn: int, call: OpInfo) -> None:
        if not self._window_checks:
            self._next_poll = Deadline(timing.STUCK_POLL)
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
        if self._window_checks and self._next_poll.passed:
            self._next_poll = Deadline(timing.STUCK_POLL)
            self._request_progress(self._channels.keys())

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
        self._progress.closing[rank] = made
        awaited = self._progress.awaited_by(rank, self._channels)
        self._request_progress(awaited)
        silent = all(map(self._progress.is_silent, awaited))
        unsure = all(self._progress.has_perhaps_finished(other, rank) for other in awaited)
        self._channels[rank].send(Kind.AWAITED, ranks=awaited, silent=silent, unsure=unsure)

    def _note_progress(self, rank: int, message: Message) -> Turns:
        """Returns the calls that the rank has made."""
        perhaps = None if message["perhaps"] is None else protocol.parse_turns(message["perhaps"])
        self._progress.note_answer(rank, protocol.parse_turns(message["finished"]), perhaps)
        return protocol.parse_turns(message["made"])

    def _request_progress(self, ranks: Iterable[int]) -> None:
        for rank in self._progress.to_ask(ranks):
            self._channels[rank].send(Kind.REQUEST_PROGRESS)

    # Failures

    def _request_reports(self, failure: RankFailure) -> None:
        if self._failure is None and self._diagnosis is None:
            self._failure = failure, Deadline(timing.report_wait(self._world_size))
            self._send_to_all(Kind.REQUEST_REPORT)

    def _diagnose_if_ready(self) -> None:
        """Lost ranks come first: whatever failures the others report then are only a consequence."""
        if self._diagnosis is not None:
            return
        if self._lost_deadline is not None:
            if self._lost_deadline.passed:
                self._diagnosis = diagnosis.diagnose_lost_ranks(self._lost)
        elif self._failure is not None:
            failure, deadline = self._failure
            if deadline.passed or self._channels.keys() <= self._reports.keys():
                self._diagnosis = self._diagnose_from_reports(failure)
        if self._diagnosis is not None:
            self._send_to_all(Kind.DIAGNOSIS, verdict=self._diagnosis)

    def _diagnose_from_reports(self, failure: RankFailure) -> Diagnosis:
        # They are parsed only now: that takes time, in which a rank whose report was still unread would seem silent.
        reports = dict(self._left)
        for rank, report in self._reports.items():
            try:
                reports[rank] = protocol.parse_report(report, self._world_size)
            except protocol.MALFORMED:
                return diagnosis.diagnose_lost_ranks({rank: diagnosis.SENT_NONSENSE})
        for rank in self._progress.closing.keys() & reports.keys():
            reports[rank] = reports[rank]._replace(activity=LEFT)
        silent = sorted(self._channels.keys() - reports.keys())
        return diagnosis.diagnose(failure, reports, silent)

    def _recover_if_ready(self, found: Diagnosis) -> None:
        if self._recovery and (outcome := self._recovery.outcome(self._channels, found.absent)):
            self._send_to_all(Kind.RECOVERED, **outcome)
            self._recovery = None
            self._recovered = True

    def _send_to_all(self, kind: str, **fields: object) -> None:
        for channel in self._channels.values():
            channel.send(kind, **fields)

    def _drop(self, rank: int) -> None:
        channel = self._channels.pop(rank)
        self._selector.unregister(channel)
        channel.close()

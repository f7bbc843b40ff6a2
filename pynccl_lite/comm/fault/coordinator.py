"""The thread on rank 0 that hears from every rank, its own included, and tells them all one verdict.

a rank says                        the hub answers
check {call}                       checked {verdict or null}, when all have said so
report, trouble {trouble}          inquire, to all; each says report {report}; then verdict {verdict}, to all
goodbye {turns, why}, report       left {rank, turns}, to all, or with a why a verdict; then it hangs up
waiting {turns}                    nothing, unless it waits for a rank that has left: that is trouble
recover {address, patience}        ping, to all; each says here; then recovered {survivors, address, absent}

It serves until every rank has gone, so the others keep their names after rank 0 has closed its communicator.
"""

import selectors
import socket
import threading
from typing import Any

from ...cluster.deadline import Deadline
from ...cluster.rendezvous.channel import Line
from ...cluster.rendezvous.framing import field
from ...errors import PeerLostError
from . import diagnosis, protocol
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import LEFT, OpInfo, RankReport
from .recovery import Recovery

INQUIRY_SECONDS = 1.5
# A rank may die straight after a call that the others are still finishing, or together with other ranks.
MOURNING_SECONDS = 0.3
_TICK_SECONDS = 0.05


class Hub:
    def __init__(self, connections: dict[int, socket.socket]) -> None:
        # Rank 0 is told last, since it may exit on what it hears.
        self._lines = {rank: Line(connections[rank]) for rank in sorted(connections, reverse=True)}
        self._world_size = len(connections)
        self._selector = selectors.DefaultSelector()
        self._checks: dict[int, OpInfo] = {}
        self._left: dict[int, RankReport] = {}  # each with a report of its turns, in case no other comes
        self._lost: dict[int, str] = {}
        self._mourning: Deadline | None = None
        self._inquiry: tuple[RankFailure, Deadline] | None = None
        self._reports: dict[int, dict[str, Any]] = {}
        self._verdict: Diagnosis | None = None
        self._recovery: Recovery | None = None
        self._recovered = False  # only once: latecomers must not form a second communicator
        for rank, line in self._lines.items():
            self._selector.register(line, selectors.EVENT_READ, rank)
        threading.Thread(target=self._serve, name="pynccl_lite hub", daemon=True).start()

    def _serve(self) -> None:
        try:
            while self._lines:
                undecided = self._recovery if self._verdict else self._mourning or self._inquiry
                for key, _ in self._selector.select(_TICK_SECONDS if undecided else None):
                    self._read(key.data)
                if self._verdict is None:
                    self._judge()
                elif self._recovery and (outcome := self._recovery.outcome(self._lines, self._verdict.absent)):
                    self._tell("recovered", **outcome)
                    self._recovery, self._recovered = None, True
        finally:
            for rank in list(self._lines):
                self._drop(rank)
            self._selector.close()

    def _read(self, rank: int) -> None:
        try:
            if (message := self._lines[rank].read()) is not None:
                self._hear(rank, **message)
        except (EOFError, *protocol.NONSENSE) as error:
            if rank not in self._left:
                self._lost[rank] = diagnosis.DIED if isinstance(error, EOFError) else diagnosis.BABBLED
                self._mourning = self._mourning or Deadline(MOURNING_SECONDS)
            self._drop(rank)

    def _hear(self, rank: int, say: str, **message: Any) -> None:
        match say:
            case "check":
                self._checks[rank] = protocol.call(message["call"], self._world_size)
                if len(self._checks) == self._world_size:
                    calls, self._checks = self._checks, {}
                    self._tell("checked", verdict=diagnosis.compare(calls))
            case "trouble":
                self._inquire(protocol.trouble(message["trouble"]))
            case "report":
                self._reports[rank] = message["report"]
                if message["report"]["activity"] == LEFT:
                    self._drop(rank)
            case "goodbye" if message["why"]:
                # Its kernels are about to be stopped, and may send garbage as they end.
                self._lost[rank], self._mourning = str(message["why"]), Deadline(0)
                self._judge()
                self._drop(rank)
            case "goodbye":
                turns = protocol.turns(message["turns"])
                if rank == 0 or not self._left:
                    self._tell("left", rank=rank, turns=turns)
                self._left[rank] = RankReport(LEFT, turns, {})
                self._reports.pop(rank, None)
            case "waiting":
                turns = protocol.turns(message["turns"])
                if any(
                    diagnosis.first_unmatched_call(rank, turns, other, last.turns) for other, last in self._left.items()
                ):
                    self._inquire(
                        RankFailure(rank, PeerLostError.__name__, "a call waits for a rank that has gone", [])
                    )
            case "recover" if not self._recovered:
                if self._recovery is None:
                    self._recovery = Recovery()
                    self._tell("ping")
                self._recovery.arrive(rank, field(message["address"], str), protocol.seconds(message["patience"]))
            case "here" if self._recovery:
                self._recovery.alive.add(rank)

    def _inquire(self, trouble: RankFailure) -> None:
        if not (self._inquiry or self._verdict):
            self._inquiry = trouble, Deadline(INQUIRY_SECONDS + self._world_size / 500)
            self._tell("inquire")

    def _judge(self) -> None:
        if self._verdict:
            return
        if self._mourning:
            self._verdict = diagnosis.diagnose_lost_ranks(self._lost) if self._mourning.passed else None
        elif self._inquiry:
            trouble, deadline = self._inquiry
            silent = sorted(self._lines.keys() - self._reports.keys() - self._left.keys())
            if deadline.passed or self._lines.keys() <= self._reports.keys():
                self._verdict = self._weigh(trouble, silent)
        if self._verdict:
            self._tell("verdict", verdict=self._verdict)

    def _weigh(self, trouble: RankFailure, silent: list[int]) -> Diagnosis:
        """Reports are parsed only now: that takes time, in which a rank whose turn had not come would seem silent."""
        reports = dict(self._left)
        for rank, report in self._reports.items():
            try:
                reports[rank] = protocol.report(report, self._world_size)
            except protocol.NONSENSE:
                return diagnosis.diagnose_lost_ranks({rank: diagnosis.BABBLED})
        return diagnosis.diagnose(trouble, reports, silent)

    def _tell(self, say: str, **message: object) -> None:
        for line in self._lines.values():
            line.send(say, **message)

    def _drop(self, rank: int) -> None:
        line = self._lines.pop(rank)
        self._selector.unregister(line)
        line.close()

"""One rank's end of its line to the hub. Its thread answers for the rank, whatever the program is doing."""

import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ...cluster.address import Address, parse_address
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.channel import Line
from ...cluster.rendezvous.framing import Message, field, list_of
from ...cluster.rendezvous.handshake import Meeting
from ...errors import CollectiveTimeoutError, Error, PeerLostError, name_ranks
from . import diagnosis, protocol
from .coordinator import INQUIRY_SECONDS, MOURNING_SECONDS, Hub
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import LEFT, WAITING, FlightRecorder, OpInfo, RankReport
from .recovery import GRACE_SECONDS

_LAST_REPORT_SECONDS = 0.05
_TICK_SECONDS = 0.5


class Liaison:
    def __init__(
        self, meeting: Meeting, rank: int, world_size: int, record: FlightRecorder, activity: Callable[[], str],
        fail: Callable[[BaseException], None],
    ) -> None:  # fmt: skip
        self.host, self.key = meeting.host, meeting.key
        self._rank = rank
        self._record = record
        self._engine_activity = activity
        self._fail = fail
        self._patience = 2 * INQUIRY_SECONDS + world_size / 200  # the hub reads every rank's report
        self._trouble: BaseException | None = None
        self._left: dict[int, dict[str, int]] = {}  # the turns of some ranks that have said goodbye
        self._leaving = False
        self._asked = False  # whether a wait for the verdict has been made already
        self._answers: dict[str, dict[str, Any]] = {}
        self._heard = threading.Condition()
        self._hung_up = threading.Event()
        if rank == 0:
            connection, its_end = socket.socketpair()
            Hub({0: its_end, **meeting.connections})
        self._line = Line(meeting.connections[0] if rank else connection)

    def start(self) -> None:
        threading.Thread(target=self._listen, name="pynccl_lite liaison", daemon=True).start()

    # For the program's threads

    def check(self, call: OpInfo, deadline: Deadline) -> Diagnosis | None:
        """Wait until every rank has come to its next collective, and tell how those differ."""
        self._record.pending = call  # and after a failure it stays, for the report
        self._line.send("check", call=call)
        if (answer := self._await("checked", deadline)) is None:
            if self._hung_up.is_set():
                raise PeerLostError(f"{call}: rank 0, which compares the calls, has gone", [0])
            raise CollectiveTimeoutError(f"{call} was not met by all ranks within {deadline}")
        self._record.pending = None
        verdict: Diagnosis | None = answer["verdict"]
        return verdict

    def tell(self, error: BaseException) -> None:
        """Have the hub end the communicator on all ranks."""
        if self._trouble is None and "verdict" not in self._answers:
            self._trouble = error
            self._line.send("report", report=self._record.report(self._activity()))
            self._line.send("trouble", trouble=RankFailure.of(self._rank, error))

    def explain(self, error: Error) -> BaseException:
        """The error that names the ranks at fault, after comparing records with them."""
        self.tell(error)
        answer, self._asked = self._await("verdict", Deadline(self._patience), keep=True), True
        if answer:
            return self._error_of(answer["verdict"])
        if not self._hung_up.is_set():
            return self._judge_alone(error, silent=[0])
        return self._judge_alone(error, silent=[]) if self._waits_for_rank_0() else error

    def await_verdict(self) -> None:
        """Return when the other ranks have been told of the failure, or cannot be."""
        if not self._asked:
            self._await("verdict", Deadline(self._patience), keep=True)

    def ask_to_recover(self, address: Address, deadline: Deadline) -> None:
        self._line.send("recover", address=str(address), patience=deadline.left(1e9))

    def survivors(self, deadline: Deadline) -> tuple[list[int], Address]:
        """The ranks that go on, and where the first of them listens."""
        answer = self._await("ping", Deadline(self._patience)) and self._await(
            "recovered", Deadline(deadline.left(1e9) + GRACE_SECONDS + self._patience)
        )
        if answer is None:
            raise PeerLostError(
                f"recover: rank 0 {'has gone' if self._hung_up.is_set() else 'does not answer'}, and the survivors "
                "find each other through it, so recovery cannot be had. Start again with connect or init.",
                [0],
            )
        if "absent" in answer:
            text = f"recover: {name_ranks(answer['absent'])}, alive and not at fault, did not call it in time"
            raise CollectiveTimeoutError(text, answer["absent"])
        if self._rank not in answer["survivors"]:
            raise Error(f"recover: {name_ranks(answer['survivors'])} went on without this rank, which came too late")
        return answer["survivors"], answer["address"]

    def leave(self, why: str | None) -> None:
        """Say goodbye. With a `why`, that is a failure for the other ranks."""
        self._leaving = True
        # Apart, since the goodbye must arrive, and the report may be too long for a rank 0 that is not reading.
        self._line.send("goodbye", turns=self._record.turns(), why=why)
        if why is None:
            self._line.send("report", _LAST_REPORT_SECONDS, report=self._record.report(LEFT))

    def hang_up(self, deadline: Deadline) -> None:
        deadline.wait(self._hung_up)  # closing first could reset the connection, and rank 0's hub may have more to say
        self._line.hang_up()

    def _await(self, say: str, deadline: Deadline, keep: bool = False) -> dict[str, Any] | None:
        with self._heard:
            while not (say in self._answers or self._hung_up.is_set() or deadline.passed):
                self._heard.wait(deadline.nap())
            return self._answers.get(say) if keep else self._answers.pop(say, None)

    # Its own thread

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._line, select.POLLIN)
        stuck_at = None
        try:
            while True:
                if poll.poll(1000 * _TICK_SECONDS if self._left else None):
                    if (message := self._line.read()) is not None:
                        self._hear(_understood(message))
                elif self._is_stuck(before := stuck_at, stuck_at := self._waiting_at()):
                    self._line.send("waiting", turns=before)
        except EOFError as end:
            self._lose_hub(str(end) or diagnosis.DIED)

    def _hear(self, message: Message) -> None:
        with self._heard:
            self._answers[message["say"]] = message
            self._heard.notify_all()
        match message["say"]:
            case "inquire" if not self._leaving:
                self._line.send("report", report=self._record.report(self._activity()))
            case "left":
                self._left[message["rank"]] = message["turns"]
            case "verdict" if not self._leaving:
                self._fail(self._error_of(message["verdict"]))
            case "ping":
                self._line.send("here")

    def _lose_hub(self, how: str) -> None:
        self._line.close()
        if not (self._leaving or 0 in self._left):
            time.sleep(MOURNING_SECONDS)
            self._fail(diagnosis.diagnose_lost_ranks({0: how}).error_on(self._rank))
        with self._heard:
            self._hung_up.set()
            self._heard.notify_all()
        # Rank 0 ended in good order. The others may go on among themselves, but not with a call that needs it.
        stuck_at = None
        while not self._leaving and 0 in self._left:
            time.sleep(_TICK_SECONDS)
            if self._is_stuck(stuck_at, stuck_at := self._waiting_at()) and self._waits_for_rank_0():
                self._fail(self._judge_alone(PeerLostError("a call waits for a rank that has gone"), silent=[]))
                return

    def _activity(self) -> str:
        return WAITING if self._record.pending else self._engine_activity()

    def _waiting_at(self) -> dict[str, int] | None:
        return self._record.turns() if self._activity() == WAITING else None

    @staticmethod
    def _is_stuck(before: dict[str, int] | None, now: dict[str, int] | None) -> bool:
        return now is not None and now == before

    def _waits_for_rank_0(self) -> bool:
        return 0 in self._left and bool(
            diagnosis.first_unmatched_call(self._rank, self._record.turns(), 0, self._left[0])
        )

    def _judge_alone(self, error: Error, silent: list[int]) -> Error:
        reports = {self._rank: RankReport.from_json(self._record.report(WAITING))}
        if 0 in self._left:
            reports[0] = RankReport(LEFT, self._left[0], {})
        return diagnosis.diagnose(RankFailure.of(self._rank, error), reports, silent).error_on(self._rank)

    def _error_of(self, verdict: Diagnosis) -> BaseException:
        return self._trouble if self._trouble and not verdict.explains else verdict.error_on(self._rank)


def _understood(message: Message) -> Message:
    """With its parts from_json. After nonsense the hub is as good as gone, so that is an EOFError."""
    try:
        match field(message["say"], str):
            case "checked" if message["verdict"] is None:
                pass
            case "checked" | "verdict":
                message["verdict"] = protocol.verdict(message["verdict"])
            case "left":
                message.update(rank=field(message["rank"], int), turns=protocol.turns(message["turns"]))
            case "recovered" if "absent" in message:
                list_of(message["absent"], int)
            case "recovered":
                message.update(survivors=list_of(message["survivors"], int), address=parse_address(message["address"]))
    except protocol.NONSENSE:
        raise EOFError(diagnosis.BABBLED) from None
    return message

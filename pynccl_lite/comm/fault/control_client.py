"""One rank's end of its control channel to the coordinator."""

import select
import socket
import threading
import time
from collections.abc import Callable

from ... import timing
from ...cluster.address import Address, parse_address
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.channel import ControlChannel
from ...cluster.rendezvous.framing import Message, ProtocolError, field, list_of
from ...cluster.rendezvous.protocol import Rendezvous
from ...errors import CollectiveTimeoutError, Error, PeerLostError, name_ranks
from ..lifecycle import STARTING, Lifecycle
from . import diagnosis, protocol
from .activity import Activity
from .coordinator import Coordinator
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import COLLECTIVES, EXCHANGING, IDLE, LEFT, WAITING, FlightRecorder, OpInfo, RankReport, Turns
from .protocol import Kind


class ControlClient:
    """Puts this rank's questions to the coordinator, which it starts if this is rank 0.

    Its own thread answers for the rank, whatever the program is doing. That thread calls `on_diagnosis` with the error
    to fail with, when the coordinator sends one or is itself lost.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        rank: int,
        world_size: int,
        lifecycle: Lifecycle,
        recorder: FlightRecorder,
        activity: Activity,
        on_diagnosis: Callable[[BaseException], None],
    ) -> None:
        self.host = rendezvous.host
        self.token = rendezvous.token
        self._rank = rank
        self._lifecycle = lifecycle
        self._recorder = recorder
        self._activity = activity
        self._on_diagnosis = on_diagnosis
        self._report_wait = timing.report_wait(world_size)
        self._diagnosis_wait = timing.diagnosis_wait(world_size)
        self._diagnosis_overdue = False  # whether one wait for it has come to nothing, so that no second is made
        self._sent_failure: BaseException | None = None
        self._left: dict[int, Turns] = {}  # of some ranks that have closed
        self._inbox: dict[str, Message] = {}  # the last message of each kind
        self._inbox_changed = threading.Condition()
        self._disconnected = threading.Event()
        if rank == 0:
            connection, coordinators_end = socket.socketpair()
            Coordinator({0: coordinators_end, **rendezvous.connections})
        else:
            connection = rendezvous.connections[0]
        self._channel = ControlChannel(connection)

    def start(self) -> None:
        threading.Thread(target=self._listen, name="pynccl_lite control client", daemon=True).start()

    # After a failure

    def send_failure(self, error: BaseException) -> None:
        """Have the coordinator fail the communicator on all ranks, unless it has been asked to, or has done so."""
        if self._sent_failure is None and Kind.DIAGNOSIS not in self._inbox:
            self._sent_failure = error
            self._send_report()
            self._channel.send(Kind.FAILURE, trouble=RankFailure.of(self._rank, error))

    def diagnose(self, error: Error) -> BaseException:
        """Send this rank's error, and return the one that names the ranks at fault."""
        self.send_failure(error)
        if answer := self.wait_for_diagnosis():
            return self._error_for(answer["verdict"])
        if not self._disconnected.is_set():
            return self._diagnose_alone(error, silent=[0])
        if self._waits_for_closed_rank_0():
            return self._diagnose_alone(error, silent=[])
        return error

    def wait_for_diagnosis(self) -> Message | None:
        """Return when all ranks have been sent one, or cannot be."""
        if not self._diagnosis_overdue:
            self._diagnosis_overdue = not self._wait_for(Kind.DIAGNOSIS, Deadline(self._diagnosis_wait))
        return self._inbox.get(Kind.DIAGNOSIS)

    def find_survivors(self, own_address: Address, deadline: Deadline) -> tuple[list[int], Address]:
        """For `recover`: the ranks that go on, and where the first of them listens."""
        self._channel.send(Kind.RECOVER, address=str(own_address), patience=deadline.remaining())
        answer = None
        if self._take(Kind.PING, Deadline(self._diagnosis_wait)):  # the coordinator is alive, so give it the full time
            answer = self._take(
                Kind.RECOVERED, Deadline(deadline.remaining() + timing.RECOVERY_GRACE + self._diagnosis_wait)
            )
        if answer is None:
            raise PeerLostError(
                f"recover: rank 0 {'has gone' if self._disconnected.is_set() else 'does not answer'}, and the "
                "survivors find each other through it, so recovery cannot be had. Start again with connect or init.",
                [0],
            )
        if "absent" in answer:
            text = f"recover: {name_ranks(answer['absent'])}, alive and not at fault, did not call it in time"
            raise CollectiveTimeoutError(text, answer["absent"])
        if self._rank not in answer["survivors"]:
            raise Error(f"recover: {name_ranks(answer['survivors'])} went on without this rank, which came too late")
        return answer["survivors"], answer["address"]

    # Before a collective

    def check(self, call: OpInfo, deadline: Deadline) -> Diagnosis | None:
        """Wait until every rank has come to its next collective, and tell how those differ, if they do."""
        return self._compare(Kind.CHECK, call, deadline)

    def check_windows(self, call: OpInfo, deadline: Deadline) -> None:
        """Like `check`, though other ranks may make their calls unchecked. A difference fails the communicator."""
        self._compare(Kind.CHECK_WINDOWS, call, deadline, turn=self._recorder.made()[COLLECTIVES])

    def _compare(self, kind: str, call: OpInfo, deadline: Deadline, **fields: object) -> Diagnosis | None:
        self._recorder.pending = call  # after a failure it stays, for the report
        self._channel.send(kind, call=call.as_list(), **fields)
        answer = self._take(Kind.CHECK_RESULT, deadline)
        if answer is None:
            if self._disconnected.is_set():
                raise PeerLostError(f"{call}: rank 0, which compares the calls, has gone", [0])
            raise CollectiveTimeoutError(f"{call} was not met by all ranks within {deadline}")
        self._recorder.pending = None
        mismatch: Diagnosis | None = answer["verdict"]
        return mismatch

    # Closing

    def announce_closing(self) -> None:
        """This rank will make no more calls. From now on, another's call that needs one fails."""
        self._send_progress(Kind.CLOSING)

    def wait_for_peers(self, deadline: Deadline) -> bool:
        """Announce that, and wait for the other ranks to finish their side of our calls. False if that is not known.

        A rank that does not answer is stopped, or holds the GIL. It is waited for only if it may lack our data.
        One that cannot tell is left to ncclCommDestroy, which knows, unless a graph may keep that from returning.
        """
        patient = self._recorder.peers_may_lack_data()
        began, awaited = time.monotonic(), [0]
        while not deadline.passed:
            self.announce_closing()
            if answer := self._take(Kind.AWAITED, deadline if patient else Deadline(self._report_wait)):
                awaited = answer["ranks"]
                if not awaited:
                    return True
                if (answer["silent"] and not patient) or (answer["unsure"] and not self._activity.has_plain_graph):
                    return False
            elif self._disconnected.is_set() or not patient:
                return False
            time.sleep(min(0.001 + (time.monotonic() - began) / 10, timing.CANCEL_POLL))
        text = f"close: {name_ranks(awaited)} did not finish the calls shared with this rank within {deadline}"
        raise CollectiveTimeoutError(text, awaited)

    def say_goodbye(self, abort_reason: str | None) -> None:
        """With a reason, the other ranks fail, and are told it."""
        # Two messages, since the goodbye must arrive, and the report may be too long for a rank 0 that is not reading.
        self._channel.send(
            Kind.GOODBYE, turns=self._recorder.turns() | self._activity.replays.turns(), why=abort_reason
        )
        if abort_reason is None:
            self._channel.send(Kind.REPORT, timing.LAST_REPORT_WAIT, report=self._report(LEFT))

    def disconnect(self, deadline: Deadline) -> None:
        """After the goodbye. The coordinator hangs up first, since a reset from our side could lose its messages."""
        deadline.wait(self._disconnected)
        self._channel.disconnect()

    # Waiting for the coordinator

    def _wait_for(self, kind: str, deadline: Deadline) -> bool:
        with self._inbox_changed:
            while not (kind in self._inbox or self._disconnected.is_set() or deadline.passed):
                self._inbox_changed.wait(deadline.poll_interval())
            return kind in self._inbox

    def _take(self, kind: str, deadline: Deadline) -> Message | None:
        self._wait_for(kind, deadline)
        return self._inbox.pop(kind, None)

    # Its own thread

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        waiting_at, next_look = None, Deadline(0)
        try:
            while True:
                a_rank_leaves = self._left or Kind.RANK_CLOSING in self._inbox
                readable = poll.poll(1000 * next_look.left() if a_rank_leaves else None)
                if readable and (message := self._channel.read()) is not None:
                    self._handle(_parsed(message))
                if not (a_rank_leaves and next_look.passed):
                    continue
                next_look = Deadline(timing.STUCK_POLL)
                before, waiting_at = waiting_at, self._turns_if_waiting()
                if waiting_at is not None and waiting_at == before:
                    self._channel.send(Kind.STUCK, turns=waiting_at)
        except EOFError:
            self._lose_coordinator(diagnosis.DIED)
        except ProtocolError:
            self._lose_coordinator(diagnosis.SENT_NONSENSE)

    def _handle(self, message: Message) -> None:
        with self._inbox_changed:
            self._inbox[message["say"]] = message
            self._inbox_changed.notify_all()
        match message["say"]:
            case Kind.REQUEST_REPORT if not self._lifecycle.is_closed():
                self._send_report()
            case Kind.DIAGNOSIS:
                self._on_diagnosis(self._error_for(message["verdict"]))
            case Kind.RANK_LEFT:
                self._left[message["rank"]] = message["turns"]
            case Kind.REQUEST_PROGRESS:
                self._send_progress(Kind.PROGRESS)
            case Kind.PING:
                self._channel.send(Kind.PONG)

    def _lose_coordinator(self, how: str) -> None:
        self._channel.close()
        if not (self._lifecycle.is_closed() or 0 in self._left):
            time.sleep(timing.DEATH_GRACE)
            self._on_diagnosis(diagnosis.diagnose_lost_ranks({0: how}).error_on(self._rank))
        with self._inbox_changed:
            self._disconnected.set()
            self._inbox_changed.notify_all()
        if 0 in self._left:
            self._watch_for_calls_that_need_rank_0()

    def _watch_for_calls_that_need_rank_0(self) -> None:
        """Rank 0 has ended in good order. The others may go on among themselves, but not with a call that needs it."""
        waiting_at = None
        while not self._lifecycle.is_closed():
            time.sleep(timing.STUCK_POLL)
            before, waiting_at = waiting_at, self._turns_if_waiting()
            if waiting_at is not None and waiting_at == before and self._waits_for_closed_rank_0():
                error = PeerLostError("a call waits for a rank that has gone")
                self._on_diagnosis(self._diagnose_alone(error, silent=[]))
                return

    # For any thread

    def ranks_that_left(self) -> list[int]:
        """The first that closed in good order, and rank 0 if it has."""
        return list(self._left)

    def _report(self, activity: str) -> Message:
        return self._recorder.report(activity, self._activity.replays.report())

    def _send_report(self) -> None:
        self._channel.send(Kind.REPORT, report=self._report(self._current_activity()))

    def _send_progress(self, kind: str) -> None:
        recorder, activity = self._recorder, self._activity
        finished, perhaps = activity.finished(recorder), activity.perhaps_finished(recorder)
        # Without replays: a rank that is closing may have queued some that have yet to begin.
        self._channel.send(kind, made=recorder.made(), finished=finished, perhaps=perhaps)

    def _current_activity(self) -> str:
        if self._recorder.pending or self._lifecycle.state is STARTING:
            return WAITING
        activity = self._activity.overall()
        return EXCHANGING if activity == IDLE and self._activity.exchange else activity

    def _turns_if_waiting(self) -> Turns | None:
        return self._awaited_turns() if self._current_activity() == WAITING else None

    def _awaited_turns(self) -> Turns:
        return self._recorder.turns() | self._activity.replays.awaited_turns()

    def _waits_for_closed_rank_0(self) -> bool:
        if 0 not in self._left:
            return False
        return diagnosis.needs_closed_rank(self._rank, self._awaited_turns(), 0, self._left[0])

    def _diagnose_alone(self, error: Error, silent: list[int]) -> Error:
        """With no coordinator, from this rank's flight recorder and what rank 0 said when it left."""
        reports = {self._rank: RankReport.from_json(self._report(WAITING))}
        if 0 in self._left:
            reports[0] = RankReport(LEFT, self._left[0], {})
        return diagnosis.diagnose(RankFailure.of(self._rank, error), reports, silent).error_on(self._rank)

    def _error_for(self, found: Diagnosis) -> BaseException:
        if self._sent_failure is not None and not found.explains:
            return self._sent_failure
        return found.error_on(self._rank)


def _parsed(message: Message) -> Message:
    """The message, with its fields checked and turned into our types."""
    try:
        match field(message["say"], str):
            case Kind.CHECK_RESULT if message["verdict"] is None:
                pass
            case Kind.CHECK_RESULT | Kind.DIAGNOSIS:
                message["verdict"] = protocol.parse_diagnosis(message["verdict"])
            case Kind.RANK_LEFT:
                message.update(rank=field(message["rank"], int), turns=protocol.parse_turns(message["turns"]))
            case Kind.AWAITED:
                list_of(message["ranks"], int)
                list_of([message["silent"], message["unsure"]], bool)
            case Kind.RECOVERED if "absent" in message:
                list_of(message["absent"], int)
            case Kind.RECOVERED:
                message.update(survivors=list_of(message["survivors"], int), address=parse_address(message["address"]))
    except protocol.MALFORMED:
        raise ProtocolError from None
    return message

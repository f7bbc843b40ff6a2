"""One rank's end of its control channel to the coordinator."""

import threading
import time
from collections.abc import Callable, Collection, Sequence

from ... import timing
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.framing import MALFORMED, Message, field, list_of
from ...cluster.rendezvous.protocol import Decide, RankInfo
from ...cluster.rendezvous.router import UNKNOWN, Loss, Router
from ...errors import CollectiveTimeoutError, Error, PeerLostError, name_ranks
from ..lifecycle import STARTING, Lifecycle
from . import diagnosis, digests, protocol
from .activity import Activity
from .announce import Identity, run_in_background
from .coordinator import Coordinator
from .diagnosis import Diagnosis, RankFailure
from .flight_recorder import COLLECTIVES, EXCHANGING, IDLE, LEFT, WAITING, FlightRecorder, OpInfo, RankReport, Turns
from .protocol import Kind


class ControlClient:
    """Puts this rank's questions to the coordinator, which it starts if this is rank 0.

    The router's thread answers for the rank, whatever the program is doing. `on_diagnosis` is called with the error to
    fail with, in a thread of its own, when the coordinator sends one or is itself lost.
    """

    def __init__(
        self,
        router: Router,
        addresses: Sequence[str],
        identity: Identity,
        lifecycle: Lifecycle,
        recorder: FlightRecorder,
        activity: Activity,
        on_diagnosis: Callable[[BaseException], None],
    ) -> None:
        name, self._rank, self._world_size = identity
        self._addresses = addresses
        self._lifecycle = lifecycle
        self._recorder = recorder
        self._activity = activity
        self._on_diagnosis = on_diagnosis
        self._diagnosis_wait = timing.diagnosis_wait(self._world_size)
        self._diagnosis_overdue = False  # whether one wait for it has come to nothing, so that no second is made
        self._hello: RankInfo | None = None  # while `meet` waits
        self._sent_failure: BaseException | None = None
        self._reported: RankReport | None = None  # what the coordinator has the digests of
        self._report_lock = threading.Lock()
        self._left: dict[int, Turns] = {}  # of some ranks that have closed
        self._looks_for_stuck_calls = False
        self._arrived = 0  # how many calls of ops/messages.py this rank has come to
        self._arrival_requested = 0  # the last of those that the coordinator has asked about
        self._inbox: dict[str, Message] = {}  # the last message of each kind
        self._inbox_changed = threading.Condition()
        self._coordinator_is_lost = False
        self._disconnected = threading.Event()  # set after any failure that the loss causes is recorded
        self._call_later = router.call_later
        self._coordinator = Coordinator(router, name, addresses) if self._rank == 0 else None
        coordinators_topic, topic = protocol.topics(name)
        self._subscription = router.subscribe(topic, coordinators_topic, self)

    # Starting

    def announce_start(self) -> None:
        """For a communicator without a rendezvous, before `meet`: from now on, the death of any rank is noticed."""
        if self._coordinator:
            self._coordinator.invite()
        else:
            self._send(Kind.KEEPALIVE)

    def meet(self, info: RankInfo, decide: Decide, deadline: Deadline) -> Message:
        """Wait for all ranks, and return what `decide` does on rank 0."""
        self._hello = info
        self._send(Kind.HELLO, info=info)
        if self._coordinator and self._take(Kind.ALL_HERE, deadline):
            self._send(Kind.DECISION, decision=decide([info for _, info in sorted(self._coordinator.infos.items())]))
        answer = self._take(Kind.DECISION, deadline)
        self._hello = None
        if answer is None and self._disconnected.is_set():
            raise PeerLostError("the new communicator's rank 0 was lost before all ranks had come")
        if answer is None:
            raise CollectiveTimeoutError(f"not all ranks came to the new communicator within {deadline}")
        decision: Message = answer["decision"]
        return decision

    # After a failure

    def send_failure(self, error: BaseException) -> None:
        """Have the coordinator fail the communicator on all ranks, unless it has been asked to, or has done so."""
        if self._sent_failure is None and Kind.DIAGNOSIS not in self._inbox:
            self._sent_failure = error
            self._send_report()
            self._send(Kind.FAILURE, failure=RankFailure.of(self._rank, error))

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
        while not self._diagnosis_overdue:
            keepalive = self._inbox.get(Kind.KEEPALIVE)
            if self._wait_for(Kind.DIAGNOSIS, Deadline(self._diagnosis_wait)):
                break
            self._diagnosis_overdue = self._disconnected.is_set() or self._inbox.get(Kind.KEEPALIVE) is keepalive
        return self._inbox.get(Kind.DIAGNOSIS)

    def blamed(self) -> Collection[str]:
        """The addresses of the ranks that a recovery need not wait for."""
        absent = set(self._inbox[Kind.DIAGNOSIS]["verdict"].absent) if Kind.DIAGNOSIS in self._inbox else ()
        return {self._addresses[rank] for rank in absent if 0 <= rank < self._world_size}

    # Before a collective

    def check(self, call: OpInfo, deadline: Deadline) -> Diagnosis | None:
        """Wait until every rank has come to its next collective, and tell how those differ, if they do."""
        return self._compare(Kind.CHECK, call, deadline)

    def check_windows(self, call: OpInfo, deadline: Deadline) -> None:
        """Like `check`, though other ranks may make their calls unchecked. A difference fails the communicator."""
        self._compare(Kind.CHECK_WINDOWS, call, deadline, turn=self._recorder.made()[COLLECTIVES])

    def _compare(self, kind: str, call: OpInfo, deadline: Deadline, **fields: object) -> Diagnosis | None:
        self._recorder.pending = call  # after a failure it stays, for the report
        self._send(kind, call=call.as_list(), **fields)
        answer = self._take(Kind.CHECK_RESULT, deadline)
        if answer is None:
            if self._disconnected.is_set():
                raise PeerLostError(f"{call}: rank 0, which compares the calls, has gone", [0])
            raise CollectiveTimeoutError(f"{call} was not met by all ranks within {deadline}")
        self._recorder.pending = None
        mismatch: Diagnosis | None = answer["verdict"]
        return mismatch

    # Before a call of ops/messages.py

    def arrive(self) -> None:
        """Count the call, and say so if a rank sleeps until then."""
        # `_answer_for_arrival` writes and reads these two in the opposite order, so at least one of us sends.
        self._arrived += 1
        if self._arrived <= self._arrival_requested:
            self._send(Kind.ARRIVED, number=self._arrived)

    def arrive_and_sleep(self, call: OpInfo, deadline: Deadline) -> None:
        """Count the call, and wait for its root to come to it, or if it has none for all ranks."""
        self._arrived += 1
        self._send(Kind.SLEEPING, number=self._arrived, root=call.root)
        if self._take(Kind.WAKE, deadline):
            return
        if deadline.passed:
            raise CollectiveTimeoutError(f"{call} did not begin within {deadline}")
        if self._waits_for_closed_rank_0():  # otherwise rank 0 finished this call before it exited, so it has begun
            raise PeerLostError(f"{call} waits for a rank that has gone")

    def _answer_for_arrival(self, number: int) -> None:
        self._arrival_requested = max(self._arrival_requested, number)
        if self._arrived >= number:
            self._send(Kind.ARRIVED, number=self._arrived)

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
            if answer := self._take(Kind.AWAITED, deadline if patient else Deadline(timing.REPORT_WAIT)):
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
        if self._arrived:  # it cannot be asked later
            self._send(Kind.ARRIVED, number=self._arrived)
        # Two messages, since the goodbye must arrive, and the report may be too long for a rank 0 that is not reading.
        self._send(Kind.GOODBYE, turns=self._recorder.turns() | self._activity.replays.turns(), why=abort_reason)
        if abort_reason is None:
            report = self._snapshot(LEFT)
            calls = digests.calls_on(report, digests.last_pages(report))
            self._send(Kind.REPORT, report=digests.summary(report, self._rank, self._world_size) | {"calls": calls})

    def disconnect(self, deadline: Deadline) -> None:
        """After the goodbye. Wait until that has been heard, since closing a socket could lose it."""
        deadline.wait(self._disconnected)
        self._subscription.close()

    # Waiting for the coordinator

    def _wait_for(self, kind: str, deadline: Deadline) -> bool:
        with self._inbox_changed:
            while not (kind in self._inbox or self._disconnected.is_set() or deadline.passed):
                self._inbox_changed.wait(deadline.poll_interval())
            return kind in self._inbox

    def _take(self, kind: str, deadline: Deadline) -> Message | None:
        self._wait_for(kind, deadline)
        return self._inbox.pop(kind, None)

    # On the router's thread

    def on_message(self, peer: str, message: Message) -> None:
        if peer != self._addresses[0] or self._coordinator_is_lost:
            return
        try:
            self._handle(_parsed(message))
        except MALFORMED:
            self._lose_coordinator(diagnosis.SENT_NONSENSE)

    def on_lost(self, peer: str, loss: Loss) -> None:
        if peer == self._addresses[0] and not self._coordinator_is_lost:
            self._lose_coordinator(diagnosis.DIED)

    def _handle(self, message: Message) -> None:
        kind = message["say"]
        if kind == Kind.DIAGNOSIS and kind in self._inbox:
            return
        with self._inbox_changed:
            self._inbox[kind] = message
            self._inbox_changed.notify_all()
        match kind:
            case Kind.INVITATION if self._hello is not None:
                self._send(Kind.HELLO, info=self._hello)
            case Kind.REQUEST_REPORT if not self._lifecycle.is_closed():
                self._send_report()
            case Kind.REQUEST_CALLS if self._reported:
                self._send(Kind.CALLS, calls=digests.calls_on(self._reported, message["pages"], message["whole"]))
            case Kind.DIAGNOSIS:
                run_in_background(self._on_diagnosis, self._error_for(message["verdict"]))
            case Kind.RANK_LEFT | Kind.RANK_CLOSING:
                if kind == Kind.RANK_LEFT:
                    self._left[message["rank"]] = message["turns"]
                if not self._looks_for_stuck_calls:
                    self._looks_for_stuck_calls = True
                    self._look_for_stuck_call(None)
            case Kind.REQUEST_PROGRESS:
                self._send_progress(Kind.PROGRESS)
            case Kind.REQUEST_ARRIVAL:
                self._answer_for_arrival(message["number"])
            case Kind.GOODBYE_HEARD:
                self._note_disconnected()
        # Before the diagnosis, no subscriber means that the coordinator has not started yet.
        if kind == UNKNOWN and (Kind.DIAGNOSIS in self._inbox or self._lifecycle.is_closed()):
            self._note_disconnected()

    def _lose_coordinator(self, how: str) -> None:
        self._coordinator_is_lost = True
        if self._lifecycle.is_closed() or 0 in self._left:
            self._note_disconnected()
        else:
            self._call_later(timing.DEATH_GRACE, lambda: run_in_background(self._fail_without_coordinator, how))

    def _fail_without_coordinator(self, how: str) -> None:
        self._on_diagnosis(diagnosis.diagnose_lost_ranks({0: how}).error_on(self._rank))
        self._note_disconnected()

    def _note_disconnected(self) -> None:
        with self._inbox_changed:
            self._coordinator_is_lost = True
            self._disconnected.set()
            self._inbox_changed.notify_all()

    def _look_for_stuck_call(self, before: Turns | None) -> None:
        """Once a rank has closed, the others may go on among themselves, but not with a call that needs it."""
        if self._lifecycle.has_stopped():
            return
        waiting_at = self._turns_if_waiting()
        if waiting_at is not None and waiting_at == before:
            self._send(Kind.STUCK, turns=waiting_at)
            if self._disconnected.is_set() and self._waits_for_closed_rank_0():
                error = PeerLostError("a call waits for a rank that has gone")
                run_in_background(self._on_diagnosis, self._diagnose_alone(error, silent=[]))
                return
        self._call_later(timing.STUCK_POLL, lambda: self._look_for_stuck_call(waiting_at))

    # For any thread

    def ranks_that_left(self) -> list[int]:
        """The first that closed in good order, and rank 0 if it has."""
        return list(self._left)

    def _send(self, kind: str, /, **fields: object) -> None:
        if not self._coordinator_is_lost:
            self._subscription.send(self._addresses[:1], kind, **fields)

    def _snapshot(self, activity: str) -> RankReport:
        return self._recorder.snapshot(activity, self._activity.replays.report())

    def _send_report(self) -> None:
        with self._report_lock:
            if self._reported is None:
                self._reported = self._snapshot(self._current_activity())
                finished = self._activity.finished(self._recorder).get(COLLECTIVES, 0)
                self._send(Kind.REPORT, report=digests.summary(self._reported, self._rank, self._world_size, finished))

    def _send_progress(self, kind: str) -> None:
        recorder, activity = self._recorder, self._activity
        finished, perhaps = activity.finished(recorder), activity.perhaps_finished(recorder)
        # Without replays: a rank that is closing may have queued some that have yet to begin.
        self._send(kind, made=recorder.made(), finished=finished, perhaps=perhaps)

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
        reports = {self._rank: self._snapshot(WAITING)}
        if 0 in self._left:
            reports[0] = RankReport(LEFT, self._left[0], {})
        return diagnosis.diagnose(RankFailure.of(self._rank, error), reports, silent).error_on(self._rank)

    def _error_for(self, found: Diagnosis) -> BaseException:
        if self._sent_failure is not None and not found.explains:
            return self._sent_failure
        return found.error_on(self._rank)


def _parsed(message: Message) -> Message:
    """The message, with its fields checked and turned into our types."""
    match field(message["say"], str):
        case Kind.DECISION:
            field(message["decision"], dict)
        case Kind.CHECK_RESULT if message["verdict"] is None:
            pass
        case Kind.CHECK_RESULT | Kind.DIAGNOSIS:
            message["verdict"] = protocol.parse_diagnosis(message["verdict"])
        case Kind.REQUEST_CALLS:
            pages, whole = list_of(message["pages"], str), map(protocol.parse_position, message["whole"])
            message.update(pages=set(pages), whole=set(whole))
        case Kind.RANK_LEFT:
            message.update(rank=field(message["rank"], int), turns=protocol.parse_turns(message["turns"]))
        case Kind.REQUEST_ARRIVAL:
            field(message["number"], int)
        case Kind.AWAITED:
            list_of(message["ranks"], int)
            list_of([message["silent"], message["unsure"]], bool)
    return message

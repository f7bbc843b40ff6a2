"""What a rank is doing with a communicator right now. It tells a rank that is held up from one that holds others up."""

from dataclasses import dataclass

from ... import timing
from ...cluster import clock
from ...cluster.deadline import Deadline
from .flight_recorder import COLLECTIVES, IDLE, QUEUED, WAITING, Entry, FlightRecorder, Turns
from .replays import Replays


@dataclass(slots=True, eq=False)
class Span:
    """One or more calls in a row on one stream, between two CUDA events. The watchdog times it."""

    first_call: Entry
    stream: int
    keep_alive: object  # what keeps the stream from being destroyed
    events: tuple[int, int] | None  # start and end; None in a capture, where only the call itself can block
    shared: bool  # whether later calls may join it
    opened_at: float
    earlier: Turns  # calls that are known to be in older spans, or finished
    running_since: float | None = None  # None while the stream has not reached its start
    sealed: bool = False  # whether no call will record its end again
    held_by: Entry | None = None  # the call that was being launched at the first look, and so still might


class Activity:
    """The calling thread sets the flags, and the watchdog keeps the spans. Other threads only read."""

    def __init__(self) -> None:
        self.launching = False  # a thread is handing a call to the backend, which must not be freed under it
        self.owner = 0  # the thread that has a `Claim` on the communicator, if any
        self.capturer = 0  # the thread that has it in `pl.capture`, if any
        self.waiting = False  # a thread is in a call that waits, such as `barrier`
        self.exchange: tuple[str, Deadline] | None = None  # the name and deadline of a wait in `ExchangeWatch`
        self.has_plain_graph = False  # whether one has ever captured a call. Its replays are not in the recorder.
        self.replays = Replays()
        self.replays_messages = False  # whether a graph of ours has sends or receives, which a replay counts as one
        self.spans: dict[Span, None] = {}  # those unfinished on the GPU, oldest first

    def on_gpu(self) -> str:
        """WAITING if a call is running there, QUEUED if calls only stand behind other work, and else IDLE."""
        spans = list(self.spans)
        if any(span.running_since or not span.sealed for span in spans) or self.replays.running():
            return WAITING
        return QUEUED if spans else IDLE

    def overall(self) -> str:
        """Like `on_gpu`, but a thread inside a call counts too."""
        on_gpu = self.on_gpu()
        if on_gpu == IDLE and (self.launching or self.waiting):
            return WAITING
        return on_gpu

    def finished(self, recorder: FlightRecorder) -> Turns:
        """The calls that are known to have finished."""
        turns = recorder.made()  # first: a call that begins after this shows below, and is not counted
        launching, waiting, spans = self.launching, self.waiting, list(self.spans)
        if spans:
            return spans[0].earlier
        if launching:  # its calls are on record, and have no span yet
            return {}
        if waiting and recorder.entries and recorder.entries[-1][0].track == COLLECTIVES:  # such as a barrier
            turns[COLLECTIVES] -= 1
        return turns

    def perhaps_finished(self, recorder: FlightRecorder) -> Turns | None:
        """The calls that may have finished though `finished` cannot tell. None if its calls cannot even be counted."""
        if self.has_plain_graph or self.replays_messages:
            return None
        turns, spans = recorder.made(), list(self.spans)
        began = spans[0].running_since if spans else None
        if began is None or clock.now() - began < timing.DELIVERY_WAIT:
            return {}
        # A server's recv may wait for hours, in one span with earlier calls that have long finished.
        last = recorder.entries[-1][0]
        return {} if last.peer is None else turns | {last.track: turns.get(last.track, 1) - 1}

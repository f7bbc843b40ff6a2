"""The side stream on which data-parallel collectives run."""

import zlib
from typing import Any

import torch

from ...comm import Communicator, internal
from ...comm.arrays.layout import TORCH
from ...errors import MismatchError

Ticket = Any  # an event, or None where nothing need be waited for

_OUT_OF_STEP = (
    "the ranks ran different units, got gradients for different ones, or did not all step the optimizer. "
    "To skip units at stages 0 and 1, pass find_unused=True; "
    "at 2 and 3, also choose units= so that every rank runs each, in one order"
)


class Lane:
    """`with lane:` makes it the current stream, once it has caught up with the stream that computes.

    Memory is allocated and freed on the computing stream alone, which must `wait` for the lane's use of it first.
    On the CPU there are no streams, and everything has happened when it returns.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.device = torch.device(comm.device)
        self.stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        self.ticket: Ticket = None  # for all that the last block enqueued
        self.trail: list[str] = []  # what this rank has done since the last comparison
        # Making torch's objects for streams and events would cost more than the collectives do.
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._spare: list[torch.cuda.Event] = []
        if self.stream:
            self._handle, self._caught_up = TORCH.stream_reader(self.device.index), torch.cuda.Event()

    def _current(self) -> torch.cuda.Stream:
        if (stream := self._streams.get(handle := self._handle())) is None:
            stream = self._streams[handle] = torch.cuda.current_stream(self.device)
        return stream

    def __enter__(self) -> None:
        if self.stream:
            self._computing = self._current()
            self._caught_up.record(self._computing)
            self._caught_up.wait(self.stream)
            torch.cuda.set_stream(self.stream)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, MismatchError):
            error.args = (f"{error}\nProbably {_OUT_OF_STEP}",)
        if self.stream:
            torch.cuda.set_stream(self._computing)
            self.ticket = self._spare.pop() if self._spare else torch.cuda.Event()
            self.ticket.record(self.stream)

    def wait(self, ticket: Ticket) -> None:
        """It uses the ticket up."""
        if ticket is not None:
            ticket.wait(self._current())
            self._spare.append(ticket)

    def compare_trails(self) -> None:
        """Units are of one size, so NCCL would mix up those of ranks that took different paths, and never say."""
        word, self.trail = str(zlib.crc32(" ".join(self.trail).encode())), []
        comm = self._comm
        if comm.world_size == 1 or (self.stream and torch.cuda.is_current_stream_capturing()):
            return
        if not internal.compare_without_waiting(comm, "compare_units", word):
            comm.abort()  # its calls may be waiting for ones that will never come
            raise MismatchError(_OUT_OF_STEP)

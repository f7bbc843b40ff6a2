"""Timing a part of a CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_float

from .driver import call, create
from .gpu import Gpu

_EVENT_RECORD_EXTERNAL = 1  # makes a graph node. Without it, a captured event only orders other nodes.


class GraphStopwatch:
    """Two events, which each replay records anew."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        with gpu.entered():
            self._start, self._end = create("cuEventCreate", 0), create("cuEventCreate", 0)

    @contextmanager
    def around(self, stream: int) -> Iterator[None]:
        """What the block puts on `stream`, which is being captured."""
        call("cuEventRecordWithFlags", self._start, stream, _EVENT_RECORD_EXTERNAL)
        yield
        call("cuEventRecordWithFlags", self._end, stream, _EVENT_RECORD_EXTERNAL)

    def seconds(self) -> float:
        """Of the last replay, which must have finished."""
        call("cuEventElapsedTime", milliseconds := c_float(), self._start, self._end)
        return milliseconds.value / 1000

    def free(self) -> None:
        for event in (self._start, self._end):
            self._gpu.destroy_event(event)

"""One GPU: its identity, memory, streams, events and graphs. Handles are plain integers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p, create_string_buffer
from typing import TypeVar

from ..errors import Error
from .driver import CAPTURE_IMPLICIT, NOT_READY, bare, call, create, uuid_of

DEFAULT_STREAMS = 0, 1  # the null handle, and cudaStreamLegacy
PER_THREAD_STREAM = 2  # means another stream in each thread
_MULTIPROCESSORS = 16
_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76
_PORTABLE_AND_MAPPED = 3
_NON_BLOCKING = 1
_NO_TIMING = 2
_RELAXED = 2

Value = TypeVar("Value")


class Gpu:
    """Works in the device's primary context, which torch and CuPy use too, and touches no other device."""

    def __init__(self, index: int) -> None:
        self.index = index
        text = create_string_buffer(256)
        self.uuid = uuid_of(index)
        call("cuDeviceGetName", text, len(text), index)
        self.name = text.value.decode()
        call("cuDeviceGetPCIBusId", text, len(text), index)
        self.bus_id = text.value.decode().lower()
        number = c_int()
        call("cuDeviceGetAttribute", number, _COMPUTE_MAJOR, index)
        self.compute_major = number.value
        call("cuDeviceGetAttribute", number, _COMPUTE_MINOR, index)
        self.compute_minor = number.value
        call("cuDeviceGetAttribute", number, _MULTIPROCESSORS, index)
        self.multiprocessors = number.value
        self._context = create("cuDevicePrimaryCtxRetain", index)

    def make_current(self) -> None:
        call("cuCtxSetCurrent", self._context)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's GPU for a while, in such a way that no capture under way is invalidated."""
        mode = c_int(_RELAXED)
        call("cuCtxPushCurrent_v2", self._context)
        call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)
            call("cuCtxPopCurrent_v2", c_void_p())

    def recorder(self, event: int, stream: int) -> Callable[[], int]:
        """The quickest way to record the event. It returns the driver's result, and `retry_record` follows an error."""
        return functools.partial(bare("cuEventRecord"), c_void_p.from_param(event), c_void_p.from_param(stream))

    def unless_capturing(self, stream: int, value: Value) -> Callable[[], Value | None]:
        """The quickest way to ask again and again: a function that returns the value, or None in a capture."""
        if stream in DEFAULT_STREAMS:  # CUDA cannot capture these
            return itertools.repeat(value).__next__
        status = c_int()
        ask = functools.partial(bare("cuStreamIsCapturing"), c_void_p.from_param(stream), byref(status))
        return lambda: None if ask() or status.value else value

    def retry_record(self, recorder: Callable[[], int]) -> None:
        """Try again as this GPU: the default stream means that of the calling thread's current GPU."""
        with self.entered():
            if code := recorder():
                raise Error(f"cuEventRecord: CUDA error {code}")

    def capturing_now(self, stream: int) -> bool:
        """`capturing`, for any thread, and quick where the answer is no."""
        status = c_int()
        if not (bare("cuStreamIsCapturing")(c_void_p.from_param(stream), byref(status)) or status.value):
            return False
        with self.entered():
            return self.capturing(stream)

    # Everything below must be called inside `entered()`.

    def free_and_total_bytes(self) -> tuple[int, int]:
        call("cuMemGetInfo_v2", free := c_size_t(), total := c_size_t())
        return free.value, total.value

    def synchronize(self) -> None:
        call("cuCtxSynchronize")

    def allocate(self, nbytes: int) -> int:
        return create("cuMemAlloc_v2", nbytes)

    def allocate_on_host(self, nbytes: int) -> int:
        """Memory that the host and kernels reach at the same address."""
        return create("cuMemHostAlloc", nbytes, _PORTABLE_AND_MAPPED)

    def free(self, pointer: int) -> None:
        call("cuMemFree_v2", pointer)

    def fill(self, pointer: int, byte: int, nbytes: int, stream: int) -> None:
        call("cuMemsetD8Async", pointer, byte, nbytes, stream)

    def upload(self, pointer: int, data: bytes, stream: int) -> None:
        call("cuMemcpyHtoDAsync_v2", pointer, data, len(data), stream)

    def download(self, pointer: int, nbytes: int, stream: int) -> bytes:
        data = create_string_buffer(nbytes)
        call("cuMemcpyDtoHAsync_v2", data, pointer, nbytes, stream)
        call("cuStreamSynchronize", stream)
        return data.raw

    def new_stream(self) -> int:
        return create("cuStreamCreate", _NON_BLOCKING)

    def destroy_stream(self, stream: int) -> None:
        call("cuStreamDestroy_v2", stream)

    def new_event(self) -> int:
        return create("cuEventCreate", _NO_TIMING)

    def record(self, stream: int) -> int:
        """A new event, reached when the stream has done what it holds now."""
        event = self.new_event()
        call("cuEventRecord", event, stream)
        return event

    def reached(self, event: int) -> bool:
        return call("cuEventQuery", event, allow=(NOT_READY,)) != NOT_READY

    def destroy_event(self, event: int) -> None:
        call("cuEventDestroy_v2", event)

    def wait_for_event(self, stream: int, event: int) -> None:
        call("cuStreamWaitEvent", stream, event, 0)

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for what the stream `first` holds now."""
        event = self.record(first)
        self.wait_for_event(then, event)
        self.destroy_event(event)

    def capturing(self, stream: int) -> bool:
        """Whether the stream is being captured, or is the default stream and tied to one that is."""
        status = c_int()
        return bool(call("cuStreamIsCapturing", stream, status, allow=(CAPTURE_IMPLICIT,)) or status.value)

    def capture_id(self, stream: int) -> int:
        """The same for all streams of one capture, and 0 outside one."""
        call("cuStreamGetCaptureInfo_v2", stream, status := c_int(), number := c_uint64(), None, None, None)
        return number.value if status.value else 0

    def begin_capture(self, stream: int) -> None:
        call("cuStreamBeginCapture_v2", stream, _RELAXED)

    def end_capture(self, stream: int) -> int:
        """End the capture and return the executable graph."""
        graph = c_void_p()
        call("cuStreamEndCapture", stream, graph)
        try:
            return create("cuGraphInstantiateWithFlags", graph, 0)
        finally:
            call("cuGraphDestroy", graph)

    def launch_graph(self, graph: int, stream: int) -> None:
        call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: int) -> None:
        call("cuGraphExecDestroy", graph)

"""CUDA streams: the array libraries' objects for them, and which hold a communicator's unfinished work."""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from ...cuda import Gpu
from ...errors import ArgumentError

# A sweep comes after this many notes, or when they hold this much memory.
_MAX_NOTES = 256
_MAX_NOTED_BYTES = 16 << 20


def torch_with_cuda() -> Any:
    """torch, if the program has imported a build of it that can use the GPU."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_available() else None


def current_streams(device: int) -> list[int]:
    """The calling thread's current streams in the array libraries that are in use."""
    handles = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        handles.append(torch.cuda.current_stream(device).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        handles.append(cupy.cuda.get_current_stream(device).ptr)
    return handles


def switched_stream(device: int) -> int:
    """The stream that torch or else CuPy has been switched to in this thread, or 0 if both are on the default one."""
    return next(filter(None, current_streams(device)), 0)


def stream_handle(stream: Any, device: int) -> int:
    """The cudaStream_t of a `stream=` argument."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    if hasattr(stream, "cuda_stream"):  # torch
        handle, index = stream.cuda_stream, getattr(stream, "device_index", device)
    elif hasattr(stream, "ptr") and hasattr(stream, "device_id"):  # CuPy, where -1 is "any"
        handle, index = stream.ptr, stream.device_id
    elif hasattr(stream, "__cuda_stream__"):
        handle, index = stream.__cuda_stream__()[1], device
    else:
        raise ArgumentError(
            f"stream is {stream!r}, expected a torch or CuPy stream, one with __cuda_stream__, or a handle"
        )
    if index not in (device, -1):
        raise ArgumentError(f"stream is on cuda:{index}, expected cuda:{device} (the communicator's device)")
    return int(handle)


class OwnStream:
    """A communicator's side stream.

    It is never destroyed, only passed on to a later communicator: torch's allocator, and whoever was given
    `comm.stream`, may use the handle after the communicator has closed.
    """

    _spare: "defaultdict[int, list[OwnStream]]" = defaultdict(list)  # noqa: RUF012

    def __init__(self, gpu: Gpu) -> None:
        with gpu.entered():
            self.ptr = gpu.new_stream()
        self._device = gpu.index
        self._wrappers: dict[str, Any] = {}

    @classmethod
    def take(cls, gpu: Gpu) -> "OwnStream":
        try:
            return cls._spare[gpu.index].pop()
        except IndexError:
            return cls(gpu)

    def give_back(self) -> None:
        self._spare[self._device].append(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def for_torch(self) -> Any:
        if "torch" not in self._wrappers:
            self._wrappers["torch"] = sys.modules["torch"].cuda.ExternalStream(self.ptr, self._device)
        return self._wrappers["torch"]

    def for_cupy(self) -> Any:
        if "cupy" not in self._wrappers:
            cuda = sys.modules["cupy"].cuda
            if hasattr(cuda.Stream, "from_external"):  # CuPy 14
                self._wrappers["cupy"] = cuda.Stream.from_external(self)
            else:
                self._wrappers["cupy"] = cuda.ExternalStream(self.ptr, self._device)
        return self._wrappers["cupy"]

    def for_user(self) -> Any:
        """For `comm.stream`: as an object of the array library that the program uses."""
        if torch_with_cuda():
            return self.for_torch()
        return self.for_cupy() if sys.modules.get("cupy") else self


class StreamTracker:
    """Knows what `synchronize` must wait for, and keeps alive what a stream may still use.

    An allocator protects an array only on its library's current stream. On any other, memory whose last
    reference is dropped could be handed out again under a running collective, so we hold one.

    A call only notes its stream in `busy`. Now and then a sweep turns those notes into one event a stream.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.own = OwnStream.take(gpu)
        self.current: set[int] = set()  # handles that have been noted as a library's current stream
        self.busy: dict[Hashable, tuple[int, object]] = {}  # a stream, and what to keep until it is done
        self._busy_bytes = 0
        self._pending: deque[tuple[int, list[object]]] = deque()  # an event, and what to keep until then
        self._lock = threading.Lock()

    def current_stream_owner(self) -> object:
        """What keeps the current stream alive. CuPy destroys a stream with its object; torch never does."""
        cupy = sys.modules.get("cupy")
        return cupy.cuda.get_current_stream(self._gpu.index) if cupy else None

    def note_current(self, handle: int) -> None:
        """Note work on a library's current stream. Its allocator protects the arrays, so one note serves all calls."""
        if handle in self.current:
            return
        self.make_room()
        self.busy[handle] = handle, self.current_stream_owner()
        # While older notes hold arrays, leave it out of `current`. Calls then keep coming here, and release them soon.
        if not self._pending or self.release_finished():
            self.current.add(handle)

    def keep_if_room(self, handle: int, objects: object, nbytes: int) -> bool:
        """Like `keep`, but never sweeps, so it may come before the launch."""
        if len(self.busy) >= _MAX_NOTES or self._busy_bytes + nbytes > _MAX_NOTED_BYTES:
            return False
        self.busy[object()] = handle, objects
        self._busy_bytes += nbytes
        return True

    def keep(self, handle: int, objects: object, nbytes: int = 0) -> None:
        """Hold objects until the stream has done what was launched on it so far."""
        if not self.keep_if_room(handle, objects, nbytes):
            self.busy[object()] = handle, objects
            self.sweep()

    def make_room(self) -> None:
        if len(self.busy) >= _MAX_NOTES:
            self.sweep()

    def sweep(self) -> None:
        """Record one event on each busy stream. What its notes hold is released when the stream reaches that."""
        with self._lock, self._gpu.entered():
            self.current.clear()
            self._busy_bytes = 0
            by_stream = defaultdict(list)
            for key in list(self.busy):
                handle, objects = self.busy.pop(key)
                by_stream[handle].append(objects)
            for handle, kept in by_stream.items():
                if self._gpu.capturing(handle):  # an event would become part of the graph
                    self.busy[object()] = handle, kept
                else:
                    self._pending.append((self._gpu.record(handle), kept))
        self.release_finished()

    def release_finished(self) -> bool:
        """Let go of what is no longer in use, and tell whether all that was swept is done."""
        with self._lock, self._gpu.entered():
            while self._pending and self._gpu.reached(self._pending[0][0]):
                self._gpu.destroy_event(self._pending.popleft()[0])
        return not self._pending

    def capturing(self, handle: int) -> bool:
        with self._gpu.entered():
            return self._gpu.capturing(handle)

    def order(self, first: int, then: int) -> None:
        """Make `then` wait for `first`, unless only one of them is being captured: a graph cannot."""
        with self._gpu.entered():
            if self._gpu.capturing(first) == self._gpu.capturing(then):
                self._gpu.order(first, then)

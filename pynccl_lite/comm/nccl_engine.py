"""The engine for CUDA memory: one ncclComm_t."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from ..cluster.deadline import Deadline
from ..cuda import Gpu
from ..errors import ArgumentError, CollectiveTimeoutError, Error
from ..nccl import Library, RedOp, Result, UniqueId, abi
from .engine import Engine, Work
from .steps import BARRIER, Step, as_sends_and_receives
from .streams import Streams, current_streams

# A bare function would cut a Python int to 32 bits. This is the cheapest wrapper that ctypes has.
_pointer = c_void_p.from_param

_TEARDOWN_SECONDS = 3.0


class NcclEngine(Engine):
    name = "nccl"
    streams: Streams

    def __init__(self, library: Library, gpu: Gpu, timeout: float) -> None:
        self.library = library
        self.gpu = gpu
        self.device = gpu.index
        self.timeout = timeout
        self.reduces_float8 = library.version_code >= abi.FLOAT8_SINCE and gpu.compute_major >= 9
        self._handle = c_void_p()
        self._splitting = threading.Lock()  # a split that was given up goes on using this communicator
        self._function: Callable[[str], Callable[..., int]] = functools.cache(library.bare)
        self._staging: list[tuple[int, int]] = []  # size and address, the largest last

    @classmethod
    def join(cls, library: Library, gpu: Gpu, uid: UniqueId, rank: int, size: int, timeout: float) -> "NcclEngine":
        engine = cls(library, gpu, timeout)
        engine._start("init", lambda: library.ncclCommInitRankConfig(engine._handle, size, uid, rank, library.config()))
        return engine

    def split(self, color: int | None, key: int) -> "NcclEngine | None":
        child = NcclEngine(self.library, self.gpu, self.timeout)
        color = abi.NO_COLOR if color is None else color
        self.wait(Deadline(self.timeout))  # NCCL can deadlock if it splits with calls outstanding

        def create() -> int:
            with self._splitting:
                code = self.library.ncclCommSplit(self._handle, color, key, child._handle, None)
                self.settle(code, "split")
            return Result.ncclInProgress if code and child._handle else 0

        child._start("split", create)
        return child if child._handle else None

    def _start(self, doing: str, create: Callable[[], int]) -> None:
        """Create the communicator, then all-reduce one float32, which is what a vLLM peer expects."""
        deadline = Deadline(self.timeout)

        def start() -> None:
            try:
                self.settle(create(), doing)
                if self._handle:
                    self.rank = self._ask("ncclCommUserRank")
                    self.world_size = self._ask("ncclCommCount")
                    self.streams = Streams(self.gpu)
                    self._stage(BARRIER, bytes(4), 4)
            except Error:
                self.library.ncclCommAbort(self._handle)
                raise

        # NCCL waits for an absent rank for ever, and cannot be stopped safely: the thread is left behind.
        if not _in_thread(self.gpu, start, deadline):
            raise CollectiveTimeoutError(f"{doing}: not all ranks arrived within {deadline}")
        if self._handle:
            try:
                self._finish(deadline)
            except BaseException:
                self.close(abort=True)
                raise

    def _ask(self, function: str) -> int:
        answer = c_int()
        getattr(self.library, function)(self._handle, answer)
        return answer.value

    # Launching

    def _adapt(self, steps: list[Step]) -> list[Step]:
        """The steps as this version of NCCL and this GPU can run them."""
        adapted = []
        for step in steps:
            if step.dtype in abi.FLOAT8:
                if not self.reduces_float8:
                    raise ArgumentError(
                        f"reducing {step.dtype.name} needs NCCL {abi.version_text(abi.FLOAT8_SINCE)} and compute "
                        f"capability 9.0, or later; this is NCCL {self.library.version} on {self.gpu.name}"
                    )
                if self.world_size == 1:  # NCCL has no float8 kernel for the average of one rank
                    step = step._replace(op=RedOp.sum)
            if abi.SIGNATURES["nccl" + step.name].since > self.library.version_code:
                adapted += as_sends_and_receives(step, self.rank, self.world_size)
            else:
                adapted.append(step)
        return adapted

    def _between(self, step: Step) -> tuple[Any, ...]:
        """The arguments that stand between the buffers and the stream."""
        numbers = (int(value) for value in (step.dtype, step.op, step.peer) if value is not None)
        return c_size_t.from_param(step.count), *numbers, _pointer(self._handle.value)

    def _frozen(self, step: Step, work: Work) -> Callable[[], int]:
        src, dst = _pointer(work.src + step.src), _pointer(work.dst + step.dst)
        buffers = {"Send": (src,), "Recv": (dst,)}.get(step.name, (src, dst))
        function = self._function("nccl" + step.name)
        return functools.partial(function, *buffers, *self._between(step), _pointer(work.stream))

    def compile(self, steps: list[Step]) -> Callable[[int, int, Any], int]:
        steps = self._adapt(steps)
        if len(steps) != 1 or steps[0].src or steps[0].dst:
            return super().compile(steps)
        function, between = self._function("nccl" + steps[0].name), self._between(steps[0])
        # Spelt out for each number of arguments, because `*between` would cost a tenth of the call.
        if len(between) == 3:
            a, b, c = between
            return lambda src, dst, stream: function(_pointer(src), _pointer(dst), a, b, c, stream)
        if len(between) == 5:
            a, b, c, d, e = between
            return lambda src, dst, stream: function(_pointer(src), _pointer(dst), a, b, c, d, e, stream)
        a, b, c, d = between
        if steps[0].name in ("Send", "Recv"):
            sending = steps[0].name == "Send"
            return lambda src, dst, stream: function(_pointer(src if sending else dst), a, b, c, d, stream)
        return lambda src, dst, stream: function(_pointer(src), _pointer(dst), a, b, c, d, stream)

    def freeze(self, work: Work) -> Callable[[], int]:
        launches = self._launches(work)
        return launches[0] if len(launches) == 1 else lambda: self._grouped(launches)

    def _launches(self, work: Work) -> list[Callable[[], int]]:
        return [self._frozen(step, work) for step in self._adapt(work.steps)]

    def _grouped(self, launches: list[Callable[[], int]]) -> int:
        self._function("ncclGroupStart")()
        try:
            for launch in launches:
                if (code := launch()) not in (0, Result.ncclInProgress):
                    return code  # NCCL now drops the whole group
        finally:
            code = self._function("ncclGroupEnd")()
        return code

    @classmethod
    def launch_together(cls, batch: Sequence[Work]) -> int:
        first: NcclEngine = batch[0].engine
        return first._grouped([launch for work in batch for launch in work.engine._launches(work)])

    def settle(self, code: int, doing: str) -> None:
        # NCCL_COMM_BLOCKING=0 makes any communicator return before it has enqueued.
        deadline = Deadline(self.timeout)
        while self.library.check(code, doing) == Result.ncclInProgress:
            if deadline.passed:
                raise CollectiveTimeoutError(f"{doing}: NCCL was still setting up after {deadline}")
            code = self._ask("ncclCommGetAsyncError")

    # Waiting

    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        result = self._stage(step, data, nbytes)
        self._finish(deadline)
        with self.gpu.entered():
            return self.gpu.download(result, nbytes, self.streams.own.ptr)

    def _stage(self, step: Step, data: bytes, nbytes: int) -> int:
        """Launch the step on our own stream and memory, and return where its result will be."""
        stream, gap = self.streams.own.ptr, -len(data) % 256 + len(data)
        with self.gpu.entered():
            if not self._staging or self._staging[-1][0] < gap + nbytes:
                # Outgrown memory stays until close: freeing it would wait for the whole GPU.
                size = max(1 << 16, 2 * (gap + nbytes))
                self._staging.append((size, self.gpu.allocate(size)))
            start = self._staging[-1][1]
            self.gpu.upload(start, data, stream)
            self.settle(self._frozen(step, Work(self, [], start, start + gap, stream))(), "nccl" + step.name)
        return start + gap

    def wait(self, deadline: Deadline) -> None:
        for handle in current_streams(self.device):
            self.streams.note_current(handle)
        self._finish(deadline)

    def _finish(self, deadline: Deadline) -> None:
        """Poll, since a wait inside CUDA would heed neither the deadline, nor NCCL's errors, nor Ctrl-C."""
        self.streams.keep(self.streams.own.ptr, None)
        self.streams.sweep()
        began = time.monotonic()
        while not self.streams.finished():
            self.library.check(self._ask("ncclCommGetAsyncError"), "while waiting for the GPU")
            if deadline.passed:
                raise CollectiveTimeoutError(f"the communicator's streams did not finish within {deadline}")
            if (waited := time.monotonic() - began) > 0.02:
                time.sleep(min(waited / 200, 0.005))
        self.library.check(self._ask("ncclCommGetAsyncError"), "while waiting for the GPU")

    def close(self, *, abort: bool) -> None:
        handle, self._handle = self._handle, c_void_p()

        def end() -> None:
            with self._splitting:
                (self.library.ncclCommAbort if abort else self.library.ncclCommDestroy)(handle)
            for _, address in self._staging:
                self.gpu.free(address)
            with suppress(Error):
                self.streams.sweep()
            self.streams.own.give_back()

        # Both wait for every graph that captured this communicator. The thread goes on when those are gone.
        _in_thread(self.gpu, end, Deadline(_TEARDOWN_SECONDS))


def _in_thread(gpu: Gpu, function: Callable[[], None], deadline: Deadline) -> bool:
    """Run a function that may never return, and tell whether it did in time."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with gpu.entered():
                function()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="pynccl_lite", daemon=True)
    thread.start()
    while thread.is_alive() and not deadline.passed:
        thread.join(deadline.left())
    if errors:
        raise errors[0]
    return not thread.is_alive()

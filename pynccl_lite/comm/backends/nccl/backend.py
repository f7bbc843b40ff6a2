"""The engine for CUDA memory: one ncclComm_t."""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from ctypes import c_size_t, c_void_p
from typing import Any

from ....cluster.deadline import Deadline
from ....cuda import Gpu
from ....errors import ArgumentError, CollectiveTimeoutError, Error
from ....nccl import Config, Library, RedOp, Result, UniqueId, abi
from ....nccl.settings import switch
from ...arrays.streams import Streams, current_streams
from ...fault.flight_recorder import IDLE
from ...fault.handler import Health
from ...fault.watchdog import Mark, Watchdog
from ..base import Aim, Backend, HealthOf, Launch, Work
from ..steps import BARRIER, Step, as_sends_and_receives
from . import memory
from .handle import Handle, in_thread

# A bare function would cut a Python int to 32 bits. This is the cheapest wrapper that ctypes has.
_pointer = c_void_p.from_param

_SYMMETRIC = 1
_NOTICE_SECONDS = 0.2
_FREEING_SECONDS = 1.0


class Registered(c_void_p):
    """NCCL's handle of registered memory. It may be null, so it is a key by identity."""

    __hash__ = object.__hash__


class NcclBackend(Backend):
    name = "nccl"
    streams: Streams

    def __init__(self, library: Library, gpu: Gpu, handle: Handle, config: Config, health: Health) -> None:
        super().__init__(health)
        self.library = library
        self.gpu = gpu
        self.device = gpu.index
        self.reduces_float8 = library.version_code >= abi.FLOAT8_SINCE and gpu.compute_major >= 9
        self.streams = Streams(gpu)
        self._handle = handle
        self._config = config  # NCCL keeps pointers to its strings
        self._kin = [self]  # communicators that share resources also share the flag that stops their kernels
        self._function: Callable[[str], Callable[..., int]] = functools.cache(library.bare)
        self._staging: list[tuple[int, int]] = []  # size and address, the largest last
        self._registered: dict[object, tuple[object, Callable[[], object]]] = {}  # an array, and how to undo it
        handle.owner = self
        if health.record:
            self.watchdog = Watchdog(gpu, health, lambda: self.launching, self._probe)
        health.when_failed(handle.stop)

    @classmethod
    def join(cls, library: Library, gpu: Gpu, uid: UniqueId, health: Health, deadline: Deadline) -> "NcclBackend":
        config = library.config(**health.options.config)
        handle = Handle(library, gpu, switch("NCCL_COMM_BLOCKING", config.blocking != 0))

        def create() -> None:
            code = library.ncclCommInitRankConfig(handle.cell, health.world_size, uid, health.rank, config)
            handle.settle(code, "init", deadline)

        with handle.starting():
            handle.aside(create, deadline, "init")
            return cls(library, gpu, handle, config, health)._warmed_up(deadline)

    def split(self, color: int | None, key: int, health_of: HealthOf) -> "NcclBackend | None":
        """NCCL can deadlock if it splits with calls outstanding, so `wait` first."""
        parent, deadline = self._handle, self.health.deadline()
        handle = Handle(self.library, self.gpu, parent.blocking)

        def create() -> None:
            with handle.used():
                self.library.ncclCommSplit(
                    parent.cell, abi.NO_COLOR if color is None else color, key, handle.cell, None
                )
                parent.settle(Result.ncclInProgress, "split", deadline)  # nonblocking, it reports success too early

        with handle.starting():
            parent.aside(create, deadline, "split")
            if color is None:
                handle.release()
                return None
            health = health_of(handle.ask("ncclCommUserRank"), handle.ask("ncclCommCount"))
            child = NcclBackend(self.library, self.gpu, handle, self._config, health)
            if switch("NCCL_COMM_SPLIT_SHARE_RESOURCES", self._config.splitShare == 1):
                child._kin = self._kin
                self._kin.append(child)
            return child._warmed_up(deadline)

    def _warmed_up(self, deadline: Deadline) -> "NcclBackend":
        """All-reduce one float32, which is what a vLLM peer expects."""
        self.run_on_bytes(BARRIER, bytes(4), 4, deadline)
        return self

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

    def _aim(self, step: Step) -> Aim:
        name, count, dtype, op, peer, src_at, dst_at = step
        numbers = (int(value) for value in (dtype, op, peer) if value is not None)
        function, partial = self._function("nccl" + name), functools.partial
        rest = c_size_t.from_param(count), *numbers, _pointer(self._handle.cell.value)
        if name == "Send":
            return lambda src, _, on: partial(function, _pointer(src + src_at), *rest, _pointer(on))
        if name == "Recv":
            return lambda _, dst, on: partial(function, _pointer(dst + dst_at), *rest, _pointer(on))
        return lambda src, dst, on: partial(
            function, _pointer(src + src_at), _pointer(dst + dst_at), *rest, _pointer(on)
        )

    def compile(self, steps: list[Step]) -> Aim:
        aims = [self._aim(step) for step in self._adapt(steps)]
        if len(aims) == 1:
            return aims[0]
        return lambda *where: functools.partial(self._grouped, [aim(*where) for aim in aims])

    def _launches(self, work: Work) -> list[Launch]:
        return [self._aim(step)(work.src, work.dst, work.stream) for step in self._adapt(work.steps)]

    def _grouped(self, launches: list[Launch]) -> int:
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
        first: NcclBackend = batch[0].engine
        return first._grouped([launch for work in batch for launch in work.engine._launches(work)])

    def settle(self, code: int, doing: str) -> None:
        self._handle.settle(code, doing, self.health.deadline())

    def has_lasting_error(self) -> bool:
        # A nonblocking communicator keeps any call's error, and returns it from all later ones.
        try:
            self._require_healthy()
        except Error:
            return True
        return False

    def connections(self, steps: list[Step]) -> frozenset[Hashable]:
        # NCCL connects each peer, and each algorithm, on first use. Which algorithm depends on the size.
        return frozenset(
            (step.name, step.peer)
            if step.name in ("Send", "Recv")
            else step._replace(count=step.count.bit_length(), src=0, dst=0)
            for step in steps
        )

    def connect(self, launch: Callable[[], None], doing: str, deadline: Deadline) -> None:
        self._handle.aside(launch, deadline, doing)
        self._require_healthy()  # a stopped call may report success

    def used(self) -> AbstractContextManager[None]:
        return self._handle.used()

    def insist(self, mark: Mark) -> None:
        self.gpu.insist(mark)

    # Waiting

    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        stream, gap = self.streams.own.ptr, -len(data) % 256 + len(data)
        with self._handle.used(), self.gpu.entered():
            if not self._staging or self._staging[-1][0] < gap + nbytes:
                # Outgrown memory stays until close: freeing it would wait for the whole GPU.
                size = max(1 << 16, 2 * (gap + nbytes))
                self._staging.append((size, self.gpu.allocate(size)))
            start, doing = self._staging[-1][1], "nccl" + step.name

            def launch() -> None:
                self.gpu.upload(start, data, stream)
                self._handle.settle(self._aim(step)(start, start + gap, stream)(), doing, deadline)

            if (connections := self.connections([step])) <= self.connected:
                launch()
            else:
                self.connect(launch, doing, deadline)
                self.connected |= connections
            self._finish(deadline)
            return self.gpu.download(start + gap, nbytes, stream)

    def wait(self, deadline: Deadline) -> None:
        with self._handle.used():
            for handle in current_streams(self.device):
                self.streams.note_current(handle)
            self._finish(deadline)

    def _finish(self, deadline: Deadline) -> None:
        """Poll, since a wait inside CUDA would heed neither the deadline, nor NCCL's errors, nor Ctrl-C."""
        self.streams.keep(self.streams.own.ptr, None)
        self.streams.sweep()
        began = time.monotonic()
        while not self.streams.finished():
            self._require_healthy()
            if deadline.passed:
                raise CollectiveTimeoutError(f"the communicator's streams did not finish within {deadline}")
            if (waited := time.monotonic() - began) > 0.02:
                time.sleep(min(waited / 200, 0.005))
        self._require_healthy()  # a stopped kernel finishes like any other
        if self.watchdog:
            self.watchdog.forget()

    def _require_healthy(self) -> None:
        self.library.check(self._handle.ask("ncclCommGetAsyncError"), "while waiting for the GPU")

    def _probe(self) -> None:
        if self._handle.blocking:  # a nonblocking communicator may be asked only by the thread that calls it
            self._require_healthy()

    # Memory

    def empty(self, shape: object, dtype: object) -> Any:
        self.tidy()
        return memory.empty(shape, dtype, (self.library, self.gpu))

    def tidy(self) -> None:
        if memory.any_dropped(self.gpu):
            in_thread(self.gpu, lambda: memory.free_dropped(self.gpu), Deadline(_FREEING_SECONDS))

    def require_registration(self, symmetric: bool) -> None:
        function = "ncclCommWindowRegister" if symmetric else "ncclCommRegister"
        self.library.require(abi.SIGNATURES[function].since, "a window" if symmetric else "it", ArgumentError)

    def register(self, array: object, address: int, nbytes: int, symmetric: bool) -> object:
        library, handle, cell, deadline = self.library, self._handle, Registered(), self.health.deadline()
        undo = library.ncclCommWindowDeregister if symmetric else library.ncclCommDeregister
        self._registered[cell] = array, lambda: cell and undo(handle.cell, cell)

        def register() -> None:
            if symmetric:
                library.ncclCommWindowRegister(handle.cell, address, nbytes, cell, _SYMMETRIC)
                handle.settle(Result.ncclInProgress, "register", deadline)
            else:
                library.ncclCommRegister(handle.cell, address, nbytes, cell)

        self.connect(register, "register", deadline)
        return cell

    def deregister(self, key: object) -> None:
        self._handle.aside(self._registered[key][1], self.health.deadline(), "close")
        del self._registered[key]

    # Ending. The handle calls the last three from its own thread.

    def close(self, *, abort: bool) -> None:
        if abort:
            self._handle.stop()
        elif self.watchdog:
            self.watchdog.stop()
        self._kin.remove(self)
        self._handle.release()

    def await_freed(self, deadline: Deadline) -> None:
        deadline.wait(self._handle.freed)

    def before_stop(self) -> None:
        for other in set(self._kin) - {self}:
            other.health.fail(Error("a communicator that shares its resources (splitShare) has failed or was aborted"))
        # A kernel that is stopped may send garbage as it ends, so the other ranks must have heard by then.
        self.health.await_notice()
        time.sleep(_NOTICE_SECONDS)
        if self.watchdog:
            self.watchdog.stop()
        self.spoilt = self.spoilt or self.watchdog is None or self.watchdog.activity() != IDLE

    def before_destroy(self) -> None:
        for _, undo in self._registered.values():
            undo()

    def after_free(self) -> None:
        self._registered.clear()
        for _, address in self._staging:
            self.gpu.free(address)
        if self.watchdog:
            self.watchdog.free()
        self.streams.sweep()
        self.streams.own.give_back()
        memory.free_dropped(self.gpu)

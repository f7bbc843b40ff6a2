"""The backend for CUDA memory: steps become calls of libnccl."""

import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_float, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .... import timing
from ....cluster.deadline import Deadline
from ....cuda import Gpu
from ....errors import ArgumentError, CollectiveTimeoutError, Error, PeerLostError
from ....nccl import Config, Library, RedOp, Result, UniqueId, abi
from ....nccl.settings import settings, switch
from ...arrays.streams import StreamTracker, current_streams, torch_with_cuda
from ...fault.flight_recorder import OpInfo
from ...fault.handler import FaultHandler
from ...fault.watchdog import Watchdog
from ...lifecycle import Lifecycle
from ..base import Backend, Bind, Enqueue, MakeFaultHandler, Work
from ..low_latency import build, grid
from ..low_latency.team import Team
from ..steps import BARRIER, Step, as_sends_and_receives, has_blocks, has_own_kernel, runs_as_sends
from . import memory
from .blocks import BlockPacker
from .handle import Handle, run_in_thread
from .launch_gate import LaunchGate
from .mem_pool import MemPool
from .teardown import Teardown
from .windows import Registrations

# A function without argtypes would cut a Python int to 32 bits. This is the cheapest wrapper that ctypes has.
_pointer = c_void_p.from_param

_POINT_TO_POINT = "Send", "Recv"
_ALIGNMENT = 256  # of the result in a staging buffer
_SUSPEND_MEMORY = 1  # NCCL_SUSPEND_MEM
_MEMORY_STATS = {"suspendable": 0, "persistent": 2, "total": 3}  # ncclCommMemStat_t


class NcclBackend(Backend):
    """One ncclComm_t, with its streams, its watchdog and its teardown thread. `join` and `split` make one."""

    name = "nccl"
    spins = True
    streams: StreamTracker

    def __init__(self, handle: Handle, config: Config, faults: FaultHandler, sharing: list[FaultHandler]) -> None:
        super().__init__(faults)
        self.handle = handle
        self.library = handle.library
        self.gpu = handle.gpu
        self.device = self.gpu.index
        self.reduces_float8 = self.library.version_code >= abi.FLOAT8_SINCE and self.gpu.compute_major >= 9
        self.streams = StreamTracker(self.gpu)
        self.registrations = Registrations(handle)
        self.buffers_sends = self.world_size > 1
        self.gate = LaunchGate(faults.identity) if LaunchGate.threads else None
        self.has_thread_ranks = self.gate is not None
        self.team: Team | None = None  # our own kernels, from when they can be launched until they are retired
        self._may_use_copy_engines = config.CTAPolicy not in (abi.UNSET, 0) or "NCCL_CTA_POLICY" in settings()
        self._mem_pool: MemPool | None = None
        self._packer: BlockPacker | None = None  # from the first call with blocks
        self._config = config  # NCCL keeps pointers to its strings
        self._sharing = sharing
        self._function: Callable[[str], Callable[..., int]] = functools.cache(self.library.bare)
        self._staging: list[tuple[int, int]] = []  # for `run_on_bytes`: size and address, the largest last
        faults.activity.replays.kernel_has_failed = self._own_kernel_has_failed
        if faults.recorder:
            self.watchdog = Watchdog(self.gpu, faults, self._poll_from_watchdog, self._time_out_own_kernels)
        self.teardown = Teardown(
            handle, faults, self.watchdog, self.registrations, lambda: self.team, sharing, self._free_resources
        )

    # Making one

    @classmethod
    def join(cls, library: Library, gpu: Gpu, uid: UniqueId, faults: FaultHandler, deadline: Deadline) -> "NcclBackend":
        """`warm_up` comes next. If either raises, the caller closes the lifecycle."""
        _, rank, world_size = faults.identity
        config = library.config(**faults.options.config)
        handle = Handle(library, gpu, switch("NCCL_COMM_BLOCKING", config.blocking != 0), faults.lifecycle)

        def create() -> None:
            code = library.ncclCommInitRankConfig(handle.pointer, world_size, uid, rank, config)
            handle.check_result(code, "init", deadline)

        with handle.aborted_on_error():
            handle.run_interruptibly(create, "init", deadline)
            return cls(handle, config, faults, sharing=[])

    def split(
        self, color: int | None, key: int, lifecycle: Lifecycle, make_faults: MakeFaultHandler
    ) -> "NcclBackend | None":
        """NCCL can deadlock if it splits with calls outstanding, so `wait` first."""
        parent, deadline = self.handle, self.faults.deadline()
        handle = Handle(self.library, self.gpu, parent.blocking, lifecycle)

        def create() -> None:
            with handle.in_use():
                nccl_color = abi.NO_COLOR if color is None else color
                self.library.ncclCommSplit(parent.pointer, nccl_color, key, handle.pointer, None)
                parent.check_result(Result.ncclInProgress, "split", deadline)  # nonblocking, it says "done" too early

        with handle.aborted_on_error():
            parent.run_interruptibly(create, "split", deadline)
            if color is None:
                handle.note_freed()  # NCCL has made nothing
                return None
            faults = make_faults(handle.query("ncclCommUserRank"), handle.query("ncclCommCount"))
            shares = switch("NCCL_COMM_SPLIT_SHARE_RESOURCES", self._config.splitShare == 1)
            child = NcclBackend(handle, self._config, faults, sharing=self._sharing if shares else [])
        child.warm_up(deadline)
        return child

    def warm_up(self, deadline: Deadline, value: float = 0.0) -> float:
        """All-reduce one float32, which is what a vLLM peer expects, and return the sum."""
        return c_float.from_buffer_copy(self.run_on_bytes(BARRIER, bytes(c_float(value)), 4, deadline)).value

    # Launching

    def compile(self, steps: list[Step]) -> Bind:
        if has_blocks(steps):
            self._packer = self._packer or BlockPacker(self.gpu)
            return self.compile_blocks(steps)
        if has_own_kernel(steps):
            return self._compile_with_own_kernel(steps[0])
        binds = self.compile_each(steps)
        if len(binds) == 1:
            return binds[0]
        return lambda src, dst, stream: functools.partial(self._in_group, [bind(src, dst, stream) for bind in binds])

    def _compile_with_own_kernel(self, step: Step) -> Bind:
        if step.low_latency:
            assert self.team
            return self.team.compile(step)
        bind_sum, module, norm = self._compile_step(step), build.rms_norm_module(self.gpu), grid.for_rms_norm(step)

        def sum_and_normalize(enqueue_sum: Enqueue, enqueue_norm: Enqueue) -> None:
            if code := enqueue_sum():  # a nonblocking communicator has not even enqueued it yet
                self.check_result(code, "all_reduce_rms_norm")
            if step.count:
                enqueue_norm()

        return lambda src, dst, stream: functools.partial(
            sum_and_normalize, bind_sum(src, src, stream), norm.launcher(module, src, dst, stream)
        )

    def compile_each(self, steps: list[Step]) -> list[Bind]:
        """One for each C call that this version of NCCL and this GPU need for the steps."""
        adapted = []
        for step in steps:
            if step.dtype in abi.FLOAT8:
                self._require_float8(step)
                if self.world_size == 1:  # NCCL has no float8 kernel for the average of one rank
                    step = step._replace(op=RedOp.sum)
            if self._needs_sends_and_receives(step):
                adapted += as_sends_and_receives(step, self.rank, self.world_size)
            else:
                adapted.append(step)
        return [self._compile_step(step) for step in adapted]

    def _needs_sends_and_receives(self, step: Step) -> bool:
        # Each rank decides alone whether to use the copy engines, by whether its two buffers are in windows, and then
        # takes its own offsets for its peers'. In a gather or scatter, only the root has both buffers.
        if self._may_use_copy_engines and step.name in ("Gather", "Scatter"):
            return True
        return abi.SIGNATURES["nccl" + step.name].since > self.library.version_code

    def _require_float8(self, step: Step) -> None:
        if not self.reduces_float8:
            raise ArgumentError(
                f"reducing {step.dtype.name} needs NCCL {abi.version_text(abi.FLOAT8_SINCE)} and compute "
                f"capability 9.0, or later; this is NCCL {self.library.version} on {self.gpu.name}"
            )

    def _compile_step(self, step: Step) -> Bind:
        """Convert the C arguments ahead of time, so that a launch is one call of a `functools.partial`."""
        name, count, dtype, op, peer, src_offset, dst_offset, *_ = step
        function, partial = self._function("nccl" + name), functools.partial
        numbers = [c_int.from_param(value) for value in (dtype, op, peer) if value is not None]
        rest = c_size_t.from_param(count), *numbers, _pointer(self.handle.pointer.value)
        if name == "Send":
            return lambda src, _, stream: partial(function, _pointer(src + src_offset), *rest, _pointer(stream))
        if name == "Recv":
            return lambda _, dst, stream: partial(function, _pointer(dst + dst_offset), *rest, _pointer(stream))
        return lambda src, dst, stream: partial(
            function, _pointer(src + src_offset), _pointer(dst + dst_offset), *rest, _pointer(stream)
        )

    def launch_together(self, batch: Sequence[tuple[Backend, Work]]) -> None:
        # Our own kernels cannot be in NCCL's group. They split it, so that collectives keep the order that they have on
        # a rank that does not group them. Messages may depend on each other, and all go into the last part. So does
        # whatever NCCL runs as sends after one of them, since it pairs sends and receives by their order.
        splits = any(has_own_kernel(work.steps) for _, work in batch)
        part: list[Enqueue] = []
        last_part: list[Enqueue] = []
        with_messages = set()
        for backend, (steps, src, dst, stream, is_message) in batch:
            assert isinstance(backend, NcclBackend)
            if has_own_kernel(steps):
                if part:
                    self._launch_part(part, batch)
                part = []
                backend.compile(steps)(src, dst, stream)()
                continue
            if is_message:
                with_messages.add(backend)
            goes_last = splits and backend in with_messages and runs_as_sends(steps)
            for bind in backend.compile_each(steps):
                (last_part if goes_last else part).append(bind(src, dst, stream))
        self._launch_part(part + last_part, batch)

    def block_messages(self, step: Step, stream: int, buffer_number: int) -> Iterator[Work]:
        assert self._packer
        return self._packer.messages(step, stream, buffer_number)

    def _launch_part(self, part: list[Enqueue], batch: Sequence[tuple[Backend, Work]]) -> None:
        if code := self._in_group(part):
            for backend in dict.fromkeys(backend for backend, _ in batch):
                backend.check_result(code, "group")

    def _in_group(self, enqueues: list[Enqueue]) -> int:
        self._function("ncclGroupStart")()
        try:
            for enqueue in enqueues:
                code = enqueue()
                if code and code != Result.ncclInProgress:
                    return code  # NCCL now drops the whole group
        finally:
            group_code = self._function("ncclGroupEnd")()
        return group_code

    def check_result(self, code: int, op_name: str) -> None:
        self.handle.check_result(code, op_name, self.faults.deadline())

    def has_lasting_error(self) -> bool:
        # A nonblocking communicator keeps any call's error, and returns it from all later ones.
        try:
            self.handle.poll_async_error()
        except Error:
            return True
        return False

    def connections(self, steps: list[Step]) -> frozenset[Hashable]:
        # NCCL connects each peer, and each algorithm, on first use. Which algorithm depends on the size.
        needed: set[Hashable] = set()
        for step in steps:
            if step.name in _POINT_TO_POINT:
                needed.add((step.name, step.peer))
            elif not step.low_latency:
                needed.add(step._replace(count=step.count.bit_length(), src=0, dst=0, norm=None))
        return frozenset(needed)

    def run_interruptibly(self, function: Callable[[], object], op_name: str, deadline: Deadline) -> None:
        self.handle.run_interruptibly(function, op_name, deadline)
        self.handle.poll_async_error()  # a stopped call may report success

    def in_use(self) -> AbstractContextManager[None]:
        return self.handle.in_use()

    def together(self, op_name: str, calls: Sequence[OpInfo], deadline: Deadline) -> AbstractContextManager[None]:
        return self.gate.together(op_name, calls, deadline) if self.gate else nullcontext()

    # Waiting

    def wait(self, deadline: Deadline) -> None:
        with self.handle.in_use():
            for stream in current_streams(self.device):
                self.streams.note_current(stream)
            self._wait_for_streams(deadline)

    def run_on_bytes(self, step: Step, data: bytes, nbytes: int, deadline: Deadline) -> bytes:
        stream, op_name = self.streams.own.ptr, "nccl" + step.name
        result_offset = len(data) + -len(data) % _ALIGNMENT
        with self.handle.in_use(), self.gpu.entered():
            src = self._staging_buffer(result_offset + nbytes)
            dst = src + result_offset

            def launch() -> None:
                self.gpu.upload(src, data, stream)
                enqueue = self._compile_step(step)(src, dst, stream)
                if code := enqueue():
                    self.handle.check_result(code, op_name, deadline)

            connections = self.connections([step])
            if connections <= self.connected:
                launch()
            else:
                self.run_interruptibly(launch, op_name, deadline)
                self.connected |= connections
            self._wait_for_streams(deadline)
            return self.gpu.download(dst, nbytes, stream)

    def _staging_buffer(self, nbytes: int) -> int:
        if not self._staging or self._staging[-1][0] < nbytes:
            # An outgrown buffer stays until the end: freeing it would wait for the whole GPU.
            size = max(1 << 16, 2 * nbytes)
            self._staging.append((size, self.gpu.allocate(size)))
        return self._staging[-1][1]

    def _wait_for_streams(self, deadline: Deadline) -> None:
        with self.watchdog.waiting_for_all_calls() if self.watchdog else nullcontext():
            self._poll_streams(deadline)

    def _poll_streams(self, deadline: Deadline) -> None:
        """Poll, since a wait inside CUDA would heed neither the deadline, nor NCCL's errors, nor Ctrl-C."""
        self.streams.keep(self.streams.own.ptr, None)
        self.streams.sweep()
        began = time.monotonic()
        while not self.streams.release_finished():
            self._poll_blocks()
            self.handle.poll_async_error()
            if deadline.passed:
                self._time_out_own_kernels(deadline)
                raise CollectiveTimeoutError(f"the communicator's streams did not finish within {deadline}")
            waited = time.monotonic() - began
            if waited > 0.02:  # spin through a short wait, and lengthen a long one by half a percent at most
                time.sleep(min(waited / 200, 0.005))
        self._poll_blocks()
        self.handle.poll_async_error()  # a stopped kernel finishes like any other
        self._poll_own_kernels()

    def _poll_blocks(self) -> None:
        if self._packer and (mismatch := self._packer.failure()):
            self.faults.lifecycle.note_results_lost()
            raise mismatch

    def _own_kernel_has_failed(self) -> bool:
        # One that fails while they are being tested leaves the communicator as it was.
        return bool((team := self.team) and self.low_latency_bytes is not None and team.has_failed())

    def _poll_own_kernels(self) -> None:
        if (team := self.team) and self._own_kernel_has_failed() and (failure := team.failure()):
            self.faults.lifecycle.note_results_lost()
            has_waited = isinstance(failure, (CollectiveTimeoutError, PeerLostError))  # or no look has seen where
            if has_waited and (running := self.faults.activity.replays.running()):
                failure.args = (f"in a replay of {running[0].graph()}, {failure}",)
            raise failure

    def _time_out_own_kernels(self, deadline: Deadline) -> None:
        if (team := self.team) and not self.faults.lifecycle.has_stopped():
            team.time_out_now(deadline)
            self._poll_own_kernels()

    def _poll_from_watchdog(self) -> None:
        if (team := self.team) and self.faults.control and (closed := self.faults.control.ranks_that_left()):
            team.note_closed(closed)
        self._poll_blocks()
        self._poll_own_kernels()
        if self.handle.blocking:  # a nonblocking communicator may be asked only by the thread that calls it
            self.handle.poll_async_error()

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        if self.team:
            self.team.set_timeout(seconds)

    # Memory

    def empty(self, shape: object, dtype: object) -> Any:
        self.free_dropped_memory()
        return memory.empty(self.library, self.gpu, shape, dtype)

    def free_dropped_memory(self) -> None:
        if memory.any_dropped(self.gpu):
            run_in_thread(self.gpu, lambda: memory.free_dropped(self.gpu), Deadline(timing.FREE_MEMORY_WAIT))

    def require_registration(self, symmetric: bool) -> None:
        self.registrations.require_support(symmetric)

    def register(self, array: object, address: int, nbytes: int, symmetric: bool) -> object:
        return self.registrations.register(array, address, nbytes, symmetric, self.faults.deadline())

    def deregister(self, key: object) -> None:
        self.registrations.deregister(key, self.faults.deadline())

    def mem_pool(self, on_segment: Callable[[int, int], None]) -> Any:
        if self._mem_pool is None:
            self.library.require(abi.SIGNATURES["ncclCommWindowRegister"].since, "mem_pool", ArgumentError)
            if not torch_with_cuda():
                raise ArgumentError("mem_pool: it is for torch, and no build of that for CUDA has been imported")
            self._mem_pool = MemPool(self.library, self.gpu, on_segment)
        return self._mem_pool.for_torch

    def require_suspending(self, op_name: str) -> None:
        self._require_function("ncclCommSuspend", op_name)
        if len(self._sharing) > 1:
            raise ArgumentError(f"{op_name}: NCCL cannot, while communicators share their resources (splitShare)")

    def suspend(self, deadline: Deadline) -> None:
        self._call_with_all_ranks("suspend", deadline, self.library.ncclCommSuspend, _SUSPEND_MEMORY)

    def resume(self, deadline: Deadline) -> None:
        self._call_with_all_ranks("resume", deadline, self.library.ncclCommResume)

    def _call_with_all_ranks(self, op_name: str, deadline: Deadline, function: Callable[..., int], *flags: int) -> None:
        def call() -> None:
            self.handle.check_result(function(self.handle.pointer, *flags), op_name, deadline)

        self.run_interruptibly(call, op_name, deadline)

    def memory_stats(self) -> dict[str, int]:
        self._require_function("ncclCommMemStats", "memory_stats")
        stats = {}
        with self.handle.in_use():
            for name, stat in _MEMORY_STATS.items():
                self.library.ncclCommMemStats(self.handle.pointer, stat, value := c_uint64())
                stats[name] = value.value
        return stats

    def _require_function(self, function: str, op_name: str) -> None:
        if not self.library.has(function):
            self.library.require(abi.SIGNATURES[function].since, op_name, ArgumentError)

    # Ending

    def wait_until_freed(self, deadline: Deadline) -> bool:
        return self.teardown.wait_until_freed(deadline)

    def _free_resources(self) -> None:
        """In the teardown thread, once the ncclComm_t is gone."""
        self.registrations.release_arrays()
        if self._mem_pool:
            self._mem_pool.release()
        for _, address in self._staging:
            self.gpu.free(address)
        if self._packer:
            self._packer.free()
        if self.watchdog:
            self.watchdog.free()
        self.streams.sweep()
        self.streams.own.give_back()
        memory.free_dropped(self.gpu)

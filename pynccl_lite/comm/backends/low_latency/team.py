"""One rank's kernels, with the memory through which they meet their peers', fail, and are stopped."""

import time
from collections.abc import Collection
from ctypes import c_void_p, sizeof

from .... import timing
from ....cluster.deadline import Deadline, spell_seconds
from ....cuda import Gpu
from ....errors import ClosedError, CollectiveTimeoutError, Error, PeerLostError, name_ranks
from ...fault.diagnosis import compare
from ...fault.flight_recorder import OpInfo
from ..base import Bind
from ..steps import Step
from . import abi, build, grid
from .abi import Failure
from .order import LaunchOrder


class Team:
    """Making one involves no other rank. It can launch once `connect` has given it all ranks' inboxes."""

    def __init__(self, gpu: Gpu, rank: int, world_size: int, max_blocks: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.channels = grid.channel_count(max_blocks)
        self._max_blocks = max_blocks
        self._gpu = gpu
        self._module = build.all_reduce_module(gpu, rank, world_size)
        self._order = LaunchOrder(gpu)
        with gpu.entered():  # neither is ever freed
            state, status = gpu.allocate(sizeof(abi.DeviceState)), gpu.allocate_on_host(sizeof(abi.HostStatus))
        self._pointers = abi.TeamPointers(state=state, status=status)
        self._status = abi.HostStatus.from_address(status)
        self._status.hold_ns = self._status.stop = self._status.failure = 0
        self._timeout = 0.0
        self._closed_ranks: Collection[int] = ()

    def connect(self, inboxes: list[int], stream: int) -> None:
        """No rank may launch until all ranks' streams have done this."""
        self._pointers.inboxes = (c_void_p * abi.MAX_RANKS)(*inboxes)
        with self._gpu.entered():
            self._gpu.fill(self._pointers.state, 0, sizeof(abi.DeviceState), stream)
            self._gpu.fill(inboxes[self.rank], 0xFF, abi.inbox_bytes(self.channels, self.world_size), stream)

    def set_timeout(self, seconds: float) -> None:
        """It holds at once, for kernels that are waiting and for those in graphs too."""
        self._timeout = seconds
        self._status.timeout_ns = int(min(seconds * 1e9, 2**63))

    def hold_for_exit(self) -> None:
        """Have a kernel that gives up hold its stream, so that the process ends before it reads the NaN."""
        self._status.hold_ns = int(timing.EXIT_HOLD * 1e9)

    def compile(self, step: Step, two_shot: bool | None = None) -> Bind:
        if two_shot is None:
            two_shot = grid.is_two_shot(step.count * abi.ITEMSIZES[step.dtype], self.world_size)
        launch = grid.for_all_reduce(step, self._pointers, two_shot, self._max_blocks)
        return lambda src, dst, stream: self._order.ordered(launch.launcher(self._module, src, dst, stream), stream)

    # Failing

    def has_failed(self) -> bool:
        return bool(self._status.failure != Failure.NONE)

    def failure(self) -> Error | None:
        """Why a kernel has given up, if one has. Any thread may ask, and it makes no call to CUDA."""
        status = self._status
        if status.failure == Failure.NONE:
            return None
        if status.failure == Failure.STOPPED:
            return ClosedError("a low-latency kernel was stopped")
        own = _describe(status.headers[self.rank])
        if status.failure == Failure.OVERLAPPED:
            return Error(
                f"{own} began while another low-latency kernel of its communicator was running, and was refused. "
                "Graphs with such kernels must be ordered with each other and with eager calls: use one stream."
            )
        if status.failure == Failure.MISMATCHED:
            mismatch = compare({rank: _describe(status.headers[rank]) for rank in range(self.world_size)})
            assert mismatch
            text = f"the ranks made different calls, whose results are NaN:\n{mismatch.text}"
            return mismatch._replace(text=text).error_on(self.rank)
        absent = [rank for rank in range(self.world_size) if status.absent >> rank & 1]
        if closed := [rank for rank in absent if rank in self._closed_ranks]:
            return PeerLostError(f"{own} heard nothing from {name_ranks(closed)}, which had closed or exited", closed)
        text = f"{own} heard nothing from {name_ranks(absent)} within {spell_seconds(self._timeout)}"
        return CollectiveTimeoutError(text, absent)

    def note_closed(self, ranks: Collection[int]) -> None:
        """Shorten the kernels' timeout, since these ranks have closed.

        Every rank has joined the all-reduces that they finished, so those end at once. A later one never can.
        """
        self._closed_ranks = ranks
        if self._timeout > timing.CLOSED_PEER_WAIT and self._status.timeout_ns:  # 0 is from `time_out_now`, and stays
            self.set_timeout(timing.CLOSED_PEER_WAIT)

    def time_out_now(self, deadline: Deadline) -> None:
        """The host's deadline has passed. Give a kernel that is waiting the time to say for which ranks."""
        self._timeout = deadline.seconds
        self._status.timeout_ns = 0
        answer = Deadline(timing.KERNEL_ANSWER_WAIT)
        while self._status.failure == Failure.NONE and not answer.passed:
            time.sleep(0.001)

    # Ending

    def end_waits(self) -> None:
        """Make kernels give up as soon as they wait. It makes no call to CUDA, which could block."""
        self._status.stop = 1

    def retire(self) -> bool:
        """Wait until no kernel can touch an inbox again, so that NCCL may unmap them. Tell if one was cut short."""
        self.end_waits()
        gpu, state = self._gpu, self._pointers.state
        with gpu.entered():
            stream = gpu.new_stream()  # any other may be in a capture, or hold the very kernels
            # A warp takes its lock and then reads the flag, so it either finds the flag set or is found here. A fence
            # there would slow every launch. In its place, pauses far longer than any access can be under way.
            gpu.upload(state, (1).to_bytes(4, "little"), stream)
            looks = free_looks = 0
            while free_looks < 2:
                now = abi.DeviceState.from_buffer_copy(gpu.download(state, sizeof(abi.DeviceState), stream))
                free_looks = 0 if any(lock[0] & abi.BUSY for lock in now.locks) else free_looks + 1
                looks += 1
                time.sleep(0.001)
            gpu.destroy_stream(stream)
            self._order.free()
        return looks > free_looks or self._status.failure != Failure.NONE


def _describe(header: int) -> OpInfo:
    size, dtype, hidden = abi.Shape.from_header(header)
    operation = "all_reduce_rms_norm" if hidden else "all_reduce"
    return OpInfo(operation, size, dtype.name, op="sum", algorithm="low_latency", row_length=hidden or None)

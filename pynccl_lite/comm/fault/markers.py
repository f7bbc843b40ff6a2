"""Making a plain graph show the host how far its replays have got. A plain graph is one that `pl.capture` did not make.

Each of its streams with calls of ours gets a slot of host memory. A one-thread kernel, a marker, goes before each call
and writes there how many calls have begun. One more follows the last call: it clears that number, and counts the
replay. Nobody tells us which call is the last, so that marker hangs off to the side, and is moved along after each.
"""

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from ctypes import Structure, addressof, c_int64, c_uint32, c_void_p, sizeof, string_at

from ...cuda import Gpu, capture
from ...cuda.module import Module
from ...errors import Error
from .flight_recorder import OpInfo

MAX_CHAINS = 2**17  # alive in one process

# The driver compiles this itself, so watching needs no NVRTC.
PTX = b""".version 6.0
.target sm_50
.address_size 64

.visible .entry begin_calls(.param .align 8 .b8 marker[16]) {
    .reg .b64 address;
    .reg .b32 begun;
    ld.param.u64 address, [marker];
    ld.param.u32 begun, [marker+8];
    st.volatile.global.u32 [address], begun;
    ret;
}

.visible .entry end_replay(.param .align 8 .b8 marker[16]) {
    .reg .b64 address, word;
    ld.param.u64 address, [marker];
    ld.volatile.global.u64 word, [address];
    or.b64 word, word, 0xffffffff;
    add.u64 word, word, 1;
    st.volatile.global.u64 [address], word;
    ret;
}
"""


class _Marker(Structure):
    """The argument of the kernel that writes how many calls have begun."""

    _fields_ = (("address", c_void_p), ("begun", c_uint32))


class Slot(Structure):
    """One chain's place on the board. `end_replay` takes the last two fields as one word."""

    _fields_ = (("destroyed_at", c_int64), ("begun", c_uint32), ("replays", c_uint32))


class Snapshot:
    """The board at one moment. A server has thousands of graphs, so no loop over them runs in Python."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __getitem__(self, slot: int) -> Slot:
        offset = slot * sizeof(Slot)
        return Slot.from_buffer_copy(self.data, offset) if offset < len(self.data) else Slot()

    def destroyed(self) -> Iterator[int]:
        return itertools.compress(itertools.count(), memoryview(self.data).cast("q")[0::2])

    def under_way(self) -> Iterator[int]:
        return itertools.compress(itertools.count(), memoryview(self.data).cast("I")[2::4])


class Board:
    """The host memory that markers write to. A process has one, which is never freed: graphs outlive communicators."""

    def __init__(self, gpu: Gpu) -> None:
        self.slots = (Slot * MAX_CHAINS).from_address(gpu.allocate_on_host(sizeof(Slot) * MAX_CHAINS))
        self._used = 0
        self._chains: weakref.WeakValueDictionary[int, Chain] = weakref.WeakValueDictionary()

    def snapshot(self) -> Snapshot:
        return Snapshot(string_at(self.slots, sizeof(Slot) * self._used))

    def take_slot(self, chain: "Chain") -> int:
        """One is free again once its graph is destroyed, and no communicator still has to read it."""
        slot = next((slot for slot in self.snapshot().destroyed() if slot not in self._chains), self._used)
        if slot == MAX_CHAINS:
            raise Error(f"{MAX_CHAINS} graphs are watched already, expected fewer: destroy some, or set watch=False")
        self.slots[slot] = Slot()
        self._chains[slot] = chain
        self._used = max(self._used, slot + 1)
        return slot


class Chain:
    """The calls that one plain graph has on one stream, whichever communicator's, and their markers."""

    def __init__(self, gpu: Gpu, module: Module, board: Board, stream: int) -> None:
        self.board = board
        self.slot = board.take_slot(self)
        self.calls: list[tuple[object, OpInfo]] = []  # each with its owner, which stands for its communicator
        self.owners_at: dict[int, list[object]] = {}  # by a marker's number: those whose calls come right after it
        self._owners: list[object] = []  # of the calls being captured now: several, in a group of communicators
        self._gpu = gpu
        self._module = module
        self._stream = stream
        self._end: int | None = None  # the node of the last marker
        self._before_end: list[int] = []
        self._address = addressof(board.slots[self.slot])
        capture.note_destruction(stream, self._address + Slot.destroyed_at.offset)

    def add_calls(self, owner: object, calls: Sequence[OpInfo]) -> None:
        """Before they are captured. `end_calls` follows."""
        follows_own = bool(self.calls) and self.calls[-1][0] is owner
        self.calls += [(owner, call) for call in calls]
        self._owners.append(owner)
        if follows_own and all(call.algorithm == "low_latency" for call in calls):
            return  # these have a clock inside, and a marker would cost half as much as they do
        self.owners_at[len(self.calls)] = self._owners
        with self._gpu.entered():
            self._launch("begin_calls")
            if self._end is None:
                self._before_end = capture.last_nodes(self._stream)
                self._launch("end_replay")
                (self._end,) = capture.last_nodes(self._stream)
                capture.set_last_nodes(self._stream, self._before_end)
        self._move_end()  # NCCL may yet refuse the calls

    def end_calls(self) -> int:
        """After they are captured. Returns 0, like recording an event."""
        self._owners = []
        self._move_end()
        return 0

    def _move_end(self) -> None:
        """Put the last marker behind all that the stream holds."""
        assert self._end
        with self._gpu.entered():
            last = capture.last_nodes(self._stream)
            if last != self._before_end:
                capture.move_node(self._stream, self._end, self._before_end, last)
                self._before_end = last

    def _launch(self, kernel: str) -> None:
        marker = _Marker(self._address + Slot.begun.offset, len(self.calls))
        self._module.launcher(kernel, 1, 1, marker, self._stream)()


_lock = threading.Lock()
_board: Board | None = None
_modules: dict[int, Module] = {}  # by GPU
_chains: "weakref.WeakValueDictionary[tuple[int, int], Chain]" = weakref.WeakValueDictionary()  # by capture and stream


def chain_of(gpu: Gpu, stream: int) -> Chain:
    """For a stream that is being captured."""
    global _board
    with _lock, gpu.entered():
        if _board is None:
            _board = Board(gpu)
        if gpu.index not in _modules:
            _modules[gpu.index] = Module(gpu, PTX, ["begin_calls", "end_replay"], may_start_early=False)
        key = gpu.capture_id(stream), stream
        chain = _chains.get(key)
        if chain is None:
            chain = _chains[key] = Chain(gpu, _modules[gpu.index], _board, stream)
        return chain

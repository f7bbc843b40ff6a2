"""What the host and the kernels exchange. kernels/abi.cuh has the same structures, and says what each field is."""

from ctypes import Structure, c_double, c_int, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import NamedTuple

from ....nccl import DataType

WARP = 32
MAX_RANKS = 8
MAX_CHANNELS = 1024
MAX_THREADS = 1024
PACKET_BYTES = 16
BUSY = 1
TURN_SHIFT = 48

DTYPES = DataType.float16, DataType.bfloat16, DataType.float32  # that the all-reduce has kernels for
NORM_DTYPES = *DTYPES, DataType.float64  # that the norm alone has
ITEMSIZES = dict(zip(NORM_DTYPES, (2, 2, 4, 8), strict=True))
MAX_BYTES = 1 << 30  # of an all-reduce, and of one row of a norm
MAX_FUSED_HIDDEN = 16384


def inbox_bytes(channels: int, world_size: int) -> int:
    """Each channel has two `Buffer`s of kernels/channel.cuh."""
    return channels * 2 * (world_size * WARP * PACKET_BYTES + 128)


class Failure(IntEnum):
    """Why a kernel gave up."""

    NONE, TIMED_OUT, MISMATCHED, OVERLAPPED, STOPPED = range(5)


class Shape(NamedTuple):
    """What the ranks' kernels compare."""

    size: int  # elements
    dtype: DataType
    hidden: int  # 0 without the norm

    def packed(self) -> int:
        return self.size | DTYPES.index(self.dtype) << 30 | self.hidden << 32

    @classmethod
    def from_header(cls, header: int) -> "Shape":
        return cls(header % 2**30, DTYPES[header >> 30 & 3], header % 2**TURN_SHIFT >> 32)


class DeviceState(Structure):
    """The stop flag and the channels' locks."""

    _fields_ = (("stopped", c_uint32), ("unused", c_uint32 * 7), ("locks", c_uint32 * 8 * MAX_CHANNELS))


class HostStatus(Structure):
    """The deadlines, the host's stop flag, and the first failure."""

    _fields_ = (
        ("timeout_ns", c_uint64),
        ("hold_ns", c_uint64),
        ("stop", c_uint32),
        ("failure", c_uint32),
        ("headers", c_uint64 * MAX_RANKS),
        ("absent", c_uint32),
    )


class TeamPointers(Structure):
    """`Team` in the kernels."""

    _fields_ = (("inboxes", c_void_p * MAX_RANKS), ("state", c_void_p), ("status", c_void_p))


class Call(Structure):
    """The one argument of every kernel."""

    _fields_ = (
        ("team", TeamPointers),
        ("x", c_void_p),
        ("out", c_void_p),
        ("weight", c_void_p),
        ("shape", c_uint64),
        ("rows", c_uint64),
        ("row_bytes", c_int),
        ("per_element", c_double),
        ("eps", c_double),
        ("weight_offset", c_double),
    )

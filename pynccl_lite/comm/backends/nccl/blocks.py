"""Blocks on a GPU: a kernel packs them into a buffer, a piece at a time, and unpacks them on the other side.

The host never waits. So it is the receiver's kernel that compares the headers, and leaves word if they differ.
"""

import struct
from collections.abc import Iterator
from ctypes import Structure, addressof, c_ubyte, c_uint64, c_void_p, sizeof

from ....cuda import Gpu
from ....errors import MismatchError
from ..base import Work
from ..blocks import HEADER_BYTES, Blocks, mismatch
from ..low_latency import build
from ..steps import Step

PIECE_BYTES = 16 << 20  # Both sides cut a message alike, so it is no option.
_THREADS = 256
_BYTES_A_BLOCK = _THREADS // 32 * 4096  # of the kernel's grid, in which each warp copies a tile
_POOL = struct.Struct("QqQQ")
_MIN_TABLE_BYTES = 1 << 20
_UPLOAD_BYTES = 64 << 10  # CUDA may make a larger copy from the host wait for the stream


class _Mismatch(Structure):
    """As in blocks.cu."""

    _fields_ = (
        ("has_happened", c_uint64),
        ("peer", c_uint64),
        ("received", c_ubyte * HEADER_BYTES),
        ("expected", c_ubyte * HEADER_BYTES),
    )


class _Copy(Structure):
    """The kernel's argument."""

    _fields_ = (
        *((name, c_void_p) for name in ("expected", "received", "pools", "indices", "buffer", "mismatch")),
        *((name, c_uint64) for name in ("pool_count", "begin", "end", "peer")),
    )


class _Buffer:
    """The GPU memory of one transfer at a time. Its methods must be called inside `entered()`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.piece = gpu.allocate(PIECE_BYTES + HEADER_BYTES)
        self.received_header = self.piece + PIECE_BYTES
        self._table_bytes = _MIN_TABLE_BYTES
        self._tables = [gpu.allocate(self._table_bytes)]  # outgrown ones stay: freeing would wait for the whole GPU
        self._released = gpu.new_event()

    def acquire(self, table: bytes, stream: int) -> int:
        """Make the stream wait for the transfer before, and then upload the table. Returns its address."""
        if len(table) > self._table_bytes:
            self._tables.append(self._gpu.allocate(2 * len(table)))
            self._table_bytes = 2 * len(table)
        self._gpu.wait_for_event(stream, self._released)
        for start in range(0, len(table), _UPLOAD_BYTES):
            self._gpu.upload(self._tables[-1] + start, table[start : start + _UPLOAD_BYTES], stream)
        return self._tables[-1]

    def release(self, stream: int) -> None:
        self._gpu.retry_record(self._gpu.recorder(self._released, stream))

    def free(self) -> None:
        self._gpu.destroy_event(self._released)
        for address in (self.piece, *self._tables):
            self._gpu.free(address)


class BlockPacker:
    """One communicator's kernel and buffers. Only a group needs more than the first buffer."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._module = build.blocks_module(gpu)
        with gpu.entered():
            self._buffers = [_Buffer(gpu)]
            self._mismatch = _Mismatch.from_address(gpu.allocate_on_host(sizeof(_Mismatch)))  # never freed
        self._mismatch.has_happened = 0

    def messages(self, step: Step, stream: int, buffer_number: int) -> Iterator[Work]:
        """For `Backend.block_messages`."""
        blocks, gpu, receives = step.blocks, self._gpu, step.name == "Recv"
        assert blocks
        with gpu.entered():
            while len(self._buffers) <= buffer_number:
                self._buffers.append(_Buffer(gpu))
            buffer = self._buffers[buffer_number]
            table = buffer.acquire(_table(blocks), stream)

        def message(address: int, nbytes: int) -> Work:
            return Work([Step(step.name, nbytes, peer=step.peer)], address, address, stream, is_message=True)

        def copy(begin: int, end: int) -> None:
            argument = _Copy(
                expected=table,
                received=buffer.received_header if receives else None,
                pools=table + HEADER_BYTES,
                indices=table + HEADER_BYTES + len(blocks.pools) * _POOL.size,
                buffer=buffer.piece,
                mismatch=addressof(self._mismatch),
                pool_count=len(blocks.pools),
                begin=begin,
                end=end,
                peer=step.peer,
            )
            grid = max(1, -(-(end - begin) // _BYTES_A_BLOCK))
            with gpu.entered():
                self._module.launcher("copy_blocks", grid, _THREADS, argument, stream)()

        yield message(buffer.received_header if receives else table, HEADER_BYTES)
        if receives:
            copy(0, 0)  # only to compare the headers now, since a piece of another size may never arrive
        for begin in range(0, step.count, PIECE_BYTES):
            end = min(begin + PIECE_BYTES, step.count)
            if not receives:
                copy(begin, end)
            yield message(buffer.piece, end - begin)
            if receives:
                copy(begin, end)
        buffer.release(stream)

    def failure(self) -> MismatchError | None:
        """What a receiver's kernel has found. Any thread may ask, and it makes no call to CUDA."""
        found = self._mismatch
        return mismatch(found.peer, bytes(found.received), bytes(found.expected)) if found.has_happened else None

    def free(self) -> None:
        for buffer in self._buffers:
            buffer.free()


def _table(blocks: Blocks) -> bytes:
    """What the kernel reads: the header, the pools, and the indices."""
    parts, start = [blocks.header()], 0
    for pool in blocks.pools:
        parts.append(_POOL.pack(*pool, start))
        start += len(blocks.indices) * pool.row_bytes
    return b"".join([*parts, blocks.indices.tobytes()])

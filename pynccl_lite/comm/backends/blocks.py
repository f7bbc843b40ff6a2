"""The memory that `send_blocks` and `recv_blocks` move, and the header by which their two sides are compared."""

import itertools
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import MismatchError

# A mark, the numbers of blocks and of pools, a checksum of the pools, the bytes of a block, and its dtype in words.
_LAYOUT = struct.Struct("<4sIIIQ16s")
_MARK = b"pybl"

HEADER_BYTES = _LAYOUT.size


class Pool(NamedTuple):
    """An array whose rows are each contiguous."""

    address: int
    stride: int  # bytes from one row to the next
    row_bytes: int


@dataclass(frozen=True, eq=False)
class Blocks:
    """The same rows of each of some pools. They travel pool after pool, behind a header of a fixed size."""

    pools: list[Pool]
    dtypes: list[str]  # of the pools, by the names that all array libraries share
    indices: Any  # NumPy's, of int64

    @property
    def nbytes(self) -> int:
        return len(self.indices) * sum(pool.row_bytes for pool in self.pools)

    def header(self) -> bytes:
        """What both sides must have alike."""
        sizes = [pool.row_bytes for pool in self.pools]
        checksum = zlib.crc32(repr((sizes, self.dtypes)).encode())
        dtype = self.dtypes[0] if len(set(self.dtypes)) == 1 else "several dtypes"
        return _LAYOUT.pack(_MARK, len(self.indices), len(sizes), checksum, sum(sizes), dtype.encode())


def mismatch(peer: int, received: bytes, expected: bytes) -> MismatchError:
    """For a receiver whose sender's header is not its own."""
    theirs, ours = _describe(received), _describe(expected)
    if theirs == ours:
        theirs = "pools whose rows have other sizes or dtypes, or come in another order"
    return MismatchError(f"recv_blocks: this rank expects {ours}, but rank {peer} sent {theirs}", [peer])


def _describe(header: bytes) -> str:
    mark, count, pools, _, row_bytes, padded = _LAYOUT.unpack(header)
    if mark != _MARK:
        return "something other than blocks"
    dtype = padded.rstrip(b"\0").decode(errors="replace")
    return f"{count} blocks of {row_bytes} bytes in {pools} {'pool' if pools == 1 else 'pools'} of {dtype}"


def overlap(written: Sequence[Blocks], read: Sequence[Blocks]) -> bool:
    """Whether a row that is written shares memory with any other of these rows."""
    if not written or (len(written) == 1 and not read and _are_plainly_apart(written[0])):
        return False
    starts, ends = _sorted_edges(written)
    if (starts[1:] < ends[:-1]).any():
        return True
    # Each read row that ends before a written one has also started before it, and any more that have started meet it.
    read_starts, read_ends = _sorted_edges(read)
    return bool(read and (read_starts.searchsorted(ends) > read_ends.searchsorted(starts, "right")).any())


def _are_plainly_apart(blocks: Blocks) -> bool:
    """The usual case, told without a look at each row: no index repeats, and one pool ends before the next begins."""
    indices = set(blocks.indices.tolist())
    if len(indices) < len(blocks.indices):
        return False
    pools: list[Pool] = []
    for pool in sorted(blocks.pools):
        last = pools[-1] if pools else None
        if last and last.stride == pool.stride and last.row_bytes <= pool.address - last.address < pool.stride:
            # Their rows alternate, as keys and values may, and so count as one wider row.
            pools[-1] = last._replace(row_bytes=pool.address - last.address + pool.row_bytes)
        else:
            pools.append(pool)
    highest = max(indices, default=0)
    return all(pool.row_bytes <= pool.stride for pool in pools) and all(
        pool.address + highest * pool.stride + pool.row_bytes <= following.address
        for pool, following in itertools.pairwise(pools)
    )


def _sorted_edges(calls: Sequence[Blocks]) -> tuple[Any, Any]:
    """The addresses at which the rows start, and those at which they end."""
    import numpy

    starts, ends = [numpy.empty(0, numpy.int64)], [numpy.empty(0, numpy.int64)]
    for blocks in calls:
        if pools := sorted(pool for pool in blocks.pools if pool.row_bytes):
            address, stride, row_bytes = numpy.array(pools, numpy.int64).T[:, :, None]
            own_starts = address + stride * numpy.sort(blocks.indices)
            starts.append(own_starts.ravel())
            ends.append((own_starts + row_bytes).ravel())
    # They are nearly in order, which this kind of sort is quick at.
    return numpy.sort(numpy.concatenate(starts), kind="stable"), numpy.sort(numpy.concatenate(ends), kind="stable")

"""Blocks in host memory: NumPy packs them, some rows of one pool at a time."""

import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base import Work
from ..blocks import HEADER_BYTES, Pool, mismatch
from ..steps import Step

_PIECE_BYTES = 1 << 20  # small enough to stay in the CPU's cache between the copy and the socket


def block_messages(step: Step) -> Iterator[Work]:
    """For `Backend.block_messages`."""
    blocks, receives = step.blocks, step.name == "Recv"
    assert blocks and step.peer is not None

    def message(data: Any) -> Work:
        address = data.ctypes.data
        return Work([Step(step.name, data.nbytes, peer=step.peer)], address, address, 0, is_message=True)

    expected = blocks.header()
    header = np.empty(HEADER_BYTES, np.uint8) if receives else np.frombuffer(expected, np.uint8)
    yield message(header)
    if header.tobytes() != expected:
        raise mismatch(step.peer, header.tobytes(), expected)
    if not step.count:
        return
    for pool in blocks.pools:
        if not pool.row_bytes:
            continue
        rows, rows_a_piece = _as_rows(pool, int(blocks.indices.max()) + 1), _PIECE_BYTES // pool.row_bytes
        if rows_a_piece < 2:  # such rows are large enough to go as they lie
            yield from (message(rows[index]) for index in blocks.indices)
            continue
        for start in range(0, len(blocks.indices), rows_a_piece):
            indices = blocks.indices[start : start + rows_a_piece]
            piece = np.empty((len(indices), pool.row_bytes), np.uint8) if receives else rows[indices]
            yield message(piece)
            if receives:
                rows[indices] = piece


def _as_rows(pool: Pool, count: int) -> Any:
    layout = {"shape": (count, pool.row_bytes), "strides": (pool.stride, 1), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"data": (pool.address, False), "version": 3}))

"""The sweep's buffers, in torch, CuPy or NumPy. They are filled and checked on their own device."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..comm import Communicator
from ..comm.arrays.dtypes import to_numpy
from ..errors import ArgumentError
from ..nccl import DataType

_ALIGNMENT = 256  # bytes
_ROWS_AT_ONCE = 1024  # bounds the temporaries of a check


def slot_bytes(nbytes: int) -> int:
    """Find the room that one operation takes in a buffer.

    Args:
        nbytes: The operation's size, which may be 0.

    Returns:
        That size rounded up, so that the next slot is aligned. It is never 0.
    """
    return (max(nbytes, 1) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


class SweepBuffers:
    """Two arrays of bytes, `send` and `recv`, in which all operations of a sweep run. A "block" is a slice of one.

    Args:
        comm: The communicator on whose device they lie.
        library: "torch", "cupy" or "numpy".
        nbytes: The size of each.
        register: The value of -R: 0 not to register them with NCCL, 1 to do so locally, 2 as symmetric windows.

    Raises:
        ArgumentError: The device is a GPU that this build of torch cannot use.
    """

    def __init__(self, comm: Communicator, library: str, nbytes: int, register: int) -> None:
        device = str(comm.device)
        self.nbytes = nbytes
        self._xp = importlib.import_module(library)
        self._is_torch = library == "torch"
        self._device_keyword = {"device": device} if self._is_torch else {}
        if self._is_torch and device != "cpu" and not self._xp.cuda.is_available():
            raise ArgumentError(f"torch {self._xp.__version__} cannot use this GPU; try --array cupy")
        allocate = comm.empty if register else functools.partial(self._xp.empty, **self._device_keyword)
        self.send = allocate(nbytes, dtype=self._xp.uint8)
        self.recv = allocate(nbytes, dtype=self._xp.uint8)
        for buffer in (self.send, self.recv):
            buffer[...] = 0
            if register:
                comm.register(buffer, symmetric=register == 2)

    def view_as(self, block: Any, dtype: DataType) -> Any:
        """Give a block the type that a collective is to see.

        Args:
            block: A slice of either buffer.
            dtype: The type.

        Returns:
            An array of that type over the same memory.
        """
        if self._is_torch:
            return block.view(getattr(self._xp, dtype.name))
        if self._xp is np:
            return block.view(to_numpy(dtype))
        return self._xp.ndarray(block.size // to_numpy(dtype).itemsize, to_numpy(dtype), block.data)

    def fill(self, block: Any, pattern: Any) -> None:
        """Repeat a pattern over a block.

        Args:
            block: A slice of either buffer.
            pattern: What `patterns.pattern` returned.
        """
        for rows, row in self._tiles(block, pattern):
            rows[...] = row

    def count_wrong(self, block: Any, pattern: Any, tolerance: int) -> int:
        """Compare a block with a repeated pattern.

        Args:
            block: A slice of either buffer.
            pattern: What it should repeat.
            tolerance: How far an element's bits, read as an integer, may be from the pattern's.

        Returns:
            The number of elements that are further off.
        """
        wrong = 0
        for rows, row in self._tiles(block, pattern):
            is_wrong = (rows > row + tolerance) | (rows < row - tolerance)
            wrong += int(is_wrong.sum())
        return wrong

    def _tiles(self, block: Any, pattern: Any) -> Iterator[tuple[Any, Any]]:
        """Cut a block into rows as long as the pattern. Yield some rows at a time, with the pattern on their device."""
        if len(block) == 0:
            return
        row = self._xp.asarray(pattern, **self._device_keyword)
        block = block.view(row.dtype)
        full_rows, rest = divmod(len(block), len(row))
        rows = block[: full_rows * len(row)].reshape(full_rows, len(row))
        for start in range(0, full_rows, _ROWS_AT_ONCE):
            yield rows[start : start + _ROWS_AT_ONCE], row
        if rest:
            yield block[-rest:], row[:rest]

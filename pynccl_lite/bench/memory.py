"""The sweep's buffers, in torch, CuPy or NumPy, and filling and checking them where they are."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..comm import Communicator
from ..comm.arrays.dtypes import DTYPES
from ..errors import ArgumentError
from ..nccl import DataType

_ROWS_AT_ONCE = 1024  # bounds the temporaries of a check


class Memory:
    """Two buffers of bytes. All but `typed` deal in bytes, or in signed integers of an element's width."""

    def __init__(self, comm: Communicator, library: str, nbytes: int, register: int) -> None:
        device = str(comm.device)
        self.nbytes = nbytes
        self._xp = importlib.import_module(library)
        self._is_torch = library == "torch"
        self._where = {"device": device} if self._is_torch else {}
        if self._is_torch and device != "cpu" and not self._xp.cuda.is_available():
            raise ArgumentError(f"torch {self._xp.__version__} cannot use this GPU; try --array cupy")
        allocate = comm.empty if register else functools.partial(self._xp.empty, **self._where)
        self.send, self.recv = (allocate(nbytes, dtype=self._xp.uint8) for _ in range(2))
        for buffer in (self.send, self.recv):
            buffer[...] = 0
            if register:
                comm.register(buffer, symmetric=register == 2)

    def typed(self, block: Any, dtype: DataType) -> Any:
        if self._is_torch:
            return block.view(getattr(self._xp, dtype.name))
        if self._xp is np:
            return block.view(DTYPES[dtype])
        return self._xp.ndarray(block.size // DTYPES[dtype].itemsize, DTYPES[dtype], block.data)

    def fill(self, block: Any, pattern: Any) -> None:
        for rows, row in self._tiles(block, pattern):
            rows[...] = row

    def count_wrong(self, block: Any, pattern: Any, tolerance: int) -> int:
        return sum(
            int(((rows > row + tolerance) | (rows < row - tolerance)).sum())
            for rows, row in self._tiles(block, pattern)
        )

    def _tiles(self, block: Any, pattern: Any) -> Iterator[tuple[Any, Any]]:
        """Parts of the block, each with the row that it repeats."""
        if not len(block):
            return
        row = self._xp.asarray(pattern, **self._where)
        block = block.view(row.dtype)
        whole, rest = divmod(len(block), len(row))
        rows = block[: whole * len(row)].reshape(whole, len(row))
        for start in range(0, whole, _ROWS_AT_ONCE):
            yield rows[start : start + _ROWS_AT_ONCE], row
        if rest:
            yield block[-rest:], row[:rest]

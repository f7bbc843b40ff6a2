"""Inputs whose reduction is the same in any order, so that results can be compared bit for bit."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ..comm.arrays.dtypes import DTYPES
from ..nccl import DataType
from .collectives import REDUCED

# A buffer repeats one pattern. Its length is prime, so that a misplaced block does not fit by chance.
PERIOD = 8191


def is_float(dtype: DataType) -> bool:
    return "float" in dtype.name


def tolerance(dtype: DataType, op: str) -> int:
    """In units of the last place. NCCL multiplies by a rounded 1/n before it adds."""
    return 2 if op == "avg" and is_float(dtype) else 0


@functools.lru_cache(maxsize=64)
def pattern(dtype: DataType, op: str, rank: int, ranks: int, seed: int) -> Any:
    """One period of a rank's input, or of the REDUCED inputs, as signed integers of the same bits."""
    if rank != REDUCED:
        numbers = _input(dtype, op, rank, ranks, seed)
    else:
        inputs = (_input(dtype, op, each, ranks, seed) for each in range(ranks))
        numbers = functools.reduce({"prod": np.multiply, "max": np.maximum, "min": np.minimum}.get(op, np.add), inputs)
        if op == "avg":
            numbers = numbers / ranks if is_float(dtype) else numbers // ranks
    return numbers.astype(np.float64).astype(DTYPES[dtype]).view(f"i{DTYPES[dtype].itemsize}")


def _input(dtype: DataType, op: str, rank: int, ranks: int, seed: int) -> Any:
    # Every whole number up to here is exact in the type, and so is every partial result below.
    exact = min(2 ** (ml_dtypes.finfo(DTYPES[dtype]).nmant + 1), 1 << 20) if is_float(dtype) else 127
    own = np.random.default_rng([seed, 1, rank])
    turn = (rank + np.random.default_rng([seed, 0]).integers(ranks, size=PERIOD)) % ranks
    if op == "prod":
        return np.where(turn == 0, own.integers(2, 5, PERIOD), np.where(turn == 1, 2, 1))
    if op in ("sum", "avg"):
        # As many ranks add to an element as its type has room for. In a float average each adds a rounding.
        adding = min(ranks, 2 if tolerance(dtype, op) else exact // 2)
        return np.where(turn < adding, own.integers(1, exact // adding + 1, PERIOD), 0)
    return own.integers(1, exact + 1, PERIOD)

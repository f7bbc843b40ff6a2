"""Inputs whose reduction is the same in any order, so that results can be compared bit for bit."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from ..comm.arrays.dtypes import to_numpy
from ..nccl import DataType
from .collectives import REDUCED

# A buffer repeats one pattern. Its length is prime, so that a misplaced block does not match by chance.
PERIOD = 8191

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _is_float(dtype: DataType) -> bool:
    return "float" in dtype.name


def tolerance(dtype: DataType, op: str) -> int:
    """Say how far a right result may be off. Only a float average is: NCCL multiplies by a rounded 1/n, then adds.

    Args:
        dtype: The result's type.
        op: The reduction.

    Returns:
        The distance, in units of the last place.
    """
    return 2 if op == "avg" and _is_float(dtype) else 0


@functools.lru_cache(maxsize=64)
def pattern(dtype: DataType, op: str, rank: int, ranks: int, seed: int) -> Any:
    """Make one period of a rank's input, or of the reduction of all ranks' inputs.

    Args:
        dtype: The elements' type.
        op: The reduction that the inputs are for, or "none".
        rank: Whose input to make, or REDUCED.
        ranks: The number of ranks.
        seed: Chooses among patterns. All ranks pass the same.

    Returns:
        A NumPy array of signed integers that have the elements' bits. It is cached, so it must not be changed.
    """
    if rank == REDUCED:
        inputs = (_input(dtype, op, each, ranks, seed) for each in range(ranks))
        numbers = functools.reduce(_UFUNCS[op], inputs)
        if op == "avg":
            numbers = numbers / ranks if _is_float(dtype) else numbers // ranks
    else:
        numbers = _input(dtype, op, rank, ranks, seed)
    elements = numbers.astype(np.float64).astype(to_numpy(dtype))
    return elements.view(f"i{elements.itemsize}")


def _exact_limit(dtype: DataType) -> int:
    """A number up to which the type holds every whole number exactly."""
    if not _is_float(dtype):
        return 127
    significant_bits = int(ml_dtypes.finfo(to_numpy(dtype)).nmant) + 1
    return 1 << min(significant_bits, 20)


def _input(dtype: DataType, op: str, rank: int, ranks: int, seed: int) -> Any:
    """Whole numbers, so small that no partial result of the reduction passes `_exact_limit`."""
    limit = _exact_limit(dtype)
    own_random = np.random.default_rng([seed, 1, rank])
    shared_random = np.random.default_rng([seed, 0])
    # For each element, the ranks stand in a line that starts at a random rank. Only the first few contribute to a sum
    # or a product, and the others give 0 or 1.
    position = (rank + shared_random.integers(ranks, size=PERIOD)) % ranks
    if op == "prod":
        return np.where(position == 0, own_random.integers(2, 5, PERIOD), np.where(position == 1, 2, 1))
    if op in ("sum", "avg"):
        # As many contribute as the type has room for. In a float average each adds a rounding error, so two do.
        contributors = min(ranks, 2 if tolerance(dtype, op) else limit // 2)
        return np.where(position < contributors, own_random.integers(1, limit // contributors + 1, PERIOD), 0)
    return own_random.integers(1, limit + 1, PERIOD)

"""NumPy's dtype for each of NCCL's. It stands apart because NumPy is slow to import."""

import functools
from typing import Any

import numpy as np

from ...nccl import DataType


@functools.cache
def to_numpy(dtype: DataType) -> np.dtype[Any]:
    if hasattr(np, dtype.name):
        return np.dtype(dtype.name)
    import ml_dtypes  # slower still, and only bfloat16 and float8 need it

    scalar_type: type[np.generic] = getattr(ml_dtypes, dtype.name)
    return np.dtype(scalar_type)

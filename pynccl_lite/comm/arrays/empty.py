"""The arguments of `comm.empty`, which every backend reads alike."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...errors import ArgumentError
from ..arguments import integer


def checked_shape(shape: object) -> tuple[int, ...]:
    lengths = tuple(map(integer, shape if isinstance(shape, Sequence) else [shape]))
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"empty: shape is {shape!r}, expected a length or a sequence of them, none negative")
    return lengths


def is_torch_dtype(dtype: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(dtype, torch.dtype)


def numpy_dtype(dtype: Any) -> Any:
    import ml_dtypes  # noqa: F401  # it teaches NumPy "bfloat16"
    import numpy

    if dtype is not None:  # which NumPy would take for float64
        with suppress(TypeError, ValueError):
            if not (own := numpy.dtype(dtype)).hasobject:
                return own
    raise ArgumentError(f"empty: dtype is {dtype!r}, expected torch's or NumPy's for numbers")

"""The host backend's reductions, with NCCL's rules for overflow and averages."""

from typing import Any

import numpy as np

from ....nccl import DataType, RedOp, abi
from ...arrays.dtypes import to_numpy

_NARROW = (DataType.float16, DataType.bfloat16, *abi.FLOAT8)
_UFUNCS: dict[RedOp, np.ufunc] = {
    RedOp.sum: np.add,
    RedOp.prod: np.multiply,
    RedOp.max: np.maximum,
    RedOp.min: np.minimum,
    RedOp.avg: np.add,
}


def reduce_parts(parts: list[memoryview], own: int, out: memoryview, dtype: DataType, op: RedOp) -> None:
    """Reduce one part a rank, in rank order, so that all ranks get the same bits. All but part `own` are scratch."""
    arrays: list[Any] = [np.frombuffer(part, to_numpy(dtype)) for part in parts]
    result = np.frombuffer(out, to_numpy(dtype))
    if len(arrays) == 1:
        result[:] = arrays[0]
        return
    with np.errstate(all="ignore"):
        if dtype in _NARROW:
            total = _fold([array.astype(np.float32) for array in arrays], own, None, op)
            if dtype in abi.FLOAT8:  # these saturate
                import ml_dtypes

                largest = float(ml_dtypes.finfo(result.dtype).max)
                total.clip(-largest, largest, out=total)
            result[:] = total
        else:
            _fold(arrays, own, result, op)


def _fold(arrays: list[Any], own: int, out: Any, op: RedOp) -> Any:
    # `out` may be this rank's own part, so it is written only by the last operation.
    total = arrays[0]
    scratch = arrays[1 if own == 0 else 0]
    for array in arrays[1:-1]:
        total = _UFUNCS[op](total, array, out=scratch)
    total = _UFUNCS[op](total, arrays[-1], out=out)
    if op is RedOp.avg and total.dtype.kind == "f":
        total /= len(arrays)
    elif op is RedOp.avg:  # integers round toward zero
        wide = total.astype(f"{total.dtype.kind}8")
        total[:] = (wide - np.fmod(wide, len(arrays))) // len(arrays)
    return total

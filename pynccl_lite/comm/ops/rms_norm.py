"""The planner of `all_reduce_rms_norm`. It has a third array, whose address and layout are among its options."""

import math
from typing import NamedTuple

from ...errors import ArgumentError
from ...nccl import DataType, RedOp
from ..arrays.layout import Buffer, Layout, checked_buffer
from ..backends.low_latency import abi
from ..backends.steps import RmsNorm, Step
from ..fault.flight_recorder import OpInfo
from .plans import OpPlan, World
from .reductions import choose_algorithm


class Options(NamedTuple):
    """All that the call has beside x and the residual."""

    weight_address: int
    weight_layout: Layout | None
    eps: float
    weight_offset: float


def all_reduce_rms_norm(world: World, x: Buffer, residual: Buffer | None, options: Options) -> OpPlan:
    weight = checked_buffer("weight", options.weight_layout, world.device)
    if residual is None or weight is None:
        raise ArgumentError(f"{'residual' if residual is None else 'weight'} is None, expected an array")
    _check_arrays(x, residual, weight)
    if not (0 <= options.eps < math.inf and math.isfinite(options.weight_offset)):
        raise ArgumentError(
            f"eps is {options.eps} and weight_offset {options.weight_offset}, expected finite numbers, and eps from 0"
        )
    hidden = x.shape[-1]
    asked = "auto" if hidden <= abi.MAX_FUSED_HIDDEN else "nccl"
    chosen = choose_algorithm(asked, x, "sum", world.low_latency_bytes)
    norm = RmsNorm(options.weight_address, hidden, options.eps, options.weight_offset)
    step = Step("AllReduce", x.size, DataType[x.dtype], RedOp.sum, low_latency=chosen == "low_latency", norm=norm)
    info = OpInfo("all_reduce_rms_norm", x.size, x.dtype, x.nbytes, op="sum", algorithm=chosen, row_length=hidden)
    return OpPlan(info, [step], x.nbytes, x.nbytes, weight=range(norm.weight, norm.weight + weight.nbytes))


def _check_arrays(x: Buffer, residual: Buffer, weight: Buffer) -> None:
    if x.dtype not in (dtype.name for dtype in abi.NORM_DTYPES):
        raise ArgumentError(f"x has dtype {x.dtype}, expected float16, bfloat16, float32 or float64")
    if not (x.shape and 0 < x.shape[-1] * x.itemsize <= abi.MAX_BYTES):
        raise ArgumentError(f"x has shape {x.shape}, expected a last dimension to normalize, of 1 element to 1 GiB")
    if not x.writable:
        raise ArgumentError("x is read-only, expected an array that the result can be written to")
    for other, shape, reason in ((residual, x.shape, "like x"), (weight, x.shape[-1:], "one row of x")):
        if other.dtype != x.dtype:
            raise ArgumentError(f"{other.name} has dtype {other.dtype}, expected {x.dtype} (like x)")
        if other.shape != shape:
            raise ArgumentError(f"{other.name} has shape {other.shape}, expected {shape} ({reason})")
    if weight.library not in (x.library, residual.library) and x.device >= 0:
        raise ArgumentError("weight is of another library or stream than x and the residual, expected one of theirs")

"""What an engine runs: NCCL's operations, on offsets into a source and a destination buffer."""

import functools
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..nccl import DataType, RedOp
from .arrays import Buffer


class Step(NamedTuple):
    name: str  # the NCCL function, less its prefix
    count: int  # type: ignore[assignment]  # as NCCL counts: a rank's part, where there are parts
    dtype: DataType = DataType.uint8  # whatever is only moved goes as bytes
    op: RedOp | None = None
    peer: int | None = None  # or root
    src: int = 0  # in bytes
    dst: int = 0


BARRIER = Step("AllReduce", 1, DataType.float32, RedOp.sum)


def as_sends_and_receives(step: Step, rank: int, world_size: int) -> list[Step]:
    """AlltoAll, Gather or Scatter as NCCL itself runs them, for versions that lack the functions."""
    parts = [(peer, peer * step.count) for peer in range(world_size)]
    sends = [Step("Send", step.count, peer=peer, src=offset) for peer, offset in parts]
    receives = [Step("Recv", step.count, peer=peer, dst=offset) for peer, offset in parts]
    if step.name == "Gather":
        return [Step("Send", step.count, peer=step.peer), *(receives if rank == step.peer else ())]
    if step.name == "Scatter":
        return [*(sends if rank == step.peer else ()), Step("Recv", step.count, peer=step.peer)]
    return sends + receives


_PARTS = {"complex32": DataType.float16, "complex64": DataType.float32, "complex128": DataType.float64}
# Bytes of 0 and 1 stay 0 and 1 under max and min, which a sum would not ensure.
_LOGICAL = {RedOp.sum: RedOp.max, RedOp.max: RedOp.max, RedOp.prod: RedOp.min, RedOp.min: RedOp.min}


def reduction(name: str, x: Buffer, size: int, op: object, root: int | None = None, src: int = 0) -> Step:
    """The step that reduces `size` elements of x, in a type and with an op that NCCL has."""
    if not isinstance(op, str) or op not in RedOp.__members__:
        raise ArgumentError(f"op is {op!r}, expected 'sum', 'prod', 'max', 'min', 'avg' or torch's ReduceOp for one")
    redop = RedOp[op]
    if x.dtype in DataType.__members__:
        return Step(name, size, DataType[x.dtype], redop, root, src)
    if x.dtype == "bool":
        if redop not in _LOGICAL:
            raise ArgumentError(f"op is {redop.name!r}, expected 'sum', 'prod', 'max' or 'min' for bool")
        return Step(name, size, DataType.uint8, _LOGICAL[redop], root, src)
    if x.dtype in _PARTS:
        if redop not in (RedOp.sum, RedOp.avg):
            raise ArgumentError(f"op is {redop.name!r}, expected 'sum' or 'avg' for {x.dtype}")
        return Step(name, 2 * size, _PARTS[x.dtype], redop, root, src)
    reducible = ", ".join((*DataType.__members__, "bool", *_PARTS))
    raise ArgumentError(f"{x.name} has dtype {x.dtype}, expected one that can be reduced: {reducible}")


def op_name(op: Any) -> object:
    """Our name for torch's ReduceOp, which is an enum member or holds one. Anything else comes back as it is."""
    member = getattr(op, "op", op)
    return _torch_ops(member.__class__).get(member, op) if type(member).__name__ == "RedOpType" else op


@functools.cache
def _torch_ops(enum: Any) -> dict[Any, str]:
    return {enum.SUM: "sum", enum.PRODUCT: "prod", enum.MAX: "max", enum.MIN: "min", enum.AVG: "avg"}

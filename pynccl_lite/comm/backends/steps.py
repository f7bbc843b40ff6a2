"""What a backend runs: NCCL's operations, on offsets into a source and a destination buffer."""

from typing import NamedTuple

from ...nccl import DataType, RedOp
from .blocks import Blocks


class RmsNorm(NamedTuple):
    """What follows an all-reduce of the source in place: destination += source; source = its norm, weighted."""

    weight: int  # its address
    hidden: int  # the elements of a row
    eps: float
    weight_offset: float


class Step(NamedTuple):
    """One call of an NCCL function, without its pointers and stream."""

    name: str  # the function, less its prefix: "AllReduce"
    count: int  # type: ignore[assignment]  # as NCCL counts: one rank's part, where there are parts
    dtype: DataType = DataType.uint8  # whatever is only moved goes as bytes
    op: RedOp | None = None
    peer: int | None = None  # or the root
    src: int = 0  # bytes into the source
    dst: int = 0  # bytes into the destination
    low_latency: bool = False  # whether our own kernel runs this all-reduce, and not NCCL
    norm: RmsNorm | None = None
    blocks: Blocks | None = None  # for a send or a receive of these in place of a buffer, which takes several calls


BARRIER = Step("AllReduce", 1, DataType.float32, RedOp.sum)


def has_own_kernel(steps: list[Step]) -> bool:
    return any(step.low_latency or step.norm for step in steps)


def has_blocks(steps: list[Step]) -> bool:
    return any(step.blocks for step in steps)


def runs_as_sends(steps: list[Step]) -> bool:
    """NCCL pairs these with the peers' by their order among all sends and receives."""
    return any(step.name in ("Send", "Recv", "AlltoAll", "Gather", "Scatter") for step in steps)


def as_sends_and_receives(step: Step, rank: int, world_size: int) -> list[Step]:
    """AlltoAll, Gather or Scatter as NCCL itself runs them, for versions that lack the functions."""
    sends = [Step("Send", step.count, peer=peer, src=peer * step.count) for peer in range(world_size)]
    receives = [Step("Recv", step.count, peer=peer, dst=peer * step.count) for peer in range(world_size)]
    is_root = rank == step.peer
    if step.name == "Gather":
        to_root = Step("Send", step.count, peer=step.peer)
        return [to_root, *receives] if is_root else [to_root]
    if step.name == "Scatter":
        from_root = Step("Recv", step.count, peer=step.peer)
        return [*sends, from_root] if is_root else [from_root]
    return sends + receives

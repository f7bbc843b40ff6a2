"""Which kernel runs a step, and with how many threads. That depends only on what all ranks have alike."""

from collections.abc import Callable
from typing import NamedTuple

from ....cuda.module import Module
from ..steps import Step
from . import abi

_MIN_THREADS = 128  # in a block. Few, so that a small message still spreads over several multiprocessors.
_WARP_BYTES = abi.WARP * abi.PACKET_BYTES  # what a warp moves in one turn
_MAX_ROW_BLOCKS = 1 << 16  # enough to fill any GPU. Past it, a block takes several rows.
# One shot sends world_size - 1 times the message, and two shots about twice. Past this difference, two are quicker.
_MAX_EXTRA_BYTES = 384 << 10


class Grid(NamedTuple):
    """A kernel's launch, but for its addresses and its stream."""

    kernel: str
    blocks: int
    threads: int
    call: abi.Call

    def launcher(self, module: Module, src: int, dst: int, stream: int) -> Callable[[], None]:
        call = abi.Call.from_buffer_copy(self.call)
        call.x, call.out = src, dst
        return module.launcher(self.kernel, self.blocks, self.threads, call, stream)


def block_limit(multiprocessors: int, ranks_on_the_gpu: int) -> int:
    """How many blocks a launch may have.

    Blocks spin on their peers, so the kernels of two communicators, or of all ranks on this GPU, must be co-resident.
    Each block gets a whole multiprocessor, since CUDA does not promise to put another kernel's block beside it.
    """
    return max(1, multiprocessors // max(2, ranks_on_the_gpu))


def channel_count(max_blocks: int) -> int:
    return min(max_blocks * abi.MAX_THREADS // abi.WARP, abi.MAX_CHANNELS)


def is_two_shot(nbytes: int, world_size: int) -> bool:
    return (world_size - 2) * nbytes > _MAX_EXTRA_BYTES


def for_all_reduce(step: Step, team: abi.TeamPointers, two_shot: bool, max_blocks: int) -> Grid:
    shots, max_threads = "two_shot" if two_shot else "one_shot", channel_count(max_blocks) * abi.WARP
    if step.norm and step.count:
        grid = _for_rows(f"{shots}_all_reduce_rms_norm", step)
        grid = grid._replace(blocks=min(grid.blocks, max_blocks, max_threads // grid.threads))
    else:
        nbytes = step.count * abi.ITEMSIZES[step.dtype]
        packets, threads = min(max(1, -(-nbytes // abi.PACKET_BYTES)), max_threads), _MIN_THREADS
        while threads * max_blocks < packets:
            threads *= 2
        call = abi.Call(rows=1, row_bytes=nbytes)
        grid = Grid(f"{shots}_all_reduce_{step.dtype.name}", -(-packets // threads), threads, call)
    grid.call.team = team
    grid.call.shape = abi.Shape(step.count, step.dtype, step.norm.hidden if step.norm else 0).packed()
    return grid


def for_rms_norm(step: Step) -> Grid:
    return _for_rows("rms_norm", step)


def _for_rows(kernel: str, step: Step) -> Grid:
    """A block's shape depends on the row's length alone, so a row has the same bits at every batch size."""
    assert step.norm
    weight, hidden, eps, weight_offset = step.norm
    rows, row_bytes = step.count // hidden, hidden * abi.ITEMSIZES[step.dtype]
    threads = min(-(-row_bytes // _WARP_BYTES) * abi.WARP, abi.MAX_THREADS)
    call = abi.Call(
        weight=weight, rows=rows, row_bytes=row_bytes, per_element=1 / hidden, eps=eps, weight_offset=weight_offset
    )
    return Grid(f"{kernel}_{step.dtype.name}", min(rows, _MAX_ROW_BLOCKS), threads, call)

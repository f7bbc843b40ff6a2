"""The shapes of launches, on GPUs that the other tests never see."""

import itertools

import pytest

from pynccl_lite.comm.backends.low_latency import abi, grid
from pynccl_lite.comm.backends.steps import RmsNorm, Step
from pynccl_lite.nccl import DataType


@pytest.mark.parametrize("multiprocessors", [14, 58, 108, 132, 148])
@pytest.mark.parametrize("ranks_on_the_gpu", [1, 3, 8])
def test_launches_that_wait_together_fit_on_the_gpu_and_in_the_inboxes(multiprocessors, ranks_on_the_gpu):
    max_blocks = grid.block_limit(multiprocessors, ranks_on_the_gpu)
    for rows, hidden, fused in itertools.product((0, 1, 33, 64, 5000), (1, 1000, 4096, 4352, 16384), (False, True)):
        step = Step("AllReduce", rows * hidden, DataType.float16, norm=RmsNorm(0, hidden, 1, 0) if fused else None)
        _, blocks, threads, _ = grid.for_all_reduce(step, abi.TeamPointers(), False, max_blocks)
        assert 0 < blocks * max(2, ranks_on_the_gpu) <= multiprocessors, step
        assert threads in range(32, 1025, 32), step
        assert blocks * threads // 32 <= grid.channel_count(max_blocks) <= abi.MAX_CHANNELS, step

"""One graph, replayed as often as a server would."""

import gc
import resource
import tracemalloc
from pathlib import Path

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.comm.fault import flight_recorder

REPLAYS, BATCH = 10_000, 500
SETTLED = flight_recorder.CAPACITY + BATCH  # the call record grows until it is full
# In bytes. The driver hands out GPU memory 2 MiB at a time; in Python, 8 bytes a replay would be too much.
ALLOWED = {"torch": 0, "GPU": 2 << 20, "Python": 48 << 10, "process": 8 << 20}


def memory_in_use(comm):
    gc.collect()
    comm.barrier()  # the ranks may share the GPU
    free, whole = torch.cuda.mem_get_info()
    used = {"torch": torch.cuda.memory_allocated(), "GPU": whole - free, "Python": tracemalloc.get_traced_memory()[0]}
    comm.barrier()
    return used | {"process": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()}


def replay(comm):
    steps, sums, wrong = torch.zeros(3, 256, dtype=torch.int64, device=comm.device)

    def step():
        steps.add_(1)
        summed = comm.all_reduce(steps * (comm.rank + 1))
        sums.add_(summed)
        wrong.add_(summed != 3 * steps)

    step()  # loads the kernels, and is the first of the steps
    with pl.capture(comm) as graph:
        step()
    memory_in_use(comm)  # its own first calls allocate
    tracemalloc.start()
    for done in range(0, REPLAYS, BATCH):
        if done == SETTLED:
            before = memory_in_use(comm)
        for _ in range(BATCH):
            graph.replay()
        comm.synchronize()
    growth = {name: used - before[name] for name, used in memory_in_use(comm).items()}
    return [set(x.tolist()) for x in (steps, sums, wrong)], growth


@pytest.mark.gpu
def test_10_000_replays_are_right_and_memory_does_not_grow():
    for values, growth in pl.spawn(replay, 2, device="cuda", share_gpu=cuda.device_count() < 2, timeout=60):
        assert values == [{REPLAYS + 1}, {3 * sum(range(REPLAYS + 2))}, {0}]
        assert all(growth[name] <= most for name, most in ALLOWED.items()), growth

"""A plain graph that is never idle, for far longer than its communicator's timeout."""

import time

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite import cuda

from ..comm.graphs.test_deadlines import torch_graph
from ..jobs import free_port, fresh, patient

TIMEOUT, SECONDS, BATCH = 5, 180, 50


def replay_back_to_back(world):
    address = world.broadcast_json(f"127.0.0.1:{free_port()}")
    on_the_host = pl.connect(address, world.rank, world.world_size, device="cpu", timeout=60)
    with on_the_host, fresh(world, timeout=TIMEOUT) as comm:
        x, total = torch.zeros(2, 4, dtype=torch.int64, device=comm.device)

        def step():
            total.add_(comm.all_reduce(x.fill_(comm.rank + 1)))

        with patient(comm):
            step()
            comm.synchronize()
            graph = torch_graph(step)
        steps, ends, stop = 1, [], time.monotonic() + SECONDS
        while on_the_host.broadcast_json(time.monotonic() < stop):
            for _ in range(BATCH):
                graph.replay()
            steps += BATCH
            ends.append(torch.cuda.current_stream().record_event())
            if len(ends) > 1:
                ends.pop(0).synchronize()  # not for the last batch, so that the GPU always has work
        comm.synchronize()
        del graph
        return steps, total.tolist(), comm.failure


@pytest.mark.gpu
def test_no_false_alarm_in_minutes_of_replays():
    results = pl.spawn(replay_back_to_back, 2, device="cuda", share_gpu=cuda.device_count() < 2, timeout=60)
    for steps, total, failure in results:
        assert total == [3 * steps] * 4 and failure is None
    print(f"{steps} replays")

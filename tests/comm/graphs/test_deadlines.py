"""Deadlines inside plain torch and CuPy graphs. tests/comm/fault/test_replays.py has the host's side."""

import gc
import time

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.cluster.sharing import MULTI_RANK_SINCE

from ...jobs import ends_with, fresh, needs_nccl, patient, until
from .test_graphs import capturing, floats

pytestmark = [pytest.mark.gpu, pytest.mark.sizes(2)]

TIMEOUT = 3


def torch_graph(function, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would take long over hundreds
        graph.capture_begin(capture_error_mode="thread_local")
        function(*args)
        graph.capture_end()
    return graph


def leave_out_a_replay(comm, own, xp, call):
    x, y = xp.put(floats(1, 2)), xp.put(floats(1))
    with patient(own):
        x += 0
        comm.barrier()
        own.all_reduce(x)
        own.all_reduce(y)
        own.synchronize()
        with capturing(own, xp, "plain") as replay:
            own.all_reduce(x)
            x += 1
            own.all_reduce(y)
            x += 1
        comm.barrier()
        for _ in range(2):
            replay[0]()
        xp.expect(x, floats(14, 22))
    comm.barrier()
    began = time.monotonic()
    if own.rank == 0:
        replay[0]()
    until(lambda: own.failure)  # no rank makes a call of ours meanwhile
    assert TIMEOUT - 0.5 < time.monotonic() - began < TIMEOUT + 2
    text = str(own.failure)
    assert isinstance(own.failure, pl.CollectiveTimeoutError) and own.failure.ranks == [1], text
    assert f"rank 1 never arrived at replayed collective 4, {call} in graph " in text, text
    if own.rank == 0:
        torch.cuda.synchronize()  # the GPU is free again
    own.abort()
    comm.barrier()


def test_rank_that_leaves_out_a_replay_is_named(comm, xp):
    leave_out_a_replay(comm, fresh(comm, timeout=TIMEOUT), xp, "all_reduce of 2 float32 (sum)")


@needs_nccl(MULTI_RANK_SINCE)
def test_it_is_named_with_our_kernels_too(comm, xp):
    own = fresh(comm, timeout=60)
    own.enable_low_latency()
    own._core.backend.set_timeout(TIMEOUT)
    leave_out_a_replay(comm, own, xp, "all_reduce of 2 float32 (sum) by low_latency")


def test_rank_whose_gpu_is_stuck_between_two_calls_is_named(comm):
    own, x = fresh(comm, timeout=TIMEOUT), torch.ones(4, device=comm.device)

    def step():
        own.all_reduce(x)
        torch.cuda._sleep(10**10 if own.rank == 1 else 1)  # cycles: 5 s or more
        own.all_reduce(x)

    with patient(own):
        own.all_reduce(x)
        own.synchronize()
        graph = torch_graph(step)
    comm.barrier()
    with ends_with(pl.CollectiveTimeoutError, TIMEOUT + 3, [1], "collective 1, .* its GPU is still at all_reduce"):
        graph.replay()
        own.synchronize()
    torch.cuda.synchronize()
    del graph
    own.abort()
    comm.barrier()


def test_replay_does_not_wait_for_a_rank_that_has_closed(comm):
    own, x = fresh(comm, timeout=60), torch.ones(4, device=comm.device)
    own.all_reduce(x)
    own.synchronize()
    graph = torch_graph(own.all_reduce, x)
    if own.rank == 1:
        del graph
        own.close()
    comm.barrier()
    if own.rank == 0:
        with ends_with(pl.PeerLostError, 6, [1]):
            graph.replay()
            own.synchronize()
        del graph
        own.abort()
    comm.barrier()


def test_no_false_alarm_from_graphs_that_are_many_busy_idle_or_destroyed(comm):
    own, x, y = fresh(comm, timeout=TIMEOUT), *torch.ones(2, 4, device=comm.device)
    side, peer = torch.cuda.Stream(), 1 - own.rank
    replays = own._core.faults.activity.replays

    def on_two_streams_and_communicators():
        side.wait_stream(torch.cuda.current_stream())
        own.all_reduce(y, op="max", stream=side)
        torch.cuda.current_stream().wait_stream(side)
        comm.all_reduce(x, op="max")
        with own.group():
            own.send(x, peer)
            own.recv(y, peer)

    with patient(own):
        on_two_streams_and_communicators()
        own.synchronize()
        graphs = [torch_graph(lambda: own.all_reduce(x, op="max")) for _ in range(300)]
        graphs.append(torch_graph(on_two_streams_and_communicators))
        for graph in graphs[::20]:
            graph.replay()
        own.synchronize()
    busy, end = 0, time.monotonic() + TIMEOUT + 1
    while comm.broadcast_json(time.monotonic() < end):
        for _ in range(50):
            graphs[0].replay()
        busy += 50
    own.synchronize()
    del graph, graphs[1:]
    gc.collect()
    time.sleep(TIMEOUT + 1)
    assert own.failure is None and x.tolist() == y.tolist() == [1] * 4
    assert replays.turns() == {"replayed all": 16 + busy, f"replayed send {peer}": 1, f"replayed recv {peer}": 1}
    assert len(replays._chains) == 1  # CUDA has told us of the others' end
    del graphs
    own.close()

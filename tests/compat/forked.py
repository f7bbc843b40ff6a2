"""A program that uses the Aphrodite API as its callers do: forked workers, and no synchronisation of their own.

python -m tests.compat.forked DEVICE RANKS
"""

import multiprocessing
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from pynccl_lite import CollectiveTimeoutError, PyNcclCommunicator
from pynccl_lite.compat import aphrodite

from ..programs import free_port

ON_A_GPU, RANKS = sys.argv[1] == "cuda", int(sys.argv[2])


def filled(value):
    """On a GPU it is filled late, so a call on a stream that does not wait for that would show."""
    x = torch.zeros(16, 1024, 1024 if ON_A_GPU else 8, dtype=torch.float32, device=aphrodite.get_world_group().device)
    if ON_A_GPU:
        torch.cuda._sleep(50_000_000)
    return x.fill_(value)


def holds(x, value):
    return (x.min().item(), x.max().item()) == (value, value)


def communicator_among(*groups):
    """Make all the groups, and return a communicator of the one that this rank is in."""
    made = [dist.new_group(ranks=ranks, backend="gloo") for ranks in groups]
    (group,) = (group for group, ranks in zip(made, groups, strict=True) if dist.get_rank() in ranks)
    return PyNcclCommunicator(group=group, device=aphrodite.get_world_group().device)


def send_and_receive(comm, value):
    x = filled(-1 if comm.rank else value)
    with comm.change_state(enable=True):
        if comm.rank == 0:
            comm.send(x, dst=1)
        else:
            comm.recv(x, src=0)
    assert holds(x, value)


def two_ranks(world):
    comm = PyNcclCommunicator(world.cpu_group, device=world.device)
    x = filled(1)
    with comm.change_state(enable=True):
        assert comm.all_reduce(x) is None
    assert holds(x, 2)
    send_and_receive(comm, 5)
    group = dist.new_group(backend="gloo")
    if comm.rank == 1:
        pytest.raises(CollectiveTimeoutError, PyNcclCommunicator, group, world.device, timeout=0.2)
    world.barrier()
    if comm.rank == 0:  # or Gloo would wait for it at exit
        dist.broadcast(torch.zeros(128, dtype=torch.uint8), 0, group)
    if ON_A_GPU:
        a, graph = torch.ones(4, 4, device=world.device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=comm.stream), comm.change_state(enable=True):
            comm.all_reduce(a)
        assert holds(a, 1)
        graph.replay()
        assert holds(a, 2)


def four_ranks(world):
    rank = dist.get_rank()
    times = 2 if rank < 2 else 1
    comm = communicator_among([0, 1], [2, 3])
    x = filled(1)
    with comm.change_state(enable=True):
        for _ in range(times):
            comm.all_reduce(x)
    assert holds(x, 2**times)
    send_and_receive(communicator_among([0, 2], [1, 3]), 1 + rank % 2)

    for _ in range(2):
        aphrodite.ensure_model_parallel_initialized(2, 2)
    tp, pp = aphrodite.get_tp_group(), aphrodite.get_pp_group()
    assert (tp.ranks, pp.ranks) == ([[0, 1], [2, 3]][rank // 2], [[0, 2], [1, 3]][rank % 2])
    assert (tp.rank, tp.rank_in_group, pp.rank_in_group, tp.local_rank) == (rank, rank % 2, rank // 2, rank)
    x = filled(1)
    with aphrodite.graph_capture() as context:
        assert not tp.pynccl_comm.disabled and not pp.pynccl_comm.disabled
        assert not ON_A_GPU or context.stream == torch.cuda.current_stream() == tp.pynccl_comm.stream
        for _ in range(times):
            x = aphrodite.tensor_model_parallel_all_reduce(x)
    assert holds(x, 2**times) and tp.pynccl_comm.disabled
    assert holds(aphrodite.tensor_model_parallel_all_reduce(filled(3)), 6)
    assert [call["operation"] for call in tp.pynccl_comm.communicator.history()] == ["all_reduce"] * (times + 1)


def worker(rank, port):
    warnings.filterwarnings("error", ".* did nothing")
    env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": 1} if ON_A_GPU else {"CUDA_VISIBLE_DEVICES": ""}
    aphrodite.update_environment_variables({name: str(value) for name, value in env.items()})
    aphrodite.init_distributed_environment()
    world = aphrodite.get_world_group()
    assert (dist.get_backend(), dist.get_rank(), world.device.type) == ("gloo", rank, sys.argv[1])
    if ON_A_GPU:
        torch.cuda.set_device(world.device)
    if RANKS == 2:
        two_ranks(world)
    else:
        four_ranks(world)
    world.barrier()
    aphrodite.destroy_distributed_environment()
    os.write(1, b"passed\n")


if __name__ == "__main__":
    port = free_port()
    workers = [multiprocessing.get_context("fork").Process(target=worker, args=(rank, port)) for rank in range(RANKS)]
    for each in workers:
        each.start()
    for each in workers:
        each.join(120 / RANKS)
    for each in workers:
        each.kill()
    sys.exit(any(each.exitcode != 0 for each in workers))

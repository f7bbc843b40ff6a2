"""A tensor-parallel layer with its all-reduce, captured once and replayed on new inputs. Needs a GPU."""

import torch

import pynccl_lite as pl


def work(comm):
    torch.manual_seed(0)  # every rank draws the same weights and inputs
    weight = torch.randn(64, 64, device=comm.device)
    x = torch.zeros(8, 64, device=comm.device)

    def layer():
        shard = slice(comm.rank, None, comm.world_size)
        return comm.all_reduce(x[:, shard] @ weight[shard])

    layer()  # torch and NCCL set themselves up on first use
    with pl.capture(comm) as graph:
        y = layer()
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, x @ weight, atol=1e-4, rtol=1e-4)
    return f"rank {comm.rank}: 3 replays match the whole layer"


if __name__ == "__main__":
    print(*pl.spawn(work, 2, device="cuda", share_gpu=torch.cuda.device_count() == 1), sep="\n")

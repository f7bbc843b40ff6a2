"""Two ranks add up their tensors: on GPUs if there are any, else on the CPU."""

import torch

import pynccl_lite as pl


def work(comm):
    x = torch.full((4,), comm.rank + 1.0, device=comm.device)
    comm.all_reduce(x)
    return x.tolist()


if __name__ == "__main__":
    print(pl.spawn(work, 2, share_gpu=torch.cuda.device_count() == 1))

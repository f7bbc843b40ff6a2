"""Train a small model with ZeRO-3 on two ranks, save it, and go on from there with plain replicas on one."""

import tempfile

import torch
from torch import nn

import pynccl_lite as pl


def train(comm, stage, folder, resume):
    torch.manual_seed(0)
    with torch.device("meta"):  # no rank ever holds the whole model
        model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    pl.shard(model, comm, stage=stage, param_dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    first = pl.load_checkpoint(folder, model, optimizer)["steps"] if resume else 0

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x).float(), y)
        loss.backward()
        pl.clip_grad_norm_(model, 1.0)
        optimizer.step()
        return loss

    step = pl.capture_step(step, model, optimizer)  # one CUDA graph, or on the CPU the function itself
    for number in range(first, first + 30):
        batch = torch.randn(64, 8, generator=torch.Generator().manual_seed(number))
        x = batch.chunk(comm.world_size)[comm.rank].to(comm.device)
        loss = step(x, x.sum(1, keepdim=True))
        if number % 15 == 0:
            mean = pl.reduce_metrics(loss.item(), comm)
            if comm.rank == 0:
                print(f"step {number} on {comm.world_size}: loss {mean:.3f}", flush=True)
    pl.save_checkpoint(folder, model, optimizer, extra={"steps": first + 30})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pl.spawn(train, 2, (3, folder, False), share_gpu=torch.cuda.device_count() == 1)
        pl.spawn(train, 1, (0, folder, True))

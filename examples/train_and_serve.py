"""A sharded trainer keeps a tensor-parallel server's weights current, as in RL. Run these in two terminals:

PYNCCL_LITE_TOKEN=SECRET python examples/train_and_serve.py trainer [HOST:PORT]
PYNCCL_LITE_TOKEN=SECRET python examples/train_and_serve.py server [HOST:PORT]

Each starts two ranks, and the shared secret lets them meet. With four GPUs, give each program two of its own through
CUDA_VISIBLE_DEVICES; with fewer, give both the same one.
"""

import os
import sys

import torch
from torch import nn

import pynccl_lite as pl

TRAINERS, SERVERS = [0, 1], [2, 3]  # their ranks in the communicator that joins the two programs
STEPS = 4
VOCABULARY, WIDTH = 100, 64
PLAN = {
    "embed": "embedding",
    "blocks.*.qkv": "packed_qkv",
    "blocks.*.out": "rowwise",
    "head": "colwise_gather_output",
}


class Attention(nn.Module):
    head_dim = 16

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = [
            each.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1)
        ]
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(attended.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Attention(), Attention())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def prompt_for(step, device):
    return torch.arange(step, step + 12, device=device)[None]


def train(comm, address):
    model = pl.shard(Model().to(comm.device), comm, stage=3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with pl.connect(address, TRAINERS[comm.rank], len(TRAINERS + SERVERS), device=comm.device) as both:
        for step in range(STEPS):
            tokens = torch.randint(VOCABULARY - 1, (32, 12), device=comm.device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(tokens).flatten(0, 1), tokens.flatten() + 1
            ).backward()  # it learns to count
            optimizer.step()

            pl.sync_weights(model, both, senders=TRAINERS)

            with torch.no_grad():  # only so that the server can compare
                both.broadcast(model(prompt_for(step, comm.device)), root=TRAINERS[0])


@torch.no_grad()
def serve(comm, address):
    model = pl.tensor_parallel(Model().to(comm.device), comm, PLAN)
    prompt = prompt_for(0, comm.device)
    logits = model(prompt)
    graph = None
    if comm.device.type == "cuda":
        with pl.capture(comm) as graph:  # once: it sees later weights, since they are written in place
            logits = model(prompt)
    with pl.connect(address, SERVERS[comm.rank], len(TRAINERS + SERVERS), device=comm.device) as both:
        for step in range(STEPS):
            pl.sync_weights(model, both, senders=TRAINERS)

            prompt.copy_(prompt_for(step, comm.device))
            if graph:
                graph.replay()
            else:
                logits = model(prompt)
            trainers_logits = both.broadcast(torch.empty_like(logits), root=TRAINERS[0])
            both.synchronize()
            torch.testing.assert_close(logits, trainers_logits, rtol=1e-4, atol=1e-4)  # the sums are in another order
            if comm.rank == 0:
                loss = nn.functional.cross_entropy(logits[0], prompt[0] + 1)
                print(f"step {step}: the logits are the trainer's, and their loss is {loss:.3f}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in ("trainer", "server") or not os.getenv("PYNCCL_LITE_TOKEN"):
        sys.exit(__doc__)
    address = sys.argv[2] if len(sys.argv) == 3 else "127.0.0.1:29600"
    pl.spawn(train if sys.argv[1] == "trainer" else serve, 2, (address,), share_gpu=torch.cuda.device_count() == 1)

"""A trainer sends its weights to a server that was started apart from it. Run these in two terminals:

python examples/weight_sync.py trainer [HOST:PORT]
python examples/weight_sync.py server [HOST:PORT]
"""

import os
import sys

import torch

import pynccl_lite as pl

TRAINER, SERVER = 0, 1  # their ranks
ROUNDS = 3


def train(comm, model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(ROUNDS):
        for _ in range(20):
            optimizer.zero_grad()
            (model(x) - x.sin()).square().mean().backward()
            optimizer.step()
        pl.broadcast_weights(model, comm, root=TRAINER)
        report(model(x), x)


@torch.no_grad()
def serve(comm, model, x):
    y = model(x)
    graph = None
    if comm.device.type == "cuda":
        with pl.capture(comm) as graph:  # once: it sees later weights, since they are written in place
            y = model(x)
    for _ in range(ROUNDS):
        pl.broadcast_weights(model, comm, root=TRAINER)
        if graph:
            graph.replay()
        else:
            y = model(x)
        report(y, x)


def report(y, x):
    print(f"error {(y - x.sin()).square().mean():.4f}")


def main(role, address="127.0.0.1:29600"):
    if torch.cuda.device_count() == 1:  # only so that the example runs on one GPU: NCCL then sees two machines
        os.environ.update(NCCL_HOSTID=role, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    with pl.connect(address, TRAINER if role == "trainer" else SERVER, 2) as comm:
        model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(comm.device)
        x = torch.linspace(-2, 2, 64, device=comm.device).unsqueeze(1)
        if role == "trainer":
            train(comm, model, x)
        else:
            serve(comm, model, x)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in ("trainer", "server"):
        sys.exit(__doc__)
    main(*sys.argv[1:3])

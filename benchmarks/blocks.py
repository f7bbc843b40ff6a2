"""Moving scattered pages of a KV cache: `send_blocks` beside a `send` for each page in one group.

    python benchmarks/blocks.py [--share-gpu auto|sockets|threads] [--device cpu]

Rank 0 sends rank 1 4,096 pages of 32 KiB, from one pool and then from 32 layers. A time is the slower rank's, from a
barrier until `synchronize` returns. Each way's values are checked first. One `send` of as many bytes shows the limit.
"""

import argparse
import statistics
import time

import torch

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.comm import internal

PAGES = 4096
PAGE_SHAPE = 16, 8, 128  # tokens, heads and their width: 32 KiB of bfloat16
MAX_ROUNDS = 9
SECONDS = 1.5  # after which a way gets no more rounds
BLOCKS, EACH_PAGE, CONTIGUOUS = "send_blocks", "a send for each page", "one contiguous send"


def ways(comm, pools, indices):
    peer = 1 - comm.rank
    plain, blocks = (comm.send, comm.send_blocks) if comm.rank == 0 else (comm.recv, comm.recv_blocks)
    pages = [pool[index] for pool in pools for index in indices]  # made beforehand, in its favour
    contiguous = pools[0].new_zeros(PAGES, *PAGE_SHAPE)

    def each_page():
        with comm.group():
            for page in pages:
                plain(page, peer)

    return {
        BLOCKS: lambda: blocks(pools, indices, peer),
        EACH_PAGE: each_page,
        CONTIGUOUS: lambda: plain(contiguous, peer),
    }


def seconds(comm, move):
    comm.barrier()
    began = time.perf_counter()
    move()
    comm.synchronize()
    return max(comm.all_gather_json(time.perf_counter() - began))


def measure(comm, layers):
    """By way, the median of its seconds. Half of each pool's pages move."""
    count, generator = PAGES // layers, torch.Generator(str(comm.device)).manual_seed(layers)
    shape = layers, 2 * count, *PAGE_SHAPE
    values = torch.randint(1, 2**15, shape, dtype=torch.int16, generator=generator, device=comm.device)
    taken, filled = (torch.randperm(2 * count, generator=generator, device=comm.device)[:count] for _ in range(2))
    if comm.rank == 0:
        cache, expected, indices = values.clone(), values, taken
    else:
        cache, expected, indices = torch.zeros_like(values), torch.zeros_like(values), filled
        expected[:, filled] = values[:, taken]
    times = {}
    for name, move in ways(comm, list(cache.view(torch.bfloat16)), indices.tolist()).items():
        if comm.rank == 1:
            cache.zero_()
        seconds(comm, move)  # it also connects, and compiles
        assert name == CONTIGUOUS or torch.equal(cache, expected), f"{name} gave wrong values"
        samples = []
        while len(samples) < MAX_ROUNDS and sum(samples) < SECONDS:
            samples.append(seconds(comm, move))
        times[name] = statistics.median(samples)
    return times


def run(comm):
    torch.set_num_threads(1)
    where = "the host engine"
    if nccl := internal.nccl_info(comm):
        sharing = internal.gpu_sharing(comm)
        where = f"{nccl.gpu.name}, NCCL {nccl.library.version}" + (f"\n{sharing.label(2)}" if sharing else "")
    return where, {layers: measure(comm, layers) for layers in (1, 32)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--share-gpu",
        nargs="?",
        const="auto",
        choices=("auto", "sockets", "threads"),
        help="how both ranks use one GPU; auto is peer-to-peer where NCCL can, and the default with one GPU",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    share_gpu = {None: options.device == "cuda" and cuda.device_count() < 2, "auto": True}
    where, rows = pl.spawn(
        run, 2, device=options.device, share_gpu=share_gpu.get(options.share_gpu, options.share_gpu), timeout=60
    )[0]
    print(f"{where}\n\n| layers | {BLOCKS}, ms | {EACH_PAGE}, ms | {CONTIGUOUS}, ms | speed-up |\n{'|--:' * 5}|")
    for layers, times in rows.items():
        cells = " | ".join(f"{1000 * each:.2f}" for each in times.values())
        print(f"| {layers} | {cells} | {times[EACH_PAGE] / times[BLOCKS]:.1f} |")


if __name__ == "__main__":
    main()

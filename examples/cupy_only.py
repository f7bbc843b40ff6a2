"""CuPy alone: a collective, and one replayed from a graph, with torch never imported. Needs a GPU."""

import sys

import cupy

import pynccl_lite as pl


def work(comm):
    ranks = comm.all_gather(cupy.array(comm.rank))
    x = cupy.zeros(4, "float32")
    x += 1  # CuPy compiles a kernel on first use, which a capture does not allow
    with pl.capture(comm) as graph:
        x += 1
        comm.all_reduce(x)
    for _ in range(2):
        graph.replay()
    return f"ranks {ranks.tolist()}, x {x.tolist()}, torch imported: {'torch' in sys.modules}"


if __name__ == "__main__":
    print(*pl.spawn(work, 2, device="cuda", share_gpu=cupy.cuda.runtime.getDeviceCount() == 1), sep="\n")

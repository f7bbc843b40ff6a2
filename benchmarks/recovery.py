"""The time from the kill of a rank to the survivors' first good collective.

    python benchmarks/recovery.py [--ranks 2 4] [--device cpu|cuda] [--share-gpu sockets]

The ranks replay a graph of all-reduces, or on the CPU call them, when one gets SIGKILL. They then shrink, or take in a
newcomer in its place. That one has started beforehand and waits in `join`, and its own start is shown apart. On a
machine with too few GPUs the ranks share one.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import socket
import statistics
import tempfile
import time

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.cluster.sharing import shared_gpu_variables

ELEMENTS, WAIT = 4096, 60


def arrays(device):
    if device == "cpu":
        import numpy

        return numpy
    import cupy

    return cupy


def check_sum(comm, xp):
    x = comm.all_reduce(xp.full(ELEMENTS, comm.rank + 1, "float32"))
    comm.synchronize()
    assert x.min() == x.max() == sum(range(1, comm.world_size + 1))


def work_until_failure(comm, xp, pipe):
    x = xp.zeros(ELEMENTS, "float32")
    step = lambda: comm.all_reduce(x)  # noqa: E731
    if comm.device.type == "cuda":
        with pl.capture(comm) as graph:
            for _ in range(4):
                step()
        step = graph.replay
    comm.barrier()
    pipe.send(comm.address)
    try:
        while True:
            step()
            comm.synchronize()
    except pl.PeerLostError:
        pass


def be_rank(address, rank, size, device, share_gpu, replace, pipe):
    """A newcomer has no size. It starts CUDA before it joins, as it would to load its weights."""
    logging.getLogger("pynccl_lite").disabled = True
    xp = arrays(device)
    if device == "cuda":
        xp.cuda.Device(0 if share_gpu else rank % cuda.device_count()).use()
        xp.full(1, 1, "float32").min()
    if size:
        os.environ.update(shared_gpu_variables(share_gpu, rank) if share_gpu else {})
        comm = pl.connect(address, rank, size, device=device, timeout=WAIT)
        check_sum(comm, xp)
        work_until_failure(comm, xp, pipe)
        comm = comm.recover(replace=replace)
    else:
        pipe.send("started")
        comm = pl.join(pipe.recv(), device=device, timeout=WAIT)
    check_sum(comm, xp)
    pipe.send(time.monotonic())
    comm.barrier()
    comm.close()


def receive(pipe):
    if not pipe.poll(WAIT):
        raise SystemExit(f"a rank said nothing for {WAIT} s")
    return pipe.recv()


def measure(size, victim, device, share_gpu, replace):
    """The seconds to the last rank's first good sum, and those of the newcomer's own start."""
    context, processes, pipes = multiprocessing.get_context("spawn"), [], []

    def start(*arguments):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=be_rank, args=(*arguments, device, share_gpu, replace, theirs)))
        processes[-1].start()
        pipes.append(ours)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    try:
        began, own_start = time.monotonic(), 0
        for rank in range(size):
            start(address, rank, size)
        if replace:
            start(None, victim, None)
            receive(pipes[-1])
            own_start = time.monotonic() - began
        for pipe in pipes[:size]:
            job_address = receive(pipe)
        if replace:
            pipes[-1].send(job_address)
        time.sleep(0.5)
        killed = time.monotonic()
        processes[victim].kill()
        seconds = max(receive(pipe) for number, pipe in enumerate(pipes) if number != victim) - killed
        for process in processes:
            process.join(WAIT)
        return seconds, own_start
    finally:
        for process in processes:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if cuda.device_count() else "cpu")
    parser.add_argument("--share-gpu", choices=("sockets",), help="even where NCCL has peer-to-peer on one GPU")
    arguments = parser.parse_args()
    print("The slower of two runs, which kill the first and the last rank, in seconds.\n")
    print("| ranks | shrink | replace | the newcomer's own start |\n|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as records:
        os.environ.update(
            PYNCCL_LITE_TOKEN=os.urandom(16).hex(), PYNCCL_LITE_RECORD_DIR=records, NCCL_SOCKET_IFNAME="lo"
        )
        for size in arguments.ranks:
            share_gpu = arguments.device == "cuda" and (arguments.share_gpu or cuda.device_count() < size)
            cases = itertools.product((False, True), (0, size - 1))
            times, starts = zip(
                *(measure(size, victim, arguments.device, share_gpu, new) for new, victim in cases), strict=True
            )
            print(
                f"| {size} | {max(times[:2]):.2f} | {max(times[2:]):.2f} | {statistics.mean(starts[2:]):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

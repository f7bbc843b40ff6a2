"""The host engine's all_reduce beside Gloo's, at 2 ranks on loopback, in alternating batches.

python benchmarks/host_engine.py
"""

import os
import statistics
import tempfile
import time

import pynccl_lite as pl

SIZES = [1 << power for power in range(10, 25, 2)]
ROUNDS = 15


def measure(comm, folder):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=comm.rank, world_size=2)
    rows = []
    for nbytes in SIZES:
        source, batch = torch.rand(nbytes // 4), 50 if nbytes < 1 << 20 else 5
        times = {comm.all_reduce: [], dist.all_reduce: []}
        for _ in range(1 + ROUNDS):
            for all_reduce, samples in times.items():
                x = torch.from_numpy(source.numpy().copy())  # torch's own copy would leave its threads spinning
                comm.barrier()
                start = time.perf_counter()
                for _ in range(batch):
                    all_reduce(x)
                samples.append((time.perf_counter() - start) / batch * 1e6)
        rows.append([statistics.median(samples[1:]) for samples in times.values()])
    dist.destroy_process_group()
    return torch.__version__, rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        version, rows = pl.spawn(measure, 2, (folder,), device="cpu", timeout=60)[0]
    print(f"2 CPU ranks on {os.cpu_count()} cores, torch {version}; median of {ROUNDS} batches\n")
    print("| float32 all_reduce | host engine, µs | Gloo, µs | Gloo / host engine |\n|--:|--:|--:|--:|")
    for nbytes, (ours, gloo) in zip(SIZES, rows, strict=True):
        size = f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
        print(f"| {size} | {ours:.0f} | {gloo:.0f} | {gloo / ours:.2f} |")

"""`sync_weights` from 2 ZeRO-3 ranks to a 2-way tensor-parallel server, beside FSDP2. Needs a GPU and transformers.

    python benchmarks/weight_sync.py

The trainers hold float32, and the server bfloat16. FSDP2's way is `full_tensor()` and a torch broadcast for each
tensor, cast before the gather. The ways take turns. A time is the slowest rank's, and every sync's values are checked.
"""

import argparse
import gc
import statistics
import tempfile
import time
import tracemalloc
from unittest import mock

import torch
import torch.distributed as dist
from inference import LLAMA
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import pynccl_lite as pl
from pynccl_lite.comm.internal import gpu_sharing
from pynccl_lite.parallel.tp_shard import tp_shards_of

TRAINERS, SERVERS = [0, 1], [2, 3]
DTYPE = torch.bfloat16
MIB = 1 << 20


def llama(device):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA))


def small_layers(device, tensors):
    torch.manual_seed(0)
    with torch.device(device):
        return nn.Sequential(*(nn.Sequential(*(nn.Linear(512, 512) for _ in range(5))) for _ in range(tensors // 10)))


class Side:
    """This rank's part of the trainer or the server. The server keeps what it was built with, to check each sync."""

    def __init__(self, comm, own, model, plan=None):
        self.comm, self.is_server = comm, comm.rank in SERVERS
        if self.is_server:
            self.model = pl.tensor_parallel(model.to(DTYPE).requires_grad_(False), own, plan, sync=False)
            self.parameters, self.shards = dict(self.model.named_parameters()), tp_shards_of(self.model)
            self.expected = [x.clone() for x in self.model.parameters()]
        else:
            self.model = pl.shard(model, own, stage=3)

    def sync(self):
        pl.sync_weights(self.model, self.comm, senders=TRAINERS, dtype=DTYPE)

    def sync_to_function(self):
        pl.sync_weights(self.load if self.is_server else self.model, self.comm, senders=TRAINERS, dtype=DTYPE)

    def load(self, weights):
        """As an engine's `load_weights` does. Its shards are single ranges, so it needs no memory."""
        for name, full in weights:
            if (x := self.parameters.get(name)) is not None:
                shard = self.shards.get(x)
                x.copy_(full.narrow(shard.dim, shard.ranges[0][0], x.shape[shard.dim]) if shard else full)

    def measure(self, sync):
        """The slowest rank's seconds, and the most extra GPU memory of any rank."""
        if self.is_server:
            for x in self.model.parameters():
                x.zero_()
        gc.collect()  # or a full collection falls into some samples
        self.comm.barrier()
        torch.cuda.reset_peak_memory_stats()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        sync()
        torch.cuda.synchronize()
        own = time.perf_counter() - began, torch.cuda.max_memory_allocated() - before
        assert not self.is_server or all(map(torch.equal, self.model.parameters(), self.expected)), "wrong values"
        return tuple(map(max, zip(*self.comm.all_gather_json(own), strict=True)))

    def received_over_kept(self):
        with mock.patch.object(self.comm, "recv", wraps=self.comm.recv) as recv:
            self.sync()
        received = sum(call.args[0].nbytes for call in recv.call_args_list)
        ratio = received / sum(x.nbytes for x in self.model.parameters()) if self.is_server else 0
        return max(self.comm.all_gather_json(ratio))


def fsdp2_way(comm, side):
    among_trainers, to_servers = dist.new_group(TRAINERS), dist.new_group([TRAINERS[0], *SERVERS])
    if not side.is_server:
        model, mesh = llama(comm.device), DeviceMesh.from_group(among_trainers, "cuda")
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)

    @torch.no_grad()
    def send():
        for parameter in model.parameters():
            full = parameter.to(DTYPE).full_tensor()
            if comm.rank == TRAINERS[0]:
                dist.broadcast(full, TRAINERS[0], to_servers)

    def receive():
        for name, x in side.parameters.items():
            full = x.new_empty(side.shards[x].full_shape if x in side.shards else x.shape)
            dist.broadcast(full, TRAINERS[0], to_servers)
            side.load([(name, full)])

    return receive if side.is_server else send


def show(comm, text):
    if comm.rank == 0:
        print(text, flush=True)


def race(comm, own, rounds):
    side = Side(comm, own, llama(comm.device))
    ways = {"FSDP2's `full_tensor()` and a broadcast": fsdp2_way(comm, side), "`sync_weights`": side.sync}
    samples = {name: [] for name in ways}
    for _ in range(1 + rounds):  # the first connects, and makes the schedule
        for name, sync in ways.items():
            samples[name].append(side.measure(sync))
    show(comm, "\n| way | seconds | most extra memory, MiB |\n|---|--:|--:|")
    medians = [statistics.median(seconds for seconds, _ in each[1:]) for each in samples.values()]
    for (name, each), seconds in zip(samples.items(), medians, strict=True):
        show(comm, f"| {name} | {seconds:.2f} | {max(memory for _, memory in each) / MIB:.0f} |")
    seconds, memory = side.measure(side.sync_to_function)
    show(comm, f"| `sync_weights` to a function, once | {seconds:.2f} | {memory / MIB:.0f} |")
    show(comm, f"\n`sync_weights` is {medians[0] / medians[1]:.2f} times faster.")
    show(comm, f"A server rank receives {side.received_over_kept():.4f} times the bytes that it keeps.")


def scale(comm, own, tensors, rounds):
    side = Side(comm, own, small_layers(comm.device, tensors), {"*.*": "colwise"})
    first, memory = side.measure(side.sync)
    later = statistics.median(side.measure(side.sync)[0] for _ in range(rounds))
    tracemalloc.start()
    pl.sync_weights(side.model, comm, senders=TRAINERS, dtype=DTYPE, buffer_bytes=2**27 + 16)  # another schedule
    python_memory = max(comm.all_gather_json(tracemalloc.get_traced_memory()[1]))
    tracemalloc.stop()
    show(comm, f"| {tensors} | {first:.2f} | {later:.2f} | {memory / MIB:.0f} | {python_memory / MIB:.1f} |")


def run(comm, folder, rounds):
    show(comm, f"{torch.cuda.get_device_name()}, NCCL {pl.nccl.Library().version}, torch {torch.__version__}")
    if sharing := gpu_sharing(comm):
        show(comm, sharing.label(4))
    dist.init_process_group("nccl", store=dist.FileStore(f"{folder}/store", 4), rank=comm.rank, world_size=4)
    with comm.split(int(comm.rank in SERVERS)) as own:
        race(comm, own, rounds)
        show(comm, f"\n| tensors | first sync, s | later, s | extra GPU memory, MiB | Python's, MiB |\n{'|--:' * 5}|")
        for tensors in (300, 3000):
            scale(comm, own, tensors, rounds)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    share_gpu = torch.cuda.device_count() < 4 and "sockets"  # the one transport that torch's own NCCL is sure to have
    with tempfile.TemporaryDirectory() as folder:
        pl.spawn(run, 4, (folder, options.rounds), device="cuda", share_gpu=share_gpu, timeout=120)


if __name__ == "__main__":
    main()

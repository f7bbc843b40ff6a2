"""What watching a plain torch graph adds to a replayed decode step. Needs a GPU and transformers.

    python benchmarks/watch_cost.py

The model and the ranks are those of decode_step.py. Each step is captured twice, on a communicator with watch=True and
on one with watch=False, and the two take turns, round after round.
"""

import argparse
import itertools
import statistics
import sys
import threading

import torch
from decode_step import STEPS, Contender, last_algorithm, one_at_a_time, split_models
from inference import LLAMA

import pynccl_lite as pl
from pynccl_lite.cluster.sharing import Sharing
from pynccl_lite.comm.internal import gpu_sharing

both_threads = threading.Barrier(2, timeout=60)


class PlainContender(Contender):
    def __init__(self, forward, model, comm, batch):
        super().__init__(forward, model, comm, batch)
        decoder = self.decoder
        decoder.graph.close()
        decoder.graph = torch.cuda.CUDAGraph()
        comm.barrier()
        # torch.cuda.graph would wait for the whole GPU, and spoil a peer's capture.
        with torch.cuda.stream(comm.stream):
            with one_at_a_time:
                decoder.graph.capture_begin(capture_error_mode="thread_local")
            decoder.advance(decoder.last)
            with one_at_a_time:
                decoder.graph.capture_end()
        comm.barrier()
        if gpu_sharing(comm) is Sharing.THREADS:
            decoder.step = self.replay_together

    def replay_together(self):
        """As `pl.capture`'s graphs do. A thread that ran ahead could wait for the whole GPU, and so for itself."""
        both_threads.wait()
        self.decoder.graph.replay()
        both_threads.wait()


@torch.no_grad()
def measure(world, sizes, batch, rounds):
    contenders = {}
    for watch in (False, True):
        uid = bytes.fromhex(world.broadcast_json(pl.unique_id().hex()))
        comm = pl.Communicator(uid, world.rank, world.world_size, device=world.device, watch=watch, timeout=120)
        models = split_models(comm, sizes)
        for sums in ("NCCL", "low-latency"):
            if sums == "low-latency":
                comm.enable_low_latency(max_bytes=batch * sizes["hidden_size"] * torch.bfloat16.itemsize)
            for name, (forward, model) in models.items():
                contenders[sums, name, watch] = PlainContender(forward, model, comm, batch)
                assert not watch or sums == "NCCL" or last_algorithm(comm) == "low_latency", "NCCL ran in their place"

    logits = {key: contender.forced_logits() for key, contender in contenders.items()}
    same = all(torch.equal(logits[key], logits[key[0], key[1], False]) for key in contenders)
    steps = {key: [] for key in sorted(contenders)}
    for _, key in itertools.product(range(rounds), steps):
        steps[key] += contenders[key].time_steps()
    medians = {key: statistics.median(time for time, _ in each) for key, each in steps.items()}
    late = statistics.mean(late for each in steps.values() for _, late in each)
    return medians, late, same, gpu_sharing(world)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, help=f"of {STEPS} steps")
    parser.add_argument("--batch", type=int, default=1, help="the smallest has the shortest step")
    options = parser.parse_args()
    if min(options.rounds, options.batch) < 1:
        parser.error("expected positive numbers")
    shared = "threads" if torch.cuda.device_count() < 2 else False
    both = pl.spawn(measure, 2, (LLAMA, options.batch, options.rounds), device="cuda", share_gpu=shared, timeout=120)
    medians, late, same, (sharing, _) = zip(*both, strict=True)
    print(f"{torch.cuda.get_device_name()}, NCCL {pl.nccl.Library().version}, torch {torch.__version__}")
    if sharing:
        print(sharing.label(2))
    print("\n| all-reduce | forward pass | ms a step, unwatched | watched | cost |\n|---|---|--:|--:|--:|")
    for sums, name in dict.fromkeys(key[:2] for key in medians[0]):
        unwatched, watched = (max(each[sums, name, watch] for each in medians) for watch in (False, True))
        print(f"| {sums} | {name} | {unwatched:.3f} | {watched:.3f} | {watched / unwatched - 1:.1%} |")
    print(f"\nThe times are the slower rank's medians, between CUDA events. {max(late):.0%} of the steps were late.")
    if not all(same):
        sys.exit("the logits differ, expected the same bits with and without watching")


if __name__ == "__main__":
    main()

"""Training runs on the shared ranks, which saves starting processes for each."""

import json
import os
from pathlib import Path

import torch
import yaml
from torch import nn

import pynccl_lite as pl
from pynccl_lite.cluster.launch.placement import Placement
from pynccl_lite.training import loop
from pynccl_lite.training.config.arguments import TrainArguments, merge_config
from pynccl_lite.training.config.plan import apply_low_memory, make_plan
from pynccl_lite.training.job import make_job

from ..programs import ROOT

EXAMPLES = ROOT / "examples/train"
CORPUS, HELD_OUT = EXAMPLES / "corpus.txt", EXAMPLES / "held-out.txt"
BASE = {
    "model": {"kwargs": {"width": 32, "layers": 2, "heads": 2}},
    "data": {"train": str(CORPUS), "seq_len": 16, "shuffle_window": 20},
    "optimizer": {"lr": 0.01, "eps": 1e-4},  # a smaller eps magnifies rounding
    "training": {"steps": 6, "global_batch_size": 12},
    "distributed": {"spawn_method": "fork"},  # which is quickest
}


def write_config(folder, **sections):
    content = {key: BASE.get(key, {}) | sections.get(key, {}) for key in BASE | sections}
    (path := Path(folder, f"config-{os.getpid()}.yaml")).write_text(yaml.safe_dump(content))
    return path


def job_for(comm, folder, name="run", flags=None, **sections):
    arguments = TrainArguments(write_config(folder, **sections), output_dir=folder / name, **flags or {})
    merged, device = merge_config(arguments), torch.device(comm.device).type
    plan = make_plan(merged, Placement(comm.world_size, device, False, 60, launched=True))
    return make_job(apply_low_memory(merged, plan) if arguments.low_memory else plan, low_memory=arguments.low_memory)


class StopAfter:
    """In the place of a `Preemption`."""

    def __init__(self, steps=None):
        self.left = steps or float("inf")

    def should_stop(self):
        self.left -= 1
        return self.left <= 0


def run(comm, folder, name="run", flags=None, stop_after=None, **sections):
    """Return the run's folder."""
    loop.train(comm, job_for(comm, folder, name, flags, **sections), StopAfter(stop_after))
    comm.barrier()
    return folder / name


def column(folder, name="loss"):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def weights(folder):
    reader = pl.parallel.checkpoint.files.CheckpointReader(folder / "latest")
    return {name: reader.read_full(stored) for name, stored in reader.manifest.tensors.items()}


def assert_alike(one, other, tolerance=1e-4):
    torch.testing.assert_close(column(one), column(other), atol=tolerance, rtol=0)
    torch.testing.assert_close(weights(one), weights(other), atol=tolerance, rtol=0)


def bigram(width=8, outputs=256):
    return nn.Sequential(nn.Embedding(256, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs))

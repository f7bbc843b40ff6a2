"""One rank's measurements of every config."""

import gc
import hashlib
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from ...comm import Communicator, internal
from ...parallel.sharding import full_state_dict, state_bytes
from .meters import GpuMeter, HostMeter, Meter, traced
from .settings import BATCH, CONFIGS, REPLICATES, StudySettings, ZeroConfig
from .tables import Row, Tables
from .traces import nccl_kernels
from .workload import ShardedRun, Workload

# Idle time at each end of a trace, which drops any kernel that seems, by the GPU's clock, to lie outside it.
_MARGIN_SECONDS = 0.05
# For another thread to let go of a model, before its memory counts as left behind.
_RELEASE_SECONDS = 0.5

RangeMarker = Callable[[str], AbstractContextManager[Any]]  # gives a block that a profiler shows under that name


def measure(comm: Communicator, settings: StudySettings, workload: Workload, reference: list[Tensor]) -> Tables:
    """Time every config, and then train each again to look at its traffic, state and weights. Every rank calls it.

    Args:
        comm: The ranks.
        settings: The steps to time.
        workload: The first weights, and the data.
        reference: On rank 0, the weights that plain torch reaches.

    Returns:
        This rank's rows, under "steps", "releases", "traffic", "allocations", "replicas" and, on rank 0, "weights".
    """
    meter = HostMeter() if comm.device.type == "cpu" else GpuMeter(str(comm.device), workload, BATCH)
    recorder = _StudyRecorder(comm, settings, workload, meter)
    gc.collect()
    gc.freeze()  # or each search for tensors or garbage would go through all of torch's own objects
    try:
        for replicate, order in enumerate(REPLICATES, 1):
            for config in order:
                recorder.begin(config, f"timing, replicate {replicate}")
                recorder.time_steps(config, replicate)
                recorder.record_leftover_memory(config, replicate)
        # This comes last, since a GPU's profiler may slow what follows it.
        ddp_weights: list[Tensor] = []
        for config in CONFIGS:
            recorder.begin(config, "checking")
            weights = recorder.train_and_inspect(config)
            if comm.rank == 0 and not ddp_weights:  # the first config, which the others are compared with
                recorder.compare_weights(config, weights, reference, "one_process")
                ddp_weights = weights
            elif comm.rank == 0:
                recorder.compare_weights(config, weights, ddp_weights, CONFIGS[0].name)
            del weights  # so that they take no memory during the next run
    finally:
        gc.unfreeze()
    return recorder.tables


class _StudyRecorder:
    """Runs one config after another on this rank, and collects what it measures in `tables`."""

    def __init__(self, comm: Communicator, settings: StudySettings, workload: Workload, meter: Meter) -> None:
        self._comm = comm
        self._settings = settings
        self._workload = workload
        self._meter = meter
        self._baseline_bytes = 0  # allocated before the present run began, and so no part of it
        self.tables: Tables = {}

    def _record(self, table: str, config: ZeroConfig, **values: Any) -> None:
        self.tables.setdefault(table, []).append({"config": config.name, "rank": self._comm.rank, **values})

    def _allocated(self) -> int:
        """The present run's bytes, with cuBLAS's workspaces."""
        return self._meter.allocated() - self._baseline_bytes

    def begin(self, config: ZeroConfig, phase: str) -> None:
        """Print the progress, and count memory from here on."""
        if self._comm.rank == 0:
            print(f"# {config.name}: {phase}", file=sys.stderr, flush=True)
        gc.collect()  # a sharded model and its engine refer to each other
        self._baseline_bytes = self._meter.allocated() - self._meter.workspace

    def time_steps(self, config: ZeroConfig, replicate: int) -> None:
        """Warm up, and then record the time and memory of each step."""
        comm, meter = self._comm, self._meter
        run = ShardedRun(comm, config, self._workload)

        def timed_step() -> Row:
            comm.barrier()
            start = meter.now()
            loss = run.forward()
            backward_start = meter.now()
            loss.backward()
            backward_end = meter.now()
            run.update()
            end = meter.now()
            comm.synchronize()
            return {
                "step_ms": meter.milliseconds(start, end),
                "backward_ms": meter.milliseconds(backward_start, backward_end),
            }

        for _ in range(self._settings.warmup):
            timed_step()
        for cycle in range(1, self._settings.cycles + 1):
            times, peak = meter.with_peak(timed_step)
            memory = {
                "steady_bytes": self._allocated(),
                "peak_bytes": peak - self._baseline_bytes,
                "workspace_bytes": meter.workspace,
            }
            self._record("steps", config, replicate=replicate, cycle=cycle, **times, **memory)

    def record_leftover_memory(self, config: ZeroConfig, replicate: int) -> None:
        """Record what a run has left allocated, now that its model is dropped."""
        gc.collect()
        if self._allocated() > self._meter.workspace:  # autograd's thread drops a backward pass only after its return
            time.sleep(_RELEASE_SECONDS)
            gc.collect()
        self._record("releases", config, replicate=replicate, left_bytes=self._allocated() - self._meter.workspace)

    def train_and_inspect(self, config: ZeroConfig) -> list[Tensor]:
        """Take the workload's three steps, and return the unsharded weights.

        The first step makes the optimizer's state. The second shows the traffic, and the third the memory.
        """
        run = ShardedRun(self._comm, config, self._workload)
        _step(run)

        run.load_step(1)
        self._step_and_record_traffic(config, run)

        run.load_step(2)
        run.forward().backward()
        self._comm.synchronize()
        self._record_allocations(config, run)
        run.update()

        weights = list(full_state_dict(run.model).values())
        digest = hashlib.sha256()
        for weight in weights:
            digest.update(weight.numpy().data)
        self._record("replicas", config, digest=digest.hexdigest())
        return weights

    def compare_weights(self, config: ZeroConfig, weights: list[Tensor], expected: list[Tensor], against: str) -> None:
        """Record how far the weights are from those of the run called `against`, and from where they started."""
        difference = _layer_distances(weights, expected).max()
        moved = _layer_distances(weights, self._workload.weights).min()
        self._record("weights", config, against=against, max_abs_difference=float(difference), moved=float(moved))

    def _record_allocations(self, config: ZeroConfig, run: ShardedRun) -> None:
        sizes = state_bytes(run.model, run.optimizer) | {"batch": run.batch.nbytes, "workspace": self._meter.workspace}
        # AdamW's step counters are among those sizes, but stay on the host, where a GPU's meter does not see them.
        optimizer_tensors = [x for state in run.optimizer.state.values() for x in state.values()]
        off_device = sum(x.nbytes for x in optimizer_tensors if x.device != run.batch.device)
        allocated = self._allocated()
        sizes["other"] = allocated - (sum(sizes.values()) - off_device)
        sizes["allocated"] = allocated
        self._record("allocations", config, **{f"{name}_bytes": size for name, size in sizes.items()})

    def _step_and_record_traffic(self, config: ZeroConfig, run: ShardedRun) -> None:
        """Record a step's collectives from the communicator's history, and on a GPU their kernels from a trace."""
        comm = self._comm
        kernels = None
        step_ms = None
        comm.barrier()
        last_before = comm.history()[-1]["sequence"]
        if self._settings.profile_capture:
            with torch.cuda.profiler.profile():
                self._profiled_step(run, config.name, torch.cuda.nvtx.range)
            comm.barrier()  # or one rank could start the next capture before another has ended this
        elif comm.device.type == "cuda":
            step_ms, events = traced(lambda: self._profiled_step(run, config.name), ProfilerActivity.CUDA)
            kernels = nccl_kernels(events)
        else:
            _step(run)
        calls: dict[str, list[int]] = {}
        for call in comm.history():
            if call["sequence"] > last_before and call["nbytes"] is not None:
                # The history has the size of a call's input, which for an all-gather is one shard.
                shards = comm.world_size if call["operation"] == "all_gather" else 1
                calls.setdefault(call["operation"], []).append(call["nbytes"] * shards)
        self._record("traffic", config, calls=calls, kernels=kernels, window_ms=step_ms)

    def _profiled_step(self, run: ShardedRun, name: str, mark: RangeMarker = nullcontext) -> float:
        """Take one step while every rank's profiler is on, and return its milliseconds.

        The ranks wait for one another with `barrier_and_compare`, because `barrier` would add a kernel to the trace.
        """
        time.sleep(_MARGIN_SECONDS)
        internal.barrier_and_compare(self._comm, "zero_study", "begin")
        start = time.perf_counter()
        with mark(name):
            _step(run, mark)
            self._comm.synchronize()
        seconds = time.perf_counter() - start
        internal.barrier_and_compare(self._comm, "zero_study", "end")
        time.sleep(_MARGIN_SECONDS)
        return seconds * 1e3


def _step(run: ShardedRun, mark: RangeMarker = nullcontext) -> None:
    with mark("forward"):
        loss = run.forward()
    with mark("backward"):
        loss.backward()
    with mark("optimizer"):
        run.update()


def _layer_distances(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """For each layer, the largest difference between its weights in the two lists."""
    return torch.stack([(x - y).abs().max() for x, y in zip(first, second, strict=True)])

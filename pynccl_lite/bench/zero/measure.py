"""One rank's measurements."""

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

from ...comm import Communicator
from ...parallel.sharding import full_state_dict, state_bytes
from .meters import GpuMeter, HostMeter, Meter, traced
from .plan import BATCH, CONFIGS, REPLICATES, Config, Plan
from .tables import Row, Tables
from .traces import nccl_kernels
from .workload import Recipe, Run

_MARGIN_SECONDS = 0.05  # a trace drops kernels that seem, by the GPU's clock, to lie outside it


def measure(comm: Communicator, plan: Plan, recipe: Recipe, reference: list[Tensor]) -> Tables:
    """This rank's rows. Rank 0 alone compares weights."""
    meter = HostMeter() if comm.device.type == "cpu" else GpuMeter(str(comm.device), recipe, BATCH)
    rank = _Rank(comm, plan, recipe, meter)
    gc.collect()
    gc.freeze()  # or each search for tensors or garbage would go through all of torch's own objects
    try:
        for replicate, order in enumerate(REPLICATES, 1):
            for config in order:
                rank.begin(config, f"timing, replicate {replicate}")
                rank.time_steps(config, replicate)
                rank.note_what_is_left(config, replicate)
        zero0: list[Tensor] = []
        for config in CONFIGS:  # last, since a GPU's profiler may slow what follows it
            rank.begin(config, "checking")
            weights = rank.examine(config)
            if comm.rank == 0:
                rank.compare(config, weights, zero0 or reference, CONFIGS[0].name if zero0 else "one_process")
                zero0 = zero0 or weights
            del weights
    finally:
        gc.unfreeze()
    return rank.rows


def _distances(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    return torch.stack([(x - y).abs().max() for x, y in zip(ours, theirs, strict=True)])


class _Rank:
    def __init__(self, comm: Communicator, plan: Plan, recipe: Recipe, meter: Meter) -> None:
        self._comm, self._plan, self._recipe, self._meter = comm, plan, recipe, meter
        self._floor = 0  # what is allocated, and is no part of the run
        self.rows: Tables = {}

    def _note(self, table: str, config: Config, **values: Any) -> None:
        self.rows.setdefault(table, []).append({"config": config.name, "rank": self._comm.rank, **values})

    def begin(self, config: Config, doing: str) -> None:
        if self._comm.rank == 0:
            print(f"# {config.name}: {doing}", file=sys.stderr, flush=True)
        gc.collect()  # a sharded model and its engine refer to each other
        self._floor = self._meter.allocated() - self._meter.workspace

    def _allocated(self) -> int:
        return self._meter.allocated() - self._floor

    def note_what_is_left(self, config: Config, replicate: int) -> None:
        gc.collect()
        self._note("releases", config, replicate=replicate, left_bytes=self._allocated() - self._meter.workspace)

    def time_steps(self, config: Config, replicate: int) -> None:
        comm, meter, run = self._comm, self._meter, Run(self._comm, config, self._recipe)

        def step() -> Row:
            comm.barrier()
            start = meter.now()
            loss = run.forward()
            turn = meter.now()
            loss.backward()
            back = meter.now()
            run.update()
            end = meter.now()
            comm.synchronize()
            return {"step_ms": meter.milliseconds(start, end), "backward_ms": meter.milliseconds(turn, back)}

        for _ in range(self._plan.warmup):
            step()
        for cycle in range(1, self._plan.cycles + 1):
            times, peak = meter.with_peak(step)
            memory = {"steady_bytes": self._allocated(), "peak_bytes": peak - self._floor}
            self._note(
                "steps", config, replicate=replicate, cycle=cycle, **times, **memory, workspace_bytes=meter.workspace
            )

    def examine(self, config: Config) -> list[Tensor]:
        """Take the recipe's steps, and return the whole weights. The first makes the optimizer's state."""
        comm, run = self._comm, Run(self._comm, config, self._recipe)
        _step(run)
        run.turn_to(1)
        self._watch_traffic(config, run)
        run.turn_to(2)
        run.forward().backward()
        comm.synchronize()
        self._account(config, run)
        run.update()
        weights = list(full_state_dict(run.model).values())
        digest = hashlib.sha256()
        for weight in weights:
            digest.update(weight.numpy().data)
        self._note("replicas", config, digest=digest.hexdigest())
        return weights

    def compare(self, config: Config, weights: list[Tensor], expected: list[Tensor], against: str) -> None:
        difference, moved = _distances(weights, expected).max(), _distances(weights, self._recipe.weights).min()
        self._note("weights", config, against=against, max_abs_difference=float(difference), moved=float(moved))

    def _account(self, config: Config, run: Run) -> None:
        named = state_bytes(run.model, run.optimizer) | {"batch": run.batch.nbytes, "workspace": self._meter.workspace}
        # AdamW's step counters stay on the host.
        states = [x for state in run.optimizer.state.values() for x in state.values()]
        elsewhere = sum(x.nbytes for x in states if x.device != run.batch.device)
        allocated = self._allocated()
        named |= {"other": allocated - sum(named.values()) + elsewhere, "allocated": allocated}
        self._note("allocations", config, **{f"{name}_bytes": size for name, size in named.items()})

    def _watch_traffic(self, config: Config, run: Run) -> None:
        comm, kernels, window = self._comm, None, None
        comm.barrier()
        last = comm.history()[-1]["sequence"]
        if self._plan.profile_capture:
            with torch.cuda.profiler.profile():
                self._apart(run, config.name, torch.cuda.nvtx.range)
            comm.barrier()  # or one rank could start the next capture before another has ended this
        elif comm.device.type == "cuda":
            window, events = traced(lambda: self._apart(run, config.name), ProfilerActivity.CUDA)
            kernels = nccl_kernels(events)
        else:
            _step(run)
        calls: dict[str, list[int]] = {}
        for call in comm.history():
            if call["sequence"] > last and call["nbytes"] is not None:
                shares = comm.world_size if call["operation"] == "all_gather" else 1
                calls.setdefault(call["operation"], []).append(call["nbytes"] * shares)
        self._note("traffic", config, calls=calls, kernels=kernels, window_ms=window)

    def _apart(self, run: Run, name: str, marked: Callable[[str], AbstractContextManager[Any]] = nullcontext) -> float:
        """One step, while every rank's profiler is on, and its milliseconds. A barrier would add a kernel."""
        time.sleep(_MARGIN_SECONDS)
        self._comm._dispatcher.all_say("zero_study", "begin")
        start = time.perf_counter()
        with marked(name):
            _step(run, marked)
            self._comm.synchronize()
        seconds = time.perf_counter() - start
        self._comm._dispatcher.all_say("zero_study", "end")
        time.sleep(_MARGIN_SECONDS)
        return seconds * 1e3


def _step(run: Run, marked: Callable[[str], AbstractContextManager[Any]] = nullcontext) -> None:
    with marked("forward"):
        loss = run.forward()
    with marked("backward"):
        loss.backward()
    with marked("optimizer"):
        run.update()

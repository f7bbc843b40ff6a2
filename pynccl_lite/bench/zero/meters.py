"""Memory, time and traces, on each kind of device."""

import gc
import json
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .traces import Events, memory_growth
from .workload import Recipe, build, loss_of

Result = TypeVar("Result")


def traced(work: Callable[[], Result], *activities: ProfilerActivity, memory: bool = False) -> tuple[Result, Events]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")  # there is only one
        with profile(activities=[ProfilerActivity.CPU, *activities], profile_memory=memory) as profiler:
            result = work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return result, json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]


class HostMeter:
    """torch keeps no count of host memory, so this looks for the tensors themselves."""

    workspace = 0

    def allocated(self) -> int:
        tensors = (x for x in gc.get_objects() if issubclass(type(x), Tensor))
        storages = [x.untyped_storage() for x in tensors if x.is_cpu and x.layout is torch.strided]
        return sum({(storage.data_ptr(), storage.nbytes()): storage.nbytes() for storage in storages}.values())

    def with_peak(self, work: Callable[[], Result]) -> tuple[Result, int]:
        before = self.allocated()
        result, events = traced(work, memory=True)
        return result, before + memory_growth(events)

    def now(self) -> float:
        return time.perf_counter()

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(end - start) * 1e3


class GpuMeter:
    def __init__(self, device: str, recipe: Recipe, samples: int) -> None:
        """cuBLAS takes a workspace for the forward pass's thread and one for the backward's, and keeps them."""
        self._device = torch.device(device)
        gc.collect()
        before = self.allocated()
        loss_of(build(recipe.weights[:2]).to(device), recipe.batches[0, :, :samples].to(device)).backward()
        torch.cuda.synchronize(self._device)
        gc.collect()
        self.workspace = self.allocated() - before

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def with_peak(self, work: Callable[[], Result]) -> tuple[Result, int]:
        torch.cuda.reset_peak_memory_stats(self._device)
        return work(), torch.cuda.max_memory_allocated(self._device)

    def now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def milliseconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end))


Meter = HostMeter | GpuMeter

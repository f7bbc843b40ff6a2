"""Measuring memory and time, on the CPU and on a GPU."""

import gc
import json
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from .traces import Events, memory_growth
from .workload import Workload, build_model, compute_loss

T = TypeVar("T")


def traced(work: Callable[[], T], *activities: ProfilerActivity, memory: bool = False) -> tuple[T, Events]:
    """Call a function under torch.profiler.

    Args:
        work: The function.
        *activities: What to trace besides the CPU.
        memory: Whether to trace allocations too.

    Returns:
        The function's result, and the trace's events.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")  # there is only one
        with profile(activities=[ProfilerActivity.CPU, *activities], profile_memory=memory) as profiler:
            result = work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return result, json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]


class Meter(Protocol):
    """Measures memory and time on one device."""

    workspace: int  # the bytes of `allocated` that are cuBLAS's workspaces

    def allocated(self) -> int:
        """Return the bytes that torch holds on the device now."""

    def with_peak(self, work: Callable[[], T]) -> tuple[T, int]:
        """Call a function, and watch the memory.

        Args:
            work: The function.

        Returns:
            Its result, and the most bytes that were allocated while it ran.
        """

    def now(self) -> Any:
        """Return a mark for the moment at which the device reaches this point."""

    def milliseconds(self, start: Any, end: Any) -> float:
        """Measure the time between two marks.

        Args:
            start: What `now` returned first.
            end: What it returned later. This waits for the device to get there.

        Returns:
            The milliseconds between them.
        """


class HostMeter(Meter):
    """The meter for the CPU. torch keeps no count of host memory, so this looks for the tensors themselves."""

    workspace = 0

    def allocated(self) -> int:
        """Add up the storages of all tensors that the garbage collector knows."""
        tensors = (x for x in gc.get_objects() if issubclass(type(x), Tensor))
        storages = [x.untyped_storage() for x in tensors if x.is_cpu and x.layout is torch.strided]
        distinct = {(storage.data_ptr(), storage.nbytes()) for storage in storages}  # views share a storage
        return sum(nbytes for _, nbytes in distinct)

    def with_peak(self, work: Callable[[], T]) -> tuple[T, int]:
        """Find the peak from the allocations in a trace of the function."""
        before = self.allocated()
        result, events = traced(work, memory=True)
        return result, before + memory_growth(events)

    def now(self) -> float:
        """Read the host's clock."""
        return time.perf_counter()

    def milliseconds(self, start: float, end: float) -> float:
        """Subtract two readings of the clock."""
        return (end - start) * 1e3


class GpuMeter(Meter):
    """The meter for a GPU.

    cuBLAS takes one workspace for the forward pass's thread and one for the backward's, and keeps them. To measure
    those, making the meter runs both passes once.

    Args:
        device: The GPU.
        workload: Gives the weights and data for those passes.
        samples: The size of their batch.
    """

    def __init__(self, device: str, workload: Workload, samples: int) -> None:
        self._device = torch.device(device)
        gc.collect()
        before = self.allocated()
        model = build_model(workload.weights[:2]).to(device)
        batch = workload.batches[0, :, :samples].to(device)
        compute_loss(model, batch).backward()
        del model, batch  # so that only the workspaces are left
        torch.cuda.synchronize(self._device)
        gc.collect()
        self.workspace = self.allocated() - before

    def allocated(self) -> int:
        """Ask torch's allocator, which knows nothing of NCCL's own buffers."""
        return torch.cuda.memory_allocated(self._device)

    def with_peak(self, work: Callable[[], T]) -> tuple[T, int]:
        """Take the peak from the allocator's statistics, which this resets."""
        torch.cuda.reset_peak_memory_stats(self._device)
        result = work()
        return result, torch.cuda.max_memory_allocated(self._device)

    def now(self) -> torch.cuda.Event:
        """Record an event on the current stream."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def milliseconds(self, start: Any, end: Any) -> float:
        """Wait for the later event, and ask CUDA for the time between the two."""
        end.synchronize()
        return float(start.elapsed_time(end))

"""What a capture needs of torch, CuPy and the driver: a graph to record into, and a pool of memory."""

import os
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...cuda import Gpu
from ..arrays.layout import CUPY, TORCH, ArrayLibrary
from ..arrays.streams import OwnStream, torch_with_cuda

# torch's random generators keep their graphs in a set with no lock, and Python's filters of warnings have none either.
_torch_lock = threading.RLock()


@dataclass
class Pool:
    """The memory that graphs allocate from, in each library. Graphs that share one must not run at once."""

    torch: Any = None
    cupy: Any = None


class Temporaries:
    """Knows which arrays a capture has allocated from its pool. Holding those would stop it reusing their memory."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._cupy: set[int] = set()
        self._older_torch: set[int] | None = None
        if torch := torch_with_cuda():
            with suppress(RuntimeError):  # another allocator than torch's own cannot say; then all are held
                blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
                self._older_torch = {block["address"] for block in blocks if block["state"] != "inactive"}

    def cupy_malloc(self, nbytes: int) -> Any:
        memory = self._pool.cupy.malloc(nbytes)
        self._cupy.add(memory.ptr)
        return memory

    def has(self, library: ArrayLibrary, array: Any) -> bool:
        if library is TORCH and self._older_torch is not None:
            storage = array.untyped_storage()  # one that cannot be resized is another library's memory
            return bool(storage.resizable()) and storage.data_ptr() not in self._older_torch
        return library is CUPY and array.data.mem.ptr in self._cupy


class TorchGraph:
    """Captured through torch, whose allocator and random generators have to take part."""

    def __init__(self, gpu: Gpu, pool: Pool) -> None:
        self._device = gpu.index
        self._cuda = sys.modules["torch"].cuda
        self._graph = self._cuda.CUDAGraph()
        if not pool.torch:
            pool.torch = self._cuda.graph_pool_handle()
        self._pool, self._pool_id = pool, pool.torch
        # Other threads stay free to use CUDA. CuPy's pool also needs cudaMalloc in this one.
        with _torch_lock:
            self._graph.capture_begin(pool.torch, capture_error_mode="relaxed" if pool.cupy else "thread_local")

    def end(self) -> None:
        with _torch_lock, warnings.catch_warnings():  # at one rank an in-place collective is nothing at all
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                self._graph.capture_end()
            except RuntimeError:
                self._undo_failed_capture()
                raise

    def _undo_failed_capture(self) -> None:
        """torch's allocator and random generators may both believe that the capture is still going on."""
        # The allocator would never free its cache again, not even when it runs out of memory.
        with suppress(RuntimeError):  # a newer torch has ended the allocations, and raises
            self._cuda.memory._cuda_endAllocateToPool(self._device, self._pool_id)  # noqa: SLF001
            self._cuda.memory._cuda_releasePool(self._device, self._pool_id)  # noqa: SLF001
            self._pool.torch = None  # torch would refuse to capture into this pool again
        # The generators refuse to work until a capture ends well, so end one.
        empty = self._cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="relaxed")
        empty.capture_end()

    def launch(self, stream: int) -> None:
        if stream == TORCH.stream_reader(self._device)():
            self._graph.replay()
            return
        wrapped = self._cuda.ExternalStream(stream, self._device) if stream else self._cuda.default_stream(self._device)
        with self._cuda.stream(wrapped):
            self._graph.replay()

    def destroy(self) -> None:
        with _torch_lock:
            self._graph.reset()


class DriverGraph:
    """Captured through the CUDA driver, in a program without torch."""

    def __init__(self, gpu: Gpu, stream: OwnStream) -> None:
        self._gpu = gpu
        self._stream = stream.ptr
        with gpu.entered():
            gpu.begin_capture(stream.ptr)

    def end(self) -> None:
        with self._gpu.entered():
            self._handle = self._gpu.end_capture(self._stream)
        self.destroy = weakref.finalize(self, self._destroy, self._gpu, self._handle, os.getpid())

    def launch(self, stream: int) -> None:
        with self._gpu.entered():
            self._gpu.launch_graph(self._handle, stream)

    @staticmethod
    def _destroy(gpu: Gpu, handle: int, pid: int) -> None:
        if pid == os.getpid():  # and not a forked child
            with gpu.entered():
                gpu.destroy_graph(handle)

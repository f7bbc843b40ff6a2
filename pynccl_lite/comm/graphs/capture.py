"""`pl.capture`: setting torch, CuPy and the communicators to record into one graph."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ...errors import ArgumentError
from ..arrays.streams import torch_with_cuda
from ..backends.nccl.backend import NcclBackend
from ..communicator import Communicator, core_of
from ..ops.blocking import blocking_call
from ..ops.calls import in_group
from ..ops.claim import Claim, capturing
from .cuda_graph import DriverGraph, Pool, Temporaries, TorchGraph
from .graph import CapturedGraph, Graph


@contextmanager
def capture(*comms: Communicator, pool: Any = None) -> Iterator[Graph]:
    """Record a block's torch or CuPy work, and these communicators' calls, as one CUDA graph.

    It first synchronizes the communicators. The block runs with the first one's stream current, and none of its GPU
    work runs until `replay`.

    Args:
        *comms: Every communicator that the block uses. They must be on one GPU.
        pool: Memory to share with graphs that never run beside this one: an earlier graph's `pool`, a torch graph pool
            handle or a CuPy memory pool. None makes a new one.

    Returns:
        A context manager that gives the `Graph`, which can be replayed once the block has ended.

    Raises:
        ArgumentError: The communicators are not on one GPU, `pool` is none of those, or this is inside `group()` or
            another capture.
        Error: One of the communicators has failed, or is closed.
    """
    backend = _first_backend(comms)
    pool = _as_pool(pool)
    cores = [core_of(comm) for comm in comms]
    captured = CapturedGraph([core.dispatcher for core in cores], pool)
    temporaries = Temporaries(pool)
    stream = backend.streams.own
    with ExitStack() as stack:
        with Claim([core.backend for core in cores], "capture"):
            for core in cores:
                with blocking_call(core.dispatcher, "capture"):
                    pass  # only to synchronize
            _meet_other_threads(backend)
            for core in cores:
                stack.enter_context(capturing(core.faults.activity))
                stack.enter_context(core.dispatcher.override(capture=functools.partial(captured.add, temporaries)))
                if core.backend.watchdog:
                    stack.enter_context(core.backend.watchdog.watched_capture())
        if cupy := sys.modules.get("cupy"):
            if pool.cupy is None:  # a pool of its own, or CuPy would later hand the graph's temporaries to other arrays
                pool.cupy = cupy.cuda.MemoryPool()
            stack.enter_context(cupy.cuda.Device(backend.device))
            stack.enter_context(cupy.cuda.using_allocator(temporaries.cupy_malloc))
            stack.enter_context(stream.for_cupy())
        executable: TorchGraph | DriverGraph
        if torch := torch_with_cuda():
            stack.enter_context(torch.cuda.stream(stream.for_torch()))
            executable = TorchGraph(backend.gpu, pool)
        else:
            executable = DriverGraph(backend.gpu, stream)
        try:
            yield Graph(captured, comms)
        except BaseException:
            with suppress(Exception):  # an invalidated capture fails to end; the first error is the one to show
                executable.end()
                executable.destroy()
            raise
        executable.end()
    captured.finish(executable)
    for core in cores:
        core.shutdown.graphs.add(captured)
        if core.faults.lifecycle.is_closed():  # aborted meanwhile, and waiting for this graph to go
            captured.close()
    _meet_other_threads(backend)


def _meet_other_threads(backend: NcclBackend) -> None:
    """Ranks that are threads capture at one time: one that waited for the whole GPU would spoil the others' graphs."""
    if backend.gate:
        try:
            backend.gate.meet("capture", backend.faults.deadline())
        except BaseException as error:
            raise backend.faults.error_to_raise(error) from None


def _first_backend(comms: tuple[Communicator, ...]) -> NcclBackend:
    """Check that the communicators can be captured together now."""
    if not comms or not all(isinstance(comm, Communicator) for comm in comms):
        raise ArgumentError(f"capture: got {comms!r}, expected one or more communicators")
    backend = core_of(comms[0]).backend
    if not isinstance(backend, NcclBackend) or any(comm.device != comms[0].device for comm in comms):
        devices = ", ".join(comm.device for comm in comms)
        raise ArgumentError(f"capture: the communicators are on {devices}, expected one GPU: it makes a CUDA graph")
    if in_group() or any(core_of(comm).dispatcher.capture for comm in comms):
        raise ArgumentError("capture: it cannot begin inside group() or another capture")
    return backend


def _as_pool(pool: Any) -> Pool:
    if pool is None:
        return Pool()
    if isinstance(pool, Pool):
        return pool
    if isinstance(pool, tuple):
        return Pool(torch=pool)
    if hasattr(pool, "malloc"):
        return Pool(cupy=pool)
    raise ArgumentError(f"capture: pool is {pool!r}, expected a graph's pool, a torch pool handle or a CuPy pool")

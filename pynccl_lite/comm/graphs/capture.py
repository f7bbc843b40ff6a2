"""Capturing array work and collectives in one CUDA graph."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ...errors import ArgumentError, ClosedError
from ..arrays.layout import Foreign
from ..arrays.streams import current_streams, torch_with_cuda
from ..backends.nccl.backend import NcclBackend
from ..communicator import Communicator
from ..fault.flight_recorder import OpInfo, replay_of
from ..ops.calls import Call, in_group
from ..ops.state import State
from .cuda_graph import DriverGraph, Pool, Temporaries, TorchGraph


class Graph:
    """What `capture` recorded. `pool` can be given to a later capture."""

    def __init__(self, comms: tuple[Communicator, ...], engine: NcclBackend, pool: Pool) -> None:
        self.pool = pool
        self._comms = comms
        self._stream = engine.streams.own.ptr
        self._current_stream: Callable[[], int] | None = None
        self._memory: list[Any] = []
        self._ranges: set[tuple[int, int]] = set()  # of the addresses that its calls use
        self._calls: dict[State, list[OpInfo]] = {comm._dispatcher: [] for comm in comms}
        self._executable: TorchGraph | DriverGraph | None = None

    def replay(self, stream: Any = None) -> None:
        """Run the graph once, on `stream` or else the current one. Every rank must replay its own."""
        for comm in self._comms:
            comm._dispatcher.require_open("replay")
            if in_group() or comm._dispatcher.capture:
                raise ArgumentError("replay: it cannot be inside group() or a capture")
        if self._executable is None:
            raise ClosedError("replay: the graph is closed, or its capture failed")
        dispatcher = self._comms[0]._dispatcher
        if stream is not None:
            handle = dispatcher.handle_of(stream, "replay")
        elif self._current_stream:
            handle = self._current_stream()
        else:
            handle = next(filter(None, current_streams(dispatcher.engine.device)), 0)
        streams = self._comms[0]._engine.streams
        assert streams
        owner = {handle: ((stream, streams.owner_of_current()), True)}
        with ExitStack() as stack:
            for state, calls in self._calls.items():
                stack.enter_context(state.launching("replay", calls, owner if calls else {}))
            self._executable.launch(handle)
        for comm in self._comms:
            streams = comm._engine.streams
            assert streams
            if stream is None:
                streams.note_current(handle)
            else:
                streams.keep(handle, (stream, self.pool, self._memory))

    def close(self) -> None:
        """Free the graph. Closing one of its communicators does this too."""
        executable, self._executable = self._executable, None
        if executable:
            executable.destroy()
        self._memory, self._ranges = [], set()

    def _uses(self, start: int, end: int) -> bool:
        return any(low < end and start < high for low, high in self._ranges)

    def _admit(self, temporaries: Temporaries, call: Call) -> Call:
        """Put a call on a captured stream, and note the memory that the graph will use."""
        streams, route = call.work.engine.streams, call.route
        if not streams.capturing(call.work.stream):
            if call.stream is not None:
                raise ArgumentError(f"{route.name}: stream is {call.stream!r}, expected one in the capture")
            call = call.on(self._stream)
        self._ranges.update(span[:2] for span in call.spans)
        self._calls[call.dispatcher].append(route.plan.about)
        for kind, array in zip(route.kinds, call.arrays, strict=True):
            if call.aside or not temporaries.has(kind, array):
                self._memory.append(array)
            if not isinstance(kind, Foreign):
                self._current_stream = self._current_stream or kind.stream_reader(call.work.engine.device)
        return call


@contextmanager
def capture(*comms: Communicator, pool: Any = None) -> Iterator[Graph]:
    """FlightRecorder the block's torch or CuPy work and the calls of these communicators. Nothing runs until `replay`.

    `pool` is an earlier graph's `pool`, a torch graph pool handle or a CuPy memory pool.
    """
    engine = _engine_of(comms)
    graph = Graph(comms, engine, _pool_of(pool))
    for comm in comms:
        with comm._dispatcher.waiting("capture"):
            pass
    temporaries = Temporaries(graph.pool)
    admit = functools.partial(graph._admit, temporaries)
    with ExitStack() as stack:
        for comm in comms:
            stack.callback(comm._dispatcher.set, **comm._dispatcher.set(capture=admit))
            if watchdog := comm._engine.watchdog:  # it does see the replays of this graph
                stack.callback(setattr, watchdog, "blind", watchdog.blind)
        if cupy := sys.modules.get("cupy"):
            # A pool of its own, or CuPy would later hand the graph's temporaries to other arrays.
            graph.pool.cupy = graph.pool.cupy or cupy.cuda.MemoryPool()
            stack.enter_context(cupy.cuda.Device(engine.device))
            stack.enter_context(cupy.cuda.using_allocator(temporaries.cupy_malloc))
            stack.enter_context(engine.streams.own.for_cupy())
        if torch := torch_with_cuda():
            stack.enter_context(torch.cuda.stream(engine.streams.own.for_torch()))
        executable = TorchGraph(engine.gpu, graph.pool) if torch else DriverGraph(engine.gpu, engine.streams.own)
        try:
            yield graph
        except BaseException:
            with suppress(Exception):  # a spoilt capture fails to end; the first error is the one to show
                executable.end()
                executable.destroy()
            raise
        executable.end()
    graph._executable = executable
    graph._calls = {state: replay_of(calls) for state, calls in graph._calls.items()}
    for comm in comms:
        comm._lifetime.graphs.add(graph)
        if comm._dispatcher.closed:  # aborted meanwhile, and waiting for this graph to go
            graph.close()


def _engine_of(comms: tuple[Communicator, ...]) -> NcclBackend:
    if not comms or not all(isinstance(comm, Communicator) for comm in comms):
        raise ArgumentError(f"capture: got {comms!r}, expected one or more communicators")
    engine = comms[0]._engine
    if not isinstance(engine, NcclBackend) or any(comm.device != comms[0].device for comm in comms):
        devices = ", ".join(comm.device for comm in comms)
        raise ArgumentError(f"capture: the communicators are on {devices}, expected one GPU: it makes a CUDA graph")
    if in_group() or any(comm._dispatcher.capture for comm in comms):
        raise ArgumentError("capture: it cannot begin inside group() or another capture")
    return engine


def _pool_of(pool: Any) -> Pool:
    if pool is None or isinstance(pool, Pool):
        return pool or Pool()
    if isinstance(pool, tuple):
        return Pool(torch=pool)
    if hasattr(pool, "malloc"):
        return Pool(cupy=pool)
    raise ArgumentError(f"capture: pool is {pool!r}, expected a graph's pool, a torch pool handle or a CuPy pool")

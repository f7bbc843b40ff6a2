"""Timing and checking one collective at one size, by the method of nccl-tests."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..comm import Communicator, capture, internal
from ..comm.arrays.dtypes import to_numpy
from ..nccl import DataType
from . import patterns
from .buffers import SweepBuffers, slot_bytes
from .collectives import Collective, OpArgs
from .idle import while_idle
from .report import Timing
from .settings import SweepSettings

_MOST_PREPARED_GROUPS = 256  # a longer loop goes round these again
# By the value of -a: how the ranks' times become one.
_AVERAGES: dict[int, Callable[[list[float]], float]] = {0: lambda times: times[0], 1: statistics.fmean, 2: min, 3: max}


class Measurement:
    """One collective at one size, either in place or out of place. Every rank makes the same calls on it.

    Args:
        comm: The ranks.
        settings: How often to run and check it.
        buffers: The memory to run it on.
        collective: What to run.
        args: Its count, op and root.
        dtype: Its type.
        in_place: Whether the input and the output share memory.
        rotate: Whether each operation takes the buffers' next slot, to stay out of the cache.

    Attributes:
        nbytes: The size that the table shows, which is that of the larger of input and output.
    """

    def __init__(
        self, comm: Communicator, settings: SweepSettings, buffers: SweepBuffers, collective: Collective, args: OpArgs,
        dtype: DataType, in_place: bool, rotate: bool = True,
    ) -> None:  # fmt: skip
        self._comm = comm
        self._settings = settings
        self._buffers = buffers
        self._collective = collective
        self.args = args
        self._dtype = dtype
        self._in_place = in_place
        self._rotate = rotate
        self._result_is_undefined = in_place and not collective.works_in_place
        self._part_bytes = args.count * to_numpy(dtype).itemsize
        self._x_bytes = self._part_bytes * (args.ranks if collective.split_input else 1)
        self._out_bytes = self._part_bytes * (args.ranks if collective.split_output else 1)
        self.nbytes = max(self._x_bytes, self._out_bytes)

    def warm_up(self) -> None:
        """Enqueue the warm-up iterations."""
        self._make_loop(self._settings.warmup_iters)()

    def run(self) -> Timing:
        """Time the collective, and then check its result.

        Returns:
            The figures of all ranks together.
        """
        with self.loop() as run:
            seconds = self.time(run)
        return self.checked(seconds)

    @contextmanager
    def loop(self) -> Iterator[Callable[[], None]]:
        """Enqueue one untimed operation, and make the iterations ready.

        Returns:
            A context manager. It gives a function that enqueues the iterations, or with -G replays their graph once.
        """
        self._make_loop(1)()
        with self._from_a_graph_if_asked(self._make_loop(self._settings.iters, self._settings.agg_iters)) as run:
            yield run

    def time(self, run: Callable[[], None]) -> float:
        """Time the iterations.

        Args:
            run: What `loop` gave.

        Returns:
            The seconds of one operation, combined over the ranks.
        """
        comm, settings = self._comm, self._settings
        launches = settings.graph_launches or 1
        comm.barrier()
        seconds = self._seconds_of(run, launches) / (settings.iters * settings.agg_iters * launches)
        return _AVERAGES[settings.average](comm.all_gather_json(seconds))

    def _seconds_of(self, run: Callable[[], None], launches: int) -> float:
        """By the host's clock around them all."""
        start = time.perf_counter()
        for _ in range(launches):
            run()
        self._comm.synchronize()
        return time.perf_counter() - start

    def checked(self, seconds: float) -> Timing:
        """Check the collective's result.

        Args:
            seconds: The time of one operation.

        Returns:
            The figures of all ranks together.
        """
        alg_bw = self.nbytes / seconds / 1e9
        bus_bw = alg_bw * self._collective.bus_factor(self.args.ranks)
        return Timing(seconds * 1e6, alg_bw, bus_bw, self._count_wrong())

    def _input_and_output(self, index: int) -> tuple[Any, Any]:
        """The bytes of operation number `index`."""
        buffers = self._buffers
        slot = slot_bytes(self.nbytes)
        slots = buffers.nbytes // slot if self._rotate else 1
        x_start = out_start = (index % slots) * slot
        x_buffer = buffers.send
        if self._in_place and self._collective.works_in_place:
            # As NCCL defines "in place", the smaller of the two is this rank's part of the larger.
            # That suits symmetric windows too: the larger is the one that peers reach, at one offset on all ranks.
            x_buffer = buffers.recv
            if self._collective.split_output:
                x_start += self.args.rank * self._part_bytes
            if self._collective.split_input:
                out_start += self.args.rank * self._part_bytes
        return x_buffer[x_start : x_start + self._x_bytes], buffers.recv[out_start : out_start + self._out_bytes]

    def _prepare(self, index: int) -> list[Callable[[], object]]:
        """The prepared calls of operation number `index`."""
        x, out = (self._buffers.view_as(block, self._dtype) for block in self._input_and_output(index))
        calls = self._collective.calls(self.args, x, out)
        if self._result_is_undefined:
            return internal.prepare_over_one_buffer(self._comm, calls)
        return [self._comm.prepare(name, *args, **kwargs) for name, args, kwargs in calls]

    def _make_loop(self, iters: int, agg_iters: int = 1) -> Callable[[], None]:
        """A function that enqueues `iters` groups of `agg_iters` operations."""
        groups = []
        for number in range(min(iters, _MOST_PREPARED_GROUPS)):
            indices = range(number * agg_iters, (number + 1) * agg_iters)
            groups.append([call for index in indices for call in self._prepare(index)])

        def enqueue() -> None:
            for calls in itertools.islice(itertools.cycle(groups), iters):
                if len(calls) == 1:
                    calls[0]()
                    continue
                with self._comm.group():
                    for call in calls:
                        call()

        return enqueue

    @contextmanager
    def _from_a_graph_if_asked(self, run: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """`run` itself, or with -G the replay of a graph of it."""
        if not self._settings.graph_launches:
            yield run
            return
        with while_idle(self._comm), capture(self._comm) as graph:
            run()
        yield graph.replay
        with while_idle(self._comm):
            graph.close()

    def _count_wrong(self) -> int | None:
        """How many elements came out wrong, over all ranks and checks. None if there is no check."""
        if not self._settings.checks or self._result_is_undefined:
            return None
        wrong_here = sum(self._check(seed) for seed in range(self._settings.checks))
        return sum(self._comm.all_gather_json(wrong_here))

    def _check(self, seed: int) -> int:
        """Run the operation once on known inputs, and count this rank's wrong elements."""
        comm, args = self._comm, self.args
        op = args.op if self._collective.reduces else "none"
        x, out = self._input_and_output(0)
        with while_idle(comm):
            out[...] = 0xFF  # no right result has these bits
            self._buffers.fill(x, patterns.pattern(self._dtype, op, args.rank, args.ranks, seed))
        with self._from_a_graph_if_asked(self._make_loop(1)) as run:
            run()
        wrong = 0
        with while_idle(comm):
            for index, source in enumerate(self._collective.expected(args)):
                pattern = patterns.pattern(self._dtype, op, source.rank, args.ranks, seed)
                expected = np.roll(pattern, -source.part * args.count)  # the pattern from where that part begins
                part = out[index * self._part_bytes : (index + 1) * self._part_bytes]
                wrong += self._buffers.count_wrong(part, expected, patterns.tolerance(self._dtype, op))
        return wrong

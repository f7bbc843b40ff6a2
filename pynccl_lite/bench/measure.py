"""Timing and checking one collective at one size, by the method of nccl-tests."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..comm import Communicator, capture, internal
from ..comm.arrays.dtypes import DTYPES
from ..nccl import DataType
from . import values
from .collectives import Case, Collective
from .memory import Memory
from .settings import Settings

_DISTINCT_GROUPS = 256
_AVERAGES: tuple[Callable[[list[float]], float], ...] = (lambda times: times[0], statistics.fmean, min, max)


def slot_bytes(nbytes: int) -> int:
    """Room for one operation, keeping the next one aligned."""
    return -(-max(nbytes, 1) // 256) * 256


class Trial:
    def __init__(
        self, comm: Communicator, settings: Settings, memory: Memory, collective: Collective, case: Case,
        dtype: DataType, in_place: bool,
    ) -> None:  # fmt: skip
        self._comm = comm
        self._settings = settings
        self._memory = memory
        self._collective = collective
        self.case = case
        self._dtype = dtype
        self._in_place = in_place
        self._itemsize = DTYPES[dtype].itemsize
        self._x_bytes, self._out_bytes = (size * self._itemsize for size in collective.elements(case))
        self.nbytes = max(self._x_bytes, self._out_bytes)

    def _blocks(self, index: int) -> tuple[Any, Any]:
        """Input and output of the index-th operation. They move along the buffers, to stay out of the cache."""
        slot = slot_bytes(self.nbytes)
        x_start = out_start = index % (self._memory.nbytes // slot) * slot
        source = self._memory.send
        if self._in_place and self._collective.works_in_place:
            source, own_part = self._memory.recv, self.case.rank * self.case.count * self._itemsize
            x_start += own_part if self._collective.split_output else 0
            out_start += own_part if self._collective.split_input else 0
        return source[x_start : x_start + self._x_bytes], self._memory.recv[out_start : out_start + self._out_bytes]

    def _prepared(self, index: int) -> list[Callable[[], object]]:
        x, out = (self._memory.typed(block, self._dtype) for block in self._blocks(index))
        calls = self._collective.calls(self.case, x, out)
        if self._in_place and not self._collective.works_in_place:
            return internal.prepare_over_one_buffer(self._comm, calls)
        return [self._comm.prepare(name, *args, **kwargs) for name, args, kwargs in calls]

    def loop(self, iters: int, agg_iters: int = 1) -> Callable[[], None]:
        """A function that enqueues `iters` groups of `agg_iters` operations."""
        groups = [
            [call for index in range(first, first + agg_iters) for call in self._prepared(index)]
            for first in range(0, min(iters, _DISTINCT_GROUPS) * agg_iters, agg_iters)
        ]

        def enqueue() -> None:
            for calls in itertools.islice(itertools.cycle(groups), iters):
                if len(calls) == 1:
                    calls[0]()
                    continue
                with self._comm.group():
                    for call in calls:
                        call()

        return enqueue

    def seconds(self) -> float:
        """Of one operation, by the host's clock around the whole loop, combined over the ranks."""
        comm, settings = self._comm, self._settings
        self.loop(1)()
        run, graph = self.loop(settings.iters, settings.agg_iters), None
        if settings.graph_launches:
            with capture(comm) as graph:
                run()
            run = graph.replay
        launches = settings.graph_launches or 1
        comm.barrier()
        start = time.perf_counter()
        for _ in range(launches):
            run()
        comm.synchronize()
        elapsed = (time.perf_counter() - start) / (settings.iters * settings.agg_iters * launches)
        if graph:
            graph.close()
        return _AVERAGES[settings.average](comm.all_gather_json(elapsed))

    def wrong(self) -> int | None:
        """How many elements came out wrong, over all ranks and checks. None if there is no check."""
        if not self._settings.checks or (self._in_place and not self._collective.works_in_place):
            return None
        return sum(self._comm.all_gather_json(sum(map(self._check, range(self._settings.checks)))))

    def _check(self, seed: int) -> int:
        comm, case, (x, out) = self._comm, self.case, self._blocks(0)
        op = case.op if self._collective.reduces else "none"
        out[...] = 0xFF  # no right answer has these bits
        self._memory.fill(x, values.pattern(self._dtype, op, case.rank, case.ranks, seed))
        run = self.loop(1)
        if self._settings.graph_launches:
            with capture(comm) as graph:
                run()
            run = graph.replay
        run()
        comm.synchronize()
        wrong, part_bytes = 0, case.count * self._itemsize
        for index, source in enumerate(self._collective.sources(case)):
            expected = np.roll(
                values.pattern(self._dtype, op, source.rank, case.ranks, seed), -source.part * case.count
            )
            part = out[index * part_bytes : (index + 1) * part_bytes]
            wrong += self._memory.count_wrong(part, expected, values.tolerance(self._dtype, op))
        return wrong

"""Timing replays by the GPU's clock, for ranks that are threads.

They take turns at the interpreter and meet before each replay, which can take longer than the replay itself. By the
host's clock, all algorithms would then seem equally slow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...comm import internal
from ...cuda.stopwatch import GraphStopwatch
from ..measure import Measurement


class GpuTimedMeasurement(Measurement):
    """A measurement with -G, of a collective that no rank can finish before all have begun it."""

    @contextmanager
    def loop(self) -> Iterator[Callable[[], None]]:
        """As for any measurement, but the graph times its iterations itself.

        Returns:
            A context manager. It gives a function that replays the graph once.
        """
        nccl = internal.nccl_info(self._comm)
        assert nccl
        stream = internal.stream_handle(self._comm, self._comm.stream, "bench")
        one, iterations = self._make_loop(1), self._make_loop(self._settings.iters)
        self._stopwatch = GraphStopwatch(nccl.gpu)

        def timed() -> None:
            one()  # it waits for the last rank's replay to begin
            with self._stopwatch.around(stream):
                iterations()

        one()
        with self._from_a_graph_if_asked(timed) as replay:
            yield replay
        self._stopwatch.free()

    def _seconds_of(self, run: Callable[[], None], launches: int) -> float:
        seconds = 0.0
        for _ in range(launches):
            run()
            self._comm.synchronize()
            seconds += self._stopwatch.seconds()
        return seconds

"""One rank's part in a race. Every rank builds the same report, and rank 0 prints it as it grows."""

import statistics
from contextlib import ExitStack

from ...comm import Communicator
from ...comm.arrays.dtypes import to_numpy
from ..collectives import OpArgs
from ..idle import wait_until_idle
from ..measure import Measurement
from ..report import Timing
from ..sweep import set_up
from ..table import print_on_rank_0
from . import contenders, table
from .gpu_clock import GpuTimedMeasurement
from .report import RaceReport, RaceRow
from .settings import WINDOWS, RaceSettings


def run_race(comm: Communicator, race: RaceSettings) -> RaceReport:
    """Measure and check each algorithm at each size. Every rank calls it.

    Args:
        comm: The ranks.
        race: What to measure.

    Returns:
        The results, which are the same on every rank.

    Raises:
        ArgumentError: The first size does not fit in memory.
        Error: An algorithm that was named cannot run, standard output was closed, or a rank failed.
    """
    setup = set_up(comm, race.sweep, sets_of_buffers=2 if WINDOWS in race.algorithms else 1)
    settings = setup.settings
    ready, left_out = contenders.prepare(comm, race, setup)
    report = RaceReport(settings, setup.hardware, setup.notes, list(ready), left_out)
    print_on_rank_0(comm, table.header(report))
    dtype = settings.dtypes[0]
    itemsize = to_numpy(dtype).itemsize
    measure = GpuTimedMeasurement if report.by_the_gpus_clock else Measurement
    for nbytes in settings.sizes:
        args = OpArgs(comm.rank, comm.world_size, nbytes // itemsize, "sum", -1)
        # The ranks compare each unforeseen place in a window, which would slow the eager calls of one algorithm alone.
        measurements = {
            name: measure(comm, settings, buffers, collective, args, dtype, in_place=False, rotate=False)
            for name, (collective, buffers) in ready.items()
        }
        row = RaceRow(args.count * itemsize, args.count, _take_turns(comm, measurements, settings.cycles))
        report.rows.append(row)
        print_on_rank_0(comm, table.row_line(row))
    print_on_rank_0(comm, table.footer(report))
    return report


def _take_turns(comm: Communicator, measurements: dict[str, Measurement], turns: int) -> dict[str, Timing]:
    """Each one's median turn. A drift of the GPU's clock, or a busy moment, then favours none of them."""
    seconds: dict[str, list[float]] = {name: [] for name in measurements}
    with ExitStack() as stack:
        loops = {}
        for name, measurement in measurements.items():
            wait_until_idle(comm)  # connecting for a new size allocates
            measurement.warm_up()
            loops[name] = stack.enter_context(measurement.loop())
        for _ in range(turns):
            for name, run in loops.items():
                run()  # untimed: a graph's first replay uploads it, and another algorithm has just had the caches
                seconds[name].append(measurements[name].time(run))
    return {name: measurement.checked(statistics.median(seconds[name])) for name, measurement in measurements.items()}

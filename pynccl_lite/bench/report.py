"""The results of a sweep, and their form in nccl-tests' JSON."""

import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .settings import SweepSettings

_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


def label_for(ranks: int, *, on_gpus: bool, shared: bool) -> str:
    """Say what the figures were measured on. Every output carries this, so that none is mistaken for a real link's.

    Args:
        ranks: The number of ranks.
        on_gpus: Whether they ran NCCL, and not the host engine.
        shared: Whether some of them had the same GPU.

    Returns:
        One line.
    """
    if not on_gpus:
        return f"host engine, {ranks} CPU rank(s) over Unix sockets: the times say nothing of NCCL or of any GPU"
    if shared:
        return f"nccl engine, {ranks} ranks on a shared GPU, over sockets: no measure of NVLink or InfiniBand"
    if ranks == 1:
        return "nccl engine, 1 rank: a collective is a copy within one GPU, or in place nothing at all"
    return f"nccl engine, {ranks} ranks, one GPU each"


class Timing(NamedTuple):
    """What one measurement found. The fields' names are keys of the JSON."""

    time: float  # microseconds
    alg_bw: float  # GB/s
    bus_bw: float
    nwrong: int | None  # None if the result was not checked


class SweepRow(NamedTuple):
    """One row of the table. The fields' names are keys of the JSON."""

    size: int
    count: int  # type: ignore[assignment]
    type: str
    redop: str
    root: int
    out_of_place: Timing
    in_place: Timing


@dataclass
class CollectiveResult:
    """The rows of one collective, and their totals."""

    name: str
    min_bus_bw: float | None
    rows: list[SweepRow] = field(default_factory=list)
    wrong: int = 0
    _bus_bw_sum: float = 0.0
    _timings: int = 0

    def add(self, row: SweepRow, *, keep: bool) -> None:
        """Count a row in the totals.

        Args:
            row: The results at one size.
            keep: Whether to list it in `rows` too. An endless sweep would run out of memory.
        """
        if keep:
            self.rows.append(row)
        for timing in (row.out_of_place, row.in_place):
            self.wrong += timing.nwrong or 0
            self._bus_bw_sum += timing.bus_bw
            self._timings += 1

    @property
    def bus_bw(self) -> float:
        """The mean bus bandwidth of all rows, in place and out of place."""
        return self._bus_bw_sum / self._timings

    @property
    def fast_enough(self) -> bool:
        """Whether `bus_bw` reaches the minimum, if there is one."""
        return self.min_bus_bw is None or self.bus_bw >= self.min_bus_bw


@dataclass
class SweepReport:
    """A whole sweep: how it was set up, and the results of each collective."""

    settings: SweepSettings
    devices: list[dict[str, Any]]  # by rank, under nccl-tests' keys
    nccl_version: int | None  # None on the host engine
    shared_gpu: bool
    notes: list[str]  # where `settings` departs from the flags
    results: list[CollectiveResult] = field(default_factory=list)
    start_time: str = field(default_factory=lambda: time.strftime(_TIME_FORMAT))

    @property
    def engine(self) -> str:
        """Either "nccl" or "host"."""
        return "host" if self.nccl_version is None else "nccl"

    @property
    def label(self) -> str:
        """What the figures were measured on."""
        return label_for(len(self.devices), on_gpus=self.engine == "nccl", shared=self.shared_gpu)

    @property
    def passed(self) -> bool:
        """Whether every value was right, and every collective fast enough."""
        return all(result.fast_enough and not result.wrong for result in self.results)

    def as_json(self) -> dict[str, Any]:
        """Return the report under the keys of nccl-tests' JSON, with a few of our own."""
        wrong = sum(result.wrong for result in self.results)
        fast_enough = all(result.fast_enough for result in self.results)
        return {
            "version": 3,
            "start_time": self.start_time,
            "args": sys.argv,
            # nccl-tests writes the whole environment, which may hold secrets.
            "env": [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")],
            "nccl_version": self.nccl_version,
            "engine": self.engine,
            "shared_gpu": self.shared_gpu,
            "label": self.label,
            "config": self._config_json(),
            "results": [self._row_json(result.name, row) for result in self.results for row in result.rows],
            "out_of_bounds": {"count": wrong, "okay": not wrong},
            "average_bus_bandwidth": {
                "bandwidth": sum(result.bus_bw for result in self.results) / len(self.results),
                "okay": "unchecked" if self.settings.min_bus_bw is None else fast_enough,
            },
            "errors": [],
            "end_time": time.strftime(_TIME_FORMAT),
        }

    def _config_json(self) -> dict[str, Any]:
        settings = self.settings
        sizes = settings.sizes
        step = {"step_factor": sizes.factor} if sizes.factor > 1 else {"step_bytes": sizes.step}
        return {
            "nthreads": 1,
            "ngpus": 1,  # in each process
            "minimum_bytes": sizes.first,
            "maximum_bytes": sizes.last,
            **step,
            "warmup_iters": settings.warmup_iters,
            "iterations": settings.iters,
            "aggregated_iterations": settings.agg_iters,
            "validation": settings.checks,
            "graph": settings.graph_launches,
            "blocking_collectives": False,
            "per_iter_timing": False,
            "per_iter_skip": 0,
            "parallel_init": False,
            "array": settings.array,
            "devices": self.devices,
        }

    def _row_json(self, collective: str, row: SweepRow) -> dict[str, Any]:
        return row._asdict() | {
            "root": f"{row.root:6}",  # a padded string, as in nccl-tests
            "out_of_place": row.out_of_place._asdict(),
            "in_place": row.in_place._asdict(),
            "actual_iterations": self.settings.iters,
            "experiment_name": collective,
        }

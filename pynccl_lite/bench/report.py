"""The results of a sweep, and their form in nccl-tests' JSON."""

import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .settings import Settings

_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


def label_for(ranks: int, *, on_gpus: bool, shared: bool) -> str:
    """What the figures are figures of. It goes wherever they do."""
    if not on_gpus:
        return f"host engine, {ranks} CPU rank(s) over Unix sockets: the times say nothing of NCCL or of any GPU"
    if shared:
        return f"nccl engine, {ranks} ranks on a shared GPU, over sockets: no measure of NVLink or InfiniBand"
    if ranks == 1:
        return "nccl engine, 1 rank: a collective is a copy within one GPU, or in place nothing at all"
    return f"nccl engine, {ranks} ranks, one GPU each"


class Timing(NamedTuple):
    time: float  # microseconds
    alg_bw: float  # GB/s
    bus_bw: float
    nwrong: int | None


class Row(NamedTuple):
    size: int
    count: int  # type: ignore[assignment]
    type: str
    redop: str
    root: int
    out_of_place: Timing
    in_place: Timing


@dataclass
class Section:
    """The sweep of one collective."""

    name: str
    pass_mark: float | None
    rows: list[Row] = field(default_factory=list)
    wrong: int = 0
    _bus_total: float = 0.0
    _timings: int = 0

    def add(self, row: Row, *, keep: bool) -> None:
        if keep:
            self.rows.append(row)
        for timing in (row.out_of_place, row.in_place):
            self.wrong += timing.nwrong or 0
            self._bus_total += timing.bus_bw
            self._timings += 1

    @property
    def bus_bw(self) -> float:
        return self._bus_total / self._timings

    @property
    def fast_enough(self) -> bool:
        return self.pass_mark is None or self.bus_bw >= self.pass_mark


@dataclass
class Report:
    settings: Settings
    devices: list[dict[str, Any]]
    nccl_version: int | None  # None on the host engine
    shared_gpu: bool
    notes: list[str]
    sections: list[Section] = field(default_factory=list)
    start_time: str = field(default_factory=lambda: time.strftime(_TIME_FORMAT))

    @property
    def engine(self) -> str:
        return "host" if self.nccl_version is None else "nccl"

    @property
    def label(self) -> str:
        return label_for(len(self.devices), on_gpus=self.engine == "nccl", shared=self.shared_gpu)

    @property
    def passed(self) -> bool:
        return all(section.fast_enough and not section.wrong for section in self.sections)

    def as_json(self) -> dict[str, Any]:
        settings, sizes = self.settings, self.settings.sizes
        wrong = sum(section.wrong for section in self.sections)
        fast_enough = all(section.fast_enough for section in self.sections)
        return {
            "version": 3,
            "start_time": self.start_time,
            "args": sys.argv,
            # nccl-tests writes the whole environment, secrets and all.
            "env": [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")],
            "nccl_version": self.nccl_version,
            "engine": self.engine,
            "shared_gpu": self.shared_gpu,
            "label": self.label,
            "config": {
                "nthreads": 1,
                "ngpus": 1,  # a process
                "minimum_bytes": sizes.first,
                "maximum_bytes": sizes.last,
                **({"step_factor": sizes.factor} if sizes.factor > 1 else {"step_bytes": sizes.step}),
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
            },
            "results": [
                row._asdict()
                | {
                    "root": f"{row.root:6}",
                    "out_of_place": row.out_of_place._asdict(),
                    "in_place": row.in_place._asdict(),
                    "actual_iterations": settings.iters,
                    "experiment_name": section.name,
                }
                for section in self.sections
                for row in section.rows
            ],
            "out_of_bounds": {"count": wrong, "okay": not wrong},
            "average_bus_bandwidth": {
                "bandwidth": sum(section.bus_bw for section in self.sections) / len(self.sections),
                "okay": "unchecked" if settings.pass_mark is None else fast_enough,
            },
            "errors": [],
            "end_time": time.strftime(_TIME_FORMAT),
        }

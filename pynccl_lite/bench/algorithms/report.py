"""The results of a race, and their form in JSON and CSV."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...cluster.sharing import Sharing
from ..hardware import CSV_COLUMNS
from ..report import Setup, Timing
from ..settings import TYPE_NAMES
from .recommendation import Recommendation, recommend
from .settings import LOW_LATENCY, NCCL

_COLUMNS = ("algorithm", "size", "count", "type", "launch", "clock", *Timing._fields)


class RaceRow(NamedTuple):
    """One row of the table."""

    size: int
    count: int  # type: ignore[assignment]
    timings: dict[str, Timing]  # by algorithm


@dataclass
class RaceReport(Setup):
    """A whole race: how it was set up, and the results at each size."""

    algorithms: list[str]  # those that ran
    left_out: dict[str, str]  # why each of the others could not
    rows: list[RaceRow] = field(default_factory=list)

    @property
    def type_name(self) -> str:
        """The elements' type, as nccl-tests names it."""
        return TYPE_NAMES[self.settings.dtypes[0]]

    @property
    def by_the_gpus_clock(self) -> bool:
        """Whether the times are the GPU's own, as they are for the replays of thread ranks."""
        return bool(self.settings.graph_launches) and self.hardware.sharing is Sharing.THREADS

    @property
    def method(self) -> str:
        """What was timed, for the table and the plot."""
        launch = "replayed from CUDA graphs" if self.settings.graph_launches else "called eagerly"
        launch += ", by the GPU's clock" if self.by_the_gpus_clock else ""
        return f"Out-of-place sums of {self.type_name}, {launch}; the median of {self.settings.cycles} turn(s)"

    @property
    def wrong(self) -> int:
        """The wrong elements of all algorithms and sizes."""
        return sum(timing.nwrong or 0 for row in self.rows for timing in row.timings.values())

    @property
    def recommendation(self) -> Recommendation:
        """What follows for `enable_low_latency`."""
        if self.wrong:
            return Recommendation(None, "No max_bytes is recommended, since values were wrong")
        if not {NCCL, LOW_LATENCY} <= set(self.algorithms):
            return Recommendation(
                None, f"No max_bytes is recommended: that takes the times of both {NCCL} and {LOW_LATENCY}"
            )
        return recommend([(row.size, row.timings[NCCL].time, row.timings[LOW_LATENCY].time) for row in self.rows])

    def as_json(self) -> dict[str, Any]:
        """Return the report, between the keys with which nccl-tests' JSON begins and ends."""
        recommendation = self.recommendation
        results = {
            "config": self.config_json() | {"turns": self.settings.cycles},
            "algorithms": self.algorithms,
            "left_out": self.left_out,
            "results": [dict(zip(_COLUMNS, cells, strict=True)) for cells in self._cells()],
            "out_of_bounds": {"count": self.wrong, "okay": not self.wrong},
            "recommendation": recommendation._asdict() | {"call": recommendation.call},
        }
        return self.hardware.around_json(results)

    def csv_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield the columns' names, and then a row for each size and algorithm."""
        yield *_COLUMNS, *CSV_COLUMNS, "label"
        for cells in self._cells():
            yield *cells, *self.hardware.csv_cells(), self.hardware.label

    def _cells(self) -> Iterator[tuple[Any, ...]]:
        launch = "graph" if self.settings.graph_launches else "eager"
        clock = "gpu" if self.by_the_gpus_clock else "host"
        for row in self.rows:
            for name, timing in row.timings.items():
                yield name, row.size, row.count, self.type_name, launch, clock, *timing

"""Writing a sweep's report as JSON, CSV and a plot."""

import csv
import importlib.util
import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..errors import ArgumentError, spell_bytes
from .report import SweepReport, SweepRow

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_CSV_COLUMNS = (
    *("collective", "size", "count", "type", "redop", "root", "placement"),
    *("time", "alg_bw", "bus_bw", "nwrong", "ranks", "engine", "shared_gpu"),
)


@dataclass(frozen=True)
class OutputFiles:
    """The files that the flags ask for. Each is None unless it is wanted."""

    new_json: Path | None = None  # -J: if the file exists, a number is appended to the name, as in nccl-tests
    json: Path | None = None
    csv: Path | None = None
    plot: Path | None = None

    def check(self, *, endless: bool) -> None:
        """Check the files before the sweep, so that its results are not lost to a mistyped name.

        Args:
            endless: Whether the sweep never ends.

        Raises:
            ArgumentError: Some file could not be written, or would never be.
        """
        paths = [path for path in (self.new_json, self.json, self.csv, self.plot) if path]
        if paths and endless:
            raise ArgumentError(f"-N 0 never ends, so {paths[0]} would never be written")
        if len({path.resolve() for path in paths}) < len(paths):
            raise ArgumentError("two outputs name the same file")
        for path in paths:
            if not _is_writable(path):
                raise ArgumentError(f"cannot write {path}: expected a file in a folder that exists and is writable")
        if self.plot and self.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise ArgumentError(f"--plot is {self.plot}, expected a name that ends in {', '.join(_PLOT_SUFFIXES)}")
        if self.plot and importlib.util.find_spec("matplotlib") is None:
            raise ArgumentError("--plot needs matplotlib: install it, or the extra 'plot'")

    def write(self, report: SweepReport) -> None:
        """Write each file, and print its name.

        Args:
            report: The results of a finished sweep.
        """
        for path, write in (
            (_unused_name(self.new_json) if self.new_json else None, _write_json),
            (self.json, _write_json),
            (self.csv, _write_csv),
            (self.plot, _write_plot),
        ):
            if path:
                write(report, path)
                print(f"# Wrote {path}", flush=True)


def _is_writable(path: Path) -> bool:
    if path.is_dir() or not path.parent.is_dir():
        return False
    return os.access(path if path.exists() else path.parent, os.W_OK)


def _unused_name(path: Path) -> Path:
    """The first of PATH, PATH.0, PATH.1 and so on that does not exist."""
    candidate = path
    number = 0
    while candidate.exists():
        candidate = Path(f"{path}.{number}")
        number += 1
    return candidate


def _write_json(report: SweepReport, path: Path) -> None:
    path.write_text(json.dumps(report.as_json(), indent=1) + "\n")


def _write_csv(report: SweepReport, path: Path) -> None:
    setup = (len(report.devices), report.engine, report.shared_gpu)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_CSV_COLUMNS)
        for result in report.results:
            for row in result.rows:
                operation = (result.name, row.size, row.count, row.type, row.redop, row.root)
                writer.writerow((*operation, "out_of_place", *row.out_of_place, *setup))
                writer.writerow((*operation, "in_place", *row.in_place, *setup))


def _curves(report: SweepReport) -> dict[str, list[SweepRow]]:
    """The rows of each curve, by its name in the legend. A logarithmic axis has no place for size 0."""
    curves = defaultdict(list)
    for result in report.results:
        for row in result.rows:
            name = f"{result.name} {row.type}"
            if row.redop != "none":
                name += f" {row.redop}"
            if row.root >= 0:
                name += f" root {row.root}"
            if row.size > 0:
                curves[name].append(row)
    return curves


def _write_plot(report: SweepReport, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    curves = _curves(report)
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for name, rows in curves.items():
        rows.sort(key=lambda row: row.size)
        sizes = [row.size for row in rows]
        (line,) = axes.plot(sizes, [row.out_of_place.bus_bw for row in rows], "o-", markersize=4, label=name)
        axes.plot(sizes, [row.in_place.bus_bw for row in rows], "x--", markersize=4, color=line.get_color())
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: spell_bytes(size)))
    axes.set(xlabel="size (solid: out of place, dashed: in place)", ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    axes.set_title(f"{report.devices[0]['device_info']}\n{report.label}", fontsize=10)
    axes.grid(alpha=0.3)
    if curves:
        axes.legend(fontsize=8, ncols=1 + len(curves) // 20)
    figure.savefig(path, dpi=120)

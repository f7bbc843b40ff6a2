"""A report as JSON, CSV and a plot."""

import csv
import importlib.util
import itertools
import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..errors import ArgumentError, spell_bytes
from .report import Report, Row, Timing

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Files:
    new_json: Path | None = None  # never written over, as in nccl-tests
    json: Path | None = None
    csv: Path | None = None
    plot: Path | None = None

    def check(self, *, endless: bool) -> None:
        """Before the sweep, so that its results are not lost to a mistyped name."""
        paths = [path for path in (self.new_json, self.json, self.csv, self.plot) if path]
        if paths and endless:
            raise ArgumentError(f"-N 0 never ends, so {paths[0]} would never be written")
        if len({path.resolve() for path in paths}) < len(paths):
            raise ArgumentError("two outputs name the same file")
        for path in paths:
            if (
                path.is_dir()
                or not path.parent.is_dir()
                or not os.access(path if path.exists() else path.parent, os.W_OK)
            ):
                raise ArgumentError(f"cannot write {path}: expected a file in a folder that exists and is writable")
        if self.plot and self.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise ArgumentError(f"--plot is {self.plot}, expected a name that ends in {', '.join(_PLOT_SUFFIXES)}")
        if self.plot and importlib.util.find_spec("matplotlib") is None:
            raise ArgumentError("--plot needs matplotlib: install it, or the extra 'plot'")

    def write(self, report: Report) -> None:
        for path, write in (
            (self.new_json and _unused(self.new_json), _write_json),
            (self.json, _write_json),
            (self.csv, _write_csv),
            (self.plot, _write_plot),
        ):
            if path:
                write(report, path)
                print(f"# Wrote {path}", flush=True)


def _unused(path: Path) -> Path:
    names = itertools.chain([path], (Path(f"{path}.{number}") for number in itertools.count()))
    return next(name for name in names if not name.exists())


def _write_json(report: Report, path: Path) -> None:
    path.write_text(json.dumps(report.as_json(), indent=1) + "\n")


def _write_csv(report: Report, path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("collective", *Row._fields[:5], "placement", *Timing._fields, "ranks", "engine", "shared_gpu"))
        setting = len(report.devices), report.engine, report.shared_gpu
        for section in report.sections:
            for row, placement in itertools.product(section.rows, Row._fields[5:]):
                writer.writerow((section.name, *row[:5], placement, *getattr(row, placement), *setting))


def _write_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    series: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for section in report.sections:
        for row in section.rows:
            if row.size:
                root = f"root {row.root}" if row.root >= 0 else ""
                series[section.name, row.type, row.redop.replace("none", ""), root].append(row)
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for words, rows in series.items():
        rows.sort(key=lambda row: row.size)
        sizes, name = [row.size for row in rows], " ".join(filter(None, words))
        (line,) = axes.plot(sizes, [row.out_of_place.bus_bw for row in rows], "o-", markersize=4, label=name)
        axes.plot(sizes, [row.in_place.bus_bw for row in rows], "x--", markersize=4, color=line.get_color())
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: spell_bytes(size)))
    axes.set(xlabel="size (solid: out of place, dashed: in place)", ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    axes.set_title(f"{report.devices[0]['device_info']}\n{report.label}", fontsize=10)
    axes.grid(alpha=0.3)
    if series:
        axes.legend(fontsize=8, ncols=1 + len(series) // 20)
    figure.savefig(path, dpi=120)

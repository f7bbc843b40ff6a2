"""A report as a folder of tables, a manifest, a summary and a plot."""

import csv
import importlib.util
import json
import os
import sys
from pathlib import Path

from ...errors import ArgumentError
from .report import Report
from .summary import summary
from .tables import FACTORS, NAMES

_MANIFEST, _SUMMARY, _PLOT = "manifest.json", "summary.md", "zero_study.png"


def make_folder(folder: Path) -> None:
    """Before the study, so that its results are not lost to a mistyped name."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"--out is {folder}, expected a folder or a place for one: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ArgumentError(f"--out is {folder}, expected a folder that is writable")
    for name in (*(f"{table}.csv" for table in NAMES), _MANIFEST, _SUMMARY, _PLOT):
        if (path := folder / name).exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ArgumentError(f"cannot write {path}: expected nothing there, or a writable file")


def write(report: Report, folder: Path) -> None:
    for name, rows in report.tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    (folder / _MANIFEST).write_text(json.dumps(report.verdict | report.manifest, indent=2) + "\n")
    (folder / _SUMMARY).write_text(summary(report))
    (folder / _PLOT).unlink(missing_ok=True)  # an earlier study's
    if importlib.util.find_spec("matplotlib"):
        _plot(report, folder / _PLOT)
    else:
        print(f"# No {_PLOT}, which needs matplotlib: install it, or the extra 'plot'", file=sys.stderr, flush=True)


def _plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    accounting, performance = report.tables["state_accounting"], report.tables["performance_summary"]
    names = [row["config"] for row in performance]
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    figure.suptitle(f"{report.manifest['hardware'][0]['name']}\n{report.manifest['label']}", fontsize=10)
    state, memory, time = figure.subplots(1, 3, sharey=True)
    state.invert_yaxis()
    for index, (factor, part) in enumerate(zip(FACTORS, ("parameters", "gradients", "optimizer"), strict=True)):
        left = [sum(row[before] for before in FACTORS[:index]) for row in accounting]
        state.barh(names, [row[factor] for row in accounting], left=left, label=part)
    for axes, bars in (
        (memory, {"peak": "peak_max_mib", "steady": "steady_median_mib"}),
        (time, {"step": "step_median_ms", "backward": "backward_median_ms"}),
    ):
        for (label, column), colour in zip(bars.items(), ("lightsteelblue", "slategray"), strict=True):
            axes.barh(names, [row[column] for row in performance], label=label, color=colour)
    time.plot([row["step_p95_ms"] for row in performance], names, "k|", label="step p95")
    for axes, title in ((state, "state over all ranks / P"), (memory, "MiB a rank"), (time, "median ms")):
        axes.set_xlabel(title)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8, frameon=False)
    figure.savefig(path, dpi=120)

"""The study behind `pynccl-lite zero-study`. Internal. Only the ranks import torch."""

import os
from pathlib import Path

from ...cluster.launch.placement import Placement
from ...comm import Communicator
from ...comm.start import start_or_join
from . import files
from .files import make_folder
from .formulas import estimate
from .plan import LAYERS, WIDTH, Plan
from .report import Report
from .summary import estimate_text, summary

__all__ = ["LAYERS", "WIDTH", "Plan", "Report", "estimate", "estimate_text", "make_folder", "run", "summary"]


def run(place: Placement, plan: Plan, folder: Path) -> Report:
    """Start or join the ranks, and write the results, whether or not the checks pass."""
    return start_or_join(place, _be_rank, plan, folder)


def _be_rank(comm: Communicator, plan: Plan, folder: Path) -> Report:
    if comm.device.type == "cpu":  # every timed step is profiled there, and each start and stop would be logged
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from .study import study

    report = study(comm, plan)
    if comm.rank == 0:
        files.write(report, folder)
    comm.barrier()
    return report

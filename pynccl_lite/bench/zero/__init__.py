"""The study behind `pynccl-lite zero-study`. Internal. Only the ranks import torch."""

import os
from pathlib import Path

from ...cluster.launch.placement import Placement
from ...comm import Communicator
from ...comm.start import start_or_join
from . import files
from .files import make_folder
from .formulas import estimate
from .report import StudyReport
from .settings import LAYERS, WIDTH, StudySettings
from .summary import estimate_text, summary

__all__ = [
    "LAYERS",
    "WIDTH",
    "StudyReport",
    "StudySettings",
    "estimate",
    "estimate_text",
    "make_folder",
    "run",
    "summary",
]


def run(placement: Placement, settings: StudySettings, folder: Path) -> StudyReport:
    """Start or join the ranks, run the study, and write its results, whether or not the checks pass.

    Args:
        placement: The ranks.
        settings: The model's size, and the steps to time.
        folder: Where rank 0 writes the results. `make_folder` has made it.

    Returns:
        The results.

    Raises:
        Error: A rank failed.
    """
    return start_or_join(placement, _run_rank, settings, folder)


def _run_rank(comm: Communicator, settings: StudySettings, folder: Path) -> StudyReport:
    if comm.device.type == "cpu":  # every timed step is profiled there, and each start and stop would be logged
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    from .study import run_study  # it imports torch

    report = run_study(comm, settings)
    if comm.rank == 0:
        files.write(report, folder)
    comm.barrier()
    return report

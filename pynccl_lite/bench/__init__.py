"""The bus bandwidth sweep behind `pynccl-lite bench`, and in `zero` the study behind `zero-study`. Internal."""

from .. import comm
from ..comm.start import start_or_join
from .files import Files
from .settings import Settings, Sizes
from .sweep import sweep

__all__ = ["Files", "Settings", "Sizes", "run"]


def run(settings: Settings, files: Files) -> bool:
    """Start or join the ranks, print the table, write the files, and tell whether the sweep passed."""
    if settings.placement.rank == 0:
        files.check(endless=settings.cycles == 0)
    return start_or_join(settings.placement, _be_rank, settings, files)


def _be_rank(joined: comm.Communicator, settings: Settings, files: Files) -> bool:
    report = sweep(joined, settings)
    if joined.rank == 0:
        files.write(report)
    joined.barrier()  # a launcher would kill rank 0 in mid-write if another rank exited with a failure
    return report.passed

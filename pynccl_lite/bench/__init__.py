"""The bus bandwidth sweep behind `pynccl-lite bench`. Internal."""

from typing import Any

from .. import comm
from .files import Files
from .settings import Settings, Sizes
from .sweep import sweep

__all__ = ["Files", "Settings", "Sizes", "run"]


def run(settings: Settings, files: Files) -> bool:
    """Start or join the ranks, print the table, write the files, and tell whether the sweep passed."""
    place = settings.placement
    if place.rank == 0:
        files.check(endless=settings.cycles == 0)
    options: dict[str, Any] = {"device": place.device, "timeout": place.timeout, "share_gpu": place.share_gpu}
    if not place.launched:
        return comm.spawn(_be_rank, place.ranks, (settings, files), **options)[0]
    with comm.init(**options) as joined:
        return _be_rank(joined, settings, files)


def _be_rank(joined: comm.Communicator, settings: Settings, files: Files) -> bool:
    report = sweep(joined, settings)
    if joined.rank == 0:
        files.write(report)
    joined.barrier()  # a launcher would kill rank 0 in mid-write if another rank exited with a failure
    return report.passed

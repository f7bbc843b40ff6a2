"""The bus bandwidth sweep behind `pynccl-lite bench`, and in `zero` the study behind `zero-study`. Internal."""

from collections.abc import Callable
from typing import Any, TypeVar

from .. import comm
from ..cluster.placement import Placement
from .files import Files
from .settings import Settings, Sizes
from .sweep import sweep

__all__ = ["Files", "Settings", "Sizes", "run", "start_or_join"]

Result = TypeVar("Result")


def start_or_join(place: Placement, function: Callable[..., Result], *args: object) -> Result:
    """Run `function(comm, *args)` on every rank. The result is this rank's, or rank 0's if they were started here."""
    options: dict[str, Any] = {"device": place.device, "timeout": place.timeout, "share_gpu": place.share_gpu}
    if not place.launched:
        return comm.spawn(function, place.ranks, args, **options)[0]
    with comm.init(**options) as joined:
        return function(joined, *args)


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

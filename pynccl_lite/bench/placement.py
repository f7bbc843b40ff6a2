"""How many ranks to run, and where."""

from dataclasses import dataclass

from .. import cuda
from ..cluster.deadline import checked_timeout
from ..cluster.job import detect
from ..errors import ArgumentError


@dataclass(frozen=True)
class Placement:
    ranks: int
    device: str  # "cuda" or "cpu"
    share_gpu: bool
    timeout: float
    launched: bool = False  # whether a launcher has started the ranks already
    rank: int = 0

    @property
    def has_own_gpus(self) -> bool:
        return self.device == "cuda" and not self.share_gpu


def choose_ranks(ranks: int | None, device: str | None, share_gpu: bool, timeout: float) -> Placement:
    """Unless told otherwise: the launcher's job; else all GPUs; else 2 ranks on a lone GPU or on the CPU."""
    if device not in (None, "cuda", "cpu"):
        raise ArgumentError(f"--device is {device!r}, expected cuda or cpu")
    if share_gpu and device == "cpu":
        raise ArgumentError("--share-gpu needs a GPU, but --device is cpu")
    gpus = 0 if device == "cpu" else cuda.device_count()
    if not gpus and (device == "cuda" or share_gpu):
        raise ArgumentError(
            f"{'--share-gpu' if share_gpu else '--device cuda'} needs a GPU, and this machine shows none"
        )
    device, timeout, job = "cuda" if gpus else "cpu", checked_timeout(timeout), detect()
    if job.launcher:
        if ranks not in (None, job.world_size):
            raise ArgumentError(f"--ranks is {ranks}, but {job.launcher} started {job.world_size}; leave it out")
        return Placement(job.world_size, device, share_gpu, timeout, launched=True, rank=job.rank)
    if ranks is None:
        ranks, share_gpu = (2, True) if share_gpu or gpus == 1 else (max(gpus, 2), False)
    if gpus and ranks > gpus and not share_gpu:
        raise ArgumentError(f"--ranks is {ranks}, but this machine shows {gpus} GPU(s); add --share-gpu to test on one")
    return Placement(ranks, device, share_gpu, timeout)

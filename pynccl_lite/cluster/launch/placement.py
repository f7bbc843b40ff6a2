"""How many ranks to run, and where."""

from dataclasses import dataclass

from ... import cuda
from ...errors import ArgumentError
from ...timing import DEFAULT_TIMEOUT
from ..deadline import checked_timeout
from ..job import detect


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


def check_device_flags(device: str | None, share_gpu: bool) -> None:
    """Refuse what is wrong on any machine."""
    if device not in (None, "cuda", "cpu"):
        raise ArgumentError(f"--device is {device!r}, expected cuda or cpu")
    if share_gpu and device == "cpu":
        raise ArgumentError("--share-gpu needs a GPU, but --device is cpu")


def choose_ranks(
    ranks: int | None, device: str | None, share_gpu: bool, timeout: float = DEFAULT_TIMEOUT, *, fewest: int = 1
) -> Placement:
    """Unless told otherwise: the launcher's job; else all GPUs; but `fewest` ranks, if need be on one GPU."""
    check_device_flags(device, share_gpu)
    gpus = 0 if device == "cpu" else cuda.device_count()
    if not gpus and (device == "cuda" or share_gpu):
        raise ArgumentError(
            f"{'--share-gpu' if share_gpu else '--device cuda'} needs a GPU, and this machine shows none"
        )
    device, timeout, job = "cuda" if gpus else "cpu", checked_timeout(timeout), detect()
    # A lone task of srun or mpirun has been given a machine rather than a rank.
    if job.world_size > 1 or job.launcher in ("torchrun", "pynccl-lite"):
        if ranks not in (None, job.world_size):
            raise ArgumentError(f"--ranks is {ranks}, but {job.launcher} started {job.world_size}; leave it out")
        return Placement(job.world_size, device, share_gpu, timeout, launched=True, rank=job.rank)
    if ranks is None:
        ranks, share_gpu = (2, True) if share_gpu or 0 < gpus < fewest else (max(gpus, fewest), False)
    if gpus and ranks > gpus and not share_gpu:
        raise ArgumentError(f"--ranks is {ranks}, but this machine shows {gpus} GPU(s); add --share-gpu to test on one")
    return Placement(ranks, device, share_gpu, timeout)

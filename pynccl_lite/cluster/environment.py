"""Environment variables: presets, those that let ranks share a GPU, and hiding a job's from its children."""

import atexit
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..errors import ArgumentError
from ..nccl.settings import settings
from .job import OUR_PORT, Job, detect

PRESETS = "cluster", "debug", "safe"

_JOB_NAMES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", OUR_PORT),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
)
_JOB_PREFIXES = (
    *("TORCHELASTIC_", "SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SUBMITIT_", "WANDB_"),
    *("OMPI_", "PMI_", "PMIX_", "HYDI_", "MPI_LOCAL"),
)
_CACHE = "pynccl_lite-triton-"
_FINDS_THE_CONTROLLER = "SLURM_CONF"  # and SLURM_CONF_SERVER


class Setting(NamedTuple):
    name: str
    value: str
    reason: str


def preset(name: str, job: Job | None = None) -> list[Setting]:
    """What a preset would set, and why, for a rank of `job` or else for this process."""
    if name == "cluster":
        return _cluster(job or detect())
    if name == "debug":
        return [
            Setting("NCCL_DEBUG", "INFO", "NCCL logs what it finds and chooses"),
            Setting("NCCL_DEBUG_SUBSYS", "INIT,ENV,NET,GRAPH,COLL", "with its transports, and every collective"),
            Setting("CUDA_LAUNCH_BLOCKING", "1", "a kernel's error is raised at the line that launched it"),
        ]
    if name == "safe":
        return [
            Setting("NCCL_P2P_DISABLE", "1", "copies between GPUs hang where PCIe ACS or an IOMMU intercepts them"),
            Setting("NCCL_IB_DISABLE", "1", "sockets work where InfiniBand or RoCE is set up wrongly"),
            Setting("NCCL_NET_GDR_LEVEL", "LOC", "no GPUDirect: network cards do not touch GPU memory"),
            Setting("NCCL_ALGO", "Ring", "the one algorithm that every collective has, on any hardware"),
        ]
    raise ArgumentError(f"preset is {name!r}, expected one of {', '.join(PRESETS)}")


def _scratch_places() -> tuple[str, str]:
    return os.environ.get("SLURM_TMPDIR", ""), f"/scratch/slurm_tmpdir/{os.environ.get('SLURM_JOB_ID', 'none')}"


def _cluster(job: Job) -> list[Setting]:
    cpus = len(os.sched_getaffinity(0))
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "") if job.launcher == "slurm" else ""
    threads = str(max(1, min(cpus, int(per_task)) if per_task.isdecimal() else cpus // (job.local_world_size or cpus)))
    scratch = next((place for place in _scratch_places() if os.path.isdir(place) and os.access(place, os.W_OK)), None)
    cache = os.path.join(scratch or tempfile.gettempdir(), _CACHE + os.urandom(8).hex())
    return [
        Setting("OMP_NUM_THREADS", threads, "ranks that each take every core slow one another down"),
        Setting("MKL_NUM_THREADS", threads, "the same, for MKL"),
        Setting("NCCL_IB_TIMEOUT", "22", "17 s a try, which outlasts congestion in a large fabric"),
        Setting("TRITON_CACHE_DIR", cache, "ranks race in a cache that they share, above all over NFS"),
        *[Setting("TMPDIR", scratch or "", "the job's own disk, which the scheduler clears")] * bool(scratch),
    ]


def unset_of(names: list[str] | tuple[str, ...], job: Job | None = None) -> list[Setting]:
    """Of some presets, what the user has not set, in the environment or in one of NCCL's files."""
    taken = {*os.environ, *settings()}
    return list({each.name: each for name in names for each in preset(name, job) if each.name not in taken}.values())


def prepare(chosen: list[Setting]) -> dict[str, str]:
    """The variables. A cache folder among them is made now, and removed when this process exits."""
    variables = {name: value for name, value, _ in chosen}
    if cache := variables.get("TRITON_CACHE_DIR"):
        os.mkdir(cache, 0o700)
        atexit.register(_remove, cache, os.getpid())
    return variables


def _remove(folder: str, maker: int) -> None:
    if maker == os.getpid():  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def apply_preset(*names: str) -> list[Setting]:
    """Set the presets' variables, except those that are set, and return what was. Call it before `init`."""
    variables = prepare(chosen := unset_of(names))
    os.environ.update(variables)
    if "TMPDIR" in variables:
        tempfile.tempdir = None
    if "OMP_NUM_THREADS" in variables and "torch" in sys.modules:  # it has read the variable already
        sys.modules["torch"].set_num_threads(int(variables["OMP_NUM_THREADS"]))
    return chosen


def sharing_a_gpu(rank: int) -> dict[str, str]:
    """NCCL takes two ranks on one GPU if it believes them to be on two machines, joined by sockets."""
    return {"NCCL_HOSTID": f"{socket.gethostname()}-rank-{rank}", "NCCL_IB_DISABLE": "1", **on_loopback()}


def on_loopback() -> dict[str, str]:
    return {} if "NCCL_SOCKET_IFNAME" in settings() else {"NCCL_SOCKET_IFNAME": "lo"}


def of_the_job(name: str) -> bool:
    if name in ("TRITON_CACHE_DIR", "TMPDIR"):  # as the cluster preset sets them, they go when this job does
        return _CACHE in os.environ[name] or os.environ[name] in _scratch_places()
    return (name in _JOB_NAMES or name.startswith(_JOB_PREFIXES)) and not name.startswith(_FINDS_THE_CONTROLLER)


@contextmanager
def clean_env() -> Iterator[None]:
    """Hide the launcher's, the scheduler's, submitit's and wandb's variables, so that a child job is its own."""
    hidden = {name: os.environ.pop(name) for name in list(filter(of_the_job, os.environ))}
    try:
        yield
    finally:
        os.environ.update(hidden)

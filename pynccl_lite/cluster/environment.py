"""Environment variables: presets, NCCL on loopback, and hiding a job's from its children."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..errors import ArgumentError
from ..nccl.settings import settings
from . import respawn
from .job import PORT_VARIABLE, Job, detect

PRESETS = "cluster", "debug", "safe"

_JOB_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", PORT_VARIABLE),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *respawn.VARIABLES,
)
_JOB_PREFIXES = (
    *("TORCHELASTIC_", "SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SUBMITIT_", "WANDB_"),
    *("OMPI_", "PMI_", "PMIX_", "HYDI_", "MPI_LOCAL"),
)
_TRITON_CACHE_PREFIX = "pynccl_lite-triton-"


class Setting(NamedTuple):
    """One environment variable of a preset.

    Attributes:
        name: The variable.
        value: What the preset sets it to.
        reason: Why, in a few words.
    """

    name: str
    value: str
    reason: str


# Presets


def preset(name: str, job: Job | None = None) -> list[Setting]:
    """List what a preset would set, without setting anything.

    Args:
        name: "cluster", "debug" or "safe".
        job: The rank that it is for. By default that is this process.

    Returns:
        All the preset's variables, also those that are set already.

    Raises:
        ArgumentError: There is no such preset, or the launcher's variables are malformed.
    """
    if name == "cluster":
        return _cluster_preset(job or detect())
    if name == "debug":
        return [
            Setting("NCCL_DEBUG", "INFO", "NCCL logs what it finds and chooses"),
            Setting("NCCL_DEBUG_SUBSYS", "INIT,ENV,NET,GRAPH,COLL", "with its transports, and every collective"),
            Setting("CUDA_LAUNCH_BLOCKING", "1", "a kernel's error is raised at the line that launched it"),
        ]
    if name == "safe":
        # cuMem stays on: symmetric windows need it, and without it NCCL needs more of /dev/shm than containers have.
        return [
            Setting("NCCL_NVLS_ENABLE", "0", "NVLink SHARP fails to start where the Fabric Manager is out of order"),
            Setting("NCCL_P2P_DISABLE", "1", "copies between GPUs hang where PCIe ACS or an IOMMU intercepts them"),
            Setting("NCCL_IB_DISABLE", "1", "sockets work where InfiniBand or RoCE is set up wrongly"),
            Setting("NCCL_NET_GDR_LEVEL", "LOC", "no GPUDirect: network cards do not touch GPU memory"),
            Setting("NCCL_ALGO", "Ring", "the one algorithm that every collective has, on any hardware"),
        ]
    raise ArgumentError(f"preset is {name!r}, expected one of {', '.join(PRESETS)}")


def _cluster_preset(job: Job) -> list[Setting]:
    threads = str(_threads_per_rank(job))
    scratch = _writable_scratch_folder()
    cache = os.path.join(scratch or tempfile.gettempdir(), _TRITON_CACHE_PREFIX + os.urandom(8).hex())
    chosen = [
        Setting("OMP_NUM_THREADS", threads, "ranks that each take every core slow one another down"),
        Setting("MKL_NUM_THREADS", threads, "the same, for MKL"),
        Setting("NCCL_IB_TIMEOUT", "22", "17 s a try, which outlasts congestion in a large fabric"),
        Setting("TRITON_CACHE_DIR", cache, "ranks race in a cache that they share, above all over NFS"),
    ]
    if scratch:
        chosen.append(Setting("TMPDIR", scratch, "the job's own disk, which the scheduler clears"))
    return chosen


def _threads_per_rank(job: Job) -> int:
    cpus = len(os.sched_getaffinity(0))
    cpus_per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if job.launcher == "slurm" and cpus_per_task.isdecimal():
        return max(1, min(cpus, int(cpus_per_task)))
    if job.local_world_size:
        return max(1, cpus // job.local_world_size)
    return 1


def _scratch_folders() -> tuple[str, str]:
    """Where clusters put a SLURM job's own disk space."""
    return os.environ.get("SLURM_TMPDIR", ""), f"/scratch/slurm_tmpdir/{os.environ.get('SLURM_JOB_ID', 'none')}"


def _writable_scratch_folder() -> str | None:
    for folder in _scratch_folders():
        if os.path.isdir(folder) and os.access(folder, os.W_OK):
            return folder
    return None


def missing_settings(names: Iterable[str], job: Job | None = None) -> list[Setting]:
    """List the variables of some presets that the user has not set, in the environment or in one of NCCL's files.

    Args:
        names: The presets. Where two have the same variable, the later one wins.
        job: The rank that they are for. By default that is this process.

    Returns:
        The settings to apply.

    Raises:
        ArgumentError: There is no such preset, or the launcher's variables are malformed.
    """
    already_set = {*os.environ, *settings()}
    missing = {}
    for name in names:
        for setting in preset(name, job):
            if setting.name not in already_set:
                missing[setting.name] = setting
    return list(missing.values())


def prepare_variables(chosen: list[Setting]) -> dict[str, str]:
    """Get settings ready for use. A cache folder among them is made now, and removed when this process exits.

    Args:
        chosen: The settings.

    Returns:
        Their values by name, to add to an environment.
    """
    variables = {setting.name: setting.value for setting in chosen}
    if cache := variables.get("TRITON_CACHE_DIR"):
        os.mkdir(cache, 0o700)
        atexit.register(_remove_cache, cache, os.getpid())
    return variables


def _remove_cache(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child inherits the exit hook, but does not own the folder
        shutil.rmtree(folder, ignore_errors=True)


def apply_preset(*names: str) -> list[Setting]:
    """Set the presets' variables in this process, except those that are set already. Call it before `init`.

    Args:
        *names: Any of "cluster", "debug" and "safe".

    Returns:
        What it has set.

    Raises:
        ArgumentError: There is no such preset, or the launcher's variables are malformed. Nothing has been set.
    """
    chosen = missing_settings(names)
    variables = prepare_variables(chosen)
    os.environ.update(variables)
    # tempfile and torch read their variables only once, and may have done so already.
    if "TMPDIR" in variables:
        tempfile.tempdir = None
    if "OMP_NUM_THREADS" in variables and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(variables["OMP_NUM_THREADS"]))
    return chosen


# Ranks on one machine


def loopback_variables() -> dict[str, str]:
    """Choose variables that keep NCCL's sockets on loopback.

    Returns:
        The variables to set: none if the user has chosen an interface.
    """
    if "NCCL_SOCKET_IFNAME" in settings():
        return {}
    return {"NCCL_SOCKET_IFNAME": "lo"}


# Hiding a job from its children


def is_job_variable(name: str) -> bool:
    """Tell whether a variable belongs to this job, so that another job must not inherit it.

    Args:
        name: A variable that is set.

    Returns:
        True for those of launchers, SLURM, submitit and wandb, and for folders that go when this job does.
    """
    if name in ("TRITON_CACHE_DIR", "TMPDIR"):
        return _TRITON_CACHE_PREFIX in os.environ[name] or os.environ[name] in _scratch_folders()
    if name.startswith("SLURM_CONF"):  # sbatch finds the controller by this, or by SLURM_CONF_SERVER
        return False
    return name in _JOB_VARIABLES or name.startswith(_JOB_PREFIXES)


@contextmanager
def clean_env() -> Iterator[None]:
    """Hide the launcher's, the scheduler's, submitit's and wandb's variables for as long as the block lasts.

    A job that is started in the block is then a job of its own, and does not take itself for a rank of this one.

    Returns:
        A context manager.
    """
    names = [name for name in os.environ if is_job_variable(name)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)

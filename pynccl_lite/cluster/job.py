"""Which rank this process is, from the variables that its launcher set."""

import os
import re
import zlib
from typing import NamedTuple

from ..errors import ArgumentError
from .address import LOOPBACK, is_ipv6
from .hostlist import hosts

OUR_PORT = "PYNCCL_LITE_PORT"  # set by our launcher, which leaves MASTER_PORT to torch.distributed

_MOST = 2**31 - 1
_TORCH_PORT = 29500
_PORTS = range(20000, 28000)  # below NCCL's 28028, torchrun's 29400 and 29500, and those that Linux hands out
_SPECIAL_STEPS = 0xFFFFFFF0  # from here on, SLURM's numbers for the batch script and for salloc's shell
_STEP = "SLURM_STEP_ID", "SLURM_STEPID"


class Job(NamedTuple):
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    master_addr: str = LOOPBACK
    master_port: int = 0
    launcher: str | None = None  # or "torchrun", "pynccl-lite", "slurm", "openmpi" or "mpich"
    local_world_size: int | None = 1  # None where it is not known

    @property
    def one_machine(self) -> bool:
        return self.local_world_size == self.world_size


def detect() -> Job:
    """The job that this process is a rank of. The innermost launcher wins, and two are never mixed."""
    if _any_of("RANK", "WORLD_SIZE"):
        return _torchrun()
    if _any_of("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        return _mpi("openmpi", *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
    # srun --mpi=pmi2 sets the PMI variables too, but not MPICH's own.
    if _any_of("MPI_LOCALRANKID") or (_any_of("PMI_RANK", "PMI_SIZE") and not _in_a_step()):
        return _mpi("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if _in_a_step():
        return _slurm()
    return _torchrun() if os.environ.get("LOCAL_RANK", "0") not in ("0", "-1") else Job()


def _torchrun() -> Job:
    ours = OUR_PORT in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    job = _place("pynccl-lite" if ours else "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    if job.world_size > 1 or _any_of("MASTER_ADDR"):
        job = job._replace(master_addr=_given_address())
    if job.world_size > 1 or _any_of("MASTER_PORT"):
        job = job._replace(master_port=_number(OUR_PORT, 1, 65535) if ours else _given_port())
    return job._replace(local_world_size=_local_size("LOCAL_WORLD_SIZE", job))


def _mpi(launcher: str, rank: str, size: str, local_rank: str, local_size: str) -> Job:
    job = _place(launcher, rank, size, local_rank)
    job = job._replace(local_world_size=_local_size(local_size, job))
    if _any_of("MASTER_ADDR") or not (job.one_machine or _any_of("SLURM_JOB_NODELIST")):
        address = _given_address()
    else:
        address = LOOPBACK if job.one_machine else _nodes("SLURM_JOB_NODELIST")[0]
    identity = _any_of("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")
    port = _PORTS[zlib.crc32(os.fsencode(os.environ[identity])) % len(_PORTS)] if identity else _TORCH_PORT
    return job._replace(master_addr=address, master_port=_given_port() if _any_of("MASTER_PORT") else port)


def _in_a_step() -> bool:
    """A batch script has SLURM_NTASKS and a SLURM_PROCID of 0 too, but is one process."""
    if name := _any_of(*_STEP):  # SLURM 26.05 prints the special numbers as negative ones: -5 in a batch script
        return not re.fullmatch("-[1-9]", _text(name)) and _number(name, 0, 2**32) < _SPECIAL_STEPS
    return bool(_any_of("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")) or os.environ.get("SLURM_PROCID", "0") != "0"


def _slurm() -> Job:
    _text("SLURM_LOCALID")
    job = _place("slurm", "SLURM_PROCID", _any_of("SLURM_STEP_NUM_TASKS") or "SLURM_NTASKS", "SLURM_LOCALID")
    listed = _any_of("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    nodes = _nodes(listed or "SLURM_STEP_NODELIST") if listed or not _any_of("MASTER_ADDR") else []
    if _any_of("MASTER_PORT"):
        port = _given_port()
    else:  # steps of one job may run side by side
        step = _number(name, 0, 2**32) if (name := _any_of(*_STEP)) else 0
        port = _PORTS[(_number(_any_of("SLURM_JOBID") or "SLURM_JOB_ID", 0, 2**32) + 1009 * step) % len(_PORTS)]
    return job._replace(
        master_addr=_given_address() if _any_of("MASTER_ADDR") else nodes[0],
        master_port=port,
        local_world_size=job.world_size if len(nodes) == 1 else job.local_world_size,
    )


def _place(launcher: str, rank_name: str, size_name: str, local_name: str) -> Job:
    size = _number(size_name, 1, _MOST)
    rank = _number(rank_name, 0, size - 1)
    local_rank = _number(local_name, 0, size - 1) if _any_of(local_name) else rank
    return Job(rank, local_rank, size, launcher=launcher, local_world_size=1 if size == 1 else None)


def _local_size(name: str, job: Job) -> int | None:
    return _number(name, job.local_rank + 1, job.world_size) if _any_of(name) else job.local_world_size


def _nodes(name: str) -> list[str]:
    """The first two."""
    text = _text(name)
    try:
        return [host for host, _ in zip(hosts(text), range(2), strict=False)]
    except ValueError as error:
        raise ArgumentError(f"{name} is {text[:200]!r}, {error}") from None


def _given_address() -> str:
    text = _text("MASTER_ADDR")
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        if not is_ipv6(bare):
            raise ArgumentError(f"MASTER_ADDR is {text!r}, expected a host's name or address, with no port")
        return bare
    return text


def _given_port() -> int:
    return _number("MASTER_PORT", 1, 65535)


def _any_of(*names: str) -> str | None:
    return next((name for name in names if name in os.environ), None)


def _text(name: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    if name.startswith("MASTER"):
        advice = "A job of several ranks needs to know where rank 0 listens: export it to all ranks."
    else:
        advice = "A launcher sets it together with others that are set here; to run alone, unset those."
    raise ArgumentError(f"{name} is not set. {advice}")


def _number(name: str, lowest: int, highest: int) -> int:
    text = _text(name)
    if not (text.isascii() and text.isdecimal() and len(text) <= 10 and lowest <= int(text) <= highest):
        raise ArgumentError(f"{name} is {text!r}, expected an integer from {lowest} to {highest}")
    return int(text)

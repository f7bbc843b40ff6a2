"""`pynccl-lite train`: from a request to ranks that run."""

import dataclasses
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import yaml

from ..cluster import environment
from ..cluster.job import detect
from ..comm import Communicator, Preemption
from ..comm.start import start_or_join
from ..errors import spell_bytes
from .config.plan import placement_of, plan_of, with_low_memory
from .config.request import Request, config_of, draft_of
from .job import TrainingJob, job_of


def _say(text: str) -> None:
    if detect().rank == 0:
        print(text, flush=True)


def prepare(request: Request) -> TrainingJob:
    """It sets this process's environment, which the ranks inherit."""
    draft = draft_of(request)
    config = config_of(draft)
    os.environ.update(config.variables)  # before CUDA starts, and reads which GPUs it may see
    plan = plan_of(draft, placement_of(request, draft, config))
    if not plan.place.launched and plan.place.ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = str(max(1, len(os.sched_getaffinity(0)) // plan.place.ranks))
        os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=os.environ.get("MKL_NUM_THREADS", threads))
    if applied := environment.apply_preset(*config.presets):
        draft.notes.append(f"env.preset sets {' '.join(f'{name}={value}' for name, value, _ in applied)}")
    if request.low_memory:
        plan = with_low_memory(draft, plan)
    for note in dict.fromkeys(draft.notes):
        _say(f"note: {note}")
    if request.safe:
        from .safe import apply_safe_mode

        plan = apply_safe_mode(draft, plan, _say)
    return job_of(plan, low_memory=request.low_memory, safe=request.safe)


def _summary(job: TrainingJob) -> str:
    place, config = job.plan.place, job.plan.config
    where = "the CPU" if place.device == "cpu" else "one shared GPU" if place.share_gpu else "GPUs"
    mesh = " x ".join(f"{axis} {size}" for axis, size in job.plan.mesh.items())
    return (
        f"mesh: {mesh} = {place.ranks} rank(s) on {where}, stage {config.distributed.stage}, "
        f"{config.distributed.model_dtype}\nbatch: {job.plan.batch}, of {config.data.seq_len} tokens; {job.steps} steps"
    )


def dry_run(job: TrainingJob) -> dict[str, Any]:
    from .estimate import estimate

    whole, trained, needs = estimate(job)
    config, parts = job.plan.config.shown(), ", ".join(f"{name} {spell_bytes(count)}" for name, count in needs.items())
    _say(yaml.safe_dump(config, sort_keys=False) + "\n" + _summary(job))
    _say(f"model: {whole:,} parameters, of which {trained:,} train")
    _say(f"estimated memory a rank: {spell_bytes(sum(needs.values()))} ({parts})")
    sizes = {"parameters": whole, "trained_parameters": trained, "estimated_bytes": needs}
    return {"config": config, "mesh": job.plan.mesh, "batch": job.plan.batch._asdict(), "steps": job.steps, **sizes}


def run(job: TrainingJob) -> dict[str, Any]:
    place = job.plan.place
    _say(_summary(job))
    if place.ranks == 1 and not place.launched:  # this process will do
        os.environ.update(environment.on_loopback())
        place = dataclasses.replace(place, launched=True)
    with nullcontext() if place.launched else _passing_on_signals():
        return start_or_join(place, _be_rank, job)


def _be_rank(comm: Communicator, job: TrainingJob) -> dict[str, Any]:
    if "cluster" in job.plan.config.presets:  # spawned ranks have inherited one cache
        os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["TRITON_CACHE_DIR"], f"rank-{comm.rank}")
    with Preemption(comm) as preemption:
        from .loop import train  # torch takes seconds to load, in which a warning may come

        return train(comm, job, preemption)


@contextmanager
def _passing_on_signals() -> Iterator[None]:
    def pass_on(number: int, _: object) -> None:
        if not (ranks := multiprocessing.active_children()):
            raise SystemExit(128 + number)
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)  # type: ignore[arg-type]

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGUSR2, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

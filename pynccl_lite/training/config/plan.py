"""A config on a given number of ranks: its mesh, and how a batch is cut."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...cluster.job import detect
from ...cluster.launch.placement import Placement, choose_ranks
from ...comm.mesh import resolved_shape
from ...errors import ArgumentError
from .draft import Draft
from .request import Request, config_of
from .schema import Config, Training

_DEFAULT_ROWS = 32


class Batch(NamedTuple):
    """If the rows do not fill all ranks' micro-batches, blank ones do, which count for nothing."""

    rows: int
    ranks: int  # that read different data
    accumulation: int
    micro: int

    def __str__(self) -> str:
        blank = self.ranks * self.accumulation * self.micro - self.rows
        cut = f"{self.ranks} data-parallel rank(s) x {self.accumulation} micro-batch(es) x {self.micro}"
        return f"{self.rows} rows = {cut}" + f", less {blank} blank" * bool(blank)


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left to derive but the steps of its epochs
    place: Placement
    mesh: dict[str, int]
    batch: Batch


def placement_of(request: Request, draft: Draft, config: Config) -> Placement:
    job, ranks = detect(), config.ranks
    if job.world_size > 1 and request.ranks is None and ranks not in (None, job.world_size):
        draft.notes.append(
            f"{job.launcher} has started {job.world_size} ranks, where {draft.where(['ranks'])} has {ranks}"
        )
        ranks = None
    try:
        return choose_ranks(ranks, config.device, request.share_gpu, config.training.timeout)
    except ArgumentError as error:
        if request.ranks or not str(error).startswith("--ranks"):
            raise
        raise ArgumentError(f"{draft.where(['ranks'])}: {str(error).removeprefix('--')}") from None


def plan_of(draft: Draft, place: Placement) -> Plan:
    config = config_of(draft)
    distributed, training = config.distributed, config.training
    try:
        mesh = resolved_shape(distributed.mesh_sizes, place.ranks)
    except ArgumentError as error:
        raise draft.refusal("distributed", str(error)) from None
    if config.model.lora and mesh["tp"] > 1:
        raise draft.refusal("model.lora", "tensor parallelism cannot split adapters; shard the model instead")
    if distributed.float8_recipe and place.device == "cpu":
        raise draft.refusal(
            "distributed.float8_recipe", "it needs a GPU of compute capability 8.9 or later, not the CPU"
        )
    draft.notes += _idle_keys(config, mesh, place)
    batch = _batch(draft, training, mesh["dp_replicate"] * mesh["dp_shard"])
    distributed.dp_replicate, distributed.dp_shard, distributed.tp_size = mesh.values()
    config.ranks, config.device = place.ranks, "cpu" if place.device == "cpu" else "cuda"
    training.global_batch_size, training.micro_batch_size = batch.rows, batch.micro
    training.gradient_accumulation_steps = batch.accumulation if batch.rows == math.prod(batch[1:]) else None
    return Plan(config, place, mesh, batch)


def _idle_keys(config: Config, mesh: dict[str, int], place: Placement) -> Iterator[str]:
    """They are no error, since one config serves several strategies and machines."""
    chosen, training = config.distributed, config.training
    for names, idle, when in (
        ("distributed.cuda_graph", place.device == "cpu", "on the CPU"),
        ("distributed.prefetch distributed.reshard_after_forward", chosen.stage < 3, "below stage 3"),
        ("distributed.float8_filter", not chosen.float8_recipe, "without a float8_recipe"),
        ("distributed.compile_cache_size_limit", not chosen.compile, "without compile"),
        ("model.tp_plan", mesh["tp"] == 1, "at a tp_size of 1"),
        ("model.pretrained", config.model.kind != "hugging_face", "but on a Hugging Face model"),
        ("training.eval_rows", not config.data.eval, "without data.eval"),
    ):
        for name in names.split() if idle else ():
            section, key = getattr(config, name.split(".")[0]), name.split(".")[1]
            if getattr(section, key) != type(section).model_fields[key].default:
                yield f"{name} has no effect {when}"
    if training.steps and config.optimizer.warmup_steps > training.steps:
        yield "optimizer.warmup_steps is more than training.steps, so the rate never reaches lr"


def _batch(draft: Draft, training: Training, ranks: int) -> Batch:
    rows, micro, accumulation = (
        training.global_batch_size,
        training.micro_batch_size,
        training.gradient_accumulation_steps,
    )
    if rows and micro and accumulation and rows != (product := ranks * accumulation * micro):
        names = "gradient_accumulation_steps", "micro_batch_size"
        origins = " x ".join(f"{name} ({draft.where(['training', name])})" for name in names)
        arithmetic = f"data-parallel ranks x {origins} = {ranks} x {accumulation} x {micro} = {product}"
        raise draft.refusal("training.global_batch_size", f"it is {rows}, but {arithmetic}; leave one of them out")
    rows = rows or (ranks * (accumulation or 1) * micro if micro else _DEFAULT_ROWS)
    own = math.ceil(rows / ranks)
    accumulation = min(own, accumulation or math.ceil(own / (micro or own)))
    return Batch(rows, ranks, accumulation, math.ceil(own / accumulation))


def recut(draft: Draft, batch: Batch, micro: int, origin: str) -> None:
    """Keep the global batch, whatever becomes of the ranks."""
    quiet = len(draft.notes)
    draft.set("training.global_batch_size", batch.rows, origin)
    draft.set("training.micro_batch_size", micro, origin)
    draft.set("training.gradient_accumulation_steps", None, origin)
    del draft.notes[quiet:]


def with_low_memory(draft: Draft, plan: Plan) -> Plan:
    import torch

    flag, quiet = "--low-memory", len(draft.notes)
    has_bf16 = plan.place.device == "cpu" or torch.cuda.get_device_capability(0) >= (8, 0)
    recut(draft, plan.batch, 1, flag)
    draft.set("distributed.activation_checkpointing", True, flag)
    if plan.config.distributed.model_dtype == "fp32":
        draft.set("distributed.model_dtype", "bf16" if has_bf16 else "fp16", flag)
    lower = plan_of(draft, plan.place)
    del draft.notes[quiet:]
    changes = [f"{key} from {old} to {new}" for key, old, new in differences(plan.config.shown(), lower.config.shown())]
    draft.notes.append(f"{flag} changes {'; '.join(changes) or 'nothing'}. The batch is {lower.batch}")
    return lower


def differences(old: object, new: object, name: str = "") -> list[tuple[str, object, object]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [(name, old, new)] * (old != new)
    return [each for key in old | new for each in differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))]

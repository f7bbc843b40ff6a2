"""The memory that a rank will need, from the shapes of the model."""

from torch import nn

from ..parallel.sharding.units import find_units, owned_parameters
from ..parallel.tensor import changes_of
from .job import TrainingJob
from .models import build, embeddings_in
from .parallelize import DTYPES

# For each token, in widths of the model: what a block saves for its backward pass, and how much of it is from products.
_SAVED, _SAVED_SELECTIVELY = 18, 13
_LOGIT_BYTES = 12  # in fp32: the log-probabilities, and two gradients


def estimate(job: TrainingJob) -> tuple[int, int, dict[str, int]]:
    """How many parameters there are, how many of them train, and bytes by their use."""
    config, mesh = job.plan.config, job.plan.mesh
    chosen = config.distributed
    model, _, tp_plan, _ = build(config, job.source.tokenizer.size)
    if mesh["tp"] > 1:
        changes_of(model, config.model.tp_plan or tp_plan, 0, mesh["tp"])  # which raises as the run would
    root, *units = owned_parameters(model, find_units(model, chosen.units, True)).values()
    whole, trained = _count(list(model.parameters())), _count([x for x in model.parameters() if x.requires_grad])
    size, tp, shards, stage = DTYPES[chosen.model_dtype].itemsize, mesh["tp"], mesh["dp_shard"], chosen.stage
    largest, masters = max(map(_count, units), default=0), 4 * trained + size * (whole - trained)
    if stage == 3:
        gathered = _count(root) + min(2, len(units)) * largest if chosen.reshard_after_forward else whole
        weights = masters / shards + size * gathered
    else:
        weights = size * whole + (4 * trained / (shards if stage else 1) if size < 4 else 0)
    moments = 2 if config.optimizer.name != "sgd" else int(config.optimizer.momentum > 0)
    in_flight = (4 + size) * max(largest, _count(root)) * trained / whole
    states = {
        "weights": weights,
        "gradients": 4 * trained / (shards if stage >= 2 else 1) + in_flight,
        "optimizer": 4 * moments * trained / (shards if stage else 1),
    }
    needs = {name: int(count / tp) for name, count in states.items()}
    return whole, trained, needs | {"activations": _activations(job, model, max(1, len(units)), size)}


def _count(parameters: list[nn.Parameter]) -> int:
    return sum(x.numel() for x in parameters)


def _activations(job: TrainingJob, model: nn.Module, blocks: int, size: int) -> int:
    chosen, tokens = job.plan.config.distributed, job.plan.batch.micro * job.plan.config.data.seq_len
    embedding = next(iter(embeddings_in(model)), None)
    vocabulary, width = embedding.weight.shape if embedding else (job.source.tokenizer.size, 0)
    if chosen.activation_checkpointing:
        widths = blocks + _SAVED
    else:
        widths = blocks * (_SAVED_SELECTIVELY if chosen.selective_activation_checkpointing else _SAVED)
    return int(tokens * (widths * width * size / chosen.tp_size + vocabulary * _LOGIT_BYTES))

"""All that the ranks need, made and checked before any of them starts."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from .config.plan import Plan
from .config.schema import BYTES
from .data.batches import Source
from .data.tokenizer import Tokenizer


@dataclass(frozen=True)
class TrainingJob:
    plan: Plan
    source: Source
    steps: int
    tokenizer_files: dict[str, bytes]
    low_memory: bool = False
    safe: bool = False


def job_of(plan: Plan, *, low_memory: bool = False, safe: bool = False) -> TrainingJob:
    config, tokenizer = plan.config, Tokenizer()
    files: dict[str, bytes] = {}
    if config.model.tokenizer != BYTES:
        from .models.hugging_face import load_tokenizer

        tokenizer, files = load_tokenizer(config.model)
    source, training = Source(config.data, tokenizer, config.training.seed), config.training
    if config.data.eval:  # or a fault in it would end the run only at its first evaluation
        _count(itertools.islice(source.once(config.data.eval), training.eval_rows))
    rows = _count(itertools.islice(source.once(config.data.train), None if training.epochs else plan.batch.rows))
    steps = training.steps or max(1, math.ceil((training.epochs or 0) * rows / plan.batch.rows))
    return TrainingJob(plan, source, steps, files, low_memory, safe)


def _count(rows: Iterable[object]) -> int:
    return sum(1 for _ in rows)

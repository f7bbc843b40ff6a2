"""What a training checkpoint holds beside weights and optimizer, and whether a run may go on from it."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..errors import ArgumentError
from ..parallel.checkpoint.schema import read_manifest, without_pairs
from .config.plan import differences
from .config.schema import Config
from .data.batches import Position

# With others, the position in the data or the weights would mean something else.
_FIXED = (
    *("model.name", "model.tokenizer", "model.pretrained", "model.lora", "optimizer.name", "training.seed"),
    *("data.train", "data.seq_len", "data.shuffle_window", "data.text_key", "data.prompt_key", "data.completion_key"),
)


class Progress(BaseModel):
    """A checkpoint's `extra`."""

    train_version: Literal[1] = 1
    step: int = 0
    tokens: int = 0
    position: Position = Position()
    scaler: dict[str, Any] = {}
    config: dict[str, Any]
    sizes: list[int]  # of the training files

    @classmethod
    def at_the_start(cls, config: Config) -> "Progress":
        return cls(config=config.shown(), sizes=list(map(os.path.getsize, config.data.train)))


def resumed(checkpoint: Path, config: Config) -> tuple[Progress, list[str]]:
    """With notes on what has changed."""
    try:
        saved = Progress.model_validate(without_pairs(read_manifest(checkpoint).extra))
    except ValidationError:
        raise ArgumentError(f"{checkpoint} is not from `pynccl-lite train`, or from a later release of it") from None
    now, notes = Progress.at_the_start(config), []
    for key, old, new in differences(saved.config, now.config):
        if key == "output_dir" or key.startswith("env.") or _is_moved(old, new):
            continue
        if key.startswith(_FIXED):
            remedy = "restore it to resume, or choose another --output-dir to start afresh"
            raise ArgumentError(f"{key} is {new}, but in {checkpoint} it is {old}; {remedy}")
        notes.append(f"{key} was {old}, and is now {new}")
    for name, old, new in zip(config.data.train, saved.sizes, now.sizes, strict=True):
        if old != new:
            notes.append(f"{name} had {old} bytes, and now has {new}, so the data may not go on where it stopped")
    return saved.model_copy(update={"config": now.config, "sizes": now.sizes}), notes


def _is_moved(old: object, new: object) -> bool:
    """The same files, in another folder."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_moved, old, new))
    if not (isinstance(old, str) and isinstance(new, str) and os.path.isabs(old) and os.path.isabs(new)):
        return False
    return old == new or (Path(old).name == Path(new).name and not os.path.exists(old.partition(":")[0]))

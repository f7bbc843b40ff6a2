"""What a training checkpoint holds beside weights and optimizer, and whether a run may go on from it."""

import os
import re
import zlib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..errors import ArgumentError
from ..parallel.checkpoint.schema import read_manifest, without_pairs
from .config.plan import differences
from .config.schema import Config
from .data.batches import Position

# With others, the position in the data or the weights would mean something else.
_FIXED = re.compile(
    r"model\.(name|tokenizer|pretrained|lora|kwargs\.(?!attn_impl|.*cache|local_files|trust_remote|.*drop))"
    r"|optimizer\.name|training\.seed|data\.(train|seq_len|shuffle_window|.*_key)"
)
_SAMPLE_BYTES = 1 << 20


class Progress(BaseModel):
    """A checkpoint's `extra`."""

    train_version: Literal[1] = 1
    step: int = 0
    tokens: int = 0
    position: Position = Position()
    scaler: dict[str, Any] = {}
    config: dict[str, Any]
    files: list[tuple[int, int]]  # of each training file, the size and a checksum of both ends

    @classmethod
    def at_the_start(cls, config: Config) -> "Progress":
        return cls(config=config.shown(), files=list(map(_sample, config.data.train)))


def _sample(path: str) -> tuple[int, int]:
    with open(path, "rb") as file:
        start, size = file.read(_SAMPLE_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(len(start), size - _SAMPLE_BYTES))
        return size, zlib.crc32(start + file.read(_SAMPLE_BYTES))


def resumed(checkpoint: Path, fresh: Progress) -> tuple[Progress, list[str]]:
    """With notes on what has changed."""
    try:
        saved = Progress.model_validate(without_pairs(read_manifest(checkpoint).extra))
    except ValidationError:
        raise ArgumentError(f"{checkpoint} is not from `pynccl-lite train`, or from a later release of it") from None
    notes = []
    for key, old, new in differences(saved.config, fresh.config):
        moved = saved.files == fresh.files if key == "data.train" else _is_moved(old, new)
        if _FIXED.match(key) and not moved:
            remedy = "restore it to resume, or choose another --output-dir to start afresh"
            raise ArgumentError(f"{key} is {new}, but in {checkpoint} it is {old}; {remedy}")
        if not key.startswith(("env.", "output_dir")):
            notes.append(f"{key} was {old}, and is now {new}")
    for name, old, new in zip(fresh.config["data"]["train"], saved.files, fresh.files, strict=True):
        if old != new:
            notes.append(f"{name} has changed, so the data may not go on where it stopped")
    return saved.model_copy(update={"config": fresh.config, "files": fresh.files}), notes


def _is_moved(old: object, new: object) -> bool:
    """Whether a file or folder has gone, and one of its name stands elsewhere."""
    if not (isinstance(old, str) and isinstance(new, str) and os.path.isabs(old) and os.path.isabs(new)):
        return False
    return Path(old).name == Path(new).name and not os.path.exists(old.partition(":")[0])

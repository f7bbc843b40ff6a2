"""A checkpoint's manifest.json, as docs/checkpoints.md describes it."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ...errors import CheckpointError
from ..sharding.layout import Place
from ..tp_shard import TPShard

NAME = "manifest.json"
FORMAT, VERSION = "pynccl_lite checkpoint", 1
BLOCK = 1 << 20  # bytes under one checksum
DATA_FILE = re.compile(r"rank\d+-[0-9a-f]{16}\.safetensors")
_PAIRS = "$pairs"

Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


def _paired(value: Any) -> Any:
    try:
        without_pairs(value)
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"it is nested too deeply, or has {_PAIRS} that are not keys and values") from None
    return value


Paired = Annotated[Any, AfterValidator(_paired)]  # as `with_pairs` makes it


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Chunk(_Record):
    """A `Place`, and where its elements are stored."""

    file: str
    key: Annotated[str, Field(min_length=1)]  # a constraint makes pydantic refuse what UTF-8 cannot spell
    dim: Count | None = None
    ranges: list[tuple[Count, Count]] = []
    start: Count
    stop: Count
    crc32: Annotated[str, Field(pattern="^[0-9a-f]*$")]  # eight digits for each block

    def place(self, shape: list[int]) -> Place:
        share = None if self.dim is None else TPShard(tuple(shape), self.dim, tuple(self.ranges))
        return Place(tuple(shape), share, self.start, self.stop)


class Stored(_Record):
    dtype: str
    shape: Annotated[list[Count], Field(max_length=64)]
    chunks: list[Chunk]

    @field_validator("dtype")
    @classmethod
    def _known(cls, name: str) -> str:
        if not isinstance(vars(torch).get(name), torch.dtype):
            raise ValueError(f"{name!r} is no dtype")
        return name

    @model_validator(mode="after")
    def _complete(self) -> "Stored":
        if math.prod(filter(None, self.shape)) >= 2**63:
            raise ValueError(f"no tensor can have the shape {self.shape}")
        for chunk in self.chunks:
            local = list(self.shape)
            if chunk.dim is not None:
                if chunk.dim >= len(local) or not all(low <= high <= local[chunk.dim] for low, high in chunk.ranges):
                    raise ValueError("a chunk's ranges lie outside the tensor")
                local[chunk.dim] = sum(high - low for low, high in chunk.ranges)
            if not chunk.start < chunk.stop <= math.prod(local):
                raise ValueError("a chunk lies outside the tensor")
        if (count := sum(chunk.stop - chunk.start for chunk in self.chunks)) != math.prod(self.shape):
            raise ValueError(f"the chunks have {count} elements, expected {math.prod(self.shape)}")
        return self

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)  # type: ignore[no-any-return]


class State(_Record):
    """An optimizer's, for one parameter."""

    elementwise: dict[str, Stored] = {}  # of the parameter's shape
    whole: dict[str, Stored] = {}  # other tensors, such as the step count
    plain: dict[str, Paired] = {}


class Group(_Record):
    parameters: list[str]
    options: dict[str, Paired]


class SavedOptimizer(_Record):
    kind: str
    groups: list[Group]
    state: dict[str, State]


class Manifest(_Record):
    files: dict[str, Count]  # their sizes
    tensors: dict[str, Stored]
    aliases: dict[str, str]  # further names of tied tensors
    optimizer: SavedOptimizer | None
    configs: dict[str, dict[str, Any]]  # a Hugging Face model's "model", "generation" and "adapter"
    extra: Paired

    @model_validator(mode="after")
    def _closed(self) -> "Manifest":
        states = self.optimizer.state.values() if self.optimizer else ()
        stored = [*self.tensors.values(), *(x for own in states for x in (own.elementwise | own.whole).values())]
        for name in (*self.files, *(chunk.file for each in stored for chunk in each.chunks)):
            if not (DATA_FILE.fullmatch(name) and name in self.files):
                raise ValueError(f"it names the file {name!r}, expected one of its own, in its own folder")
        if lost := set(self.aliases.values()) - self.tensors.keys():
            raise ValueError(f"an alias is of {min(lost)!r}, which is not among the tensors")
        for name, state in self.optimizer.state.items() if self.optimizer else ():
            tensor = self.tensors.get(name)
            if tensor is None or any(each.shape != tensor.shape for each in state.elementwise.values()):
                raise ValueError(f"the optimizer's state for {name!r} fits no tensor of that name")
        return self

    def spelt(self) -> str:
        content = self.model_dump(exclude_defaults=True)
        return json.dumps({"format": FORMAT, "version": VERSION, "sha256": _digest(content), **content}) + "\n"


def with_pairs(value: Any) -> Any:
    """JSON would turn other keys into strings, such as the milestones of a `MultiStepLR`."""
    if isinstance(value, list | tuple):
        return [with_pairs(each) for each in value]
    if not isinstance(value, dict):
        return value
    if _PAIRS not in value and all(isinstance(key, str) for key in value):
        return {key: with_pairs(each) for key, each in value.items()}
    json.dumps(dict.fromkeys(value))  # refuses keys that are no scalars
    return {_PAIRS: [[key, with_pairs(each)] for key, each in value.items()]}


def without_pairs(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_pairs(each) for key, each in value.get(_PAIRS, value.items())}
    return [without_pairs(each) for each in value] if isinstance(value, list) else value


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        why = "no save to that folder has finished" if folder.is_dir() else f"{folder} is no folder"
        if (folder / "latest" / NAME).is_file():
            why = f"that is a run's folder, whose newest checkpoint is {folder / 'latest'}"
        raise CheckpointError(f"{path} is missing: {why}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is cut or altered: it is not JSON ({error})") from None
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a {FORMAT}")
    if (version := content.pop("version", None)) != VERSION:
        raise CheckpointError(f"{path} has version {version!r}, expected {VERSION}; a later one needs a later release")
    digest = content.pop("sha256", None)
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise CheckpointError(f"{path} is altered: {where}{first['msg'].removeprefix('Value error, ')}") from None
    if digest != _digest(content):
        raise CheckpointError(f"{path} is altered: its checksum differs")
    return manifest

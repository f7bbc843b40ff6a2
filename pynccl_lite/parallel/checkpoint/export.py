"""From a checkpoint to ordinary safetensors, in one process and with no GPU."""

import json
import math
import os
import tempfile
from pathlib import Path

from ...errors import ArgumentError
from .files import Reader, locked, write_tensors
from .hugging_face import merge_adapter, without_peft
from .schema import Stored

TOKENIZER = "tokenizer"  # a folder in a checkpoint, whose files an export takes along

_ADAPTER = "adapter_"


def export_checkpoint(
    checkpoint: str | os.PathLike[str], out: str | os.PathLike[str], *, file_bytes: float = 5e9, merge: bool = False,
    adapter_only: bool = False,
) -> list[Path]:  # fmt: skip
    """Write the weights to the folder `out`, or to one file if it ends in .safetensors, and return the new files.

    A peft model gives its base and its adapter, or `adapter_only`, or with `merge` one plain model.
    It needs `file_bytes` of memory, or to merge the model's size. It overwrites nothing, and an error leaves no file.
    """
    with locked(Path(checkpoint), writing=False):
        reader, out = Reader(Path(checkpoint)), Path(out)
        reader.require_files(reader.manifest.files)
        tokenizer = {path.name: path.read_bytes() for path in sorted(Path(checkpoint, TOKENIZER).glob("*"))}
    single = out.suffix == ".safetensors"
    weights, texts = _contents(reader, math.inf if single else file_bytes)
    if single and len(weights) > 1:
        raise ArgumentError(f"{checkpoint} has a model and an adapter, so {out} must be a folder")
    if merge and adapter_only:
        raise ArgumentError("an adapter is either merged or exported alone, not both")
    if (merge or adapter_only) and not reader.manifest.configs.keys() >= {"adapter", *["model"] * merge}:
        raise ArgumentError(f"{checkpoint} has no adapter of a Hugging Face model; export it as it is")
    others = {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in texts.items()}
    if adapter_only:
        weights = {name: tensors for name, tensors in weights.items() if name.startswith(_ADAPTER)}
        others = {name: content for name, content in others.items() if name.startswith(_ADAPTER)}
    others |= tokenizer
    folder, weights, others = (out.parent, {out.name: weights.popitem()[1]}, {}) if single else (out, weights, others)
    alike = [] if single else [*folder.glob("model*.safetensors*"), *folder.glob(f"{_ADAPTER}*")]
    if taken := [path for path in (*(folder / name for name in (*weights, *others)), *alike) if path.exists()]:
        raise ArgumentError(f"{taken[0]} is there already; remove it, or export to another place")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
        drafts = Path(temporary)
        for name, tensors in weights.items():
            write_tensors(drafts / name, {key: reader.whole(stored) for key, stored in tensors.items()})
        for name, content in others.items():
            (drafts / name).write_bytes(content)
        if merge:
            merge_adapter(drafts, file_bytes)
        return [path.replace(folder / path.name) for path in sorted(drafts.iterdir())]


def _contents(reader: Reader, file_bytes: float) -> tuple[dict[str, dict[str, Stored]], dict[str, object]]:
    manifest = reader.manifest
    configs, tensors = manifest.configs, dict(manifest.tensors)
    if not configs.get("model", {}).get("tie_word_embeddings", "model" in configs):  # or else the loader ties them
        tensors |= {alias: tensors[name] for alias, name in manifest.aliases.items()}
    weights: dict[str, dict[str, Stored]] = {}
    texts: dict[str, object] = {}
    if "adapter" in configs:
        renamed = {without_peft(name): stored for name, stored in tensors.items()}
        tensors = {name: stored for (adapts, name), stored in renamed.items() if not adapts}
        weights["adapter_model.safetensors"] = {name: stored for (adapts, name), stored in renamed.items() if adapts}
        texts["adapter_config.json"] = configs["adapter"]
    if "model" in configs:  # its dtype is that of the masters, which may be wider than the model was made
        floats = (stored.dtype for stored in tensors.values() if stored.torch_dtype.is_floating_point)
        texts["config.json"] = configs["model"] | {"dtype": next(floats, None)}
    if "generation" in configs:
        texts["generation_config.json"] = configs["generation"]
    parts = _cut(tensors, file_bytes)
    if len(parts) == 1:
        return weights | {"model.safetensors": tensors}, texts
    files = {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}
    texts["model.safetensors.index.json"] = {
        "metadata": {"total_size": sum(map(_nbytes, tensors.values()))},
        "weight_map": {name: file for file, part in files.items() for name in part},
    }
    return weights | files, texts


def _nbytes(stored: Stored) -> int:
    return math.prod(stored.shape) * stored.torch_dtype.itemsize


def _cut(tensors: dict[str, Stored], file_bytes: float) -> list[dict[str, Stored]]:
    parts: list[dict[str, Stored]] = [{}]
    used = 0
    for name, stored in tensors.items():
        if parts[-1] and used + _nbytes(stored) > file_bytes:
            parts.append({})
            used = 0
        parts[-1][name] = stored
        used += _nbytes(stored)
    return parts

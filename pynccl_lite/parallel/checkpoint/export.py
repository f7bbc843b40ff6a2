"""From a checkpoint to ordinary safetensors, in one process and with no GPU."""

import json
import math
import os
import tempfile
from pathlib import Path

from ...errors import ArgumentError
from .files import Reader, locked, write_tensors
from .hugging_face import without_peft
from .schema import Stored


def export_checkpoint(
    checkpoint: str | os.PathLike[str], out: str | os.PathLike[str], *, file_bytes: float = 5e9
) -> list[Path]:
    """Write the weights to the folder `out`, or to one file if it ends in .safetensors, and return the new files.

    It needs `file_bytes` of memory, overwrites nothing, and after an error leaves no file.
    """
    with locked(Path(checkpoint), writing=False):
        reader, out = Reader(Path(checkpoint)), Path(out)
        reader.require_files(reader.manifest.files)
    single = out.suffix == ".safetensors"
    weights, texts = _contents(reader, math.inf if single else file_bytes)
    if single and len(weights) > 1:
        raise ArgumentError(f"{checkpoint} has a model and an adapter, so {out} must be a folder")
    folder, weights, texts = (out.parent, {out.name: weights.popitem()[1]}, {}) if single else (out, weights, texts)
    others = [] if single else [*folder.glob("model*.safetensors*"), *folder.glob("adapter_*")]
    if taken := [path for path in (*(folder / name for name in (*weights, *texts)), *others) if path.exists()]:
        raise ArgumentError(f"{taken[0]} is there already; remove it, or export to another place")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as drafts:
        for name, tensors in weights.items():
            write_tensors(Path(drafts, name), {key: reader.whole(stored) for key, stored in tensors.items()})
        for name, content in texts.items():
            Path(drafts, name).write_text(json.dumps(content, indent=2) + "\n")
        return [Path(drafts, name).replace(folder / name) for name in (*weights, *texts)]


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

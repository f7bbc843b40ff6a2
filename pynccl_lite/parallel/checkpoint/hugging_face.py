"""What `from_pretrained` needs beside the tensors, and the names by which peft knows them."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from ...errors import ArgumentError

_WRAPPED = "base_model.model."


def configs_of(model: Any) -> dict[str, dict[str, Any]]:
    model, configs = getattr(model, "_orig_mod", model), {}
    if hasattr(model, "get_base_model"):
        adapters = model.peft_config
        if list(adapters) != ["default"] or adapters["default"].is_prompt_learning:
            return {}
        configs["adapter"] = json.loads(json.dumps(adapters["default"].to_dict(), default=_plain))
        model = model.get_base_model()
    if hasattr(getattr(model, "config", None), "to_json_string"):
        configs["model"] = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        if generation := getattr(model, "generation_config", None):
            configs["generation"] = json.loads(generation.to_json_string())
    return configs


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def without_peft(name: str) -> tuple[bool, str]:
    """Whether a tensor of a `PeftModel` is the adapter's, and its name in the adapter's file or the base model's."""
    if "default" in name.split("."):
        return True, re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name)
    return False, re.sub(r"\.(base_layer|original_module)(?=\.)", "", name.removeprefix(_WRAPPED))


def merge_adapter(folder: Path, file_bytes: float) -> None:
    """Replace the base model and the adapter in a folder by one model. peft knows how, for each kind of adapter."""
    try:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM
    except ImportError as error:
        raise ArgumentError(f"merging needs {error.name}: install it, or the extra 'hf'") from None
    with tempfile.TemporaryDirectory(dir=folder) as adapter, tempfile.TemporaryDirectory(dir=folder) as merged:
        for path in folder.glob("adapter_*"):  # or from_pretrained would load it too
            path.replace(Path(adapter, path.name))
        loaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", output_loading_info=True)
        base, report = loaded
        if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ArgumentError(f"the adapter cannot be merged: its base is no {type(base).__name__}, by {odd[0]}")
        adapted = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
        _untie_if_adapted(base)
        adapted.merge_and_unload(safe_merge=True).save_pretrained(merged, max_shard_size=max(1, int(file_bytes)))
        for path in folder.glob("model*.safetensors*"):
            path.unlink()
        for path in Path(merged).iterdir():
            path.chmod((folder / "config.json").stat().st_mode)
            path.replace(folder / path.name)


def _untie_if_adapted(model: Any) -> None:
    """Or else what is added to the head would change the embedding too."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if (embedding, head) != layers and head is not None and head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False

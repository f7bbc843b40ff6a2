"""What `from_pretrained` needs beside the tensors, and the names by which peft knows them."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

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
    return False, name.removeprefix(_WRAPPED).replace(".base_layer.", ".").replace(".original_module.", ".")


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
        base = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        model = PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload(safe_merge=True)
        model.save_pretrained(merged, max_shard_size=max(1, int(file_bytes)))
        for path in folder.glob("model*.safetensors*"):
            path.unlink()
        for path in Path(merged).iterdir():
            path.chmod((folder / "config.json").stat().st_mode)
            path.replace(folder / path.name)

"""What `from_pretrained` needs beside the tensors, and the names by which peft knows them."""

import json
import re
from typing import Any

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

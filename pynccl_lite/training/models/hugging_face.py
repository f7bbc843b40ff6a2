"""Hugging Face's causal models, their tokenizers, and LoRA."""

import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import ArgumentError, Error
from ...parallel.sharding.meta import InitFn, default_init
from ..config.schema import Config, Lora, Model
from ..data.tokenizer import Tokenizer
from ..parallelize import DTYPES
from .blank import Blank, without_weights
from .pretrained import Pretrained

_OF_THE_HUB = "revision", "subfolder", "cache_dir", "local_files_only", "trust_remote_code"
_NOT_FOR_KWARGS = {
    **dict.fromkeys(("dtype", "torch_dtype"), "set distributed.model_dtype"),
    **dict.fromkeys(("device_map", "tp_plan", "low_cpu_mem_usage"), "the `distributed` section places the weights"),
    **dict.fromkeys(("quantization_config", "load_in_8bit", "load_in_4bit"), "quantized weights cannot be trained"),
    "output_router_logits": "the loss has no term for the balance of experts",
    "token": "set HF_TOKEN in the environment, since the config is stored with the run",
}


@contextmanager
def _using(package: str, key: str, name: str) -> Iterator[Any]:
    if importlib.util.find_spec(package) is None:
        raise ArgumentError(f"{key} is {name!r}, which needs {package}: install it, or the extra 'hf'")
    try:
        yield importlib.import_module(package)
    except Error:
        raise
    except Exception as error:  # they raise all kinds, for a wrong name as for a wrong argument
        raise ArgumentError(f"{key} is {name!r}, which {package} refuses: {type(error).__name__}: {error}") from None


def _hub_options(model: Model) -> dict[str, Any]:
    return {key: value for key, value in model.kwargs.items() if key in _OF_THE_HUB}


def load_tokenizer(model: Model) -> tuple[Tokenizer, dict[str, bytes]]:
    """With the files that it saves."""
    key, options = ("model.name", _hub_options(model)) if model.tokenizer == model.name else ("model.tokenizer", {})
    remedy = "name another as model.tokenizer, or `bytes`"
    with _using("transformers", key, str(model.tokenizer)) as transformers:
        theirs = transformers.AutoTokenizer.from_pretrained(model.tokenizer, **options)
        plain, special = (theirs("a b", add_special_tokens=added)["input_ids"] for added in (False, True))
    if set(plain) <= set(theirs.all_special_ids):  # for a folder with none, it makes an empty one
        raise ArgumentError(f"{model.tokenizer} has no tokenizer; {remedy}")
    if theirs.eos_token_id is None:
        raise ArgumentError(f"the tokenizer of {model.tokenizer} has no token that ends a text; {remedy}")
    encoder = theirs
    if backend := getattr(theirs, "backend_tokenizer", None):  # which the reading process can load without torch
        encoder = type(backend).from_str(backend.to_str())
        encoder.no_truncation()
        encoder.no_padding()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return Tokenizer(len(theirs), tuple(special[: special.index(plain[0])]), (theirs.eos_token_id,), encoder), files


def build(config: Config, vocabulary: int) -> Blank:
    spec, hub = config.model, _hub_options(config.model)
    if key := next((key for key in spec.kwargs if key in _NOT_FOR_KWARGS), None):
        raise ArgumentError(f"model.kwargs has {key}; {_NOT_FOR_KWARGS[key]}")
    # What is frozen needs no wider master.
    dtype = DTYPES[config.distributed.model_dtype] if spec.lora else torch.float32
    with _using("transformers", "model.name", spec.name) as transformers:
        theirs, rest = transformers.AutoConfig.from_pretrained(spec.name, return_unused_kwargs=True, **spec.kwargs)
        rest = {key: value for key, value in rest.items() if key in spec.kwargs and key not in hub}
        trust = {key: value for key, value in hub.items() if key == "trust_remote_code"}
        with without_weights():
            model = transformers.AutoModelForCausalLM.from_config(theirs, dtype=dtype, **trust, **rest)
        _require_fit(config, model, vocabulary)
        pretrained = Pretrained(spec.name, hub, model) if spec.pretrained else None
    init = functools.partial(_initialize, None if pretrained else default_init(model))
    if spec.lora:
        model = _with_lora(model, spec.lora)
    return Blank(model.train(), init, load=pretrained.load if pretrained else None)


def _require_fit(config: Config, model: Any, vocabulary: int) -> None:
    name, text = config.model.name, model.config.get_text_config()
    if getattr(model.config, "quantization_config", None):
        raise ArgumentError(f"{name} is quantized, expected weights in floating point")
    masks = {module.is_causal for module in model.modules() if hasattr(module, "is_causal")}
    if masks == {False} and not getattr(text, "is_decoder", True):
        raise ArgumentError(
            f"{name} is an encoder, which would see its targets; add `is_decoder: true` to model.kwargs"
        )
    if vocabulary > (rows := len(model.get_input_embeddings().weight)):
        raise ArgumentError(f"the tokenizer has {vocabulary} tokens, expected at most {rows}, which {name} has")
    if 0 < (longest := getattr(text, "max_position_embeddings", None) or 0) < config.data.seq_len:
        raise ArgumentError(f"data.seq_len is {config.data.seq_len}, expected at most {longest}, which {name} takes")


def _with_lora(model: Any, lora: Lora) -> Any:
    targets = "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules
    paths = [f".{path}" for path, _ in model.named_modules()]
    for target in targets if isinstance(targets, list) else ():  # peft is content if one of them matches
        if not any(path.endswith(f".{target}") for path in paths):
            layers = {path.rpartition(".")[2] for path, each in model.named_modules() if _is_matrix(each)}
            raise ArgumentError(
                f"model.lora.target_modules has {target!r}, expected some of {', '.join(sorted(layers))}"
            )
    with _using("peft", "model.lora", str(lora)) as peft:
        options = {"r": lora.r, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "target_modules": targets}
        transposed = any(hasattr(module, "nf") for module in model.modules())
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=transposed, **options))


def _is_matrix(module: nn.Module) -> bool:
    return any(x.ndim == 2 for x in module.parameters(recurse=False))


def _initialize(at_random: InitFn | None, module: Any) -> None:
    """Without `at_random` the weights are about to be loaded."""
    if at_random:
        at_random(module)
    else:
        for x in module.parameters(recurse=False):
            x.zero_()
    if hasattr(module, "reset_lora_parameters"):
        module.reset_lora_parameters("default", True)

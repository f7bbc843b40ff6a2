"""The command's files and flags, laid over one another: the config, accelerate's, DeepSpeed's, then the flags."""

import glob
from dataclasses import dataclass
from pathlib import Path

from ...errors import ArgumentError
from .accelerate import read_accelerate
from .deepspeed import read_deepspeed
from .documents import parse
from .draft import Draft
from .schema import BUILTIN, BYTES, Config

STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp": 3, "deepspeed": 2}


@dataclass(frozen=True)
class Request:
    config: Path
    strategy: str | None = None
    accelerate_config: Path | None = None
    deepspeed_config: Path | None = None
    settings: tuple[str, ...] = ()  # each "key=value"
    output_dir: Path | None = None
    ranks: int | None = None
    device: str | None = None
    share_gpu: bool = False
    low_memory: bool = False
    safe: bool = False


def draft_of(request: Request) -> Draft:
    if (strategy := (request.strategy or "").lower()) and strategy not in STAGES:
        raise ArgumentError(f"--strategy is {request.strategy!r}, expected one of {', '.join(STAGES)}")
    draft = Draft(request.config)
    if request.accelerate_config:
        read_accelerate(draft, request.accelerate_config)
    if request.deepspeed_config:
        read_deepspeed(draft, request.deepspeed_config)
    if strategy and not (strategy == "deepspeed" and draft.has_deepspeed_stage):
        draft.set("distributed.stage", STAGES[strategy], f"--strategy {strategy}")
    for setting in request.settings:
        name, equals, text = setting.partition("=")
        if not (name and equals):
            raise ArgumentError(f"--set is {setting!r}, expected a key and a value, such as training.steps=10")
        draft.set(name.strip(), text if text.startswith("*") else parse(text, f"--set {name}")[0], "--set")
    flags = {"ranks": request.ranks, "device": request.device, "output_dir": request.output_dir}
    for name, value in flags.items():
        if value is not None:
            draft.set(name, str(value), f"--{name.replace('_', '-')}")
    return draft


def config_of(draft: Draft) -> Config:
    """Checked, and with the whole path of each file that it names."""
    config = draft.config()
    config.output_dir = str(Path(config.output_dir).expanduser().absolute())
    for key in ("train", "eval"):
        names = getattr(config.data, key)
        setattr(config.data, key, [str(path) for name in names for path in _files(draft, f"data.{key}", name)])
    model = config.model
    if model.name.lower() == BUILTIN:
        model.name = BUILTIN
    elif model.kind == "function":
        module, _, function = model.name.rpartition(":")
        file = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
        if file == module or "." not in module:
            model.name = f"{_found(draft, 'model.name', file, needed=file == module) or module}:{function}"
    else:
        model.name = _folder_or_name(draft, "model.name", model.name)
    if model.tokenizer is None:
        model.tokenizer = model.name if model.kind == "hugging_face" else BYTES
    elif model.tokenizer.lower() == BYTES:
        model.tokenizer = BYTES
    else:
        model.tokenizer = _folder_or_name(draft, "model.tokenizer", model.tokenizer)
    if model.lora and model.kind != "hugging_face":
        raise draft.refusal("model.lora", "it needs a Hugging Face model")
    if config.training.eval_every and not config.data.eval:
        raise draft.refusal("training.eval_every", "there is no data.eval to evaluate on")
    return config


def _found(draft: Draft, key: str, name: str, *, needed: bool) -> Path | None:
    try:
        path = draft.document.find(name)
    except ArgumentError as error:
        raise draft.refusal(key, error) from None
    if needed and not path:
        raise draft.refusal(key, f"{name!r} does not exist, beside the config or in the current folder")
    return path


def _folder_or_name(draft: Draft, key: str, name: str) -> str:
    return str(_found(draft, key, name, needed=name.startswith((".", "/", "~"))) or name)


def _files(draft: Draft, key: str, name: str) -> list[Path]:
    if path := _found(draft, key, name, needed=not glob.has_magic(name)):
        if not path.is_file():
            raise draft.refusal(key, f"{path} is no file; for those in a folder, write {name.rstrip('/')}/*")
        return [path]
    for folder in (draft.document.path.parent, Path()):
        matches = glob.glob(str(Path(name).expanduser()), root_dir=folder, recursive=True)
        if files := sorted(path.absolute() for match in matches if (path := folder / match).is_file()):
            return files
    raise draft.refusal(key, f"{name!r} matches no file, beside the config or in the current folder")

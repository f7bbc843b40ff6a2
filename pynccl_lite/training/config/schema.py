"""The keys of a config, as docs/training-config.md describes them."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from ...cluster.environment import PRESETS
from .fields import Choice, Count, Fraction, Integer, Name, Number, OneOrMore, Positive, Section, Size

BUILTIN, BYTES = "builtin", "bytes"

Dtype = Annotated[Literal["fp32", "bf16", "fp16"], Choice]
Names = Annotated[list[Name], OneOrMore]


def _axis(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("expected a positive integer, or -1 for the ranks that are left")
    return size


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    return text


Axis = Annotated[Integer, AfterValidator(_axis)]


class Distributed(Section):
    """Those of torch's global switches that are None stay as they are."""

    dp_shard: Axis = -1
    dp_replicate: Axis = 1
    tp_size: Axis = 1
    stage: Annotated[Count, Field(le=3)] = 3
    fsdp_type: Annotated[Literal["no_shard", "full_shard"], Choice] | None = None
    units: Names | None = None
    reshard_after_forward: bool = True
    prefetch: Annotated[Literal["pre", "post", "none"], Choice] = "pre"
    find_unused: bool = False
    model_dtype: Dtype = "fp32"
    reduce_dtype: Dtype | None = None
    activation_checkpointing: bool = False
    selective_activation_checkpointing: bool = False
    compile: bool = False
    compile_cache_size_limit: Size | None = None
    cuda_graph: bool = False
    float8_recipe: Annotated[Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"], Choice] | None = None
    float8_filter: Annotated[str, AfterValidator(_pattern)] = r"layers\.[0-9]+\."
    matmul_allow_tf32: bool | None = None
    allow_bf16_reduced_precision_reduction: bool | None = None
    detect_anomaly: bool | None = None
    spawn_method: Annotated[Literal["spawn", "forkserver", "fork"], Choice] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Distributed":
        if self.fsdp_type:
            stage = 3 if self.fsdp_type == "full_shard" else 0
            if "stage" in self.model_fields_set and self.stage != stage:
                raise ValueError(f"fsdp_type {self.fsdp_type} is stage {stage}, but stage is {self.stage}; keep one")
            self.stage = stage
        if self.activation_checkpointing and self.selective_activation_checkpointing:
            raise ValueError("activation_checkpointing and its selective kind are both on; keep one")
        for name in ("detect_anomaly", "find_unused"):
            if self.cuda_graph and getattr(self, name):
                raise ValueError(f"{name} waits for the GPU in every step, which cuda_graph cannot; keep one")
        return self

    @property
    def mesh_sizes(self) -> dict[str, int]:
        """dp_shard takes what is left, unless another axis does."""
        gives_way = "dp_shard" not in self.model_fields_set and -1 in (self.dp_replicate, self.tp_size)
        return {"dp_replicate": self.dp_replicate, "dp_shard": 1 if gives_way else self.dp_shard, "tp": self.tp_size}


class Lora(Section):
    r: Size = 8
    alpha: Positive = 16
    dropout: Fraction = 0
    target_modules: Names | None = None


class Model(Section):
    name: Name = BUILTIN
    kwargs: dict[str, Any] = Field(default_factory=dict)
    pretrained: bool = True
    tokenizer: Name | None = None
    lora: Annotated[Lora | None, BeforeValidator(lambda x: ({} if x else None) if isinstance(x, bool) else x)] = None
    tp_plan: dict[str, str] | None = None

    @property
    def kind(self) -> Literal["builtin", "function", "hugging_face"]:
        if self.name == BUILTIN:
            return "builtin"
        return "function" if re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", self.name) else "hugging_face"


class Data(Section):
    train: Annotated[Names, Field(min_length=1)]
    eval: Names = Field(default_factory=list)
    seq_len: Annotated[Size, Field(le=2**24)] = 128
    shuffle_window: Count = 2048
    truncate: bool = False
    text_key: Name = "text"
    prompt_key: Name = "prompt"
    completion_key: Name = "completion"


class Optimizer(Section):
    name: Annotated[Literal["adamw", "adam", "sgd"], Choice] = "adamw"
    lr: Positive = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: Fraction = 0
    weight_decay: Number = 0
    warmup_steps: Count = 0
    schedule: Annotated[Literal["cosine", "linear", "constant"], Choice] = "cosine"
    decay_steps: Size | None = None
    min_lr_ratio: Annotated[Number, Field(le=1)] = 0.1

    @model_validator(mode="after")
    def _all_used(self) -> "Optimizer":
        for key in ("betas", "eps") if self.name == "sgd" else ("momentum",):
            if getattr(self, key) != Optimizer.model_fields[key].default:
                raise ValueError(f"{self.name} has no {key}")
        return self


class Training(Section):
    steps: Size | None = None
    epochs: Positive | None = None
    global_batch_size: Annotated[Size, Field(le=2**24)] | None = None
    micro_batch_size: Size | None = None
    gradient_accumulation_steps: Size | None = None
    max_grad_norm: Number = 1.0
    seed: Count = 0
    log_every: Size = 10
    eval_every: Count = 0
    eval_rows: Size | None = None
    timeout: Positive = 600

    @model_validator(mode="after")
    def _has_an_end(self) -> "Training":
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(f"it has {'both steps and' if self.steps else 'neither steps nor'} epochs, expected one")
        return self


class Checkpoint(Section):
    every: Count = 500
    keep_last: Size = 2


def _variable(value: object) -> object:
    """Programs that read a switch from the environment all understand 1 and 0."""
    if isinstance(value, list) and all(isinstance(each, str | int) for each in value):
        return ",".join(map(str, value))
    return str(int(value)) if isinstance(value, bool) else value


class Config(Section):
    model: Model = Field(default_factory=Model)
    data: Data
    optimizer: Optimizer = Field(default_factory=Optimizer)
    training: Training
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    distributed: Distributed = Field(default_factory=Distributed)
    env: dict[str, Annotated[str, BeforeValidator(_variable)]] = Field(default_factory=dict)
    ranks: Size | None = None
    device: Annotated[Literal["cuda", "cpu"], Choice] | None = None
    output_dir: Name

    @field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\0" in value:
                raise ValueError(f"{name!r} cannot be set, expected lines of the form `NAME: value`")
            if name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
                raise ValueError(f"{name} is for the launcher to set; use --ranks")
        if unknown := [name for name in _presets(env) if name not in PRESETS]:
            raise ValueError(f"the preset is {unknown[0]!r}, expected one of {', '.join(PRESETS)}")
        return env

    @property
    def presets(self) -> list[str]:
        return _presets(self.env)

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if name != "preset"}

    def shown(self) -> dict[str, Any]:
        """For the screen and for files, so without secrets."""
        content = self.model_dump(mode="json")
        for section in (content["env"], content["model"]["kwargs"]):
            section |= {name: "(hidden)" for name in section if re.search("(?i)(TOKEN|KEY|SECRET|PASSWORD)$", name)}
        return content


def _presets(env: dict[str, str]) -> list[str]:
    return env.get("preset", "").lower().replace(",", " ").split()

"""What all sections of a config have in common: kinds of value, and messages for what pydantic refuses."""

import difflib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ...errors import ArgumentError
from .documents import Keys

_MOST_SHOWN = 8
_ELSEWHERE = {  # other tools' names for our keys
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_length": "seq_len",
    "block_size": "seq_len",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_clipping": "max_grad_norm",
    "mixed_precision": "model_dtype",
    "strategy": "stage",
}
_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "half": "fp16"}


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def plainly(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_").removeprefix("torch.")
    return _SPELLINGS.get(word, word)


Choice = BeforeValidator(plainly)
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Integer = Annotated[int, BeforeValidator(_no_boolean), Field(lt=2**63)]
Count = Annotated[Integer, Field(ge=0)]
Size = Annotated[Integer, Field(gt=0)]
Number = Annotated[float, BeforeValidator(_no_boolean), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Name = Annotated[str, Field(min_length=1, pattern="^[^\0]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, content: object) -> object:
        """A key with no value has its default."""
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None or key not in cls.model_fields}


Checked = TypeVar("Checked", bound=Section)


def checked(kind: type[Checked], content: object, where: Callable[[Keys], str], prefix: Keys = ()) -> Checked:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key is also a missing one.
    typos = {each["loc"][:-1] for each in problems if each["type"] == "extra_forbidden"}
    problems = [each for each in problems if not (each["type"] == "missing" and each["loc"][:-1] in typos)]
    lines = [f"{where((*prefix, *each['loc']))}: {_spell(kind, each, prefix)}" for each in problems[:_MOST_SHOWN]]
    raise ArgumentError("\n".join(lines + [f"and {len(problems) - len(lines)} more"] * (len(problems) > len(lines))))


def _spell(kind: type[Section], problem: Any, prefix: Keys) -> str:
    name, value = dotted((*prefix, *problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"{name} is not a known key{_nearest(kind, problem['loc'], prefix)}"
    if problem["type"] == "missing":
        return f"{name} is missing"
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected", 1)
    if problem["type"] == "value_error" and not cause.startswith("expected"):
        return f"{name}: {cause}" if name else cause
    if problem["type"] in ("model_type", "dict_type"):
        cause = "expected a section of `key: value` lines"
    return f"{name or 'it'} is {value!r:.60}, {cause[0].lower()}{cause[1:]}"


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _all_keys(kind: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in kind.model_fields.items():
        yield (name,)
        for inner in (field.annotation, *get_args(field.annotation)):
            if inner in Section.__subclasses__():
                yield from ((name, *keys) for keys in _all_keys(inner))


def _nearest(kind: type[Section], keys: tuple[Any, ...], prefix: Keys) -> str:
    """The right key in another section is likelier than a distant one in this."""
    everywhere = {known[-1]: known for known in reversed(list(_all_keys(kind)))}
    beside = {known[-1]: known for known in _all_keys(kind) if known[:-1] == keys[:-1]}
    word = _ELSEWHERE.get(word := str(keys[-1]).lower(), word)
    for candidates, cutoff in ((beside, 0.85), (everywhere, 0.85), (beside, 0.6)):
        if close := difflib.get_close_matches(word, candidates, 1, cutoff):
            return f"; did you mean {dotted((*prefix, *candidates[close[0]]))}?"
    return f", expected one of {', '.join(beside)}"

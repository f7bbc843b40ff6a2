"""A config that other files and flags are still changing, and where each of its values came from."""

from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from .documents import Document, Keys
from .fields import checked, dotted
from .schema import Config

_SHORT_FOR = {"model": "name", "data": "train", "env": "preset"}  # as in `model: gpt2`
_REPLACES = {  # two ways to say one thing
    "distributed.stage": "fsdp_type",
    "distributed.fsdp_type": "stage",
    "distributed.activation_checkpointing": "selective_activation_checkpointing",
    "training.steps": "epochs",
    "training.epochs": "steps",
}


class Draft:
    def __init__(self, path: Path) -> None:
        self.document = Document(path)
        self.notes: list[str] = []  # for the user
        self.has_deepspeed_stage = False
        self._origins: dict[tuple[str, ...], str] = {}  # of what is not the document's
        self._content: dict[Any, Any] = {
            key: {_SHORT_FOR[key]: value} if key in _SHORT_FOR and isinstance(value, str | list) else value
            for key, value in self.document.content.items()
        }

    def set(self, name: str, value: object, origin: str) -> None:
        *outer, last = keys = tuple(name.split("."))
        if not outer and last in _SHORT_FOR and isinstance(value, str | list):
            return self.set(f"{last}.{_SHORT_FOR[last]}", value, origin)
        section = self._content
        for depth, key in enumerate(outer, 1):
            if not isinstance(inner := section.get(key) or {}, dict | bool):
                problem = f"{dotted(outer[:depth])} is {inner!r:.60}, expected a section, in which {origin} sets {last}"
                raise ArgumentError(f"{self.where(outer[:depth])}: {problem}")
            section[key] = section = dict(inner) if isinstance(inner, dict) else {}  # a copy, since aliases share it
        for key in (last, _REPLACES[name]) if value is not False and name in _REPLACES else (last,):
            if (old := section.pop(key, None)) is not None and (key, str(old).lower()) != (last, str(value).lower()):
                before = f"{self.where((*outer, key))} has {'' if key == last else f'{key}: '}{old}"
                if outer != ["env"]:  # which may hold secrets
                    self.notes.append(f"{origin} sets {name} to {value}, where {before}")
        section[last], self._origins[keys] = value, origin

    def get(self, name: str) -> Any:
        section, _, key = name.partition(".")
        return inner.get(key) if isinstance(inner := self._content.get(section), dict) else None

    def set_default(self, name: str, value: object, origin: str, reason: str) -> None:
        """For what another tool assumes where its file is silent."""
        if self.get(name) is None and self.get(f"{name.partition('.')[0]}.{_REPLACES.get(name)}") is None:
            self.set(name, value, origin)
            self.notes.append(f"{origin} sets {name} to {value}, since {reason}")

    def where(self, keys: Keys) -> str:
        for changed, origin in reversed(self._origins.items()):
            if changed == tuple(keys[: len(changed)]):
                return origin
        content: Any = self.document.content
        for key in keys:
            content = content.get(key) if isinstance(content, dict) else None
        within = (origin for changed, origin in self._origins.items() if changed[: len(keys)] == tuple(keys))
        return next(within, self.document.where(keys)) if content is None else self.document.where(keys)

    def refusal(self, name: str, problem: object) -> ArgumentError:
        return ArgumentError(f"{self.where(name.split('.'))}: {name}: {problem}")

    def config(self) -> Config:
        output_dir = self._content.get("output_dir") or f"runs/{self.document.path.stem}"
        return checked(Config, self._content | {"output_dir": output_dir}, self.where)

"""Going through another tool's config, so that each of its keys is used, named as having no effect, or refused."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from .documents import Document
from .draft import Draft
from .fields import dotted

NO_OFFLOAD = "nothing is offloaded to the CPU or to disk; stage 3 and --low-memory save GPU memory"


def word(value: object) -> str:
    return {"false": "no", "true": "yes"}.get(text := str(value).strip().lower(), text)


def _is_off(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_off, [value[key] for key in ("enabled", "device") if key in value] or value.values()))
    return not value or word(value) in ("no", "none", "auto")


class Sheet:
    """One section. Keys are crossed off as they are read."""

    def __init__(self, draft: Draft, document: Document, outer: "Sheet | None" = None, key: str = "") -> None:
        self.draft, self.document, self._outer = draft, document, outer
        self._keys: tuple[str, ...] = (*outer._keys, key) if outer else ()
        self.problems: list[str] = outer.problems if outer else []
        self.unused: list[str] = outer.unused if outer else []
        content = (outer.take(key) or {}) if outer else document.content
        if not isinstance(content, dict):
            raise ArgumentError(f"{document.where(self._keys)}: {key} is {content!r:.60}, expected a section")
        self._content = {str(key): value for key, value in content.items()}
        self._asked: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._content)

    def section(self, key: str) -> "Sheet":
        return Sheet(self.draft, self.document, self, key)

    def take(self, key: str) -> Any:
        """None if it is left out, or "auto": then our own config's value stands."""
        self._asked.append(key)
        return None if word(value := self._content.get(key)) == "auto" else value

    def give(self, key: str, name: str, value: object) -> None:
        self.draft.set(name, value, self.document.where((*self._keys, key)))

    def copy(self, key: str, name: str) -> None:
        if (value := self.take(key)) is not None:
            self.give(key, name, value)

    def choose(self, key: str, choices: Mapping[str, Mapping[str, object]]) -> str | None:
        """Each choice gives values to some of our keys."""
        if (value := self.take(key)) is None:
            return None
        if (choice := word(value)) not in choices:
            self.refuse(key, f"expected one of {', '.join(choices)}")
            return None
        for name, ours in choices[choice].items():
            self.give(key, name, ours)
        return choice

    def refuse(self, key: str, why: str) -> None:
        keys = (*self._keys, key)
        self.problems.append(f"{self.document.where(keys)}: {dotted(keys)} is {self._content[key]!r:.60}: {why}")

    def require_off(self, why: str, *keys: str) -> None:
        for key in keys:
            if not _is_off(self.take(key)):
                self.refuse(key, why)

    def finish(self, *harmless: str) -> None:
        """`harmless` are patterns of keys that tune the other tool, and do not change what is computed."""
        for key in [key for key in self._content if key not in self._asked]:
            close = difflib.get_close_matches(key.lower(), self._asked, 1, 0.85)
            if any(fnmatchcase(key, each) for each in harmless) or (_is_off(self._content[key]) and not close):
                self.unused.append(dotted((*self._keys, key)))
            else:
                self.refuse(key, f"did you mean {close[0]}?" if close else "it has no counterpart here; remove it")


@contextmanager
def reading(draft: Draft, path: Path) -> Iterator[Sheet]:
    yield (sheet := Sheet(draft, Document(path)))
    if sheet.problems:
        raise ArgumentError("\n".join([f"{path} has settings that cannot be honoured:", *sheet.problems]))
    if sheet.unused:
        draft.notes.append(f"{path}: these have no effect here: {', '.join(sheet.unused)}")

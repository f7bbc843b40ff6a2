"""Importing another tool's config, so that each of its keys is used, named as having no effect, or refused."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from .config_file import ConfigFile
from .fields import dotted
from .merge import MergedConfig

NO_OFFLOAD = "nothing is offloaded to the CPU or to disk; stage 3 and --low-memory save GPU memory"

Choices = Mapping[str, Mapping[str, object]]  # For each value that a key may have, what it sets in our config.


def as_keyword(value: object) -> str:
    """Spell a value so that it can be compared, whichever way the file wrote it.

    Args:
        value: Any value of a config.

    Returns:
        Its text in lower case, with "yes" and "no" for booleans, and "none" for None.
    """
    text = str(value).strip().lower()
    return {"false": "no", "true": "yes"}.get(text, text)


def _is_off(value: object) -> bool:
    if not isinstance(value, dict):
        return not value or as_keyword(value) in ("no", "none", "auto")
    switches = [value[key] for key in ("enabled", "device") if key in value]
    return all(_is_off(each) for each in switches or value.values())


@dataclass
class ConfigImport:
    """What the readers of all sections of one file share."""

    merged: MergedConfig  # Our config, which they change.
    file: ConfigFile  # The other tool's.
    refusals: list[str] = field(default_factory=list)
    unused_keys: list[str] = field(default_factory=list)


class SectionReader:
    """Reads one section of another tool's config. It notes which keys were read, so that `finish` can judge the rest.

    It is false if the section is empty or missing.

    Args:
        shared: The import that it is part of.
        content: The section's keys and values.
        path: The keys that lead to the section.

    Attributes:
        merged: Our config.
        file: The other tool's.
    """

    def __init__(self, shared: ConfigImport, content: dict[Any, Any], path: tuple[str, ...] = ()) -> None:
        self.merged = shared.merged
        self.file = shared.file
        self._shared = shared
        self._content = {str(key): value for key, value in content.items()}
        self._path = path
        self._read_keys: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._content)

    def section(self, key: str) -> "SectionReader":
        """Go into a section of this one.

        Args:
            key: Its name. It need not be there.

        Returns:
            Its reader.

        Raises:
            ArgumentError: If the key has a plain value.
        """
        path = (*self._path, key)
        content = self.read(key) or {}
        if not isinstance(content, dict):
            raise ArgumentError(f"{self.file.location(path)}: {key} is {content!r:.60}, expected a section")
        return SectionReader(self._shared, content, path)

    def read(self, key: str) -> Any:
        """Get a value, and count its key as known.

        Args:
            key: The other tool's key.

        Returns:
            Its value. None if it is missing or "auto", in which case our own config's value stands.
        """
        self._read_keys.append(key)
        value = self._content.get(key)
        return None if as_keyword(value) == "auto" else value

    def set(self, key: str, our_key: str, value: object) -> None:
        """Set a value in our config.

        Args:
            key: The other tool's key, whose line is given as the origin.
            our_key: Our dotted key.
            value: The value for it.
        """
        self.merged.set(our_key, value, self.file.location((*self._path, key)))

    def copy(self, key: str, our_key: str) -> None:
        """Copy a value to our config, if there is one.

        Args:
            key: The other tool's key.
            our_key: Our dotted key.
        """
        value = self.read(key)
        if value is not None:
            self.set(key, our_key, value)

    def choose(self, key: str, choices: Choices) -> str | None:
        """Translate a key that has one of a few values. Any other value is refused.

        Args:
            key: The other tool's key.
            choices: What each value sets, by its spelling under `as_keyword`.

        Returns:
            The choice, or None if the key is missing or was refused.
        """
        value = self.read(key)
        if value is None:
            return None
        choice = as_keyword(value)
        if choice not in choices:
            self.refuse(key, f"expected one of {', '.join(choices)}")
            return None
        for our_key, our_value in choices[choice].items():
            self.set(key, our_key, our_value)
        return choice

    def refuse(self, key: str, reason: str) -> None:
        """Record that a key cannot be honoured. All refusals are raised together, at the end of the import.

        Args:
            key: A key that this section has.
            reason: Why not, for the user.
        """
        path = (*self._path, key)
        refusal = f"{self.file.location(path)}: {dotted(path)} is {self._content[key]!r:.60}: {reason}"
        self._shared.refusals.append(refusal)

    def require_off(self, reason: str, *keys: str) -> None:
        """Refuse features that we do not have, if they are switched on.

        Args:
            reason: Why they cannot be honoured, for the user.
            *keys: Their keys.
        """
        for key in keys:
            if not _is_off(self.read(key)):
                self.refuse(key, reason)

    def finish(self, *harmless: str) -> None:
        """Judge the keys that were not read. Those that are harmless or off get a note, and the others are refused.

        Args:
            *harmless: Shell-style patterns for keys that only tune the other tool, and do not change the results.
        """
        for key, value in self._content.items():
            if key in self._read_keys:
                continue
            close = difflib.get_close_matches(key.lower(), self._read_keys, 1, 0.85)
            if any(fnmatchcase(key, pattern) for pattern in harmless) or (_is_off(value) and not close):
                self._shared.unused_keys.append(dotted((*self._path, key)))
            else:
                self.refuse(key, f"did you mean {close[0]}?" if close else "it has no counterpart here; remove it")


@contextmanager
def importing(merged: MergedConfig, path: Path) -> Iterator[SectionReader]:
    """Open another tool's config. At the end of the block, report the keys that were refused or have no effect.

    Args:
        merged: Our config, which the block changes through the reader.
        path: The other tool's file.

    Yields:
        The reader of the file's top level.

    Raises:
        ArgumentError: If the file cannot be read, or any key was refused.
    """
    shared = ConfigImport(merged, ConfigFile(path))
    yield SectionReader(shared, shared.file.content)
    if shared.refusals:
        raise ArgumentError("\n".join([f"{path} has settings that cannot be honoured:", *shared.refusals]))
    if shared.unused_keys:
        merged.notes.append(f"{path}: these have no effect here: {', '.join(shared.unused_keys)}")

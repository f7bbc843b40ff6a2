"""NCCL's variables as it sees them: the environment, and behind that its configuration files."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

ENVIRONMENT = "the environment"


class Value(NamedTuple):
    text: str
    source: str


def settings() -> dict[str, Value]:
    """Where versions differ: NCCL_CONF_FILE counts from 2.23, and before 2.30 "~" is the account's home, not $HOME."""
    found = {name: Value(text, ENVIRONMENT) for name, text in os.environ.items() if name.startswith("NCCL_")}
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        # NCCL trims nothing but the line feed: a space stays in, and before 2.30 so does a carriage return.
        with suppress(OSError), open(path, encoding="utf-8", errors="replace", newline="\n") as lines:
            for line in lines:
                name, equals, text = line.removesuffix("\n").partition("=")
                if equals and not name.startswith("#"):
                    found.setdefault(name, Value(text, path))
    return found


def switch(name: str, otherwise: bool) -> bool:
    """A variable of 0 or 1, which overrides a config option. NCCL reads it with strtoll, so "true" is 0."""
    if (value := settings().get(name)) is None or not value.text:
        return otherwise
    digits = re.match(r"\s*[-+]?(0[xX][0-9a-fA-F]+|[0-9]+)", value.text)
    return {0: False, 1: True}.get(int(digits[0], 16) if digits else 0, otherwise)  # 0 and 1 are the same in every base

"""NCCL's variables as it sees them: the environment, and behind that its configuration files."""

import os
from contextlib import suppress
from typing import NamedTuple

ENVIRONMENT = "the environment"


class Value(NamedTuple):
    text: str
    source: str


def settings() -> dict[str, Value]:
    found = {name: Value(text, ENVIRONMENT) for name, text in os.environ.items() if name.startswith("NCCL_")}
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        # Read as NCCL reads it, which trims nothing but the line feed: a space or a carriage return stays in.
        with suppress(OSError), open(path, encoding="utf-8", errors="replace", newline="\n") as lines:
            for line in lines:
                name, equals, text = line.removesuffix("\n").partition("=")
                if equals and not name.startswith("#"):
                    found.setdefault(name, Value(text, path))
    return found

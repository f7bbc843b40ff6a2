"""NCCL's variables as NCCL reads them: from the environment first, and then from its configuration files."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

ENVIRONMENT = "the environment"


class Value(NamedTuple):
    """What one of NCCL's variables is set to, and where."""

    text: str
    source: str  # ENVIRONMENT, or a file's path


def settings() -> dict[str, Value]:
    """Read NCCL's variables as its newest version does.

    Before 2.23, NCCL ignores NCCL_CONF_FILE. Before 2.30, it takes "~" to be the account's home and not $HOME.

    Returns:
        The variables that are set, by name.
    """
    found = {name: Value(text, ENVIRONMENT) for name, text in os.environ.items() if name.startswith("NCCL_")}
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (user_file, "/etc/nccl.conf"):
        # NCCL trims nothing but the line feed: a space stays in, and before 2.30 so does a carriage return.
        with suppress(OSError), open(path, encoding="utf-8", errors="replace", newline="\n") as lines:
            for line in lines:
                name, equals, text = line.removesuffix("\n").partition("=")
                if equals and not name.startswith("#"):
                    found.setdefault(name, Value(text, path))
    return found


def switch(name: str, default: bool) -> bool:
    """Read a variable of 0 or 1 that overrides a config option. NCCL parses it with strtoll, so "true" is 0.

    Args:
        name: The variable, such as NCCL_COMM_BLOCKING.
        default: The result if it is unset, empty, or a number other than 0 and 1.

    Returns:
        Whether the option is on.
    """
    value = settings().get(name)
    if value is None or not value.text:
        return default
    digits = re.match(r"\s*[-+]?(0[xX][0-9a-fA-F]+|[0-9]+)", value.text)
    # Base 16 serves for decimal and octal too, since only 0 and 1 matter, and those are the same in every base.
    number = int(digits[0], 16) if digits else 0
    return bool(number) if number in (0, 1) else default

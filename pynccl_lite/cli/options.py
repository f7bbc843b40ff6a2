"""Options that several commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ArgumentError

DeviceOption = Annotated[str | None, typer.Option("--device", help="cuda or cpu. Default: cuda if there is a GPU.")]
ShareGpuOption = Annotated[bool, typer.Option("--share-gpu", help="Put all ranks on one GPU, for testing.")]


def json_writer(path: Path | None) -> Callable[[object], None]:
    """Open the file of a --json flag before the work starts, so that its results are not lost to a mistyped name.

    Args:
        path: The file, "-" for standard output, or None to write nothing.

    Returns:
        A function that writes a value there as JSON, in place of what the file held.

    Raises:
        ArgumentError: The file cannot be written. The returned function may raise this too.
    """

    def write(text: str, mode: str) -> None:
        try:
            if str(path) == "-":
                print(text, end="")
            elif path:
                with open(path, mode) as file:
                    file.write(text)
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from None

    write("", "a")  # appending nothing tries the file, and keeps what it holds
    return lambda value: write(json.dumps(value, indent=2) + "\n", "w")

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
    """Try the file now, so that results are not lost to a mistyped name. "-" is standard output."""

    def write(text: str, mode: str) -> None:
        try:
            if str(path) == "-":
                print(text, end="")
            elif path:
                with open(path, mode) as file:
                    file.write(text)
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from None

    write("", "a")
    return lambda value: write(json.dumps(value, indent=2) + "\n", "w")

"""`pynccl-lite export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="The folder that save_checkpoint wrote.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder, or one file that ends in .safetensors.")],
    file_gb: Annotated[
        float, typer.Option(min=0, max=1e6, help="Gigabytes in each file, and so of memory needed.")
    ] = 5,
) -> None:
    """Write a checkpoint's weights as ordinary safetensors, which from_pretrained opens."""
    from ..parallel.checkpoint import export_checkpoint

    for path in export_checkpoint(checkpoint, out, file_bytes=file_gb * 1e9):
        print(path)

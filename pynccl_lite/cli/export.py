"""`pynccl-lite export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="The folder that train or save_checkpoint wrote.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder, or one file that ends in .safetensors.")],
    file_gb: Annotated[
        float, typer.Option(min=0, max=1e6, help="Gigabytes in each file, and so of memory needed.")
    ] = 5,
    merge: Annotated[bool, typer.Option("--merge", help="Add a LoRA adapter into the model's weights.")] = False,
    adapter_only: Annotated[bool, typer.Option("--adapter-only", help="Leave the base model out.")] = False,
) -> None:
    """Write a checkpoint's weights as ordinary safetensors, which from_pretrained opens."""
    from ..parallel.checkpoint import export_checkpoint

    for path in export_checkpoint(checkpoint, out, file_bytes=file_gb * 1e9, merge=merge, adapter_only=adapter_only):
        print(path)

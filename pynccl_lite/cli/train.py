"""`pynccl-lite train`."""

from pathlib import Path
from typing import Annotated

import typer

from ..cluster.job import detect
from .options import DeviceOption, ShareGpuOption, json_writer


def train(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The run's config, in YAML or JSON.")],
    strategy: Annotated[str | None, typer.Option(help="ddp, zero1, zero2, zero3, fsdp or deepspeed.")] = None,
    ranks: Annotated[
        int | None, typer.Option("--ranks", "--num_gpus", min=1, help="How many. By default one a GPU, or else one.")
    ] = None,
    device: DeviceOption = None,
    share_gpu: ShareGpuOption = False,
    output_dir: Annotated[Path | None, typer.Option(help="The run's folder. It resumes from what is there.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as optimizer.lr=1e-4; may be repeated.")
    ] = None,
    accelerate_config: Annotated[Path | None, typer.Option(metavar="FILE", help="Take its settings.")] = None,
    deepspeed_config: Annotated[Path | None, typer.Option(metavar="FILE", help="Take its settings.")] = None,
    low_memory: Annotated[
        bool, typer.Option("--low-memory", help="Micro-batches of 1, activation checkpointing and bf16.")
    ] = False,
    safe: Annotated[bool, typer.Option("--safe", help="Test the ranks first, and fall back to what works.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "--dry_run", help="Print the config, the mesh and the memory needed.")
    ] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the result there.")] = None,
) -> None:
    """Train a model from a config file, under any strategy. The same command resumes it."""
    from ..training import start
    from ..training.config.request import Request

    files = config, strategy, accelerate_config, deepspeed_config, tuple(settings or ()), output_dir
    job = start.prepare(Request(*files, ranks, device, share_gpu, low_memory, safe and not dry_run))
    write = json_writer(None if detect().rank else json)
    write(start.dry_run(job) if dry_run else start.run(job))

"""`pynccl-lite launch`."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ArgumentError
from .options import DeviceOption, ShareGpuOption, json_writer


def launch(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="How many. By default one a GPU, or else one.")] = None,
    device: DeviceOption = None,
    share_gpu: ShareGpuOption = False,
    module: Annotated[bool, typer.Option("--module", "-m", help="Run SCRIPT as `python -m` does.")] = False,
    preset: Annotated[list[str] | None, typer.Option(help="Variables to set: cluster, debug or safe.")] = None,
    grace: Annotated[float, typer.Option(min=0, help="Seconds to save after SIGUSR2 or SIGTERM.")] = 30.0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print each rank's command, and start nothing.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write each rank's exit status to this file.")] = None,
) -> None:
    """Start a script's ranks on this machine. Under torchrun, srun or mpirun, run it as this rank of that job."""
    from ..cluster import environment
    from ..cluster.launch import launcher
    from ..cluster.launch.placement import choose_ranks

    if not (module or os.path.exists(script)):
        raise ArgumentError(f"the script {script!r} does not exist")
    if math.isnan(grace):
        raise ArgumentError("--grace is nan, expected seconds")
    place, command = choose_ranks(ranks, device, share_gpu), [sys.executable, *["-m"] * module, script, *(args or ())]
    with launcher.planned(place) as jobs:
        presets = {job.rank: environment.unset_of(preset or (), job) for job in jobs}
        loopback = {} if place.launched else environment.on_loopback()
        variables = {job.rank: own | loopback for job, own in jobs.items()}
        if dry_run:
            for rank, own in variables.items():
                pairs = (own | {name: value for name, value, _ in presets[rank]}).items()
                print(f"[rank {rank}]", *(f"{name}={shlex.quote(value)}" for name, value in pairs), shlex.join(command))
            for name, _, reason in presets[place.rank]:
                print(f"# {name}: {reason}")
            return
        write = json_writer(json if place.rank == 0 else None)
        variables = {rank: own | environment.prepare(presets[rank]) for rank, own in variables.items()}
        outcome = launcher.run(command, variables, grace=grace)
    write({"status": outcome.status, "failed_rank": outcome.failed_rank, "statuses": outcome.statuses})
    raise typer.Exit(outcome.status)

"""`pynccl-lite launch`."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..cluster import detect, environment
from ..errors import ArgumentError
from ..timing import DEFAULT_GRACE
from .options import DeviceOption, ShareGpuOption, json_writer, way_to_share


def launch(
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="How many. By default one a GPU, or else one.")] = None,
    device: DeviceOption = None,
    share_gpu: ShareGpuOption = None,
    module: Annotated[bool, typer.Option("--module", "-m", help="Run SCRIPT as `python -m` does.")] = False,
    preset: Annotated[list[str] | None, typer.Option(help="Variables to set: cluster, debug or safe.")] = None,
    grace: Annotated[float, typer.Option(min=0, help="Seconds to save after SIGUSR2 or SIGTERM.")] = DEFAULT_GRACE,
    respawn: Annotated[int, typer.Option(metavar="N", help="Start each dead rank again, up to N times.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print each rank's command, and start nothing.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write each rank's exit status to this file.")] = None,
) -> None:
    """Start a script's ranks on this machine. Under torchrun, srun or mpirun, run it as this rank of that job."""
    # Imported here, so that the other commands start without them.
    from ..cluster.launch import launcher
    from ..cluster.launch.placement import choose_ranks

    if not (module or os.path.exists(script)):
        raise ArgumentError(f"the script {script!r} does not exist")
    if math.isnan(grace):
        raise ArgumentError("--grace is nan, expected seconds")
    if respawn < 0:
        raise ArgumentError(f"--respawn is {respawn}, expected 0 or more")
    place = choose_ranks(ranks, device, way_to_share(share_gpu))
    if respawn and place.launched:
        raise ArgumentError(
            f"--respawn is {respawn}, but {detect().launcher} has started the ranks; leave it out, or use no launcher"
        )
    interpreter = [sys.executable, "-m"] if module else [sys.executable]
    command = [*interpreter, script, *(args or [])]

    with launcher.plan_ranks(place) as jobs:
        presets = {job.rank: environment.missing_settings(preset or [], job) for job in jobs}
        loopback = {} if place.launched else environment.loopback_variables()
        variables = {job.rank: job_variables | loopback for job, job_variables in jobs.items()}
        if dry_run:
            for rank in variables:
                _print_command(rank, variables[rank], presets[rank], command)
            for setting in presets[place.rank]:
                print(f"# {setting.name}: {setting.reason}")
            return
        write_json = json_writer(json if place.rank == 0 else None)
        for rank in variables:
            variables[rank] |= environment.prepare_variables(presets[rank])
        result = launcher.run(command, variables, grace=grace, respawns=respawn)

    write_json({"status": result.status, "failed_rank": result.failed_rank, "statuses": result.statuses})
    raise typer.Exit(result.status)


def _print_command(
    rank: int, variables: dict[str, str], presets: list[environment.Setting], command: list[str]
) -> None:
    variables = variables | {setting.name: setting.value for setting in presets}
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    print(f"[rank {rank}]", *assignments, shlex.join(command))

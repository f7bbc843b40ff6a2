"""`pynccl-lite zero-study`."""

from pathlib import Path
from typing import Annotated

import typer

from ..cluster.deadline import DEFAULT_TIMEOUT
from ..errors import ArgumentError
from .options import DeviceOption, ShareGpuOption


def zero_study(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for tables, summary and plot.")] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Processes to start. Default: one a GPU, at least 2.")
    ] = None,
    device: DeviceOption = None,
    share_gpu: ShareGpuOption = False,
    width: Annotated[int, typer.Option(min=1, help="Inputs and outputs of each Linear layer.")] = 2048,
    layers: Annotated[int, typer.Option(min=1, help="Linear layers, each a unit.")] = 8,
    cycles: Annotated[int, typer.Option(min=2, help="Timed steps of each config, in each of two replicates.")] = 8,
    warmup: Annotated[int, typer.Option(min=1, help="Steps before those.")] = 2,
    profile_capture: Annotated[
        bool, typer.Option("--profile-capture", help="Bracket one step of each config for Nsight Systems.")
    ] = False,
    estimate: Annotated[
        float | None, typer.Option(metavar="PARAMETERS", help="Run nothing; print the formulas' memory and traffic.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that a wait may take.")] = DEFAULT_TIMEOUT,
    json: Annotated[Path | None, typer.Option(help="Write the results to this file; - for standard output.")] = None,
) -> None:
    """Measure and check the memory, traffic and time of each ZeRO stage, side by side."""
    raise ArgumentError("zero-study is not built yet")

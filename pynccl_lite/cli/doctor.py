"""`pynccl-lite doctor`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..cluster.deadline import checked_timeout
from .options import DeviceOption, ShareGpuOption, json_writer

if TYPE_CHECKING:
    from ..diagnostics.doctor import Check

_COLOURS = {"ok": "green", "note": "default", "warning": "yellow", "failure": "bold red"}


def doctor(
    ranks: Annotated[int | None, typer.Option(min=1, help="Of the test. Default: one a GPU, at least 2.")] = None,
    device: DeviceOption = None,
    share_gpu: ShareGpuOption = False,
    timeout: Annotated[float, typer.Option(help="Seconds for each try of the test.")] = 30.0,
    json: Annotated[Path | None, typer.Option(help="Write the report to this file; - for standard output.")] = None,
    terminate: Annotated[
        int | None, typer.Option(metavar="PID", help="Only end this process of yours that holds a GPU, after asking.")
    ] = None,
) -> None:
    """Check this machine's GPUs, libraries and settings, and run a real communication test."""
    from ..cluster.launch.placement import check_device_flags
    from ..diagnostics.doctor import Doctor

    if terminate is not None:
        return _terminate(terminate)
    check_device_flags(device, share_gpu)
    examination = Doctor(ranks, device, share_gpu, checked_timeout(timeout))
    write, checks = json_writer(json if examination.is_rank_0 else None), []
    for check in examination.run_checks():
        checks.append(check)
        # In a job of many ranks, the others speak only of what is wrong.
        if str(json) != "-" and (examination.is_rank_0 or check.status == "failure"):
            _show(check)
    write(report := examination.as_json(checks))
    raise typer.Exit(0 if report["ok"] else 1)


def _show(check: "Check") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ..diagnostics.explain import printable

    row = Table.grid(padding=(0, 1))
    for width in (7, max(18, len(check.name)), None):
        row.add_column(width=width, overflow="fold")
    detail = "\n".join(map(printable, [*check.detail.splitlines(), *[f"fix: {check.fix}"] * bool(check.fix)]))
    row.add_row(Text(check.status, _COLOURS[check.status]), Text(printable(check.name)), Text(detail))
    console = Console(width=None if sys.stdout.isatty() else 10_000)  # a line that is cut cannot be searched for
    for line in console.render_lines(row, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def _terminate(pid: int) -> None:
    from ..diagnostics.doctor import gpus, processes
    from ..diagnostics.explain import printable

    listed = [process for gpu in gpus.survey().gpus for process in gpu.processes]
    if not processes.terminate(pid, listed, lambda each: typer.confirm(f"Send SIGTERM to {printable(str(each))}?")):
        raise typer.Exit(1)
    print(f"process {pid} has ended")

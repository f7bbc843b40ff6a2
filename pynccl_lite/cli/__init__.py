"""The `pynccl-lite` command: one file a subcommand, which parses, calls and prints."""

import io
import os
import sys
from typing import Annotated

import typer

from .. import __version__
from ..cluster.launch.spawn import RankException
from ..errors import ArgumentError, Error
from .bench import bench
from .doctor import doctor
from .explain import explain
from .export import export
from .launch import launch
from .train import train
from .zero_study import zero_study

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(bench)
app.command()(explain)
app.command(context_settings={"allow_interspersed_args": False})(launch)  # what follows the script is the script's
app.command()(doctor)
app.command()(train)
app.command()(export)
app.command()(zero_study)


@app.callback(invoke_without_command=True)
def _top(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """NCCL collectives from pure Python."""
    if version:
        print(f"pynccl-lite {__version__}")
        raise typer.Exit


def main() -> None:
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a socket would take a closed stream's number
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="pynccl-lite")
    except (Error, OSError) as error:
        # One of our own errors, or the system's, says all there is to say. Any other needs its traceback.
        if isinstance(error, RankException):
            print(error.__cause__, file=sys.stderr)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ArgumentError) else 1)

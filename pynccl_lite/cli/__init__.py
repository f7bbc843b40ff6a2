"""The `pynccl-lite` command. Each subcommand has a file, which parses its flags, makes one call, and prints.

A subcommand's docstring is its text in --help, so its parameters are described by their `help=` instead. It imports
what does its work only when it runs, so that no command pays for the imports of the others.
"""

import io
import os
import sys
from typing import Annotated

import typer

from ..cluster.launch.blame import print_blame
from ..cluster.launch.spawn import RankException
from ..errors import ArgumentError, Error
from ..version import __version__
from .bench import bench
from .doctor import doctor
from .explain import explain
from .export import export
from .launch import launch
from .train import train
from .words import Command
from .zero_study import zero_study

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=Command)(bench)
app.command()(explain)
app.command(cls=Command, context_settings={"allow_interspersed_args": False})(launch)  # the script has its own flags
app.command(cls=Command)(doctor)
app.command(cls=Command)(train)
app.command(cls=Command)(export)
app.command(cls=Command)(zero_study)


@app.callback(invoke_without_command=True)
def _top_level(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """NCCL collectives from pure Python."""
    if version:
        print(f"pynccl-lite {__version__}")
        raise typer.Exit


def _reopen_closed_streams() -> None:
    """Point a closed stdin, stdout or stderr at /dev/null. Otherwise the next socket would get its number."""
    descriptor = os.open(os.devnull, os.O_RDWR)  # this takes the lowest free number
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def main() -> None:
    """Run the command that `sys.argv` names.

    Raises:
        SystemExit: With 0 for success, 1 for a failure, and 2 for bad arguments.
    """
    _reopen_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="pynccl-lite")
    except (Error, OSError) as error:
        # Our own errors and the system's explain themselves. Any other exception in a rank needs its traceback.
        if isinstance(error, RankException):
            print(error.__cause__, file=sys.stderr)
        print(f"error: {error}", file=sys.stderr)
        print_blame(error)
        sys.exit(2 if isinstance(error, ArgumentError) else 1)

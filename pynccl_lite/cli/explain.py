"""`pynccl-lite explain`."""

import json
import os
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import ArgumentError

if TYPE_CHECKING:
    from ..diagnostics.explain import Explanation


def explain(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Logs and call records of one job, plain or gzip. - is standard input."),
    ],
    json_file: Annotated[
        str | None, typer.Option("--json", metavar="FILE", help="Write the findings there. - is standard output.")
    ] = None,
) -> None:
    """Find the cause of a failure in NCCL's and torch's logs, and in call records."""
    from ..diagnostics.explain import explain_files  # Here, so that the other commands start sooner.

    output_path = None if json_file == "-" else json_file
    if output_path is not None:
        _refuse_to_overwrite(files, output_path)
    explanation = explain_files(files)
    content = json.dumps({"findings": [finding._asdict() for finding in explanation.findings]}, indent=2)
    some_file_was_read = len(explanation.problems) < len(set(files))
    if json_file == "-":
        print(content, flush=True)
    elif explanation.findings or some_file_was_read:
        print(_as_text(explanation), flush=True)
    for problem in explanation.problems:
        print(f"error: {problem}", file=sys.stderr)
    if output_path is not None:
        try:
            Path(output_path).write_text(content + "\n")
        except OSError as error:
            raise ArgumentError(f"--json: cannot write {output_path!r}: {error.strerror}") from None
    raise typer.Exit(2 if explanation.problems else 0)


def _refuse_to_overwrite(inputs: list[str], output_path: str) -> None:
    for file in inputs:
        with suppress(OSError):
            if os.path.samefile(file, output_path):
                raise ArgumentError(f"--json would overwrite the input {file!r}, expected another file")


def _as_text(explanation: "Explanation") -> str:
    parts = []
    for number, finding in enumerate(explanation.findings, 1):
        doubt = " (a suspicion)" if finding.suspicion else ""
        title = f"{number}. {finding.cause}{doubt}: {finding.summary}"
        fix = textwrap.wrap(f"   Fix: {finding.fix}", 100, subsequent_indent=" " * 8, break_on_hyphens=False)
        parts.append("\n".join([title, *(f"     {line}" for line in finding.evidence), *fix]))
    if explanation.unexplained:
        title = "No known cause. These lines show trouble; rerun with NCCL_DEBUG=INFO for more:"
        parts.append("\n     ".join([title, *explanation.unexplained]))
    return "\n\n".join(parts) or "No sign of a known failure."

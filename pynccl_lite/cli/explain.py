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
    from ..diagnostics.explain import explain_files

    for file in files if json_file not in (None, "-") else ():
        with suppress(OSError):
            if os.path.samefile(file, str(json_file)):
                raise ArgumentError(f"--json would overwrite the input {file!r}, expected another file")
    explanation = explain_files(files)
    content = json.dumps({"findings": [finding._asdict() for finding in explanation.findings]}, indent=2)
    if json_file == "-":
        print(content, flush=True)
    elif explanation.findings or len(explanation.problems) < len(set(files)):
        print(_spell(explanation), flush=True)
    for problem in explanation.problems:
        print(f"error: {problem}", file=sys.stderr)
    if json_file is not None and json_file != "-":
        try:
            Path(json_file).write_text(content + "\n")
        except OSError as error:
            raise ArgumentError(f"--json: cannot write {json_file!r}: {error.strerror}") from None
    raise typer.Exit(2 if explanation.problems else 0)


def _spell(explanation: "Explanation") -> str:
    parts = []
    for number, finding in enumerate(explanation.findings, 1):
        title = f"{number}. {finding.cause}{' (a suspicion)' * finding.suspicion}: {finding.summary}"
        fix = textwrap.wrap(f"   Fix: {finding.fix}", 100, subsequent_indent=" " * 8, break_on_hyphens=False)
        parts.append("\n".join([title, *(f"     {line}" for line in finding.evidence), *fix]))
    if explanation.unexplained:
        title = "No known cause. These lines show trouble; rerun with NCCL_DEBUG=INFO for more:"
        parts.append("\n     ".join([title, *explanation.unexplained]))
    return "\n\n".join(parts) or "No sign of a known failure."

"""One line of the doctor's report."""

from typing import Literal, NamedTuple

Status = Literal["ok", "note", "warning", "failure"]


class CheckResult(NamedTuple):
    """What one check has found. Any failure makes the command exit with 1."""

    name: str  # Of what was checked, such as "driver" or "cuda:0".
    status: Status
    detail: str
    fix: str | None = None

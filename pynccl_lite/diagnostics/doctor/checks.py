"""One line of the doctor's report."""

from typing import Literal, NamedTuple

Status = Literal["ok", "note", "warning", "failure"]


class Check(NamedTuple):
    name: str
    status: Status
    detail: str
    fix: str | None = None

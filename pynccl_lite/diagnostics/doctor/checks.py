"""One line of the doctor's report."""

from typing import Literal, NamedTuple

from ...errors import spell_bytes as spell_bytes

Status = Literal["ok", "note", "warning", "failure"]


class Check(NamedTuple):
    name: str
    status: Status
    detail: str
    fix: str | None = None

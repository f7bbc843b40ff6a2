"""One line of the doctor's report."""

from typing import Literal, NamedTuple

Status = Literal["ok", "note", "warning", "failure"]


class Check(NamedTuple):
    name: str
    status: Status
    detail: str
    fix: str | None = None


def spell_bytes(count: int) -> str:
    return (
        f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB" if count >= 2**20 else f"{count} B"
    )

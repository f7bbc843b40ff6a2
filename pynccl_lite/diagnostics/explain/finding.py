"""A finding, and the lines that it quotes."""

from typing import NamedTuple


class Finding(NamedTuple):
    cause: str
    evidence: list[str]
    fix: str
    summary: str
    suspicion: bool


class Line(NamedTuple):
    file: str
    number: int  # 0 where there is none
    text: str

    @classmethod
    def of(cls, file: str, number: int, raw: bytes) -> "Line":
        return cls(file, number, raw.decode(errors="replace").strip("\ufeff \t\r\n"))

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.number) if part)
        return printable(f"{place}: {self.text}" if place else self.text)


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.expandtabs(1))

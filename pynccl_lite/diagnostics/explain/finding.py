"""A finding, and the lines that it quotes."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A cause that the logs show. All but `evidence` and `suspicion` come from its rule."""

    cause: str
    evidence: list[str]  # Each is "file:line: text".
    fix: str
    summary: str
    suspicion: bool  # Whether the evidence has other explanations too.


class LogLine(NamedTuple):
    """A line that may be quoted as evidence."""

    file: str
    number: int  # 0 for text that is on no line of the file, such as a call record's message.
    text: str

    @classmethod
    def from_bytes(cls, file: str, number: int, raw: bytes) -> "LogLine":
        """Decode and trim a line.

        Args:
            file: The name of its file.
            number: Its line number, or 0.
            raw: Its text in UTF-8, which may be damaged.

        Returns:
            The line.
        """
        return cls(file, number, raw.decode(errors="replace").strip("\ufeff \t\r\n"))

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.number) if part)
        return printable(f"{location}: {self.text}" if location else self.text)


def printable(text: str) -> str:
    """Make text safe to print.

    Args:
        text: Text from a log or another process.

    Returns:
        The text, with an escape sequence for each character that a terminal would act on.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.expandtabs(1))

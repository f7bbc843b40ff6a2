"""A hang over GPU peer-to-peer leaves no message. What shows it is a log that stops just after NCCL's set-up."""

import re

from ...advice.rule import Sign
from .finding import Line
from .reading import Block
from .search import Search

P2P = Sign("INFO Channel ", r"[^\n]{10,60} via P2P", info=True)
_CONNECTED = (Sign("INFO Connected all ", info=True), Sign("- Init COMPLETE", info=True))
_STUCK_AT_FIRST = Sign("collective operation timeout: ", r"WorkNCCL\(SeqNum=1,")
SIGNS = (P2P, *_CONNECTED, _STUCK_AT_FIRST)

_LONGEST_SET_UP = 200_000  # lines
_PREFIX = re.compile(rb"\(\w{1,80} pid=[^)]{1,80}\)|\[[\w, ]{1,20}\]|<std(out|err)>|^\S{1,80}:\s{0,9}$")
_WORDS = re.compile(rb"[A-Za-z]{3}|%\|")
_JUNK = re.compile("[\0-\6\ufffd]")
_OF_NCCL = re.compile(rb"NCCL (INFO|ATTN|version [\d.]{5,9}\+)")
_ENDED = re.compile(rb"(Destroy|Finalize|Abort) COMPLETE")
_INTERRUPTED = re.compile(rb"\^C|KeyboardInterrupt|CANCELLED AT|Job step aborted|death signal|Terminated")


class Silence:
    """Reads each file from its first peer-to-peer channel to the first thing that is not set-up."""

    def __init__(self) -> None:
        self._went_on = False
        self._read: dict[str, int] = {}  # lines, of each file that has such a channel
        self._interrupted: set[str] = set()

    def read(self, block: Block, search: Search) -> None:
        if self._went_on or block.file in self._interrupted:
            return
        lines = block.text.split(b"\n") if block.file in self._read else []
        if not lines:
            first = next((line for line in search.lines(P2P) if line.file == block.file), None)
            if first is None:
                return
            lines = block.text.split(b"\n")[first.number - block.first :]
        self._read[block.file] = self._read.get(block.file, 0) + len(lines)
        self._went_on = self._read[block.file] > _LONGEST_SET_UP
        for line in (line for line in lines if line.find(b"NCCL INFO") < 0 or line.find(b"COMPLETE") >= 0):
            line = line[:1000]
            if _INTERRUPTED.search(line):
                self._interrupted.add(block.file)
                return
            if _ENDED.search(line) if _OF_NCCL.search(line) else _is_output(line):
                self._went_on = True
                return

    def evidence(self, search: Search, went_on: bool) -> list[Line]:
        """`went_on` is what the other readers know of that."""
        channels, connected, stuck = search.lines(P2P), search.lines(*_CONNECTED), search.lines(_STUCK_AT_FIRST)
        if channels and connected and (stuck or not (self._went_on or went_on)):
            return channels[:2] + connected[:2] + stuck[:2]
        return []


def _is_output(line: bytes) -> bool:
    """Whether the program said something, as against a launcher's label on an empty line, or stray bytes."""
    return bool(_WORDS.search(_PREFIX.sub(b"", line))) and not _JUNK.search(line.decode(errors="replace"))

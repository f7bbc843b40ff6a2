"""A hang over GPU peer-to-peer leaves no message. What shows it is a log that stops just after NCCL's set-up."""

import re

from ...advice.rule import LogPattern
from .finding import LogLine
from .matcher import PatternMatcher
from .reading import TextBlock

_P2P_CHANNEL = LogPattern("INFO Channel ", r"[^\n]{10,60} via P2P", in_info=True)
_CONNECTED = (LogPattern("INFO Connected all ", in_info=True), LogPattern("- Init COMPLETE", in_info=True))
_FIRST_CALL_TIMED_OUT = LogPattern("collective operation timeout: ", r"WorkNCCL\(SeqNum=1,")
PATTERNS = (_P2P_CHANNEL, *_CONNECTED, _FIRST_CALL_TIMED_OUT)

_MOST_SET_UP_LINES = 200_000
_LAUNCHER_PREFIX = re.compile(rb"\(\w{1,80} pid=[^)]{1,80}\)|\[[\w, ]{1,20}\]|<std(out|err)>|^\S{1,80}:\s{0,9}$")
_WORD_OR_PROGRESS_BAR = re.compile(rb"[A-Za-z]{3}|%\|")
_STRAY_BYTE = re.compile("[\0-\6\ufffd]")
_FROM_NCCL = re.compile(rb"NCCL (INFO|ATTN|version [\d.]{5,9}\+)")
_COMMUNICATOR_ENDED = re.compile(rb"(Destroy|Finalize|Abort) COMPLETE")
_INTERRUPTED = re.compile(rb"\^C|KeyboardInterrupt|CANCELLED AT|Job step aborted|death signal|Terminated")


class P2PHangDetector:
    """Reads each file from its first peer-to-peer channel on, until something shows that the job got past its set-up.

    Args:
        matcher: A matcher that looks for `PATTERNS`, and reads each block first.
    """

    def __init__(self, matcher: PatternMatcher) -> None:
        self._matcher = matcher
        self._progressed = False
        self._lines_read: dict[str, int] = {}  # For each file that has such a channel.
        self._interrupted_files: set[str] = set()  # Output that follows a Ctrl-C is no sign of progress.

    def read(self, block: TextBlock) -> None:
        """Look for a sign of progress.

        Args:
            block: The next block of a file.
        """
        if self._progressed or block.file in self._interrupted_files:
            return
        start = 0
        if block.file not in self._lines_read:
            channel = next((line for line in self._matcher.lines(_P2P_CHANNEL) if line.file == block.file), None)
            if channel is None:
                return
            start = channel.number - block.first_line
        lines = block.text.split(b"\n")[start:]
        self._lines_read[block.file] = self._lines_read.get(block.file, 0) + len(lines)
        self._progressed = self._lines_read[block.file] > _MOST_SET_UP_LINES
        for line in lines:
            # Most lines are set-up, and `find` is the quickest way past them.
            if line.find(b"NCCL INFO") >= 0 and line.find(b"COMPLETE") < 0:
                continue
            if _INTERRUPTED.search(line[:1000]):
                self._interrupted_files.add(block.file)
                return
            if _shows_progress(line[:1000]):
                self._progressed = True
                return

    def evidence(self, progressed: bool) -> list[LogLine]:
        """Decide, once all files have been read.

        Args:
            progressed: Whether anything else shows that the job got past its set-up.

        Returns:
            The lines that suggest a hang, or none.
        """
        channels = self._matcher.lines(_P2P_CHANNEL)
        connected = self._matcher.lines(*_CONNECTED)
        timeouts = self._matcher.lines(_FIRST_CALL_TIMED_OUT)
        stalled = bool(timeouts) or not (self._progressed or progressed)
        if channels and connected and stalled:
            return channels[:2] + connected[:2] + timeouts[:2]
        return []


def _shows_progress(line: bytes) -> bool:
    if _FROM_NCCL.search(line):
        return bool(_COMMUNICATOR_ENDED.search(line))
    # The program must have said something. A launcher's label on an empty line does not count, nor do stray bytes.
    said_something = _WORD_OR_PROGRESS_BAR.search(_LAUNCHER_PREFIX.sub(b"", line))
    return bool(said_something) and not _STRAY_BYTE.search(line.decode(errors="replace"))

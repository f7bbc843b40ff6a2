"""Forwarding a rank's output to the supervisor's own, with "[rank N]" before each line."""

import os
import select
import subprocess
import threading
from collections import deque
from typing import IO

from ... import timing

_CHUNK_BYTES = 1 << 16  # the most that is read at once, and that is held back for the end of a line
_KEPT_LINES = 300  # of a rank's stderr, to find its last traceback in
_LINES_WITHOUT_TRACEBACK = 5
_TRACEBACK = b"Traceback (most recent call last)"
_CRASH = b"Fatal Python error"


class _SharedStream:
    """This process's stdout or stderr, which the ranks write to without mixing their lines."""

    def __init__(self, descriptor: int) -> None:
        self.error: OSError | None = None
        self._descriptor = descriptor
        self._lock = threading.Lock()
        self._open_line_prefix: bytes | None = None  # of the rank whose last line has no line feed yet
        self._at_line_start = True  # after a line feed, or a carriage return

    def write(self, prefix: bytes, lines: list[bytes]) -> None:
        """Write lines, of which the last may be unfinished. A line that another rank left unfinished is ended first."""
        with self._lock:
            pieces = []
            if self._open_line_prefix not in (None, prefix):
                pieces.append(b"\n")
                self._at_line_start = True
            for line in lines:
                if self._at_line_start and line != b"\r":
                    pieces.append(prefix)
                pieces.append(line)
                self._at_line_start = line.endswith((b"\n", b"\r"))
            self._open_line_prefix = None if lines[-1].endswith(b"\n") else prefix
            self._write_all(b"".join(pieces))

    def end_line(self, prefix: bytes | None = None) -> None:
        """End the line that the rank with this prefix, or else any rank, has left unfinished, if there is one."""
        with self._lock:
            if self._open_line_prefix and prefix in (None, self._open_line_prefix):
                self._open_line_prefix, self._at_line_start = None, True
                self._write_all(b"\n")

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                select.select([], [self._descriptor], [])  # the descriptor may be a non-blocking one
                written = os.write(self._descriptor, rest)
                rest = rest[written:]
        except BrokenPipeError:  # the reader has had enough, which is no reason to end a job
            pass
        except OSError as error:
            self.error = error


_STDOUT = _SharedStream(1)
_STDERR = _STDOUT if os.path.sameopenfile(1, 2) else _SharedStream(2)


class LogForwarder:
    """Copies one rank's stdout and stderr, and keeps the end of its stderr.

    Threads of its own do the copying, so that a slow reader holds up the rank and not its supervisor.

    Args:
        rank: The rank's number in its job.
        process: Its process, with pipes for stdout and stderr.
        after: The thread from `say_last_words` of the rank's previous process, whose output comes first.
    """

    def __init__(self, rank: int, process: "subprocess.Popen[bytes]", after: threading.Thread | None = None) -> None:
        self._after = after
        self._prefix = f"[rank {rank}] ".encode()
        self._stderr_tail: deque[bytes] = deque(maxlen=_KEPT_LINES)
        self._stdout_thread = threading.Thread(target=self._copy, args=(process.stdout, False), daemon=True)
        self._stderr_thread = threading.Thread(target=self._copy, args=(process.stderr, True), daemon=True)
        self._stdout_thread.start()
        self._stderr_thread.start()

    def wait_for_stderr(self) -> None:
        """Wait a moment for the rest of the stderr of a rank that has ended."""
        self._stderr_thread.join(timing.LAST_OUTPUT_WAIT)

    def say_last_words(self, message: str) -> threading.Thread:
        """Follow the output of a process that has ended with a line of the launcher's own.

        Args:
            message: As for `print_message`.

        Returns:
            The thread that does so.
        """

        def say() -> None:
            for thread in (self._stdout_thread, self._stderr_thread):
                thread.join(timing.OUTPUT_DRAIN_WAIT)
            _STDOUT.end_line(self._prefix)
            print_message(message)

        thread = threading.Thread(target=say, daemon=True)
        thread.start()
        return thread

    def is_copying(self) -> bool:
        """Tell whether more output may come.

        Returns:
            True until both pipes have closed and all that they held is written.
        """
        return self._stdout_thread.is_alive() or self._stderr_thread.is_alive()

    def error_text(self) -> str:
        """Read what the rank last said on stderr.

        Returns:
            Its last traceback with all that followed, or else its last few lines.
        """
        return b"".join(self._last_lines(traceback=True)).decode(errors="replace")

    def has_raised(self) -> bool:
        """Tell whether the rank has shown an exception.

        Returns:
            True if `error_text` has a Python traceback.
        """
        return any(_TRACEBACK in line for line in self._last_lines(traceback=True))

    def repeat_error(self, traceback: bool) -> None:
        """Write the end of the rank's stderr again, since the other ranks' output may have buried it.

        Args:
            traceback: Whether to go back to its last traceback, and not just a few lines.
        """
        if lines := self._last_lines(traceback):
            _STDERR.write(b"", [b"\n"])
            _STDERR.write(self._prefix, lines)

    def _last_lines(self, traceback: bool) -> list[bytes]:
        tail = list(self._stderr_tail)
        if traceback:
            for index in reversed(range(len(tail))):
                if _TRACEBACK in tail[index] or _CRASH in tail[index]:
                    return tail[index:]
        return tail[-_LINES_WITHOUT_TRACEBACK:]

    def _copy(self, pipe: IO[bytes], is_stderr: bool) -> None:
        if self._after:
            self._after.join()
        stream = _STDERR if is_stderr else _STDOUT
        partial_line = b""  # held back until its end comes, the pipe closes, or PARTIAL_LINE_WAIT passes
        closed = False
        while not closed:
            data = b""
            readable, _, _ = select.select([pipe], [], [], timing.PARTIAL_LINE_WAIT if partial_line else None)
            if readable:
                data = os.read(pipe.fileno(), _CHUNK_BYTES)
                closed = not data
            lines = (partial_line + data).splitlines(keepends=True)
            partial_line = b""
            if data and not data.endswith(b"\n") and len(lines[-1]) < _CHUNK_BYTES:
                partial_line = lines.pop()
            if lines:
                if is_stderr:
                    self._stderr_tail.extend(lines)
                stream.write(self._prefix, lines)
        pipe.close()


def end_open_lines() -> None:
    """End the lines that ranks have left without a line feed."""
    _STDOUT.end_line()
    _STDERR.end_line()


def output_error() -> OSError | None:
    """Tell whether output was lost.

    Returns:
        The error of a write that failed, or None. A reader that has closed its pipe does not count.
    """
    return _STDOUT.error or _STDERR.error


def print_message(message: str) -> None:
    """Write a line of the launcher's own to stderr.

    Args:
        message: The text, which follows "pynccl-lite launch: ".
    """
    _STDERR.write(b"", [f"pynccl-lite launch: {message}\n".encode()])

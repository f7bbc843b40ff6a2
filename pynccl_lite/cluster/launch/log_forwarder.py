"""Passing on a rank's output, with its number before each line."""

import os
import re
import select
import subprocess
import threading
from collections import deque
from typing import IO

_PATIENCE_SECONDS = 0.2  # for the end of a line: a prompt or a progress bar has none
_LONGEST = 1 << 16
_TRACEBACKS = b"Traceback (most recent call last)", b"Fatal Python error"
_LOST_PEER = re.compile(rb"PeerLostError|ncclRemoteError|gloo.*Connection (?:closed|reset) by peer")


class _Output:
    """One of this process's streams. A line that a rank has left open is closed when another has something to say."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._lock = descriptor, threading.Lock()
        self._open_by: bytes | None = None
        self.error: OSError | None = None
        self._at_start = True  # after a line feed, or a carriage return

    def write(self, label: bytes, parts: list[bytes]) -> None:
        with self._lock:
            pieces = [b"\n"] * (self._open_by not in (None, label))
            self._at_start = self._at_start or bool(pieces)
            for part in parts:
                pieces += [label, part] if self._at_start and part != b"\r" else [part]
                self._at_start = part.endswith((b"\n", b"\r"))
            self._open_by = None if parts[-1].endswith(b"\n") else label
            data = memoryview(b"".join(pieces))
            try:
                while data:
                    select.select([], [self._descriptor], [])
                    data = data[os.write(self._descriptor, data) :]
            except BrokenPipeError:  # the reader has had enough, which is no reason to end a job
                pass
            except OSError as error:
                self.error = error

    def close_line(self) -> None:
        if self._open_by:
            self.write(self._open_by, [b"\n"])


_STDOUT = _Output(1)
_STDERR = _STDOUT if os.path.sameopenfile(1, 2) else _Output(2)


class Relay:
    """Threads of its own do the copying, so that a slow reader holds up the rank and not its keeper."""

    def __init__(self, label: str, process: "subprocess.Popen[bytes]") -> None:
        self.label, self.prefix = label, f"[rank {label}] ".encode()
        self._tail: deque[bytes] = deque(maxlen=300)
        self._threads = [
            threading.Thread(target=self._copy, args=pair, daemon=True)
            for pair in ((process.stdout, False), (process.stderr, True))
        ]
        for thread in self._threads:
            thread.start()

    def _copy(self, pipe: IO[bytes], is_stderr: bool) -> None:
        held, ended = b"", False
        while not ended:
            data = b""
            if select.select([pipe], [], [], _PATIENCE_SECONDS if held else None)[0]:
                ended = not (data := os.read(pipe.fileno(), _LONGEST))
            parts = (held + data).splitlines(keepends=True)
            unfinished = data and not data.endswith(b"\n") and len(parts[-1]) < _LONGEST
            held = parts.pop() if unfinished else b""
            if parts:
                if is_stderr:
                    self._tail.extend(parts)
                (_STDERR if is_stderr else _STDOUT).write(self.prefix, parts)

    def catch_up(self) -> None:
        """With a rank that has ended. Its children may keep the pipe open."""
        self._threads[1].join(2 * _PATIENCE_SECONDS)

    def is_copying(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def last_words(self, traceback: bool = True) -> list[bytes]:
        """Its last traceback, or else its last few lines."""
        tail = list(self._tail)
        starts = [index for index, line in enumerate(tail) if traceback and any(mark in line for mark in _TRACEBACKS)]
        return tail[starts[-1] if starts else -5 :]

    def tells_of_a_lost_peer(self) -> bool:
        return any(map(_LOST_PEER.search, self.last_words()))

    def tells_of_a_fault(self) -> bool:
        return _TRACEBACKS[0] in b"".join(self.last_words()) and not self.tells_of_a_lost_peer()


def close_lines() -> None:
    _STDOUT.close_line()
    _STDERR.close_line()


def write_error() -> OSError | None:
    return _STDOUT.error or _STDERR.error


def say(message: str, quoting: Relay | None = None, traceback: bool = True) -> None:
    """The launcher's own word. What it quotes comes again, since the other ranks' output may have buried it."""
    if quoting and (words := quoting.last_words(traceback)):
        _STDERR.write(b"", [b"\n"])
        _STDERR.write(quoting.prefix, words)
    _STDERR.write(b"", [f"pynccl-lite launch: {message}\n".encode()])

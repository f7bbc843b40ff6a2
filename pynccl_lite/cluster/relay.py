"""Passing on a rank's output, with its number before each line."""

import os
import re
import select
import subprocess
import threading
from collections import deque
from contextlib import suppress
from typing import IO

_PATIENCE_SECONDS = 0.2  # for the end of a line: a prompt or a progress bar has none
_LONGEST = 1 << 16
_TRACEBACKS = b"Traceback (most recent call last)", b"Fatal Python error"
_LOST_PEER = re.compile(rb"PeerLostError|ncclRemoteError|Connection (?:closed|reset) by peer")


class _Output:
    """One of this process's streams. A line that a rank has left open is closed when another has something to say."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._lock = descriptor, threading.Lock()
        self._open_by: bytes | None = None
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
            with suppress(OSError):  # the reader has gone, which is no reason to end a job
                while data:
                    select.select([], [self._descriptor], [])
                    data = data[os.write(self._descriptor, data) :]

    def close_line(self) -> None:
        if self._open_by:
            self.write(self._open_by, [b"\n"])


_STDOUT, _STDERR = _Output(1), _Output(2)


class Relay:
    """Threads of its own do the copying, so that a slow reader holds up the rank and not its keeper."""

    def __init__(self, label: str, process: "subprocess.Popen[bytes]") -> None:
        self.label, self.prefix = label, f"[rank {label}] ".encode()
        self._tail: deque[bytes] = deque(maxlen=300)
        self._threads = [
            threading.Thread(target=self._copy, args=pair, daemon=True)
            for pair in ((process.stdout, _STDOUT), (process.stderr, _STDERR))
        ]
        for thread in self._threads:
            thread.start()

    def _copy(self, pipe: IO[bytes], output: _Output) -> None:
        held, ended = b"", False
        while not ended:
            data = b""
            if select.select([pipe], [], [], _PATIENCE_SECONDS if held else None)[0]:
                ended = not (data := os.read(pipe.fileno(), _LONGEST))
            parts = (held + data).splitlines(keepends=True)
            unfinished = data and not data.endswith(b"\n") and len(parts[-1]) < _LONGEST
            held = parts.pop() if unfinished else b""
            if parts:
                if output is _STDERR:
                    self._tail.extend(parts)
                output.write(self.prefix, parts)

    def catch_up(self) -> None:
        """With a rank that has ended. Its children may keep the pipe open."""
        self._threads[1].join(2 * _PATIENCE_SECONDS)

    def finish(self) -> None:
        for thread in self._threads:
            # A process that cannot be killed may keep the pipe open. Otherwise only a slow reader takes long.
            thread.join(60)
        _STDOUT.close_line()
        _STDERR.close_line()

    def last_words(self) -> list[bytes]:
        """Its last traceback, or else its last few lines."""
        tail = list(self._tail)
        starts = [index for index, line in enumerate(tail) if any(mark in line for mark in _TRACEBACKS)]
        return tail[starts[-1] if starts else -5 :]

    def tells_of_a_lost_peer(self) -> bool:
        return any(map(_LOST_PEER.search, self.last_words()))


def say(message: str, quoting: Relay | None = None) -> None:
    """The launcher's own word. What it quotes comes again, since the other ranks' output may have buried it."""
    if quoting and (words := quoting.last_words()):
        _STDERR.write(b"", [b"\n"])
        _STDERR.write(quoting.prefix, words)
    _STDERR.write(b"", [f"pynccl-lite launch: {message}\n".encode()])

"""Making a failure known in this process: the saved record, the log line, and what `on_failure` asks for."""

import json
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ...cluster.launch import spawn
from ...errors import Error
from .flight_recorder import FlightRecorder

FOLDER_VARIABLE = "PYNCCL_LITE_RECORD_DIR"
_MAX_PROCESS_LINES = 8

log = logging.getLogger("pynccl_lite")


class Identity(NamedTuple):
    """Which communicator this is, and which of its ranks."""

    name: str  # the same on all ranks
    rank: int
    world_size: int


def save_record(
    identity: Identity, recorder: FlightRecorder, failure: BaseException | None, folder: str | os.PathLike[str] | None
) -> Path:
    """Write the flight recorder to a new file. Its form is a promise: see "The call record" in docs/failures.md."""
    described = None
    if failure is not None:
        described = {"error": type(failure).__name__, "message": str(failure), "ranks": getattr(failure, "ranks", [])}
    content = {
        "format": "pynccl_lite call record",
        "version": 1,
        "communicator": identity.name,
        "rank": identity.rank,
        "world_size": identity.world_size,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "failure": described,
        "calls": recorder.history(),
    }
    folder = Path(folder or os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, path = tempfile.mkstemp(".json", f"pynccl_lite-{identity.name}-rank-{identity.rank}-", folder)
    with open(descriptor, "w") as file:
        file.write(json.dumps(content))
    return Path(path)


def log_failure(identity: Identity, recorder: FlightRecorder | None, failure: Error, processes: Sequence[str]) -> None:
    """Save the record, if there is one, and log the failure with the file's path and where the named ranks run."""
    named = getattr(failure, "ranks", ()) if processes else ()
    found_at = "".join(f"\nrank {rank} is {processes[rank]}" for rank in named[:_MAX_PROCESS_LINES])
    saved = ""
    if recorder:
        try:
            saved = f"\nits calls are on record in {save_record(identity, recorder, failure, None)}"
        except OSError as error:
            saved = f"\nits record of calls could not be saved: {error}"
    where = f"communicator {identity.name} failed on rank {identity.rank} of {identity.world_size}"
    garbage = "and the results of its unfinished calls are garbage"
    log.error("pynccl_lite: %s, %s. %s: %s%s%s", where, garbage, type(failure).__name__, failure, found_at, saved)


def exit_process(failure: Error) -> NoReturn:
    """For on_failure="exit"."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    spawn.report_failure(failure)
    os._exit(1)


def start_callback(function: Callable[[Error], object], failure: Error, done: threading.Event) -> None:
    """For a function as `on_failure`. It gets a thread of its own, so that it may take its time, or call recover()."""

    def run() -> None:
        try:
            function(failure)
        except BaseException:
            log.exception("pynccl_lite: the on_failure function raised")
        finally:
            done.set()

    run_in_background(run)


def run_in_background(function: Callable[..., object], *arguments: object) -> None:
    """For a step of a failure that may block, as writing a log can."""
    try:
        threading.Thread(target=function, args=arguments, name="pynccl_lite failure", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        function(*arguments)

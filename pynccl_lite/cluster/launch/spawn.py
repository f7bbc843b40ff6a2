"""Running a function in new processes, one a rank, and leaving none behind."""

import copy
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from ...errors import ArgumentError, Error, NcclError, PeerLostError
from ..deadline import Deadline

_EXIT_SECONDS = 10.0
_TERMINATE_SECONDS = 2.0
_CAUSE_SECONDS = 0.5

_to_parent: list[Connection] = []  # in a rank's process


def run_ranks(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    entrances: Sequence[Callable[[], AbstractContextManager[Any]]],
) -> list[Any]:
    """In one process an entrance, run `with entrance() as first: function(first, *arguments)`.

    Return the results by rank. The first failure ends all ranks and is raised here.
    """
    values = (function, *arguments)
    # Queues, events and pipes are meant to be shared, and can be handed over only as a process starts.
    shared = {i: value for i, value in enumerate(values) if type(value).__module__.startswith("multiprocessing.")}
    parcels = [None if i in shared else pickled(value) for i, value in enumerate(values)]
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    with ExitStack() as stack:
        stack.callback(_end, processes)
        pipes = []
        for rank, entrance in enumerate(entrances):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_be_rank, args=(theirs, entrance, shared), name=f"rank {rank}")
                process.start()
            processes.append(process)
        for pipe in pipes:  # not through start(), which blocks for ever on a child that dies before it reads
            with suppress(OSError):
                pipe.send(parcels)
        results = _collect(processes, pipes)
        _join(processes, Deadline(_EXIT_SECONDS))
        return results


def pickled(value: Any) -> bytes:
    """Pickle plainly, for a copy on each rank: multiprocessing would give them one shared torch tensor."""
    try:
        return pickle.dumps(value)
    except Exception as error:
        raise ArgumentError(
            f"spawn: cannot send {value!r} to the ranks ({error}). "
            "The function must be defined at the top level of a module, and its arguments must be picklable."
        ) from None


def _be_rank(pipe: Connection, entrance: Callable[[], AbstractContextManager[Any]], shared: dict[int, Any]) -> None:
    _to_parent.append(pipe)
    threading.Thread(target=_follow_parent, daemon=True).start()
    # Ctrl-C reaches the parent as well, which ends every rank without a traceback from each.
    signal.signal(signal.SIGINT, lambda *_: None)
    with ExitStack() as stack:
        try:
            function, *arguments = (shared[i] if i in shared else pickle.loads(p) for i, p in enumerate(pipe.recv()))
            result = pickle.dumps(function(stack.enter_context(entrance()), *arguments))
            stack.close()
            pipe.send(result)
        except BaseException as error:
            # Report before leaving the entrance, so that this failure arrives ahead of those it causes.
            ours = type(error).__module__ == Error.__module__
            report = error if ours else RankException(f"{type(error).__name__}: {error}"), traceback.format_exc()
            with suppress(OSError):  # the parent has had another rank's, and listens no more
                pipe.send(report)
            raise SystemExit(1) from None


def report_failure(error: Error) -> None:
    """Say why this rank is about to exit, or its parent would take it for the cause."""
    for pipe in _to_parent:
        with suppress(OSError):
            pipe.send((error, f"{type(error).__name__}: {error}"))


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class RankException(Error):
    """Stands for an exception that is not one of ours, raised in another process."""


class RankTraceback(Exception):
    """The traceback of a failure in another process, shown as the cause of the error raised for it."""


def _collect(processes: list[BaseProcess], pipes: list[Connection]) -> list[Any]:
    results: dict[int, bytes] = {}
    waiting = set(range(len(processes)))
    symptom: Error | None = None
    grace: Deadline | None = None
    while waiting and not (grace and grace.passed):
        # A rank's own children may keep its pipe open after it dies, so look at the process too.
        wait([pipes[rank] for rank in waiting], 0.1)
        for rank in sorted(waiting):
            if processes[rank].is_alive() and not pipes[rank].poll():
                continue
            waiting.remove(rank)
            report = _read(pipes[rank])
            if isinstance(report, bytes):
                results[rank] = report
            elif report is None:
                raise _death(rank, processes[rank])
            elif not isinstance(failure := _failure(rank, *report), PeerLostError | NcclError):
                raise failure
            elif symptom is None:  # perhaps only the echo of another rank's end: give that a moment to show
                symptom, grace = failure, Deadline(_CAUSE_SECONDS)
    if symptom:
        raise symptom
    return [pickle.loads(results[rank]) for rank in range(len(processes))]


def _read(pipe: Connection) -> Any:
    try:
        return pipe.recv() if pipe.poll() else None
    except (EOFError, OSError):
        return None


def _failure(rank: int, error: Error, trace: str) -> Error:
    failure = copy.copy(error)
    failure.args = (f"rank {rank} failed: {error}",)
    failure.__cause__ = RankTraceback(f"on rank {rank}\n{trace.rstrip()}")
    return failure


def _death(rank: int, process: BaseProcess) -> Error:
    process.join(_TERMINATE_SECONDS)
    status = process.exitcode or 0
    how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    return PeerLostError(f"rank {rank} {how} before it returned a result", [rank])


def _join(processes: list[BaseProcess], deadline: Deadline) -> None:
    for process in processes:
        process.join(deadline.left())


def _end(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    _join(processes, Deadline(_TERMINATE_SECONDS))
    for process in processes:
        process.kill()
        process.join()
        process.close()

"""Running a function for each rank, in new processes or as threads of one, and leaving none behind."""

import copy
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ... import timing
from ...errors import ArgumentError, Error, PeerLostError
from .. import respawn
from ..deadline import Deadline
from .blame import blame_for, print_blame
from .culprit import FailedRanks
from .termination import terminate_then_kill

ContextFactory = Callable[[], AbstractContextManager[Any]]

_parent_pipes: list[Connection] = []  # in a new process: one for each of its ranks
_failure_lock = threading.Lock()  # several threads may report one failure


class RankException(Error):
    """Stands for an exception that is not one of ours, raised in another process."""


class RankTraceback(Exception):
    """The traceback of a failure in another process, shown as the cause of the error raised for it."""


class _FailureMessage(NamedTuple):
    """What a rank that has failed sends to its parent, in place of a pickled result."""

    error: Error
    traceback: str
    error_text: str  # by which the culprit is chosen


# In the parent


def run_ranks(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    context_factories: Sequence[ContextFactory],
    as_threads_with: dict[str, str] | None = None,
) -> list[Any]:
    """Run `with context_factory() as comm: function(comm, *arguments)` in a new process for each rank.

    Args:
        function: What each rank runs. It must be picklable.
        arguments: Its arguments after the first. Each rank gets a copy, except of multiprocessing's own objects.
        context_factories: For each rank, a picklable function that makes its communicator.
        as_threads_with: If given, the ranks are threads of one new process, which starts with these variables.

    Returns:
        The function's results, by rank.

    Raises:
        ArgumentError: The function or an argument cannot be pickled.
        Error: A rank failed, and all have been ended. One of our errors keeps its class, any other exception becomes
            a `RankException`, and a death becomes a `PeerLostError`.
    """
    # Queues, events and pipes are meant to be shared, and can be handed over only as a process starts.
    shared: dict[int, Any] = {}
    copied: dict[int, bytes] = {}
    for position, value in enumerate((function, *arguments)):
        if type(value).__module__.startswith("multiprocessing."):
            shared[position] = value
        else:
            copied[position] = pickle_for_ranks(value)

    by_process = [[each] for each in context_factories] if as_threads_with is None else [list(context_factories)]
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []  # by rank
    with ExitStack() as stack:
        stack.callback(_end_ranks, processes)
        pipes: list[Connection] = []
        for factories in by_process:
            parent_ends, rank_ends = zip(*(context.Pipe() for _ in factories), strict=True)
            name = f"rank {len(pipes)}" if len(factories) == 1 else "the process of all ranks"
            pipes += map(stack.enter_context, parent_ends)
            process = context.Process(target=_process_main, args=(rank_ends, factories, shared), name=name)
            try:
                with _added_to_environment(as_threads_with or {}):
                    process.start()
            finally:
                for rank_end in rank_ends:
                    rank_end.close()
            processes += [process] * len(factories)

        # The copies do not go through start(), which blocks for ever on a child that dies before it reads them.
        for pipe in pipes:
            with suppress(OSError):
                pipe.send(copied)

        results = _collect_results(processes, pipes)
        exit_deadline = Deadline(timing.SPAWN_EXIT_WAIT)
        for started in processes:
            started.join(exit_deadline.left())
        return results


@contextmanager
def _added_to_environment(variables: dict[str, str]) -> Iterator[None]:
    """multiprocessing takes no environment, and the child imports the user's script before it runs anything of ours."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def pickle_for_ranks(value: Any) -> bytes:
    """Pickle a value so that each rank gets its own copy. multiprocessing would give them one shared torch tensor.

    Args:
        value: A function or an argument for the ranks.

    Returns:
        Its pickle.

    Raises:
        ArgumentError: It cannot be pickled.
    """
    try:
        return pickle.dumps(value)
    except Exception as error:
        raise ArgumentError(
            f"spawn: cannot send {value!r} to the ranks ({error}). "
            "The function must be defined at the top level of a module, and its arguments must be picklable."
        ) from None


def _collect_results(processes: list[BaseProcess], pipes: list[Connection]) -> list[Any]:
    """Wait for every rank's result, or raise the culprit's error."""
    results: dict[int, bytes] = {}
    messages: dict[int, _FailureMessage] = {}
    deaths: dict[int, Error] = {}
    error_texts: dict[int, str] = {}
    failed = FailedRanks(lambda rank: error_texts[rank])
    pending = set(range(len(processes)))
    while pending and not failed.is_decided():
        wait([pipes[rank] for rank in pending], timing.SUPERVISOR_TICK)
        for rank in sorted(pending):
            # A rank's own children may keep its pipe open after it dies, so look at the process too.
            if processes[rank].is_alive() and not pipes[rank].poll():
                continue
            pending.remove(rank)
            message = _receive(pipes[rank])
            if isinstance(message, bytes):
                results[rank] = message
                continue
            if message is None:
                deaths[rank] = _error_for_death(processes, processes[rank])
                error_texts[rank] = ""  # it did not say that it had lost a peer, so the fault is its own
            else:
                messages[rank] = message
                error_texts[rank] = f"{message.error_text}\n{blame_for(message.error, rank)}"
            failed.add(rank)
    if failed:
        rank = failed.culprit()
        raise deaths[rank] if rank in deaths else _error_for_failure(rank, messages[rank], failed.spell_blame(rank))
    return [pickle.loads(results[rank]) for rank in range(len(processes))]


def _receive(pipe: Connection) -> bytes | _FailureMessage | None:
    """Read a rank's one message. None means that it ended without sending any."""
    with suppress(EOFError, OSError):
        if pipe.poll():
            message: bytes | _FailureMessage = pipe.recv()
            return message
    return None


def _error_for_failure(rank: int, message: _FailureMessage, blame: str) -> Error:
    error = copy.copy(message.error)
    error.args = (f"rank {rank} failed{blame}: {message.error}",)
    error.__cause__ = RankTraceback(f"on rank {rank}\n{message.traceback.rstrip()}")
    return error


def _error_for_death(processes: list[BaseProcess], process: BaseProcess) -> Error:
    process.join(timing.SPAWN_TERMINATE_WAIT)  # its pipe closes a moment before it has an exit status
    status = process.exitcode or 0
    how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    ranks = [rank for rank, its_process in enumerate(processes) if its_process is process]
    return PeerLostError(f"{process.name} {how} before it returned a result", ranks)


def _end_ranks(processes: list[BaseProcess]) -> None:
    """End the ranks alone: the calling program may have other children."""

    def living_pids() -> list[int]:
        return [process.pid for process in processes if process.pid and process.is_alive()]

    def signal_all(number: int) -> None:
        for pid in living_pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    terminate_then_kill(signal_all, lambda: bool(living_pids()), timing.SPAWN_TERMINATE_WAIT)
    for process in set(processes):
        process.join()
        process.close()


# In a rank


def _process_main(pipes: Sequence[Connection], factories: Sequence[ContextFactory], shared: dict[int, Any]) -> None:
    _parent_pipes.extend(pipes)
    for name in respawn.VARIABLES:  # they are the parent's, if `launch` started that
        os.environ.pop(name, None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Ctrl-C reaches the parent as well, which ends every rank without a traceback from each.
    signal.signal(signal.SIGINT, lambda *_: None)
    if len(pipes) == 1:
        _rank_main(pipes[0], factories[0], shared)
        return
    threads = [
        threading.Thread(target=_rank_main, args=(pipe, factory, shared), name=f"rank {rank}")
        for rank, (pipe, factory) in enumerate(zip(pipes, factories, strict=True))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _rank_main(pipe: Connection, context_factory: ContextFactory, shared: dict[int, Any]) -> None:
    with ExitStack() as stack:
        try:
            values = shared | {position: pickle.loads(data) for position, data in pipe.recv().items()}
            function, *arguments = (values[position] for position in sorted(values))
            comm = stack.enter_context(context_factory())
            result = pickle.dumps(function(comm, *arguments))
            stack.close()
            pipe.send(result)
        except BaseException as error:
            # Report before the communicator is aborted, so that this failure arrives ahead of those that it causes.
            _send_failure(pipe, error, traceback.format_exc())
            raise SystemExit(1) from None


def report_failure(error: Error) -> None:
    """Tell the supervisor why this rank is about to exit, or it would take the rank for the culprit.

    It does nothing in a process that neither `spawn` nor `launch` started.

    Args:
        error: The failure of the rank's communicator.
    """
    if not _parent_pipes:
        print_blame(error)
    for pipe in _parent_pipes:
        _send_failure(pipe, error, _summary(error))


def _send_failure(pipe: Connection, error: BaseException, trace: str) -> None:
    error_text = _summary(error)
    if isinstance(error, SystemExit) and error.__context__:  # sys.exit() in an except block: that error is the reason
        error_text = _summary(error.__context__)
    # Only our own errors are sure to be unpickled in the parent.
    if not (isinstance(error, Error) and type(error).__module__ == Error.__module__):
        error = RankException(_summary(error))
    with _failure_lock, suppress(OSError):  # the parent has found its culprit, and listens no more
        pipe.send(_FailureMessage(error, trace, error_text))


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

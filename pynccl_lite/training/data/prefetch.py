"""Reading ahead in another process, so that parsing and tokenizing take no time from the steps."""

import gc
import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from ...cluster.deadline import Deadline
from ...cluster.launch.process_tree import SIGNALS
from ...errors import ArgumentError, Error

Item = TypeVar("Item")


@contextmanager
def prefetch(
    make_items: Callable[[], Iterator[Item]], depth: int, start_method: str, timeout: float
) -> Iterator[Iterator[Item]]:
    """Run an endless iterator in a child process, which is killed at the end of the block.

    Args:
        make_items: Makes the iterator, in the child.
        depth: How many items the child may have ready.
        start_method: One of multiprocessing's: "spawn", "forkserver" or "fork".
        timeout: Seconds to wait for each item.

    Yields:
        An iterator of the items. It raises the child's error in the place of the item that failed, and an `Error` if
        the child dies or the timeout passes.
    """
    context: Any = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    with receiver:
        with sender:
            process = context.Process(
                target=_produce, args=(make_items, depth, sender), name="data reader", daemon=True
            )
            gc.freeze()  # A forked child that collected this process's garbage would call CUDA, and crash.
            try:
                process.start()
            finally:
                gc.unfreeze()
        try:
            yield _receive(receiver, process, timeout)
        finally:
            process.kill()
            process.join()


def _receive(pipe: Connection, process: BaseProcess, timeout: float) -> Iterator[Any]:
    while _is_readable(pipe, Deadline(timeout)):
        try:
            item = pipe.recv()
        except (EOFError, OSError):
            process.join(1)
            message = f"the process that reads the data has ended, with status {process.exitcode}"
            if process.exitcode == -signal.SIGKILL:
                message += "; the system may have run out of memory"
            raise Error(message) from None
        if isinstance(item, Error):
            raise item
        yield item
    raise Error(f"no data has been read for {Deadline(timeout)}; if the disk is that slow, raise training.timeout")


def _is_readable(pipe: Connection, deadline: Deadline) -> bool:
    while not pipe.poll(deadline.left()):
        if deadline.passed:
            return False
    return True


def _produce(make_items: Callable[[], Iterator[object]], depth: int, pipe: Connection) -> None:
    """The child: one thread reads, one sends, and the main thread waits to exit with the parent."""
    # A scheduler's warning reaches all processes, and the rank still needs this one to finish its step.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    items: queue.Queue[object] = queue.Queue(depth)

    def read() -> None:
        try:
            for item in make_items():
                items.put(item)
        except ArgumentError as error:
            items.put(error)
        except Exception:
            items.put(Error(f"reading data: {traceback.format_exc()}"))

    def send() -> None:
        with suppress(OSError):
            while True:
                pipe.send(items.get())

    for work in (read, send):
        threading.Thread(target=work, daemon=True).start()
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(0)

"""Reading ahead in another process, so that parsing and tokenizing take nothing from the steps."""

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
def ahead(make: Callable[[], Iterator[Item]], count: int, method: str, timeout: float) -> Iterator[Iterator[Item]]:
    """The items of `make()`, which never end, up to `count` ahead. Its error is raised where the next would be."""
    context: Any = multiprocessing.get_context(method)
    ours, theirs = context.Pipe(duplex=False)
    with ours:
        with theirs:
            process = context.Process(target=_serve, args=(make, count, theirs), name="data reader", daemon=True)
            gc.freeze()  # a forked child that collected this process's garbage would call CUDA, and crash
            try:
                process.start()
            finally:
                gc.unfreeze()
        try:
            yield _received(ours, process, timeout)
        finally:
            process.kill()
            process.join()


def _received(pipe: Connection, process: BaseProcess, timeout: float) -> Iterator[Any]:
    while pipe.poll(timeout):
        try:
            item = pipe.recv()
        except (EOFError, OSError):
            process.join(1)
            hint = "; the system may have run out of memory" * (process.exitcode == -signal.SIGKILL)
            raise Error(f"the process that reads the data has ended, with status {process.exitcode}{hint}") from None
        if isinstance(item, Error):
            raise item
        yield item
    raise Error(f"no data has been read for {Deadline(timeout)}; if the disk is that slow, raise training.timeout")


def _serve(make: Callable[[], Iterator[object]], count: int, pipe: Connection) -> None:
    for number in SIGNALS:  # a scheduler's warning reaches all processes, and the rank still needs this one
        signal.signal(number, signal.SIG_IGN)
    items: queue.Queue[object] = queue.Queue(count)

    def fill() -> None:
        try:
            for item in make():
                items.put(item)
        except Exception as error:
            items.put(error if isinstance(error, ArgumentError) else Error(f"reading data: {traceback.format_exc()}"))

    def send() -> None:
        with suppress(OSError):
            while True:
                pipe.send(items.get())

    for work in (fill, send):
        threading.Thread(target=work, daemon=True).start()
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(0)

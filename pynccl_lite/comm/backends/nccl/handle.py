"""The life of one ncclComm_t: calls into it that may never return, stopping it, and freeing it."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int, c_void_p
from typing import Protocol

from ....cluster.deadline import Deadline
from ....cuda import Gpu
from ....errors import ClosedError, CollectiveTimeoutError, Error
from ....nccl import Library, Result
from ...process_exit import leave_abruptly

# From here on, an abort inside a group stops the kernels and the waits at once, and frees only when the group ends.
# ncclCommRevoke would not do: it lowers its flag again, and whatever is replayed after that hangs.
_DEFERS_FREEING_SINCE = 22203

_unfreed: "set[Handle]" = set()
os.register_at_fork(after_in_child=_unfreed.clear)


@atexit.register  # on import, so that it runs after the communicators have been closed
def _spare_the_teardown() -> None:
    """A thread that is still inside NCCL crashes if NCCL's and CUDA's exit hooks run beside it."""
    if _unfreed:
        leave_abruptly()


class Owner(Protocol):
    launching: bool  # a thread is in a launch, which cannot afford `Handle.used`

    def before_stop(self) -> None: ...

    def before_destroy(self) -> None: ...

    def after_free(self) -> None: ...


class Handle:
    def __init__(self, library: Library, gpu: Gpu, blocking: bool) -> None:
        self.cell = c_void_p()  # NCCL fills it in, perhaps late and from another thread
        self.blocking = blocking
        self.owner: Owner | None = None
        self.freed = threading.Event()
        self._library = library
        self._gpu = gpu
        self._users: set[object] = set()
        self._aborting = False
        self._ending, self._released = threading.Event(), threading.Event()
        _unfreed.add(self)
        # Started now, since Python starts no thread once it is exiting.
        threading.Thread(target=self._end, name="pynccl_lite teardown", daemon=True).start()

    @contextmanager
    def starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            self.release()
            raise

    @contextmanager
    def used(self) -> Iterator[None]:
        """Keep it from being freed for a while."""
        self._users.add(token := object())
        try:
            if self._ending.is_set():  # after a failure, the caller raises that instead
                raise ClosedError("the communicator is closed")
            yield
        finally:
            self._users.discard(token)

    def ask(self, function: str) -> int:
        answer = c_int()
        with self.used():
            getattr(self._library, function)(self.cell, answer)
        return answer.value

    def settle(self, code: int, doing: str, deadline: Deadline) -> None:
        """Raise a call's error. A nonblocking communicator returns before it knows, so ask until it does."""
        while self._library.check(code, doing) == Result.ncclInProgress:
            if deadline.passed:
                raise CollectiveTimeoutError(f"{doing}: NCCL was still setting up after {deadline}")
            code = self.ask("ncclCommGetAsyncError")
            self.blocking = self.blocking and code != Result.ncclInProgress

    def aside(self, function: Callable[[], object], deadline: Deadline, doing: str) -> None:
        """Make a call that waits for other ranks inside NCCL, which heeds neither a deadline nor Ctrl-C."""

        def run() -> None:
            with self.used():
                function()

        if not in_thread(self._gpu, run, deadline):
            raise CollectiveTimeoutError(f"{doing}: not all ranks arrived within {deadline}")

    def stop(self) -> None:
        """Soon, end its kernels and whatever waits inside NCCL."""
        self._aborting = self._aborting or not self._ending.is_set()
        self._ending.set()

    def release(self) -> None:
        """Free it, as soon as no call and no graph uses it."""
        self._ending.set()
        self._released.set()

    def _end(self) -> None:
        self._ending.wait()
        with suppress(Error):  # there is no one left to tell, and nothing else to try
            self._abort() if self._aborting else self._destroy()
        self._released.wait()
        with suppress(Error), self._gpu.entered():
            if self.owner:
                self.owner.after_free()
        self.owner = None
        _unfreed.discard(self)
        self.freed.set()

    def _destroy(self) -> None:
        self._await_unused()
        if not self.cell:
            return
        with self._gpu.entered():
            with suppress(Error):
                if self.owner:
                    self.owner.before_destroy()
            self._library.ncclCommDestroy(self.cell)

    def _abort(self) -> None:
        library = self._library
        if self.owner:
            self.owner.before_stop()
        if not self.blocking:  # its calls poll, and have given up by now
            self._await_unused()
        if self.cell and library.version_code >= _DEFERS_FREEING_SINCE:
            # No CUDA call comes before the abort: it could block behind the very call that is stuck.
            library.ncclGroupStart()
            library.ncclCommAbort(self.cell)
            self._released.wait()  # freeing waits for the whole GPU, which could spoil a capture
            self._await_unused()
            with self._gpu.entered():
                library.ncclGroupEnd()
        else:
            self._await_unused()
            with self._gpu.entered():
                library.ncclCommAbort(self.cell)

    def _await_unused(self) -> None:
        while self._users or (self.owner and self.owner.launching):
            time.sleep(0.01)


def in_thread(gpu: Gpu, function: Callable[[], None], deadline: Deadline) -> bool:
    """Run a function that may never return, and tell whether it did in time."""
    errors: list[BaseException] = []
    done = threading.Event()

    def run() -> None:
        try:
            with gpu.entered():
                function()
        except BaseException as error:
            errors.append(error)
        done.set()

    try:
        threading.Thread(target=run, name="pynccl_lite call", daemon=True).start()
    except RuntimeError:  # the interpreter is exiting
        run()
    if deadline.wait(done) and errors:
        raise errors[0]
    return done.is_set()

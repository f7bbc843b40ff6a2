"""Stopping all ranks at one step when the scheduler warns any of them."""

import os
import signal
import subprocess
import threading
from typing import Any

from ..errors import ArgumentError, Error
from .communicator import Communicator, is_clean_exit
from .metrics import reduce_metrics

_SIGNALS = signal.SIGUSR2, signal.SIGTERM
_SCONTROL_SECONDS = 60


class Preemption:
    """A context manager in which SIGUSR2 and SIGTERM only make `should_stop` true. Enter it in the main thread.

    Args:
        comm: The communicator of all the ranks that must stop together.
        requeue: Whether rank 0 requeues the SLURM job, when the block ends well after a stop. It does not if a rank has
            had SIGTERM, which is what scancel sends.

    Attributes:
        requeued: On rank 0, after the block: whether the job was requeued.

    Raises:
        ArgumentError: It is entered twice at once, or outside the main thread.
        Error: `scontrol requeue` fails, at the end of the block.
    """

    def __init__(self, comm: Communicator, *, requeue: bool = True) -> None:
        if not isinstance(comm, Communicator):
            raise ArgumentError(f"Preemption: comm is {comm!r}, expected a Communicator")
        self.requeued = False
        self._comm = comm
        self._may_requeue = requeue
        self._received: set[int] = set()  # the signals that this rank has had
        self._agreed: set[int] = set()  # those that any rank had, at the last `should_stop`
        self._handlers: dict[int, Any] = {}  # to put back

    def __enter__(self) -> "Preemption":
        if threading.current_thread() is not threading.main_thread() or self._handlers:
            raise ArgumentError("Preemption: it handles signals, so it must be entered in the main thread, and once")
        for number in _SIGNALS:
            self._handlers[number] = signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, _: object) -> None:
        self._received.add(number)

    def should_stop(self) -> bool:
        """Ask all ranks about signals. It is a collective that waits, so every rank calls it at the same steps.

        Returns:
            Whether any rank has had one.

        Raises:
            ArgumentError: The block has not been entered.
        """
        if not self._handlers:
            raise ArgumentError("should_stop: no signal is being caught, expected a call inside `with Preemption(...)`")
        flags = reduce_metrics([number in self._received for number in _SIGNALS], self._comm, "max")
        self._agreed = {number for number, flag in zip(_SIGNALS, flags, strict=True) if flag}
        return bool(self._agreed)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self._agreed and is_clean_exit(error):
                self.should_stop()  # all have now saved, and a SIGTERM that came meanwhile counts
                if self._agreed == {signal.SIGUSR2} and self._may_requeue and self._comm.rank == 0:
                    self._requeue()
        finally:
            while self._handlers:
                number, handler = self._handlers.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _requeue(self) -> None:
        job, array, task = (os.environ.get(f"SLURM_{name}_ID") for name in ("JOB", "ARRAY_JOB", "ARRAY_TASK"))
        if self.requeued or not job:
            return
        job = f"{array}_{task}" if array and task else job  # the last task's own id means the whole array
        try:
            done = subprocess.run(
                ["scontrol", "requeue", job], capture_output=True, text=True, timeout=_SCONTROL_SECONDS
            )
            # A requeue ends the job, and its SIGTERM may reach scontrol too.
            problem = None if done.returncode in (0, -signal.SIGTERM) else done.stderr.strip() or "with no message"
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        if problem:
            raise Error(f"the job was not requeued: `scontrol requeue {job}` failed: {problem}")
        self.requeued = True


def _restore_sigterm_in_child() -> None:
    """multiprocessing ends its workers by SIGTERM, and waits. They go on ignoring SIGUSR2, which is not for them."""
    if isinstance(owner := getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Preemption):
        signal.signal(signal.SIGTERM, owner._handlers.get(signal.SIGTERM) or signal.SIG_DFL)  # noqa: SLF001


os.register_at_fork(after_in_child=_restore_sigterm_in_child)

"""The class that takes the place of vLLM's `PyNcclCommunicator`. Its options depend on the group that it serves."""

import threading
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...comm import Communicator, internal
from ...comm.fault.announce import exit_process, log
from ...errors import Error
from .. import vllm
from .communicator import EngineCommunicator


class Role(NamedTuple):
    """What a communicator may expect of its peers."""

    waits_long: bool  # a call may rightly wait for minutes, so it always has the start-up timeout
    outlives_peers: bool  # the server can go on without them


# That of the communicator about to be made. One that belongs to none of vLLM's groups links the server to a trainer.
role = ContextVar("role", default=Role(waits_long=True, outlives_peers=True))  # noqa: B039


class PyNcclCommunicator(EngineCommunicator, vllm.PyNcclCommunicator):
    def _set_up(self, *args: Any, **kwargs: Any) -> bool:
        if not super()._set_up(*args, **kwargs):
            return False
        if role.get().waits_long:
            self._usual_timeout = self._options.timeout
        if role.get().outlives_peers and self._options.on_failure == "exit":
            self._options = self._options._replace(on_failure=_ExitIfUnfinished(self._communicators))
        # If it is dropped and stays open, it fails as soon as a peer's process ends.
        weakref.finalize(self, _close_in_a_thread, self._communicators).atexit = False
        return True


class _ExitIfUnfinished:
    """An `on_failure`. Only an unfinished call leaves garbage unawares, since every later one raises."""

    def __init__(self, communicators: list[Communicator]) -> None:
        self._communicators = communicators

    def __call__(self, failure: Error) -> None:
        if any(map(internal.has_unfinished_calls, self._communicators)):
            exit_process(failure)
        log.warning("pynccl_lite: that communicator had no call unfinished, so this process goes on without it")

    def __str__(self) -> str:
        return "exit if a call is unfinished"


def _close_in_a_thread(communicators: list[Communicator]) -> None:
    """The garbage collector may run anywhere, even under a lock that closing needs."""

    def close() -> None:
        for communicator in communicators:
            with suppress(Error):  # its failure is in the log
                communicator.close()

    with suppress(RuntimeError):  # the interpreter is exiting, which closes them too
        threading.Thread(target=close, name="pynccl_lite close", daemon=True).start()

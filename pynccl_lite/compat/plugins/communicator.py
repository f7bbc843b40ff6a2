"""What a drop-in does differently inside an engine: its defaults, a longer timeout for slow phases, and our kernels."""

import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeVar

from ...cluster.deadline import spell_seconds
from ...comm import Communicator, internal
from ...comm.fault.announce import log
from ...comm.fault.exchanges import ExchangeWatch
from ...errors import Error
from ..dropin import ExtendedDropIn
from ..variables import on_failure_variable, seconds_variable
from . import VARIABLE, Mode

Result = TypeVar("Result")

TIMEOUT = 120.0  # the engines give up at 300 s, and name no rank
STARTUP_TIMEOUT = 3600.0

_lock = threading.Lock()
_timeouts: "weakref.WeakKeyDictionary[Communicator, float]" = weakref.WeakKeyDictionary()  # each one's usual one
_slow_phases: list[float] = []  # the limit of each that is under way


def check_variables() -> None:
    """Refuse a wrong one when the plugin loads, and not minutes later in a worker."""
    seconds_variable("PYNCCL_LITE_TIMEOUT", TIMEOUT)
    on_failure_variable("exit")
    _startup_timeout(TIMEOUT)


def _startup_timeout(usual: float, limit: float = math.inf) -> float:
    return max(usual, min(limit, seconds_variable("PYNCCL_LITE_STARTUP_TIMEOUT", STARTUP_TIMEOUT)))


def run_patiently(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Run a phase in which ranks may be minutes apart, such as loading or compiling, under the start-up timeout."""
    with patience():
        return function(*args, **kwargs)


@contextmanager
def patience(limit: float = math.inf) -> Iterator[None]:
    """Like `run_patiently`, for a block. `limit` is the seconds after which the engine itself would give up."""
    with _slow_phase(limit):
        yield
        if len(_slow_phases) == 1:  # a call on the GPU may still wait for a slower rank, and that time would count
            for communicator, usual in list(_timeouts.items()):
                hurried = usual < _startup_timeout(usual, limit)
                if hurried and internal.is_running(communicator) and internal.has_unfinished_calls(communicator):
                    communicator.synchronize()


def run_in_background(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Like `run_patiently`, on a thread that must not wait for the calls of the one that serves."""
    with _slow_phase(math.inf):
        return function(*args, **kwargs)


@contextmanager
def _slow_phase(limit: float) -> Iterator[None]:
    _slow_phases.append(limit)
    try:
        _set_timeouts()
        yield
    finally:
        _slow_phases.remove(limit)
        _set_timeouts()


def _set_timeouts() -> None:
    with _lock:
        limit = max(_slow_phases, default=0)
        for communicator, usual in _timeouts.items():
            internal.set_timeout(communicator, _startup_timeout(usual, limit))


class EngineCommunicator(ExtendedDropIn):
    """The first base of each plugin's class, before that engine's drop-in."""

    _default_timeout = TIMEOUT
    # The engine replays graphs and reads their tokens with no call to us, so no exception could reach it in time.
    _default_on_failure = "exit"
    low_latency = False  # whether our kernels are in use
    _why_no_kernels = ""

    def _set_up(self, *args: Any, **kwargs: Any) -> bool:
        log.disabled = False  # the engine has set up logging by now, and may have silenced every logger but its own
        log.setLevel(min(log.getEffectiveLevel(), logging.WARNING))
        joins = super()._set_up(*args, **kwargs)
        if joins:  # ranks arrive as their processes start
            self._usual_timeout = self._options.timeout
            self._options = self._options._replace(timeout=_startup_timeout(self._usual_timeout))
        return joins

    def _add(self, communicator: Communicator, uid: bytes) -> Communicator:
        with _lock:
            _timeouts[communicator] = self._usual_timeout
        _set_timeouts()
        return super()._add(communicator, uid)

    def identify_ranks(self, group: str, needs_plugin: bool) -> None:
        """On all ranks, once the engine has made the group: learn which process each rank is.

        Raises:
            Error: A peer lacks the plugin and needs it, since it would make calls that we leave out.
        """
        if not self.available:
            return
        if internal.names_ranks(self.communicator):
            run_patiently(internal.gather_processes, self.communicator, group)
        elif needs_plugin:
            raise Error(f"a rank of {group} lacks the plugin. Set {VARIABLE} on every machine.")

    def watch_exchange(self, name: str, limit: float) -> AbstractContextManager[None]:
        """Around a wait of the engine's own for these ranks. `limit` is as for `patience`, or 0 for none of it."""
        return self._exchanges.watch(name, max(self._usual_timeout, min(limit, self._options.timeout)))

    @cached_property
    def _exchanges(self) -> ExchangeWatch:
        return internal.exchange_watch(self.communicator)

    def try_low_latency(self) -> None:
        """On all ranks: use our kernels, or go on with NCCL if they cannot run here. `report` then says why."""
        if not self.available:
            return
        try:
            run_patiently(self.communicator.enable_low_latency)
        except Error as error:
            if self.failure is not None:
                raise
            self.forgo_low_latency(str(error))
        else:
            self.low_latency = True

    def forgo_low_latency(self, reason: str) -> None:
        """Have `report` say why our kernels are not in use."""
        self._why_no_kernels = reason

    def report(self, mode: Mode, where: str, turned_off: str, unwatched: str) -> None:
        """On rank 0, log the one line that says what is in use, and what goes past us.

        It is a warning, since Python shows nothing less by default.
        """
        if self.rank != 0:
            return
        if not self.available:
            log.warning("pynccl_lite: %s is NOT watched: %s", where, self._why_unavailable())
            return
        sums = "the host engine" if self.device.type == "cpu" else f"NCCL {self.nccl.ncclGetVersion()}"
        if self.low_latency:
            sums = f"our low-latency kernels, and {sums} for large sums and other calls"
        elif self._why_no_kernels:
            sums += f", and NOT our low-latency kernels ({self._why_no_kernels})"
        names = (
            "" if internal.names_ranks(self.communicator) else "; errors name no rank, since a peer lacks the plugin"
        )
        log.warning(
            "pynccl_lite: %s mode in %s, %d ranks: using %s; timeout %s (%s while starting), on failure %s%s. "
            "Turned off: %s. Not watched: %s.",
            mode.value, where, self.world_size, sums, spell_seconds(self._usual_timeout),
            spell_seconds(self._options.timeout), self._options.on_failure, names, turned_off, unwatched,
        )  # fmt: skip

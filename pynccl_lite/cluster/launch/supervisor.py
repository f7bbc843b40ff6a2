"""The parent of a launch's ranks. It outlives the launcher and adopts the ranks' orphans, so it can end them all."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from ..deadline import Deadline, spell_seconds
from .log_forwarder import Relay, close_lines, say, write_error
from .process_tree import SIGNALS, adopt_orphans, descendants, die_with_parent, signal_descendants

_TICK_SECONDS = 0.05
_CAUSE_SECONDS = 3.0  # a rank that has failed may take longer to exit than those that it brought down
_ENDING_SECONDS = 5.0  # where there is nothing to save
_LEFTOVER_SECONDS = 1.0


class Keeper:
    def __init__(
        self, launcher: socket.socket, command: list[str], variables: dict[str, dict[str, str]], grace: float,
        timeout: float | None,
    ) -> None:  # fmt: skip
        self._launcher, self._grace = launcher, grace
        self._limit = None if timeout is None else Deadline(timeout)
        self._ranks = [_start(command, os.environ | own, rank) for rank, own in enumerate(variables.values())]
        self._relays = [Relay(label, process) for label, process in zip(variables, self._ranks, strict=True)]
        self._failures: list[int] = []  # ranks, in the order in which they were seen to fail by themselves
        self._lingering: list[int] = []  # ranks that have raised, but not yet exited
        self._cause: Deadline | None = None
        self._end: Deadline | None = None  # when whatever is left gets killed
        self._received: list[int] = []
        self._sent: set[int] = set()
        self._ending = self._timed_out = False

    def watch(self) -> dict[str, Any]:
        while self._running() and not (self._end and self._end.passed):
            if info := signal.sigtimedwait([*SIGNALS, signal.SIGCHLD], _TICK_SECONDS):
                self._on_signal(info.si_signo)
            self._reap()
            if self._is_orphaned():
                break
            if self._limit and self._limit.passed:
                self._timed_out = True
                self._end_all()
            # After a signal, the ranks that are left keep their time to save.
            if self._failures and not self._received:
                self._cause = self._cause or Deadline(_CAUSE_SECONDS)
                victims_only = self._relays[self._culprit()].tells_of_a_lost_peer()
                if victims_only and self._cause.passed and not self._ending:
                    self._lingering = [rank for rank in self._running() if self._relays[rank].tells_of_a_fault()]
                if self._cause.passed or not victims_only:
                    self._end_all()
        late = self._running()
        if not late:
            self._end_leftovers()
        self._kill_all()
        self._await_output()
        return self._report(late)

    def _is_orphaned(self) -> bool:
        return bool(select.select([self._launcher], [], [], 0)[0])

    def _await_output(self) -> None:
        """For as long as the reader takes, unless we are told to go, or what cannot be killed holds a pipe."""
        patience = Deadline(_ENDING_SECONDS) if descendants() or signal.SIGINT in self._received else None
        while any(relay.is_copying() for relay in self._relays) and not (patience and patience.passed):
            if signal.sigtimedwait([signal.SIGINT, signal.SIGTERM], 0.01) or self._is_orphaned():
                os._exit(1)  # a report would wait for that reader too
        close_lines()

    def _running(self) -> list[int]:
        return [rank for rank, process in enumerate(self._ranks) if process.returncode is None]

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            return
        number = number if number in (signal.SIGINT, signal.SIGUSR2) else signal.SIGTERM
        if number == signal.SIGINT:
            self._end_within(0 if number in self._received else min(self._grace, _ENDING_SECONDS))
        else:
            self._end_within(self._grace)
        self._received.append(number)
        self._sent.add(number)
        for rank in self._running():  # not to their children: a rank may need its data loaders to reach a step's end
            os.kill(self._ranks[rank].pid, number)

    def _end_within(self, seconds: float) -> None:
        if self._end is None or seconds < self._end.left():
            self._end = Deadline(seconds)

    def _end_all(self) -> None:
        if not self._ending:
            self._ending = True
            self._end_within(min(self._grace, _ENDING_SECONDS))
            signal_descendants(signal.SIGTERM)

    def _reap(self) -> bool:
        """Tell whether any child is left."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for rank in self._running():
                    if self._ranks[rank].pid == ended[0]:
                        status = self._ranks[rank].returncode = os.waitstatus_to_exitcode(ended[1])
                        if status and not (self._ending or -status in self._sent):
                            self._relays[rank].catch_up()
                            self._failures.append(rank)
            return True
        return False

    def _culprit(self) -> int:
        return min(self._failures, key=lambda rank: self._relays[rank].tells_of_a_lost_peer())

    def _end_leftovers(self) -> None:
        signal_descendants(signal.SIGTERM)
        deadline = Deadline(min(self._grace, _LEFTOVER_SECONDS))
        while self._reap() and not deadline.passed:
            time.sleep(0.01)

    def _kill_all(self) -> None:
        self._ending, deadline = True, Deadline(2 * _ENDING_SECONDS)
        while self._reap() and not deadline.passed:  # again and again, since they may be forking
            signal_descendants(signal.SIGKILL)
            time.sleep(0.01)

    def _report(self, late: list[int]) -> dict[str, Any]:
        statuses, failed, status = [process.returncode for process in self._ranks], None, 0
        if self._failures and signal.SIGINT not in self._received:
            culprit = self._lingering[0] if self._lingering else self._culprit()
            status, relay = statuses[culprit], self._relays[culprit]
            failed = int(relay.label)
            how = f"exited with status {status}" if status > 0 else f"was killed by {_spell_signal(-status)}"
            if self._lingering:
                status, how = 1, "raised an exception, and was ended before it had exited"
            say(f"rank {relay.label} {how}", relay, traceback=status == 1 or status < 0)
            status = status if status > 0 else 128 - status
        elif self._timed_out:
            say(f"the ranks did not finish within {self._limit}")
            status = 1
        elif self._received and (any(statuses) or signal.SIGINT in self._received):
            number = signal.SIGINT if signal.SIGINT in self._received else self._received[0]
            killed = f"; {len(late)} rank(s) were killed after {spell_seconds(self._end.seconds if self._end else 0)}"
            say(f"ended on {signal.Signals(number).name}{killed * bool(late)}")
            status = 128 + number
        if error := write_error():
            say(f"some of the ranks' output is lost: {error}")
            status = status or 1
        if left := descendants():
            say(f"processes {left} did not end on SIGKILL; they may be stuck in a driver")
        return {"status": status, "failed_rank": failed, "statuses": statuses, "timed_out": self._timed_out}


def _start(command: list[str], variables: dict[str, str], rank: int) -> "subprocess.Popen[bytes]":
    def set_up() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with it ignored

    pipe, stdin = subprocess.PIPE, subprocess.DEVNULL if rank else None
    return subprocess.Popen(command, env=variables, stdin=stdin, stdout=pipe, stderr=pipe, preexec_fn=set_up)


def _spell_signal(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else "a signal"
    return f"{name} (signal {number})"


def main() -> None:
    adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    launcher = socket.socket(fileno=int(sys.argv[1]))
    if orders := launcher.makefile().readline():
        try:
            outcome = Keeper(launcher, **json.loads(orders)).watch()
        except OSError as error:
            outcome = {"error": str(error)}
        with suppress(OSError):
            launcher.sendall(json.dumps(outcome).encode() + b"\n")

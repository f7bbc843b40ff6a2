"""The parent of a launch's ranks. It outlives the launcher and adopts the ranks' orphans, so it can end them all.

The launcher sends one line of JSON over a socket, with the arguments of `Supervisor`. The answer is one line of JSON
too, with the fields of a `LaunchResult`, or with an "error".
"""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from ... import timing
from .. import respawn
from ..deadline import Deadline, spell_seconds
from .culprit import FailedRanks
from .exec_rank import rank_command
from .log_forwarder import LogForwarder, end_open_lines, output_error, print_message
from .process_tree import SIGNALS, adopt_orphans, descendants, signal_descendants
from .termination import kill, terminate_then_kill


class Supervisor:
    """Starts the ranks, and watches them until they and all their descendants have ended.

    SIGCHLD and the forwarded signals must be blocked, since `run` takes them one at a time.

    Args:
        launcher: The socket to the launcher. If that closes, all ranks are killed.
        command: What each rank runs.
        variables: Each rank's own environment variables, by its number as a string.
        grace: The seconds that ranks get to save after SIGUSR2 or SIGTERM.
        timeout: The seconds after which the job is ended, or None.
        respawns: How many times each rank is started again if it dies.
        folder: The one of `respawn.py`, or None if `respawns` is 0.

    Raises:
        OSError: A rank could not be started.
    """

    def __init__(
        self,
        launcher: socket.socket,
        command: list[str],
        variables: dict[str, dict[str, str]],
        grace: float,
        timeout: float | None,
        respawns: int,
        folder: str | None,
    ) -> None:
        self._launcher = launcher
        self._grace = grace
        self._job_deadline = None if timeout is None else Deadline(timeout)

        # A rank that adopts its own orphans leaves them to us only by ending, which tells them from a living rank's.
        self._command = rank_command(command, adopt_orphans=respawns > 0)
        self._variables = {int(rank): own for rank, own in variables.items()}
        self._folder = folder
        self._max_respawns = respawns
        self._respawns = dict.fromkeys(self._variables, 0)
        self._dead: list[int] = []  # ranks that are yet to be started again

        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # each rank's latest
        self._forwarders: dict[int, LogForwarder] = {}
        self._old_forwarders: list[LogForwarder] = []  # of processes that have been replaced
        for rank in self._variables:
            self._start_rank(rank)

        self._failed = FailedRanks(lambda rank: self._forwarders[rank].error_text())
        self._hung_culprit: int | None = None  # a culprit that had raised an exception, but had not exited
        self._signals: list[int] = []  # those forwarded to the ranks, in order
        self._kill_deadline: Deadline | None = None
        self._terminating = False  # from then on, a rank's end is our doing and no failure
        self._timed_out = False

    def run(self) -> dict[str, Any]:
        """Watch the job to its end, and print why it failed if it did.

        Returns:
            The fields of a `LaunchResult`.
        """
        self._watch_ranks()

        self._terminating = True
        killed_ranks = self._running_ranks()
        if killed_ranks:
            kill(signal_descendants, self._reap)
        else:
            terminate_then_kill(signal_descendants, self._reap, min(self._grace, timing.LEFTOVER_TERMINATE_WAIT))

        if self._folder:  # the launcher removes it too, unless it has been killed
            shutil.rmtree(self._folder, ignore_errors=True)
        self._drain_output()
        return self._report(killed_ranks)

    # While ranks run

    def _start_rank(self, rank: int, after: threading.Thread | None = None) -> None:
        variables = os.environ | self._variables[rank]
        if self._folder:
            variables[respawn.FOLDER_VARIABLE] = self._folder
        if self._respawns[rank]:
            variables[respawn.COUNT_VARIABLE] = str(self._respawns[rank])
        self._processes[rank] = subprocess.Popen(
            self._command,
            env=variables,
            stdin=None if rank == next(iter(self._variables)) else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._forwarders[rank] = LogForwarder(rank, self._processes[rank], after)

    def _watch_ranks(self) -> None:
        """Return when all ranks have ended, or it is time to kill those that have not."""
        while (self._running_ranks() or self._dead) and not (self._kill_deadline and self._kill_deadline.passed):
            received = signal.sigtimedwait([*SIGNALS, signal.SIGCHLD], timing.SUPERVISOR_TICK)
            if received and received.si_signo != signal.SIGCHLD:
                self._forward_signal(received.si_signo)
            self._reap()
            if self._launcher_has_gone():
                return
            self._respawn_dead_ranks()
            if self._terminating:
                continue
            if self._job_deadline and self._job_deadline.passed:
                self._timed_out = True
                self._terminate_all()
            # After a signal, a failure does not take from the other ranks their time to save.
            elif not self._signals and self._failed.is_decided():
                self._look_for_hung_culprit()
                self._terminate_all()

    def _respawn_dead_ranks(self) -> None:
        """Start them again, or count them as failed if the job is ending."""
        if self._dead and not self._is_ending():
            self._end_leftovers()
            if signal.sigpending() & set(SIGNALS):  # one came meanwhile, so the job is about to end
                return
        while self._dead:
            rank = self._dead.pop(0)
            if self._is_ending():
                self._add_failure(rank)
                continue
            self._respawns[rank] += 1
            how = _spell_exit(self._processes[rank].returncode)
            message = f"rank {rank} {how}; starting it again ({self._respawns[rank]} of {self._max_respawns})"
            self._old_forwarders.append(self._forwarders[rank])
            self._start_rank(rank, after=self._forwarders[rank].say_last_words(message))

    def _is_ending(self) -> bool:
        return bool(self._signals or self._terminating or self._failed)

    def _end_leftovers(self) -> None:
        """End what ranks that have ended left running, which may hold their GPUs."""

        def running_pids() -> list[int]:
            self._reap()
            return [self._processes[rank].pid for rank in self._running_ranks()]

        terminate_then_kill(
            lambda number: signal_descendants(number, spared=running_pids()),
            lambda: bool(descendants(spared=running_pids())),
            min(self._grace, timing.LEFTOVER_TERMINATE_WAIT),
        )

    def _running_ranks(self) -> list[int]:
        return [rank for rank, process in self._processes.items() if process.returncode is None]

    def _launcher_has_gone(self) -> bool:
        # The launcher sends nothing after its first line, so the socket turns readable only by closing.
        readable, _, _ = select.select([self._launcher], [], [], 0)
        return bool(readable)

    def _forward_signal(self, number: int) -> None:
        if number not in (signal.SIGINT, signal.SIGUSR2):
            number = signal.SIGTERM
        if number != signal.SIGINT:
            self._kill_within(self._grace)
        elif signal.SIGINT in self._signals:  # a second Ctrl-C
            self._kill_within(0)
        else:
            self._kill_within(min(self._grace, timing.LAUNCH_TERMINATE_WAIT))
        self._signals.append(number)
        # Not to their children: a rank may need its data loaders to reach the end of a step.
        for rank in self._running_ranks():
            os.kill(self._processes[rank].pid, number)

    def _look_for_hung_culprit(self) -> None:
        """A rank can raise an exception and then hang on its way out, while those that it brought down exit."""
        raised = [rank for rank in self._running_ranks() if self._forwarders[rank].has_raised()]
        culprit = self._failed.culprit(other_suspects=raised)
        if culprit in raised:
            self._hung_culprit = culprit

    def _terminate_all(self) -> None:
        """Send SIGTERM, and leave the wait for SIGKILL to `_watch_ranks`, which a signal can cut short."""
        self._terminating = True
        self._kill_within(min(self._grace, timing.LAUNCH_TERMINATE_WAIT))
        signal_descendants(signal.SIGTERM)

    def _kill_within(self, seconds: float) -> None:
        if self._kill_deadline is None or seconds < self._kill_deadline.left():
            self._kill_deadline = Deadline(seconds)

    def _reap(self) -> bool:
        """Collect the children that have ended, adopted ones too, and tell whether any descendant is left."""
        while True:
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            for rank in self._running_ranks():
                if self._processes[rank].pid == pid:
                    self._record_exit(rank, os.waitstatus_to_exitcode(wait_status))

    def _record_exit(self, rank: int, status: int) -> None:
        self._processes[rank].returncode = status
        ended_by_us = self._terminating or -status in self._signals
        if self._folder:
            respawn.record_exit(self._folder, rank, status)
        if status == 0 or ended_by_us:
            return
        if self._respawns[rank] < self._max_respawns and not self._is_ending():
            self._dead.append(rank)
        else:
            self._add_failure(rank)

    def _add_failure(self, rank: int) -> None:
        self._forwarders[rank].wait_for_stderr()
        self._failed.add(rank)

    # After they have ended

    def _drain_output(self) -> None:
        """Wait for as long as our reader takes, unless we are told to go, or what cannot be killed holds a pipe."""
        deadline = None
        if self._reap() or signal.SIGINT in self._signals:
            deadline = Deadline(timing.OUTPUT_DRAIN_WAIT)
        while any(forwarder.is_copying() for forwarder in (*self._old_forwarders, *self._forwarders.values())):
            if deadline and deadline.passed:
                break
            if signal.sigtimedwait([signal.SIGINT, signal.SIGTERM], timing.TERMINATE_POLL) or self._launcher_has_gone():
                os._exit(1)  # a report would wait for that reader too
        end_open_lines()

    def _report(self, killed_ranks: list[int]) -> dict[str, Any]:
        statuses = [process.returncode for process in self._processes.values()]
        interrupted = signal.SIGINT in self._signals
        culprit = None
        status = 0
        if self._failed and not interrupted:
            culprit = self._failed.culprit() if self._hung_culprit is None else self._hung_culprit
            status = self._report_culprit(culprit)
        elif self._timed_out:
            print_message(f"the ranks did not finish within {self._job_deadline}")
            status = 1
        elif interrupted:
            status = self._report_signal(signal.SIGINT, killed_ranks)
        elif self._signals and any(statuses):
            status = self._report_signal(self._signals[0], killed_ranks)

        if error := output_error():
            print_message(f"some of the ranks' output is lost: {error}")
            status = status or 1
        if self._reap():
            print_message(f"processes {descendants()} did not end on SIGKILL; they may be stuck in a driver")
        return {"status": status, "failed_rank": culprit, "statuses": statuses, "timed_out": self._timed_out}

    def _report_culprit(self, rank: int) -> int:
        """Print the rank's error and how it ended, and return the launcher's exit status."""
        status = self._processes[rank].returncode
        if rank == self._hung_culprit:
            status = 1
            how = "raised an exception, and was ended before it had exited"
        else:
            how = _spell_exit(status)
        # Python exits with 1 on an exception. With any other status, a traceback would be an older, handled one.
        self._forwarders[rank].repeat_error(traceback=status == 1 or status < 0)
        print_message(f"rank {rank} {how}{self._failed.spell_blame(rank) if status > 0 else ''}")
        return status if status > 0 else 128 - status

    def _report_signal(self, number: int, killed_ranks: list[int]) -> int:
        """Print which signal ended the job, and return the launcher's exit status."""
        message = f"ended on {signal.Signals(number).name}"
        if killed_ranks and self._kill_deadline:
            message += f"; {len(killed_ranks)} rank(s) were killed after {spell_seconds(self._kill_deadline.seconds)}"
        print_message(message)
        return 128 + number


def _spell_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else "a signal"
    return f"was killed by {name} (signal {-status})"


def main() -> None:
    """Be the supervisor's process. Its one argument is the descriptor of the socket to the launcher."""
    adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # the launcher has blocked the others
    launcher = socket.socket(fileno=int(sys.argv[1]))
    request = launcher.makefile().readline()
    if not request:
        return
    try:
        result = Supervisor(launcher, **json.loads(request)).run()
    except OSError as error:
        result = {"error": str(error)}
    with suppress(OSError):
        launcher.sendall(json.dumps(result).encode() + b"\n")

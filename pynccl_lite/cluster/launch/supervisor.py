"""The parent of a launch's ranks. It outlives the launcher and adopts the ranks' orphans, so it can end them all.

The launcher sends one line of JSON over a socket, with the arguments of `Supervisor`. The answer is one line of JSON
too, with the fields of a `LaunchResult`, or with an "error".
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from ... import timing
from ..deadline import Deadline, spell_seconds
from .culprit import FailedRanks
from .log_forwarder import LogForwarder, end_open_lines, output_error, print_message
from .process_tree import SIGNALS, adopt_orphans, descendants, die_with_parent, signal_descendants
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
    ) -> None:
        self._launcher = launcher
        self._grace = grace
        self._job_deadline = None if timeout is None else Deadline(timeout)

        # All ranks start before the first forwarder does: preexec_fn is not safe in a process that has threads.
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        for rank, rank_variables in variables.items():
            is_first = not self._processes
            self._processes[int(rank)] = _start_rank(command, os.environ | rank_variables, reads_stdin=is_first)
        self._forwarders = {rank: LogForwarder(rank, process) for rank, process in self._processes.items()}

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

        self._drain_output()
        return self._report(killed_ranks)

    # While ranks run

    def _watch_ranks(self) -> None:
        """Return when all ranks have ended, or it is time to kill those that have not."""
        while self._running_ranks() and not (self._kill_deadline and self._kill_deadline.passed):
            received = signal.sigtimedwait([*SIGNALS, signal.SIGCHLD], timing.SUPERVISOR_TICK)
            if received and received.si_signo != signal.SIGCHLD:
                self._forward_signal(received.si_signo)
            self._reap()
            if self._launcher_has_gone():
                return
            if self._terminating:
                continue
            if self._job_deadline and self._job_deadline.passed:
                self._timed_out = True
                self._terminate_all()
            # After a signal, a failure does not take from the other ranks their time to save.
            elif not self._signals and self._failed.is_decided():
                self._look_for_hung_culprit()
                self._terminate_all()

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
        if status != 0 and not ended_by_us:
            self._forwarders[rank].wait_for_stderr()
            self._failed.add(rank)

    # After they have ended

    def _drain_output(self) -> None:
        """Wait for as long as our reader takes, unless we are told to go, or what cannot be killed holds a pipe."""
        deadline = None
        if self._reap() or signal.SIGINT in self._signals:
            deadline = Deadline(timing.OUTPUT_DRAIN_WAIT)
        while any(forwarder.is_copying() for forwarder in self._forwarders.values()):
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
        elif status > 0:
            how = f"exited with status {status}"
        else:
            how = f"was killed by {_spell_signal(-status)}"
        # Python exits with 1 on an exception. With any other status, a traceback would be an older, handled one.
        self._forwarders[rank].repeat_error(traceback=status == 1 or status < 0)
        print_message(f"rank {rank} {how}")
        return status if status > 0 else 128 - status

    def _report_signal(self, number: int, killed_ranks: list[int]) -> int:
        """Print which signal ended the job, and return the launcher's exit status."""
        message = f"ended on {signal.Signals(number).name}"
        if killed_ranks and self._kill_deadline:
            message += f"; {len(killed_ranks)} rank(s) were killed after {spell_seconds(self._kill_deadline.seconds)}"
        print_message(message)
        return 128 + number


def _start_rank(command: list[str], variables: dict[str, str], reads_stdin: bool) -> "subprocess.Popen[bytes]":
    def before_exec() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts background jobs with it ignored

    return subprocess.Popen(
        command,
        env=variables,
        stdin=None if reads_stdin else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=before_exec,
    )


def _spell_signal(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else "a signal"
    return f"{name} (signal {number})"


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

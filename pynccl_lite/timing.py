"""How long each part of a job waits, in seconds, in the order in which a failure meets them.

Each "Must" below is a test in tests/test_timing.py, as are the times that docs/failures.md promises.
"""

DEFAULT_TIMEOUT = 600.0

# The clock

# Between the beats of the clock's thread. At each, it looks for overdue calls on all communicators.
CLOCK_BEAT = 0.1
# The most that counts of the time between two beats. For the rest, the process is taken to have been suspended.
# Must: exceed two beats, so that one that is late on a busy machine loses no time.
CLOCK_GAP = 0.3

# The rendezvous

# For a new connection to say which rank it is, before rank 0 drops it.
HELLO_WAIT = 10.0
# Rank 0 stays open this long after a conflict, and the others listen this long past their deadline, to hear why.
RENDEZVOUS_GRACE = 2.0

# Detecting a failure

# Between the watchdog's looks at the GPU. It is less under a timeout of less than four of these.
WATCHDOG_TICK = 0.1
# The beats in a row on which a call must be overdue: a process that was suspended needs a moment to catch up.
WATCHDOG_STRIKES = 3
# The timeouts for which a call may be queued behind other work on its stream. That work may be stuck too, unseen.
QUEUED_TIMEOUTS = 10
# How often a blocked wait looks whether its communicator has failed or closed.
CANCEL_POLL = 0.1
# Once a peer has closed: a rank that waits in the same call at two polls in a row asks whether it needs that peer.
STUCK_POLL = 0.5
# After one of the host's deadlines, for a low-latency kernel that is waiting to say for which ranks.
KERNEL_ANSWER_WAIT = 0.2
# For a low-latency kernel's wait, once a peer has closed. All that it will ever receive is on its way by then.
CLOSED_PEER_WAIT = 1.0
# For a peer's kernel, in the test that `enable_low_latency` makes.
SELF_TEST_WAIT = 5.0
# A machine that loses power closes no connection. The kernel gives it up after SILENT_PEER.
# Must: the keepalive probes of an idle connection take just as long.
SILENT_PEER = 30
KEEPALIVE_IDLE, KEEPALIVE_INTERVAL, KEEPALIVE_PROBES = 10, 5, 4

# Diagnosing it

# From a death to its diagnosis. Other ranks may die with it, and a call that it had finished may still be running here.
# Must: exceed WATCHDOG_TICK, so that such a call is seen to finish, and does not count as garbage.
DEATH_GRACE = 0.3
# The coordinator's wait for the next rank's answer. Those that have sent none by then "did not answer".
REPORT_WAIT = 1.5


def diagnosis_wait(world_size: int) -> float:
    """A rank's wait for the coordinator's next word. After it, rank 0 "did not answer"."""
    return 3.0 + world_size / 2000


def keepalive_interval(world_size: int) -> float:
    """While it waits for reports, the coordinator tells all ranks this often that it is still there.

    Must: be well under `diagnosis_wait`, or one stopped rank would get rank 0 blamed.
    """
    return diagnosis_wait(world_size) / 3


# Announcing it, aborting, and raising

# Under on_failure="exit", the most that an abort, or a low-latency kernel that has given up, waits for the exit.
# Must: exceed WATCHDOG_TICK, `diagnosis_wait` and ANNOUNCE_WAIT together.
EXIT_HOLD = 10.0
# Otherwise, the most that an abort waits for the log line and the saved record.
ANNOUNCE_WAIT = 3.0
# From the announcement to the abort, for the other ranks to act on it: a stopped kernel may send them garbage.
# Must: exceed CANCEL_POLL, so that their waits have raised by then.
ABORT_DELAY = 0.2
# The most that the exception waits for an `on_failure` function to return.
CALLBACK_WAIT = 1.0

# Recovering

# After the last call of recover(), for a rank that was blamed or is silent to call it too. A rank or a newcomer is
# silent when it has not answered a ping for this long.
# Must: span several pings.
RECOVERY_GRACE = 2.0
PING_INTERVAL = 0.5
# From a broken connection to the next try. Only if that is refused is the peer known to have exited.
RECONNECT_PAUSE = 0.05
# How often a rank that recovers, and the leader, look at their deadlines.
RECOVERY_TICK = 0.01
# For the ranks of a new communicator to come, once they have been chosen. A newcomer may have CUDA to start.
# Must: exceed RECOVERY_TEARDOWN_WAIT.
MEET_WAIT = 10.0
# For a rank that was started again to find the addresses of ranks that had only just started.
RESPAWN_ADDRESS_WAIT = 1.0
# For the old communicator's memory to be freed. A graph that we do not know of can hold it for good.
RECOVERY_TEARDOWN_WAIT = 1.0

# Closing

# One CUDA event stands for a run of calls, and a last send or recv in it may wait for a third rank as long as it likes.
# Once a peer's GPU has been at such a run for this long, a closing rank leaves the earlier calls to ncclCommDestroy.
DELIVERY_WAIT = 2.0
# For the coordinator to answer a goodbye.
GOODBYE_WAIT = 0.5
# For close() and abort() to see the communicator freed. Must: exceed GOODBYE_WAIT and ABORT_DELAY together.
CLOSE_WAIT = 3.0
# For dropped memory of `empty` to be freed, which waits for the whole GPU.
FREE_MEMORY_WAIT = 1.0
# At exit, for all communicators together: first to finish their calls, and then to be freed.
# Must: the second exceeds ABORT_DELAY, or no abort would begin before the process ends.
EXIT_WORK_WAIT = 2.0
EXIT_TEARDOWN_WAIT = 1.0

# Supervising ranks, in `pl.spawn` and `pynccl-lite launch`

# How often a supervisor looks at its ranks and its deadlines.
SUPERVISOR_TICK = 0.05
# After a failure that may only be the effect of another, for the rank that caused it to show itself.
# Must: cover EXIT_WORK_WAIT and EXIT_TEARDOWN_WAIT together, and CLOSE_WAIT. A failing rank may spend that long on its
# communicators, and so exit after the ranks that it brought down.
CULPRIT_WAIT = 3.0
# The default of `launch --grace`: for ranks to save after SIGUSR2 or SIGTERM. A shorter one caps the next two.
DEFAULT_GRACE = 30.0
# In `launch`, from SIGTERM or Ctrl-C to SIGKILL, where there is nothing to save.
# Must: exceed EXIT_WORK_WAIT and EXIT_TEARDOWN_WAIT together, so that a rank can exit in order, and be less than
# DEFAULT_GRACE.
LAUNCH_TERMINATE_WAIT = 5.0
# The same, for processes that the ranks of a finished job left running.
LEFTOVER_TERMINATE_WAIT = 1.0
# The same, in `spawn`. It is shorter, since ranks inside `pl.Preemption` outlast SIGTERM, and Ctrl-C waits for this.
SPAWN_TERMINATE_WAIT = 2.0
# For killed processes to go. One that is stuck in a driver may never.
KILL_WAIT = 10.0
# How often a supervisor looks whether the processes that it has signalled, and their output, have ended.
TERMINATE_POLL = 0.01
# For spawned ranks to exit once all have returned a result.
# Must: exceed EXIT_WORK_WAIT and EXIT_TEARDOWN_WAIT together, or a rank would be ended in its teardown.
SPAWN_EXIT_WAIT = 10.0
# For the end of a line of a rank's output, before it is forwarded without: a prompt or a progress bar has none.
PARTIAL_LINE_WAIT = 0.2
# For the last error output of a rank that has failed. Its children may keep the pipe open.
# Must: exceed PARTIAL_LINE_WAIT, or the culprit would be chosen without an unfinished last line.
LAST_OUTPUT_WAIT = 0.4
# For the rest of the ranks' output, after Ctrl-C or if a process that cannot be killed holds a pipe.
OUTPUT_DRAIN_WAIT = 5.0

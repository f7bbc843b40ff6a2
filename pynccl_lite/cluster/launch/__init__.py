"""Starting one process for each rank on this machine, naming the rank that failed, and leaving no process behind.

`pl.spawn` runs a function, and the calling process supervises the ranks:

    spawn.py          starts the ranks, and collects each one's result or exception over a pipe

`pynccl-lite launch` runs a program, in three levels of processes: the launcher, its supervisor, and the ranks.

    launcher.py       chooses the ranks' variables, starts the supervisor, and forwards signals to it
    supervisor.py     starts the ranks, starts dead ones again, ends them, and reports how the job ended
    exec_rank.py      prepares a rank's process, between fork and the rank's command
    log_forwarder.py  copies a rank's output with "[rank N]" before each line, and keeps its last traceback
    process_tree.py   finds and signals all descendants, orphans included

Both use:

    culprit.py        which of several failed ranks caused the failure
    blame.py          how a rank says that its error is due to other ranks
    termination.py    SIGTERM, a wait, and then SIGKILL

The commands choose how many ranks to run, and on which devices, with placement.py. All the waits are in timing.py.
"""

"""`spawn` and `launch` blame the same rank for the same failures."""

import os

import pytest

from ...programs import finish, script, start

LOST_PEER = "raise pl.PeerLostError('rank 0 has died', [0])"
NCCL_LOST_PEER = "raise pl.NcclError('all_reduce: ncclRemoteError (6): remote process exited', 6, 'ncclRemoteError')"
GLOO_LOST_PEER = "raise RuntimeError('[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1')"
EXIT_OVER_LOST_PEER = f"try: {LOST_PEER}\nexcept pl.Error as error: logging.error('%r', error); sys.exit(1)"
NCCL_ERROR = "raise pl.NcclError('all_reduce: ncclSystemError (2): unhandled system error', 2, 'ncclSystemError')"
EXCEPTION = "raise KeyError('key')"

FIRST, SECOND = 1, 0  # the ranks, in the order in which they fail
SCENARIOS = {
    "exception after a lost peer": (LOST_PEER, EXCEPTION, SECOND),
    "exception long after a lost peer": (LOST_PEER, f"time.sleep(1); {EXCEPTION}", SECOND),
    "exception and hang after a lost peer": (LOST_PEER, f"atexit.register(time.sleep, 99); {EXCEPTION}", SECOND),
    "exit after a lost peer": (LOST_PEER, "os._exit(7)", SECOND),
    "death after a lost peer": (LOST_PEER, "os.kill(os.getpid(), signal.SIGKILL)", SECOND),
    "exception after gloo lost a peer": (GLOO_LOST_PEER, EXCEPTION, SECOND),
    "exception after an exit over a lost peer": (EXIT_OVER_LOST_PEER, EXCEPTION, SECOND),
    "exception after an NCCL error": (NCCL_ERROR, EXCEPTION, SECOND),
    "NCCL error after a lost peer": (LOST_PEER, NCCL_ERROR, SECOND),
    "NCCL error after NCCL lost a peer": (NCCL_LOST_PEER, NCCL_ERROR, SECOND),
    "lost peer after an NCCL error": (NCCL_ERROR, LOST_PEER, FIRST),
    "two exceptions": (EXCEPTION, EXCEPTION, FIRST),
    "two lost peers": (LOST_PEER, LOST_PEER, FIRST),
    "nothing after a lost peer": (LOST_PEER, "time.sleep(99)", FIRST),
}

# The ranks have no communicator, so that the scenario alone decides how they fail, and in which order.
PROGRAM = f"""
    import atexit, contextlib, functools, logging, os, signal, sys, time
    import pynccl_lite as pl

    def fail(rank, fifo, first_fault, second_fault):
        if rank == {FIRST}:
            os.open(fifo, os.O_WRONLY)
            exec(first_fault)
        os.read(os.open(fifo, os.O_RDONLY), 1)  # returns when the other rank's process has ended
        time.sleep(0.1)  # so that a supervisor sees one failure, and then the other
        exec(second_fault)

    if __name__ == "__main__":
        role, *arguments = sys.argv[1:]
        if role == "rank":
            fail(int(os.environ["RANK"]), *arguments)
        elif role == "launch":
            from pynccl_lite.cluster.launch import launcher
            variables = {{rank: {{"RANK": str(rank)}} for rank in range(2)}}
            print("rank", launcher.run([sys.executable, __file__, "rank", *arguments], variables, grace=1).failed_rank)
        else:
            from pynccl_lite.cluster.launch import spawn
            try:
                spawn.run_ranks(fail, arguments, [functools.partial(contextlib.nullcontext, rank) for rank in range(2)])
            except pl.Error as error:
                print(error)
"""


@pytest.mark.parametrize(("first_fault", "second_fault", "culprit"), SCENARIOS.values(), ids=SCENARIOS)
def test_spawn_and_launch_name_the_same_culprit(tmp_path, first_fault, second_fault, culprit):
    program = script(tmp_path, PROGRAM)
    jobs = {}
    for role in ("spawn", "launch"):
        os.mkfifo(tmp_path / role)
        jobs[role] = start(program, role, tmp_path / role, first_fault, second_fault)
    named = {role: finish(job).stdout.split()[:2] for role, job in jobs.items()}
    assert named["spawn"] == named["launch"] == ["rank", str(culprit)], named

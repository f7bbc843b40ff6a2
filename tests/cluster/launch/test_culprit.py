"""`spawn` and `launch` blame the same rank for the same failures."""

import itertools
import os
import re

import pytest

from ...programs import finish, script, start

LOST_PEER = "raise pl.PeerLostError('rank 0 has died', [0])"
NCCL_LOST_PEER = "raise pl.NcclError('all_reduce: ncclRemoteError (6): remote process exited', 6, 'ncclRemoteError')"
GLOO_LOST_PEER = "raise RuntimeError('[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1')"
EXIT_OVER_LOST_PEER = f"try: {LOST_PEER}\nexcept pl.Error as error: logging.error('%r', error); sys.exit(1)"
NCCL_ERROR = "raise pl.NcclError('all_reduce: ncclSystemError (2): unhandled system error', 2, 'ncclSystemError')"
EXCEPTION = "raise KeyError('key')"
LOG_AT_EXIT = "atexit.register(logging.error, 'pynccl_lite: communicator c failed on rank 0. PeerLostError: rank 1')"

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
    "exception and a logged lost peer after an NCCL error": (NCCL_ERROR, f"{LOG_AT_EXIT}; {EXCEPTION}", SECOND),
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


# The rank with the problem is the last to report it.
SHARED_ERROR = """
    import resource, sys, time
    import pynccl_lite as pl
    from pynccl_lite import cli
    from pynccl_lite.comm import agreement

    def full_disk(comm):
        import torch
        model = pl.shard(torch.nn.Linear(64, 64), comm)
        if comm.rank == 0:
            sys.dont_write_bytecode = True  # the limit would cut a .pyc short
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        pl.save_checkpoint(sys.argv[3], model)

    def failed_step(comm):
        agreement.run_on_all(comm, lambda: 1 / comm.rank, lambda problem: pl.Error(problem.text))

    def refusal(comm):
        pl.Mesh(comm, tp=3 if comm.rank else 5)

    def odd_names(comm):
        pl.reduce_metrics({"loss" if comm.rank else "accuracy": 1}, comm)

    def late(comm):
        time.sleep(0 if comm.rank else 99)
        comm.barrier(timeout=0.5)

    def left(comm):
        if comm.rank:
            comm.barrier()

    def run(comm):
        try:
            globals()[sys.argv[2]](comm)
        except pl.Error:
            time.sleep(0 if comm.rank else 1)
            raise

    if __name__ == "__main__":
        if sys.argv[1] == "spawn":
            cli.app = lambda **_: pl.spawn(run, 3, device="cpu")
            cli.main()
        elif sys.argv[1] == "command":
            cli.app = lambda **_: run(pl.init())
            cli.main()
        else:
            run(pl.init(on_failure=sys.argv[1]))
"""


def last_words(folder, way, fault):
    launch = [] if way == "spawn" else ["-m", "pynccl_lite", "launch", "--ranks", 3, "--device", "cpu"]
    job = start(*launch, script(folder, SHARED_ERROR), way, fault, folder / "saved")
    errors = job.communicate(timeout=150)[1]
    return re.findall(r"^(?:error|pynccl-lite launch): (.*)", errors, re.MULTILINE)[-1], errors


@pytest.mark.parametrize(
    ("way", "fault"),
    [
        *itertools.product(["spawn", "raise"], ["full_disk", "failed_step", "refusal", "odd_names"]),
        *itertools.product(["command"], ["failed_step", "odd_names"]),
    ],
)
def test_an_error_on_all_ranks_is_blamed_on_the_one_that_had_the_problem(tmp_path, way, fault):
    words, errors = last_words(tmp_path, way, fault)
    assert words.startswith("rank 0 "), errors
    assert fault != "full_disk" or "File too large" in errors


@pytest.mark.parametrize(
    ("way", "fault"), [("spawn", "late"), ("raise", "late"), ("exit", "left"), ("command", "left"), ("spawn", "left")]
)
def test_a_rank_that_caused_the_failure_without_failing_is_named(tmp_path, way, fault):
    words, errors = last_words(tmp_path, way, fault)
    assert re.match(r"rank [12] (exited with status 1|failed), and blames rank 0\b", words), errors

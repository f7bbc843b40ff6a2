"""Jobs that start on one machine at the same moment must each find their own ranks."""

import pytest

from ..cluster.launch.test_launch import LAUNCH, alive
from ..programs import finish, script, start

JOBS = 16
PROGRAM = f"""
    import os, sys, time
    from pathlib import Path
    import numpy as np
    import pynccl_lite as pl

    def work(comm, job, folder):
        Path(folder, f"{{os.getpid()}}.pid").touch()
        end = time.monotonic() + 120
        while len(list(Path(folder).glob("*.pid"))) < 2 * {JOBS}:  # so that all are open at once
            assert time.monotonic() < end
            time.sleep(0.1)
        with comm.split(0) as part:
            sums = {{int(part.all_reduce(np.full(1000, 100 * job + comm.rank))[-1]) for _ in range(100)}}
        jobs = comm.all_gather_json(job)
        if comm.rank == 0:
            print(jobs, sums)

    if __name__ == "__main__":
        how, *arguments = sys.argv[1], int(sys.argv[2]), sys.argv[3]
        if how == "spawn":
            pl.spawn(work, 2, arguments, device="cpu")
        else:
            with pl.init() as comm:
                work(comm, *arguments)
"""


@pytest.mark.parametrize("how", ["launch", "spawn"])
def test_16_jobs_at_once(tmp_path, how):
    launcher = (*LAUNCH, "--ranks", 2, "--device", "cpu") if how == "launch" else ()
    program = script(tmp_path, PROGRAM)
    processes = [start(*launcher, program, how, job, tmp_path) for job in range(JOBS)]
    try:
        outputs = [finish(process).stdout.removeprefix("[rank 0] ") for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == [f"{[job, job]} {{{200 * job + 1}}}\n" for job in range(JOBS)]
    assert [alive(path.stem) for path in tmp_path.glob("*.pid")] == [False] * 2 * JOBS

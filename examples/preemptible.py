"""A loop that saves when the scheduler warns any rank, and goes on from there when it runs again.

python examples/preemptible.py STATE_FILE [STEPS]
"""

import sys
import time
from pathlib import Path

import pynccl_lite as pl

state = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 100
pl.cluster.apply_preset("cluster")

with pl.init() as comm, pl.Preemption(comm) as preemption:
    step = 0
    if comm.rank == 0 and state.exists():
        step = int(state.read_text())
    step = comm.broadcast_json(step)
    print(f"rank {comm.rank} of {comm.world_size} starts at step {step}", flush=True)
    while step < steps and not preemption.should_stop():
        time.sleep(0.05)  # the work of a step
        step += 1
    if comm.rank == 0:
        state.write_text(str(step))
    print(f"rank {comm.rank} stops at step {step}", flush=True)

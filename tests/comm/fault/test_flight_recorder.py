import gc
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import pynccl_lite as pl

from ...jobs import ON_EACH_DEVICE, fresh, run_job


def brief(comm, *keys):
    return [tuple(call[key] for key in keys) for call in comm.history()]


@pytest.mark.sizes(2)
def test_history_has_every_call_that_was_made_and_no_other(comm, xp):
    x, y, peer = xp.put(np.ones((2, 3), "float32")), xp.blank((6,), "float32"), 1 - comm.rank
    began = time.time()
    with fresh(comm, timeout=30) as own:
        call = own.prepare("broadcast", x, 1)
        for _ in range(2):  # the second time by the fast path
            own.all_reduce(x, op="max")
            call()
        pytest.raises(pl.ArgumentError, own.reduce, x, 5)
        with own.group():
            own.send(x, peer)
            own.recv(y, peer)
        own.barrier()
    assert brief(own, "sequence", "operation", "count", "dtype", "op", "root", "peer", "turn") == [
        (0, "all_reduce", 6, "float32", "max", None, None, 0),
        (1, "broadcast", 6, "float32", None, 1, None, 1),
        (2, "all_reduce", 6, "float32", "max", None, None, 2),
        (3, "broadcast", 6, "float32", None, 1, None, 3),
        (4, "send", 6, "float32", None, None, peer, 0),
        (5, "recv", 6, "float32", None, None, peer, 0),
        (6, "barrier", None, None, None, None, None, 4),
    ]
    times = [began, *(call["time"] for call in own.history()), time.time()]
    assert times == sorted(times)


@pytest.mark.sizes(1)
def test_last_2000_calls_are_kept_and_saved(comm, xp, tmp_path):
    x, folder = xp.put([1, 2]), tmp_path / "new folder"
    with fresh(comm) as own:
        for _ in range(2499):
            own.all_reduce(x)
        own.all_gather(x, sizes=[2])
        first, second = own.save_history(folder), own.save_history(folder)
        pytest.raises(pl.Error, own.save_history, first).match("save_history: .*File exists")
    assert brief(own, "sequence") == [(number,) for number in range(500, 2500)]
    saved = json.loads(first.read_text())
    assert (
        first != second
        and first.parent == folder
        and first.name.startswith(f"pynccl_lite-{saved['communicator']}-rank-0-")
    )
    assert saved.pop("calls") == own.history()
    assert set(own.history()[-1]) == {
        *("sequence", "operation", "count", "dtype", "nbytes", "op", "root", "peer"),
        *("sizes", "recv_sizes", "graph", "track", "turn", "time"),
    }
    assert saved | {"communicator": "", "host": ""} == {
        "format": "pynccl_lite call record",
        "version": 1,
        "communicator": "",
        "rank": 0,
        "world_size": 1,
        "host": "",
        "pid": os.getpid(),
        "failure": None,
    }


@ON_EACH_DEVICE
@pytest.mark.slow
def test_a_million_calls_do_not_grow_memory(device):
    run_job(make_a_million_calls, 1, device, seconds=200)  # in a new process, with no freed memory to hide growth in


def make_a_million_calls(rank):
    x = rank.xp.ones(4)

    def growth(call, times=1_000_000):
        def usage():
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            return np.array([sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")])

        before = usage()
        for _ in range(times):
            call()
        return usage() - before

    with rank.join() as own:
        growth(lambda: own.broadcast(x), 20_000)
        nccls_own = 0
        if own.engine == "nccl":  # from 2.27.3 to 2.29.2 it leaks an allocation for each call at one rank
            bare, handle, pointer = (
                own._core.backend.library.ncclBroadcast,
                own._core.backend.handle.pointer,
                x.data.ptr,
            )
            nccls_own = growth(lambda: bare(pointer, pointer, 4, 1, 0, handle, 0))[1]
        blocks, resident = growth(lambda: own.broadcast(x))
    print(f"{own.engine}: {blocks} Python blocks, {resident} resident bytes, of which NCCL's own {nccls_own}")
    assert blocks < 1000
    assert resident < 1.05 * nccls_own + (4 << 20)

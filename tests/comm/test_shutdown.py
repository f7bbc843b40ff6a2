"""Closing, exiting and forking."""

import gc
import multiprocessing
import os
import threading
import time

import pytest

import pynccl_lite as pl
from pynccl_lite.comm import internal

from ..jobs import ON_EACH_DEVICE, fresh, until
from ..programs import finish, free_port, script, start

ENDING = """
    import contextlib, os, signal, sys, time
    import pynccl_lite as pl
    from pynccl_lite.comm import internal

    device, how = sys.argv[1:]
    xp = __import__("cupy" if device == "cuda" else "numpy")
    x = xp.ones(4)
    comm = pl.init(device=device, share_gpu=device == "cuda", timeout=60)
    comm.all_reduce(x)
    if device == "cuda":
        with pl.capture(comm) as ours:
            comm.all_reduce(x)
        with comm.stream:
            comm.stream.begin_capture()
            comm.all_reduce(x)
            plain = comm.stream.end_capture()
    internal.barrier_and_compare(comm, "test", "")  # one rank's kernel of a barrier can outlast the other's crash
    if comm.rank == 1:
        if "dead" in how or "stopped" in how:
            os.kill(os.getpid(), signal.SIGKILL if "dead" in how else signal.SIGSTOP)
        while "crash" in how and comm.failure is None:
            time.sleep(0.01)
        sys.exit()
    if "stuck" in how and device == "cuda":
        comm.all_reduce(x)
    if "backlog" in how:
        with contextlib.suppress(pl.PeerLostError):
            while True:
                comm.all_reduce(x)
        print(time.monotonic(), flush=True)
        sys.exit()
    (group := comm.group()).__enter__()
    comm.all_reduce(x)
    print(time.monotonic(), flush=True)
    if "crash" in how:
        raise KeyError
    if "close" in how:
        try:
            comm.close()
        except pl.PeerLostError:
            assert "stuck" in how
        comm.close()
        print(time.monotonic(), flush=True)
        os._exit(0)
"""


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "how", ["exit", "crash", "close stopped", "close stuck dead", "exit stuck stopped", "exit backlog dead"]
)
@pytest.mark.slow
def test_end_comes_in_time_with_live_graphs_and_an_open_group(tmp_path, device, how):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    program = script(tmp_path, ENDING)
    ours, peer = (start(program, device, how, env=job | {"RANK": rank}) for rank in range(2))
    try:
        result = finish(ours, int(how == "crash"))
        began, ended, *_ = *map(float, result.stdout.split()), time.monotonic()
        assert ended - began < 5
        if how in ("exit", "crash"):
            heard = finish(peer).stderr
            assert "rank 0 exited with an uncaught KeyError" in heard if how == "crash" else heard + result.stderr == ""
    finally:
        peer.kill()
        peer.communicate()


@pytest.mark.sizes(2)
@pytest.mark.parametrize("status", [0, 1])
def test_leaving_a_with_block_fails_the_peers_only_on_an_error(comm, status):
    own = fresh(comm)
    comm.barrier()
    if comm.rank == 1:
        with pytest.raises(SystemExit), own:
            raise SystemExit(status)
    comm.barrier()
    if comm.rank == 0:
        until(lambda: own.failure or own._core.faults.control._left)  # it has heard the goodbye, of either kind
    assert comm.rank == 1 or ("failed" in repr(own)) == bool(status)
    own.close()


def in_child(comm, x, pipe):
    pipe.send(str(pytest.raises(pl.ClosedError, comm.all_reduce, x).value))
    comm.close()
    comm.abort()


@pytest.mark.sizes(2)
def test_forked_child_leaves_the_communicator_alone(comm, xp):
    x, (ours, theirs) = xp.put([1]), multiprocessing.Pipe()
    comm.all_reduce(x)
    child = multiprocessing.get_context("fork").Process(target=in_child, args=(comm, x, theirs))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert f"belongs to process {os.getpid()}" in ours.recv()
    assert internal.barrier_and_compare(comm, "test", "")  # rank 0 has read anything that the child might have said
    xp.expect(comm.all_reduce(x), [4])


def test_forked_ranks_and_children_that_just_end_are_no_failure(tmp_path):
    program = """
        import multiprocessing, os, sys, time
        import pynccl_lite as pl

        def work(rank):
            comm = pl.connect(sys.argv[1], rank, 2, device="cpu", on_failure="exit")
            if not os.fork():
                os.execv(sys.executable, [sys.executable, "-c", ""]) if rank else sys.exit()
            os.wait()
            comm.barrier()
            time.sleep(rank)

        ranks = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(2)]
        for step in ("start", "join"):
            for rank in ranks:
                getattr(rank, step)()
        print([rank.exitcode for rank in ranks])
    """
    assert finish(start(script(tmp_path, program), f"127.0.0.1:{free_port()}")).stdout == "[0, 0]\n"


@pytest.mark.sizes(2)
@pytest.mark.alone
@pytest.mark.slow
def test_cycles_leak_nothing(comm):
    on_gpu = comm.engine == "nccl"
    xp = __import__("cupy" if on_gpu else "numpy")

    def usage_after(cycles):
        for cycle in range(cycles):
            with fresh(comm, timeout=30) if cycle % 2 else comm.split(0) as own:
                x = own.empty(1 << 20, "float32")
                own.register(x)
                own.all_reduce(x[:4])
                del x
        gc.collect()
        comm.barrier()
        until(lambda: threading.active_count() <= threads)
        comm.barrier()
        used = -xp.cuda.Device().mem_info[0] if on_gpu else 0
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), used

    threads = threading.active_count()
    before, after = usage_after(2), usage_after(30 if on_gpu else 200)
    growth = [second - first for first, second in zip(before, after, strict=True)]
    assert growth[0] <= 2 and growth[1] <= 4 and growth[2] <= 32 << 20, growth

"""init, connect and spawn, in real processes."""

import multiprocessing
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.comm import compatibility

from ..jobs import ON_EACH_DEVICE, until
from ..programs import finish, free_port, python, script, start, torchrun

JOIN = """
    import os, sys
    import pynccl_lite as pl

    for attempt in range(2):
        with pl.init(device=sys.argv[1], share_gpu=sys.argv[1] == "cuda", timeout=60) as comm:
            ranks = comm.all_gather_json(comm.rank)
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)
    os.write(1, f"{comm.rank} of {ranks} on {comm.engine}\\n".encode())
"""


def test_import_is_light():
    program = """if True:
        import os, sys
        before = dict(os.environ)
        import pynccl_lite as pl
        about_torch = "NCCLLibrary PyNcclCommunicator broadcast_weights check_model parallel tensor_parallel"
        about_torch += " shard no_sync clip_grad_norm_ capture_step gathered full_state_dict state_bytes"
        about_torch += " save_checkpoint load_checkpoint export_checkpoint parallelize"
        about_torch += " sync_weights full_parameters"
        for name in set(pl.__all__) - set(about_torch.split()):
            getattr(pl, name)
        maps = open("/proc/self/maps").read()
        print([name for name in ("torch", "cupy", "numpy") if name in sys.modules], end=" ")
        print("libnccl" in maps, "libcuda" in maps, dict(os.environ) == before)
    """
    assert python("-c", program).stdout == "[] False False True\n"


def test_init_alone_is_one_rank_on_whatever_the_machine_has():
    program = "import pynccl_lite as pl; comm = pl.init(); print(comm.rank, comm.world_size, comm.engine, comm.device)"
    assert python("-c", program).stdout == ("0 1 nccl cuda:0\n" if cuda.device_count() else "0 1 host cpu\n")


@ON_EACH_DEVICE
@pytest.mark.slow
def test_init_under_torchrun(tmp_path, device):
    lines = torchrun(2, script(tmp_path, JOIN), device, restarts=int(device == "cpu")).stdout.splitlines()
    engine = "host" if device == "cpu" else "nccl"
    assert sorted(lines) == [f"{rank} of [0, 1] on {engine}" for rank in range(2)]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_init_from_variables_alone(tmp_path, host):
    try:
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": host, "MASTER_PORT": free_port(host)}
    except OSError:
        pytest.skip("no IPv6")
    program = script(tmp_path, JOIN)
    ranks = [start(program, "cpu", env=job | {"RANK": rank}) for rank in range(2)]
    assert [finish(rank).stdout for rank in ranks] == [f"{rank} of [0, 1] on host\n" for rank in range(2)]


@ON_EACH_DEVICE
@pytest.mark.slow
def test_spawn_and_connect_need_no_torch(tmp_path, device):
    program = """
        import sys
        sys.modules["torch"] = None
        import pynccl_lite as pl
        GPU = sys.argv[1] == "cuda"
        xp = __import__("cupy" if GPU else "numpy")

        def work(comm, address):
            x = xp.full(2, comm.rank + 1.0)
            comm.all_reduce(x)
            with pl.connect(address, 1 - comm.rank, 2, device=comm.device, timeout=60) as other:
                y = other.all_gather(xp.array(comm.rank))
            if GPU:
                with pl.capture(comm) as graph:
                    z = comm.all_reduce(x + 1)
                with comm.stream:
                    comm.stream.begin_capture()
                    comm.all_reduce(z)
                    plain = comm.stream.end_capture()
                x += 1
                graph.replay()
                plain.launch()
                assert z.tolist() == [20, 20], z
                x -= 1
            return x.tolist(), y.tolist()

        if __name__ == "__main__":
            print(pl.spawn(work, 2, (sys.argv[2],), device=sys.argv[1], share_gpu=GPU, timeout=60))
    """
    output = python(script(tmp_path, program), device, f"127.0.0.1:{free_port()}").stdout
    assert output == f"{[([3.0, 3.0], [1, 0])] * 2}\n"


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_bare_id_joins_a_peer_that_is_not_ours(comm):
    import cupy
    from cupy.cuda import nccl

    uid = bytes.fromhex(comm.broadcast_json(pl.unique_id().hex() if comm.rank == 0 else None))
    x = cupy.full(4, comm.rank + 1, "float32")
    if comm.rank == 0:
        with pl.Communicator(uid, 0, 2, timeout=30) as ours:
            ours.all_reduce(x)
    else:
        theirs, warm_up = nccl.NcclCommunicator(2, uid, 1), cupy.zeros(1, "float32")
        for array in (warm_up, x):
            theirs.allReduce(array.data.ptr, array.data.ptr, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        cupy.cuda.Device().synchronize()
        theirs.destroy()
    assert x.tolist() == [3] * 4


def describe(comm, *extra):
    listening = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    ours = {os.path.realpath(f"/proc/self/fd/{fd}").rpartition("[")[2][:-1] for fd in os.listdir("/proc/self/fd")}
    hosts = {row[1].split(":")[0] for row in listening if row[3] == "0A" and row[9] in ours}
    return comm.rank, extra, os.environ["PYNCCL_LITE_TOKEN"], os.environ["NCCL_SOCKET_IFNAME"], hosts


@ON_EACH_DEVICE
def test_spawn_sets_up_its_children_and_not_itself(monkeypatch, device):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    before = dict(os.environ)
    results = pl.spawn(describe, 2, (b"bytes", 5), device=device, share_gpu=device == "cuda", timeout=60)
    assert dict(os.environ) == before
    token = results[0][2]
    assert len(token) >= 32
    assert [result[:4] for result in results] == [(rank, (b"bytes", 5), token, "lo") for rank in range(2)]
    assert results[0][4] <= {"0100007F"}  # 127.0.0.1


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_are_named():
    with pytest.raises(pl.MismatchError, match="ranks 0, 1 are on the same GPU"):
        pl.spawn(describe, 2, device="cuda:0", timeout=60)


@pytest.mark.gpu
def test_nonblocking_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "0")
    assert pl.spawn(split_and_exchange, 2, share_gpu=True, timeout=60) == [[1, 1, 0, 1], [0, 0, 0, 1]]


def split_and_exchange(comm):
    import cupy

    with comm.split(0) as child:
        x, out = cupy.asarray([comm.rank] * 2), cupy.asarray([9, 9])
        with child.group():
            child.send(x, 1 - comm.rank)
            child.recv(out, 1 - comm.rank)
        return out.tolist() + child.all_gather(x[:1]).tolist()


def add_in_place(comm, tensor):
    return comm.all_reduce(tensor.add_(comm.rank))


def test_each_spawned_rank_gets_its_own_copy_of_a_tensor():
    import torch

    tensor = torch.ones(2)
    assert [each.tolist() for each in pl.spawn(add_in_place, 2, (tensor,), device="cpu")] == [[3, 3]] * 2
    assert tensor.tolist() == [1, 1]


def fail(comm, how, pids):
    pids.put(os.getpid())
    if comm.rank == 2:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    comm.barrier()
    if comm.rank == 2:
        time.sleep(600)
    if comm.rank == 1 and how == "raise":
        raise KeyError("the real cause")
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    comm.recv(np.ones(1), 1)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "rank 1 failed: KeyError: 'the real cause'"), ("kill", "rank 1 was killed by signal 9")],
)
def test_first_failure_is_raised_and_ends_every_rank(how, message):
    pids = multiprocessing.get_context("spawn").SimpleQueue()
    with pytest.raises(pl.Error, match=message) as caught:
        pl.spawn(fail, 3, (how, pids), device="cpu")
    assert how == "kill" or 'raise KeyError("the real cause")' in str(caught.value.__cause__)
    assert not any(running(pids.get()) for _ in range(3))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_parent(tmp_path, number):
    program = """
        import os, signal, time
        import pynccl_lite as pl

        def work(comm):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(600)

        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            pl.spawn(work, 2, device="cpu")
    """
    parent = start(script(tmp_path, program))
    pids = [int(parent.stdout.readline()) for _ in range(2)]
    parent.send_signal(number)
    finish(parent, -number)  # the pipes close when the last rank has gone
    until(lambda: not any(map(running, pids)), 2)


def test_script_without_a_main_guard_fails_whatever_the_size_of_its_arguments(tmp_path):
    program = script(tmp_path, "import pynccl_lite as pl; pl.spawn(print, 2, (bytes(5_000_000),), device='cpu')")
    assert "exited with 1 before it returned a result" in python(program, status=1).stderr


def test_spawn_refuses_bad_arguments_before_starting_anything():
    for message, arguments, options in (
        ("top level of a module", (lambda comm: 0, 2), {}),
        ("world_size is 0", (describe, 0), {}),
        ("expected a function and a tuple", (describe, 2, "ab"), {}),
        ("device is 'gpu'", (describe, 2), {"device": "gpu"}),
        ("expected a GPU with share_gpu", (describe, 2), {"device": "cpu", "share_gpu": True}),
        ("timeout is -1", (describe, 2), {"timeout": -1}),
    ):
        pytest.raises(pl.ArgumentError, pl.spawn, *arguments, **options).match(message)
    pytest.raises(pl.ArgumentError, pl.connect, "127.0.0.1:1", 2, 2).match("rank is 2, expected a rank from 0 to 1")


def test_many_jobs_spawn_at_once():
    with ThreadPoolExecutor(4) as threads:
        jobs = list(threads.map(lambda job: pl.spawn(describe, 2, (job,), device="cpu"), range(4)))
    assert [[result[1] for result in results] for results in jobs] == [[(job,)] * 2 for job in range(4)]
    assert len({results[0][2] for results in jobs}) == 4


def test_host_engine_refuses_ranks_on_different_machines(monkeypatch):
    names = iter(("here", "there"))
    assert socket.gethostname() in compatibility._machine()
    monkeypatch.setattr(compatibility, "_machine", lambda: next(names))
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor() as threads:
        for future in [threads.submit(pl.connect, address, rank, 2, device="cpu", timeout=30) for rank in range(2)]:
            pytest.raises(pl.MismatchError, future.result).match(
                "one machine only, but the machine is t?here on rank 0"
            )

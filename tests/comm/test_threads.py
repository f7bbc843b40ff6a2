"""Ranks as threads of one process on one GPU."""

import contextlib
import functools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.cluster.launch.spawn import run_ranks
from pynccl_lite.cluster.sharing import MULTI_RANK_SINCE, Sharing
from pynccl_lite.comm import internal, thread_ranks
from pynccl_lite.comm.backends.nccl.launch_gate import LaunchGate
from pynccl_lite.comm.options import checked_options

from ..arrays import Arrays, everyones, total
from ..fakes import Array
from ..jobs import ends_with, meet_as_threads, needs_nccl, until

X = 0x71_12_3456_7000

# The process and its threads


def as_threads(function, size, *args):
    ranks = [functools.partial(contextlib.nullcontext, rank) for rank in range(size)]
    return run_ranks(function, args, ranks, as_threads_with={"ONLY_THERE": "1"})


AT_IMPORT = os.environ.get("ONLY_THERE")


def describe(rank, own):
    own.append(rank)
    return os.getpid(), threading.current_thread().name, own, AT_IMPORT


def test_threads_share_one_new_process_and_nothing_else():
    pids, names, lists, variables = zip(*as_threads(describe, 3, ["given"]), strict=True)
    assert len(set(pids)) == 1 and pids[0] != os.getpid()
    assert (names, lists) == (("rank 0", "rank 1", "rank 2"), tuple(["given", rank] for rank in range(3)))
    assert variables == ("1",) * 3 and "ONLY_THERE" not in os.environ


def fail_on_rank_2(rank, how):
    if rank != 2:
        time.sleep(600)
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise KeyError("its own")


def test_a_thread_that_raises_ends_the_others_with_its_error():
    with ends_with(pl.Error, 60, match="rank 2 failed: KeyError: 'its own'"):
        as_threads(fail_on_rank_2, 3, "raises")
    with ends_with(pl.PeerLostError, 60, [0, 1, 2], "the process of all ranks was killed by signal 9"):
        as_threads(fail_on_rank_2, 3, "killed")


def test_what_threads_cannot_do_is_refused(fake):
    pytest.raises(pl.ArgumentError, pl.spawn, describe, 9, share_gpu="threads").match("9 ranks, expected at most 8")
    pytest.raises(pl.ArgumentError, pl.spawn, describe, 2, share_gpu="thread").match('True, False, "sockets" or')
    pytest.raises(pl.ArgumentError, pl.init, share_gpu="threads").match("only spawn and bench")
    options = checked_options(1, False, "raise", True, False, {})
    with mock.patch("importlib.util.find_spec", return_value=None):
        error = pytest.raises(pl.ArgumentError, thread_ranks.enter, 0, 2, options)
    error.match(r'"threads" needs NCCL 2\.30\.3 or later; .* is 2\.28\.9\. Run `pip install -U nvidia-nccl-cu13`')


# Launching together


def gated(size, **options):
    with mock.patch.object(LaunchGate, "threads", size):
        return meet_as_threads(size, **options)


def array_of(comm):
    return Array(X, (4,), device=comm.device.index)


def test_no_kernel_is_enqueued_before_all_ranks_have_come_and_none_returns_before_all_are(fake):
    comms = gated(3)
    fake.calls()

    def reduce_and_count(comm):
        comm.all_reduce(array_of(comm), stream=7)
        return fake.unread().count("ncclAllReduce")

    with ThreadPoolExecutor() as threads:
        early = [threads.submit(reduce_and_count, comm) for comm in comms[:2]]
        until(lambda: all(comm.history() for comm in comms[:2]))
        time.sleep(0.2)
        assert "ncclAllReduce" not in fake.unread()
        assert [reduce_and_count(comms[2]), *(each.result() for each in early)] == [3, 3, 3]


def test_a_send_waits_for_its_peer_alone(fake):
    first, _, last = gated(3)
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(first.send, array_of(first), 2, stream=7)
        last.recv(array_of(last), 0, stream=8)
        sent.result()
    assert sorted(call[0] for call in fake.calls(("ncclSend", "ncclRecv"))) == ["ncclRecv", "ncclSend"]


def test_a_thread_that_never_comes_is_named_and_the_default_stream_is_refused(fake):
    first, _ = gated(2, timeout=1)
    pytest.raises(pl.ArgumentError, first.all_reduce, array_of(first)).match("the stream is the default one")
    with ends_with(pl.CollectiveTimeoutError, 5, [1], "rank 1 never arrived at collective 0"):
        first.all_reduce(array_of(first), stream=7)


# On a GPU


def collectives(comm, xp):
    rank, size = comm.rank, comm.world_size
    for length in (8 * size, 2**22 // size * size):
        inputs = everyones(comm, length)
        part = slice(rank * length // size, (rank + 1) * length // size)
        x = xp.put(inputs[rank])
        xp.expect(comm.reduce_scatter(x), total(inputs)[part])
        xp.expect(comm.all_gather(x[part]), np.concatenate([np.split(inputs[r], size)[r] for r in range(size)]))
        xp.expect(comm.all_to_all(x), np.concatenate([each[part] for each in inputs]))
        received = xp.blank(length)
        with comm.group():
            comm.send(x, (rank + 1) % size)
            comm.recv(received, (rank - 1) % size)
        xp.expect(received, inputs[rank - 1])
        xp.expect(comm.all_reduce(x), total(inputs))


def waits_for_the_whole_gpu(comm):
    """Each of these would deadlock if a peer's kernel were polling for this rank's."""
    x = torch.zeros(4, device=comm.device)
    never_launched = torch.tanh, torch.expm1, torch.sort, torch.atan
    for turn in range(8):
        if turn % comm.world_size == comm.rank:
            time.sleep(0.01)
            never_launched[turn % 4](x.to(torch.float64 if turn < 4 else torch.float16))
            torch.empty(1 << 24, device=comm.device)
            torch.cuda.empty_cache()
        assert comm.all_reduce(x.fill_(turn)).tolist() == [turn * comm.world_size] * 4
        comm.all_reduce(x)
        torch.cuda.synchronize()


def graphs(comm, xp):
    x = xp.put(np.zeros(1000, "float32"))
    comm.all_reduce(x)
    x += 1
    with pl.capture(comm) as graph:
        x += 1
        comm.all_reduce(x)
    for value in range(3):
        x[...] = value * comm.rank
        graph.replay()
        xp.expect(x, np.full(1000, sum(value * rank + 1 for rank in range(comm.world_size)), "float32"))


def backward(comm):
    weight = torch.ones(4, device=comm.device, requires_grad=True)
    weight.register_hook(lambda grad: comm.all_reduce(grad.clone()))
    (weight * (comm.rank + 1)).sum().backward()
    assert weight.grad.tolist() == [sum(range(1, comm.world_size + 1))] * 4


def windows(comm):
    with torch.cuda.use_mem_pool(comm.mem_pool()):
        x = torch.empty(1 << 22, device=comm.device)
    for _ in range(2):
        assert comm.all_reduce(x.fill_(comm.rank)).unique().tolist() == [sum(range(comm.world_size))]
        comm.suspend()
        comm.resume()


def do_everything(comm):
    import cupy

    for library in ("torch", "cupy"):
        collectives(comm, Arrays(library, "cuda"))
        graphs(comm, Arrays(library, "cuda"))
    waits_for_the_whole_gpu(comm)
    backward(comm)
    windows(comm)
    assert internal.gpu_sharing(comm) is Sharing.THREADS
    return torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr


@needs_nccl(MULTI_RANK_SINCE)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)])
def test_threads_run_collectives_graphs_and_backward_on_streams_of_their_own(size):
    of_torch, of_cupy = zip(*pl.spawn(do_everything, size, share_gpu="threads", timeout=30), strict=True)
    assert of_torch == of_cupy and len(set(of_torch) - {0}) == size


def raise_while_the_others_wait(comm):
    x = comm.all_reduce(torch.ones(4, device=comm.device))
    if comm.rank == 1:
        raise KeyError("its own")
    comm.all_reduce(x).tolist()


@needs_nccl(MULTI_RANK_SINCE)
def test_a_rank_that_raises_ends_threads_that_wait_for_it():
    with ends_with(pl.Error, 60, match="rank 1 failed: KeyError: 'its own'"):
        pl.spawn(raise_while_the_others_wait, 4, share_gpu="threads")

"""The kernels on a GPU: with ranks as threads for their values, and as processes for their failures."""

import math
import os
import signal
import time

import numpy as np
import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.cluster.sharing import MULTI_RANK_SINCE

from ....arrays import Arrays
from ....fakes.emulation import GUARD
from ....jobs import JOB_SECONDS, ends_with, fresh, needs_nccl, run_job, until
from . import checks
from .replays import replay_and_check

over_peer_to_peer = needs_nccl(MULTI_RANK_SINCE)


class Guarded(Arrays):
    """Arrays at any alignment, in the middle of other memory."""

    def put(self, values, misalignment=0):
        start, end = 256 + misalignment, 256 + misalignment + values.nbytes
        raw = np.full(end + 256, GUARD, np.uint8)
        raw[start:end] = np.frombuffer(values.tobytes(), np.uint8)
        memory = super().put(raw)
        if self.library == "torch":
            array = memory[start:end].view(getattr(torch, values.dtype.name)).view(values.shape)
        else:
            array = self.module.ndarray(values.shape, values.dtype, memory.data + start)
        self.__dict__.setdefault("surroundings", {})[id(array)] = memory[:start], memory[end:]
        return array

    def surroundings_are_intact(self, array):
        return all((self.get(each) == GUARD).all() for each in self.surroundings[id(array)])


# Values


def compute_everything(comm):
    comm.enable_low_latency(2 << 20)
    sizes, shapes = (0, 2, 20, 2052, 66_004, 4, 1_100_004, 16), ((3, 7), (0, 64), (1, 1000), (130, 1000), (5, 16384))
    of_torch, of_cupy = Guarded("torch", "cuda"), Guarded("cupy", "cuda")
    digests = [checks.exact_sums(comm, of_torch, sizes), checks.exact_sums(comm, of_cupy, sizes[:4])]
    digests += [checks.fused_norms(comm, of_torch, shapes), checks.fused_norms(comm, of_cupy, shapes[:3])]
    assert replay_and_check(comm, 100, 20) == (0, 2000)
    return tuple(digests)


@over_peer_to_peer
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)])
def test_threads_get_the_same_exact_bits(size):
    assert len(set(pl.spawn(compute_everything, size, share_gpu="threads", timeout=JOB_SECONDS))) == 1


def enabled(comm, bare_id=False, kernel_timeout=None):
    """Another communicator, whose kernels alone have a short deadline."""
    if bare_id:
        uid = bytes.fromhex(comm.broadcast_json(pl.unique_id().hex() if comm.rank == 0 else None))
        own = pl.Communicator(uid, comm.rank, comm.world_size, device=comm.device, timeout=JOB_SECONDS)
    else:
        own = fresh(comm, timeout=JOB_SECONDS)
    own.enable_low_latency()
    if kernel_timeout:
        own._core.backend.team.set_timeout(kernel_timeout)
    return own


def plain_graph(function, *args):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        function(*args)
    return graph


@over_peer_to_peer
@pytest.mark.sizes(2)
def test_prepared_compiled_grouped_captured_and_on_two_streams(comm):
    with enabled(comm) as own:
        x, y, z = (torch.zeros(length, device=comm.device) for length in (1000, 4, 4))
        side = torch.cuda.Stream()
        compiled = torch.compile(lambda x: pl.parallel.all_reduce(x, own), backend="aot_eager", fullgraph=True)

        def grouped_on_rank_0():
            with own.group() if own.rank == 0 else own.change_state():
                own.broadcast(z)
                own.all_reduce(x)
                own.all_reduce(y, op="max")

        def on_two_streams():
            side.wait_stream(torch.cuda.current_stream())
            own.all_reduce(y, stream=side)
            own.all_reduce(x)
            torch.cuda.current_stream().wait_stream(side)

        with pl.capture(own) as graph:
            own.all_reduce(x)
        ways = [own.prepare("all_reduce", x), lambda: x.copy_(compiled(x)), grouped_on_rank_0, on_two_streams]
        ways += [graph.replay, plain_graph(own.all_reduce, x).replay, plain_graph(on_two_streams).replay]
        for number, way in enumerate(ways * 2):
            x.fill_(number + own.rank)
            way()
            own.synchronize()
            assert x.unique().tolist() == [2 * number + 1], number
        sums = [call for call in own.history() if call["op"] == "sum"]
        assert {call["algorithm"] for call in sums} == {"low_latency"}


def enable_in_vain(comm):
    pytest.raises(pl.Error, comm.enable_low_latency).match(r"needs NCCL 2\.29\.2|cannot map all peers' memory")
    return comm.all_reduce(torch.ones(1, device=comm.device)).item()


@pytest.mark.gpu
def test_over_sockets_all_ranks_are_told_why_not():
    assert pl.spawn(enable_in_vain, 2, share_gpu="sockets", timeout=JOB_SECONDS) == [2, 2]


# Failures


@over_peer_to_peer
@pytest.mark.sizes(3)
@pytest.mark.parametrize(("replayed", "bare_id"), [(False, False), (True, False), (True, True)])
def test_a_late_rank_is_named(comm, replayed, bare_id):
    with enabled(comm, bare_id, kernel_timeout=1) as own:
        x, later = torch.ones(120_000, device=comm.device), torch.ones(8, device=comm.device)
        first, second = (plain_graph(own.all_reduce, each) for each in (x, later))
        comm.barrier()
        if own.rank != 1:
            with ends_with(pl.CollectiveTimeoutError, 6, [1], after=0.5):
                first.replay() if replayed else own.all_reduce(x)
                own.synchronize()
            second.replay()
            assert x.isnan().all() and later.isnan().all()
        comm.barrier()


@over_peer_to_peer
@pytest.mark.sizes(3)
@pytest.mark.parametrize(("replayed", "odd"), [(False, (100_000, torch.float32)), (True, (256, torch.bfloat16))])
def test_ranks_that_differ_get_a_mismatch(comm, replayed, odd):
    with enabled(comm) as own:
        length, dtype = odd if own.rank == 2 else (256, torch.float32)
        x = torch.ones(length, dtype=dtype, device=comm.device)
        graph = plain_graph(own.all_reduce, x) if replayed else None
        comm.barrier()
        with ends_with(pl.MismatchError, 6, [2], "all_reduce of 256 float32"):
            graph.replay() if graph else own.all_reduce(x)
            own.synchronize()
        assert x.isnan().all()


@over_peer_to_peer
@pytest.mark.sizes(2)
def test_replays_that_overlap_are_refused(comm):
    with enabled(comm, bare_id=True, kernel_timeout=10) as own:
        if own.rank == 0:
            arrays = [torch.ones(8, device=comm.device) for _ in range(2)]
            graphs = [plain_graph(own.all_reduce, x) for x in arrays]
            for graph in graphs:
                with torch.cuda.stream(torch.cuda.Stream()):
                    graph.replay()
            torch.cuda.synchronize()
            pytest.raises(pl.Error, own.synchronize).match("began while another low-latency kernel")
            assert all(x.isnan().all() for x in arrays)
        comm.barrier()


@over_peer_to_peer
@pytest.mark.sizes(2)
@pytest.mark.parametrize("end", ["close", "abort"])
def test_a_plain_graph_outlives_its_communicator(comm, end):
    own, x = enabled(comm), torch.ones(100_000, device=comm.device)
    graph = plain_graph(own.all_reduce, x)
    graph.replay()
    assert x.unique().tolist() == [2]
    comm.barrier()
    if own.rank == 0 and end == "abort":  # one is waiting for rank 1, and more are queued behind it
        for _ in range(5):
            graph.replay()
        own.abort()
    elif end == "abort":
        until(lambda: own.failure)
        own.abort()
    own.close()
    until(own._core.backend.teardown._freed.is_set)
    x.fill_(1)
    graph.replay()
    assert x.isnan().all()
    assert comm.all_reduce(x.fill_(1)).unique().tolist() == [2]


@over_peer_to_peer
@pytest.mark.sizes(2)
def test_a_plain_graph_does_not_wait_for_a_rank_that_has_closed(comm):
    with enabled(comm) as own:
        graph = plain_graph(own.all_reduce, x := torch.ones(8, device=comm.device))
        if own.rank == 1:
            own.close()
        comm.barrier()
        if own.rank == 0:
            with ends_with(pl.PeerLostError, 6, [1], "closed (its communicator )?or exited"):
                graph.replay()
                own.synchronize()
            assert x.isnan().all()
    comm.barrier()


def lose_rank_2(rank, how, replayed):
    comm = rank.join(timeout=JOB_SECONDS)
    comm.enable_low_latency()
    x = comm.all_reduce(rank.xp.ones(1000, "float32"))
    with pl.capture(comm) as graph:
        comm.all_reduce(x)
    comm.barrier()
    if how == signal.SIGSTOP:
        comm._core.backend.team.set_timeout(1)
    rank.meet()
    if rank.number == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), how)
    graph.replay() if replayed else comm.all_reduce(x)
    began = time.monotonic()
    rank.wait_elsewhere()
    assert time.monotonic() - began < 3 and math.isnan(x.get()[0])
    with ends_with(pl.CollectiveTimeoutError if how == signal.SIGSTOP else pl.PeerLostError, 10, [2]):
        comm.synchronize()
    with comm.recover() as new:
        new.enable_low_latency()
        return new.all_reduce(rank.xp.ones(3, "float32")).tolist()


@over_peer_to_peer
@pytest.mark.slow
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_the_survivors_of_a_lost_rank_go_on(how, replayed):
    assert run_job(lose_rank_2, 3, "cuda", how, replayed, lost=[2]) == dict.fromkeys((0, 1), [2.0] * 3)

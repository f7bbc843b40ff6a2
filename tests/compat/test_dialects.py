"""The data calls of the drop-in classes, and what the three have in common."""

import ctypes
import types
import warnings

import pytest
import torch
from torch.distributed import ReduceOp, irecv, isend

import pynccl_lite as pl
from pynccl_lite.comm import internal

from ..jobs import ends_with, needs_nccl, short_timeout
from .drop_ins import DIALECTS, IN_EACH_DIALECT, drop_in
from .groups import fake_group


def values(comm, rows, columns):
    """Each rank's tensor. `rows` may be a list, with one entry a rank."""
    if not isinstance(rows, list):
        rows = [rows] * comm.world_size
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(99, (count, columns), generator=generator).float().to(comm.device) for count in rows]


def assert_output(expected, call, *args, **kwargs):
    """For a call that takes its output first."""
    out = torch.full_like(expected, -1)
    assert call(out, *args, **kwargs) is None
    torch.testing.assert_close(out, expected)


@pytest.mark.sizes(3)
def test_vllm_calls(comm):
    rank, sizes = comm.rank, [2, 0, 4]
    xs, uneven = values(comm, 6, 2), values(comm, sizes, 2)
    x, total, most = xs[rank].clone(), sum(xs), torch.stack(xs).amax(0)
    with drop_in(comm, "vllm") as pynccl:
        assert (pynccl.available, pynccl.disabled, pynccl.device) == (True, False, torch.device(comm.device))
        torch.testing.assert_close(pynccl.all_reduce(x), total)
        out = torch.empty_like(x)
        assert pynccl.all_reduce(x, out, ReduceOp.MAX) is out and out.equal(most)
        assert_output(torch.cat(xs), pynccl.all_gather, x)
        assert_output(torch.cat(uneven), pynccl.all_gatherv, uneven[rank], sizes)
        assert_output(total.chunk(3)[rank], pynccl.reduce_scatter, x)
        assert_output(most.view(3, 4)[rank], pynccl.reduce_scatter, x.view(2, 6), ReduceOp.MAX)
        assert_output(most.split(sizes)[rank], pynccl.reduce_scatterv, x, sizes, ReduceOp.MAX)
        assert_output(most if rank == 1 else -torch.ones_like(x[:1]), pynccl.reduce, x, 1, ReduceOp.MAX)
        assert_output(xs[2].split(sizes)[rank], pynccl.scatter, x, sizes, root=2)
        assert_output(
            torch.cat([each.split(sizes)[rank] for each in xs]), pynccl.all_to_all_single, x, [sizes[rank]] * 3, sizes
        )
        assert x.equal(xs[rank])

        pynccl.group_start()
        pynccl.send(x, (rank + 1) % 3)
        pynccl.recv(out, (rank - 1) % 3)
        pynccl.group_end()
        assert out.equal(xs[rank - 1])
        ring = [(irecv, out, (rank + 1) % 3), (isend, x, (rank - 1) % 3)]
        pynccl.batch_isend_irecv([types.SimpleNamespace(op=op, tensor=t, group_peer=peer) for op, t, peer in ring])
        assert out.equal(xs[(rank + 1) % 3])
        pynccl.broadcast(x, 1)
        assert x.equal(xs[1])
        pynccl.destroy()
        pynccl.destroy()
        assert (pynccl.available, pynccl.disabled) == (False, True)


@pytest.mark.sizes(3)
def test_sglang_calls(comm):
    rank, sizes = comm.rank, [2, 0, 4]
    xs, uneven = values(comm, 6, 2), values(comm, sizes, 2)
    x, total, least = xs[rank].clone(), sum(xs), torch.stack(xs).amin(0)
    with drop_in(comm, "sglang", is_symmetric_memory_enabled=True, cta_policy=1) as pynccl, pynccl.change_state():
        torch.testing.assert_close(pynccl.outplace_all_reduce(x, op=ReduceOp.MIN), least)
        assert_output(torch.cat(xs), pynccl.all_gather, x)
        assert_output(torch.cat(uneven), pynccl.all_gather, uneven[rank], sizes)
        assert_output(total.chunk(3)[rank], pynccl.reduce_scatter, x)
        assert_output(least.split(sizes)[rank], pynccl.reduce_scatter, x, ReduceOp.MIN, sizes)
        assert_output(torch.cat([each.view(3, 4)[rank] for each in xs]), pynccl.all_to_all_single, x.view(4, 3))
        out = torch.empty_like(x)
        pynccl.group_start()
        pynccl.recv(out, (rank - 1) % 3)
        pynccl.send(x, (rank + 1) % 3)
        pynccl.group_end()
        assert out.equal(xs[rank - 1])
        pynccl.broadcast(out, src=2)
        assert out.equal(xs[1])
        assert pynccl.all_reduce(x) is None and x.equal(total)


@pytest.mark.sizes(2)
def test_groups_end_innermost_first_whichever_communicator_ends_them(comm):
    x, y = torch.ones(2, 3, device=comm.device)
    with drop_in(comm, "vllm") as first, drop_in(comm, "vllm") as second:
        pytest.raises(pl.ArgumentError, first.group_end).match("no group open")
        first.group_start()
        second.group_start()
        results = first.all_reduce(x), second.all_reduce(y)
        first.group_end()
        assert not first.communicator.history()
        second.group_end()
        assert torch.cat(results).tolist() == [2] * 6
    comm.barrier()


@IN_EACH_DIALECT
@pytest.mark.sizes(2)
def test_a_disabled_call_does_nothing_and_warns_once(comm, dialect):
    x = torch.ones(3, device=comm.device)
    with drop_in(comm, dialect) as pynccl, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert pynccl.available and pynccl.disabled == (dialect != "vllm")
        pynccl.disabled = True
        assert [pynccl.all_reduce(x), pynccl.send(x, 0), pynccl.recv(x, 0)] == [None] * 3
        assert x.tolist() == [1] * 3 and not pynccl.communicator.history()
    assert [(str(each.message)[:22], each.filename) for each in caught] == [("all_reduce did nothing", __file__)]


@IN_EACH_DIALECT
@pytest.mark.sizes(2)
def test_calls_gain_checks_and_a_deadline(comm, dialect):
    x, seconds = torch.ones(3, 2, device=comm.device), short_timeout(comm.device)
    with drop_in(comm, dialect, timeout=seconds) as pynccl:
        pynccl.disabled = False
        pytest.raises(ValueError, pynccl.all_reduce, x[:, 0]).match("expected contiguous")
        pytest.raises(ValueError, pynccl.all_reduce, x, op=ReduceOp.BAND).match("op is")
        pytest.raises(ValueError, pynccl.all_reduce, x.short()).match("dtype int16")
        pytest.raises(ValueError, pynccl.send, x, 2).match("dst is 2")
        if comm.engine == "nccl":
            pytest.raises(AssertionError, pynccl.all_reduce, x.cpu()).match("is on cpu")
        if comm.rank == 0 and dialect == "vllm":
            with ends_with(pl.CollectiveTimeoutError, seconds + 5, after=seconds):
                pynccl.recv(x, 1)
                pynccl.communicator.synchronize()
        comm.barrier()


@IN_EACH_DIALECT
def test_without_a_library_it_is_unavailable_and_says_why(dialect, monkeypatch):
    monkeypatch.setenv(f"{dialect.upper()}_NCCL_SO_PATH", "/nowhere/libnccl.so")
    with pytest.warns(RuntimeWarning, match="unavailable: .*/nowhere/libnccl.so"):
        pynccl = DIALECTS[dialect].PyNcclCommunicator(fake_group(), "cuda:0")
    assert (pynccl.available, pynccl.disabled) == (False, True)
    with pytest.warns(RuntimeWarning, match="did nothing: .*/nowhere"):
        pynccl.all_reduce(torch.ones(1))
    if dialect != "vllm":
        with pynccl.change_state():
            assert pynccl.disabled
        pytest.raises(RuntimeError, pynccl.change_state(enable=True).__enter__).match("cannot enable")
    pynccl.disabled = False
    pytest.raises(RuntimeError, pynccl.all_reduce, torch.ones(1)).match("unavailable")


@IN_EACH_DIALECT
def test_one_rank_is_unavailable_and_quiet(dialect, recwarn):
    pynccl = DIALECTS[dialect].PyNcclCommunicator(fake_group(world_size=1), 0)
    assert (pynccl.available, pynccl.disabled, pynccl.all_reduce(torch.ones(1))) == (False, True, None)
    assert not recwarn.list


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_a_window_in_the_callers_memory_and_a_stream_with_its_own_communicator(comm):
    x, side = comm.empty(1024, torch.float32).fill_(1), torch.cuda.Stream()
    with drop_in(comm, "vllm") as pynccl:
        window = pynccl.register_comm_window(x)
        assert pynccl.all_reduce(x, x).tolist() == [2] * 1024
        pynccl.deregister_comm_window(window)
        pynccl.bind_stream(side)
        with torch.cuda.stream(side):
            assert pynccl.all_reduce(x).tolist() == [4] * 1024
        assert len(pynccl.communicator.history()) == 1
        pynccl.destroy()


@needs_nccl(22907)
@pytest.mark.sizes(2)
def test_suspending_a_drop_in_reaches_nccl_and_it_works_afterwards(comm):
    x, suspended = torch.ones(1 << 20, device=comm.device), ctypes.c_uint64()
    with drop_in(comm, "vllm") as pynccl:
        library, _, handle, _ = internal.nccl_info(pynccl.communicator)
        for _ in range(2):
            assert pynccl.all_reduce(x).unique().tolist() == [2]
            for change, expected in ((pynccl.suspend, 1), (pynccl.resume, 0)):
                change()
                library.ncclCommMemStats(handle, 1, suspended)  # ncclStatGpuMemSuspended
                assert suspended.value == expected
        assert pynccl.all_reduce(x).unique().tolist() == [2]
        pynccl.destroy()

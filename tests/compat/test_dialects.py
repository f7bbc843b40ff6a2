"""The data calls of the drop-in classes, and what the three have in common."""

import contextlib
import types
import warnings

import pytest
import torch
from torch.distributed import ReduceOp, irecv, isend

import pynccl_lite as pl
from pynccl_lite.compat import aphrodite, sglang, vllm

from ..jobs import ends_with, short_timeout
from .groups import Stateless, lonely

DIALECTS = {"aphrodite": aphrodite, "vllm": vllm, "sglang": sglang}
IN_EACH_DIALECT = pytest.mark.parametrize("dialect", DIALECTS)


@contextlib.contextmanager
def drop_in(comm, dialect, **options):
    made = DIALECTS[dialect].PyNcclCommunicator(Stateless(comm), device=comm.device, **options)
    with made._core:
        yield made


def values(comm, *shape):
    """Each rank's tensor. `rows` may be a list, with one entry a rank."""
    shapes = [(shape[0][rank], *shape[1:]) if isinstance(shape[0], list) else shape for rank in range(comm.world_size)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(99, each, generator=generator).float().to(comm.device) for each in shapes]


def gives(expected, call, *args, **kwargs):
    """For a call that takes its output first."""
    out = torch.full_like(expected, -1)
    assert call(out, *args, **kwargs) is None
    torch.testing.assert_close(out, expected)


@pytest.mark.sizes(3)
def test_vllm_calls(comm):
    rank, sizes = comm.rank, [2, 0, 4]
    xs, uneven = values(comm, 6, 2), values(comm, sizes, 2)
    x, total, most = xs[rank].clone(), sum(xs), torch.stack(xs).amax(0)
    with drop_in(comm, "vllm") as theirs:
        assert (theirs.available, theirs.disabled, theirs.device) == (True, False, torch.device(comm.device))
        torch.testing.assert_close(theirs.all_reduce(x), total)
        out = torch.empty_like(x)
        assert theirs.all_reduce(x, out, ReduceOp.MAX) is out and out.equal(most)
        gives(torch.cat(xs), theirs.all_gather, x)
        gives(torch.cat(uneven), theirs.all_gatherv, uneven[rank], sizes)
        gives(total.chunk(3)[rank], theirs.reduce_scatter, x)
        gives(most.view(3, 4)[rank], theirs.reduce_scatter, x.view(2, 6), ReduceOp.MAX)
        gives(most.split(sizes)[rank], theirs.reduce_scatterv, x, sizes, ReduceOp.MAX)
        gives(most if rank == 1 else -torch.ones_like(x[:1]), theirs.reduce, x, 1, ReduceOp.MAX)
        gives(xs[2].split(sizes)[rank], theirs.scatter, x, sizes, root=2)
        gives(
            torch.cat([each.split(sizes)[rank] for each in xs]), theirs.all_to_all_single, x, [sizes[rank]] * 3, sizes
        )
        assert x.equal(xs[rank])

        theirs.group_start()
        theirs.send(x, (rank + 1) % 3)
        theirs.recv(out, (rank - 1) % 3)
        theirs.group_end()
        assert out.equal(xs[rank - 1])
        ring = [(irecv, out, (rank + 1) % 3), (isend, x, (rank - 1) % 3)]
        theirs.batch_isend_irecv([types.SimpleNamespace(op=op, tensor=t, group_peer=peer) for op, t, peer in ring])
        assert out.equal(xs[(rank + 1) % 3])
        theirs.broadcast(x, 1)
        assert x.equal(xs[1])
        theirs.destroy()
        theirs.destroy()
        assert (theirs.available, theirs.disabled) == (False, True)


@pytest.mark.sizes(3)
def test_sglang_calls(comm):
    rank, sizes = comm.rank, [2, 0, 4]
    xs, uneven = values(comm, 6, 2), values(comm, sizes, 2)
    x, total, least = xs[rank].clone(), sum(xs), torch.stack(xs).amin(0)
    with drop_in(comm, "sglang", is_symmetric_memory_enabled=True, cta_policy=1) as theirs, theirs.change_state():
        torch.testing.assert_close(theirs.outplace_all_reduce(x, op=ReduceOp.MIN), least)
        gives(torch.cat(xs), theirs.all_gather, x)
        gives(torch.cat(uneven), theirs.all_gather, uneven[rank], sizes)
        gives(total.chunk(3)[rank], theirs.reduce_scatter, x)
        gives(least.split(sizes)[rank], theirs.reduce_scatter, x, ReduceOp.MIN, sizes)
        gives(torch.cat([each.view(3, 4)[rank] for each in xs]), theirs.all_to_all_single, x.view(4, 3))
        theirs.group_start()
        theirs.recv(out := torch.empty_like(x), (rank - 1) % 3)
        theirs.send(x, (rank + 1) % 3)
        theirs.group_end()
        assert out.equal(xs[rank - 1])
        theirs.broadcast(out, src=2)
        assert out.equal(xs[1])
        assert theirs.all_reduce(x) is None and x.equal(total)


@pytest.mark.sizes(2)
def test_groups_end_innermost_first_whichever_communicator_ends_them(comm):
    x, y = torch.ones(2, 3, device=comm.device)
    with drop_in(comm, "vllm") as first, drop_in(comm, "vllm") as second:
        pytest.raises(pl.ArgumentError, first.group_end).match("no group open")
        first.group_start()
        second.group_start()
        results = first.all_reduce(x), second.all_reduce(y)
        first.group_end()
        assert not first._core.history()
        second.group_end()
        assert torch.cat(results).tolist() == [2] * 6
    comm.barrier()


@IN_EACH_DIALECT
@pytest.mark.sizes(2)
def test_a_disabled_call_does_nothing_and_warns_once(comm, dialect):
    x = torch.ones(3, device=comm.device)
    with drop_in(comm, dialect) as theirs, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert theirs.available and theirs.disabled == (dialect != "vllm")
        theirs.disabled = True
        assert [theirs.all_reduce(x), theirs.send(x, 0), theirs.recv(x, 0)] == [None] * 3
        assert x.tolist() == [1] * 3 and not theirs._core.history()
    assert [(str(each.message)[:22], each.filename) for each in caught] == [("all_reduce did nothing", __file__)]


@IN_EACH_DIALECT
@pytest.mark.sizes(2)
def test_calls_gain_checks_and_a_deadline(comm, dialect):
    x, seconds = torch.ones(3, 2, device=comm.device), short_timeout(comm.device)
    with drop_in(comm, dialect, timeout=seconds) as theirs:
        theirs.disabled = False
        pytest.raises(ValueError, theirs.all_reduce, x.t()).match("expected contiguous")
        pytest.raises(ValueError, theirs.all_reduce, x, op=ReduceOp.BAND).match("op is")
        pytest.raises(ValueError, theirs.all_reduce, x.short()).match("dtype int16")
        pytest.raises(ValueError, theirs.send, x, 2).match("dst is 2")
        if comm.engine == "nccl":
            pytest.raises(AssertionError, theirs.all_reduce, x.cpu()).match("is on cpu")
        if comm.rank == 0 and dialect == "vllm":
            with ends_with(pl.CollectiveTimeoutError, seconds + 5, after=seconds):
                theirs.recv(x, 1)
                theirs._core.synchronize()
        comm.barrier()


@IN_EACH_DIALECT
def test_without_a_library_it_is_unavailable_and_says_why(dialect, monkeypatch):
    monkeypatch.setenv(f"{dialect.upper()}_NCCL_SO_PATH", "/nowhere/libnccl.so")
    with pytest.warns(RuntimeWarning, match="unavailable: .*/nowhere/libnccl.so"):
        theirs = DIALECTS[dialect].PyNcclCommunicator(lonely(), "cuda:0")
    assert (theirs.available, theirs.disabled) == (False, True)
    with pytest.warns(RuntimeWarning, match="did nothing: .*/nowhere"):
        theirs.all_reduce(torch.ones(1))
    if dialect != "vllm":
        with theirs.change_state():
            assert theirs.disabled
        pytest.raises(RuntimeError, theirs.change_state(enable=True).__enter__).match("cannot enable")
    theirs.disabled = False
    pytest.raises(RuntimeError, theirs.all_reduce, torch.ones(1)).match("unavailable")


@IN_EACH_DIALECT
def test_one_rank_is_unavailable_and_quiet(dialect, recwarn):
    theirs = DIALECTS[dialect].PyNcclCommunicator(lonely(world_size=1), 0)
    assert (theirs.available, theirs.disabled, theirs.all_reduce(torch.ones(1))) == (False, True, None)
    assert not recwarn.list


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_a_window_in_the_callers_memory_and_a_stream_with_its_own_communicator(comm):
    x, side = comm.empty(1024, torch.float32).fill_(1), torch.cuda.Stream()
    with drop_in(comm, "vllm") as theirs:
        window = theirs.register_comm_window(x)
        assert theirs.all_reduce(x, x).tolist() == [2] * 1024
        theirs.deregister_comm_window(window)
        theirs.bind_stream(side)
        with torch.cuda.stream(side):
            assert theirs.all_reduce(x).tolist() == [4] * 1024
        assert len(theirs._core.history()) == 1
        theirs.destroy()

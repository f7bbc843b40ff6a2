"""Dense tensors whose dimensions lie in another order."""

import itertools
import types
import warnings

import pytest
import torch
from torch.distributed import ReduceOp, irecv, isend

import pynccl_lite as pl

from .drop_ins import enabled

SHAPE = 2, 3, 1, 4


def value(comm, rank):
    return torch.arange(24.0, device=comm.device).view(SHAPE) + 100 * rank


def stored_as(order, x):
    """A copy with the same values at the same indices, and its dimensions in that order in memory."""
    return torch.empty_permuted(x.shape, order, device=x.device).copy_(x)


@pytest.mark.sizes(2)
def test_elementwise_and_point_to_point_calls_take_any_order(comm):
    rank, peer = comm.rank, 1 - comm.rank
    own, first, second = (value(comm, each) for each in (rank, 0, 1))
    total = first + second

    def assert_after(expected, call, *args):
        x = stored_as(order, own)
        call(x, *args)
        assert x.equal(expected), (order, call)

    def assert_returns(expected, call):
        x, out = stored_as(order, own), stored_as(order, -own)
        assert call(x).equal(expected) and x.equal(own), (order, call)
        assert call(x, out) is out and out.equal(expected), (order, call)
        assert call(x, x) is x and x.equal(expected), (order, call)

    def swap(x):
        ops = (isend, stored_as(order, own)), (irecv, x)
        vllm.batch_isend_irecv([types.SimpleNamespace(op=op, tensor=each, group_peer=peer) for op, each in ops])

    orders = list(itertools.permutations(range(4)))
    with enabled(comm, "vllm") as vllm, enabled(comm, "sglang") as sglang, enabled(comm, "aphrodite") as aphrodite:
        for order in orders if comm.engine == "host" else [(3, 0, 2, 1)]:
            assert_returns(total, vllm.all_reduce)
            assert_returns(total, sglang.outplace_all_reduce)
            assert_after(total, sglang.all_reduce)
            assert_after(second, aphrodite.all_reduce, ReduceOp.MAX)
            assert_after(total if rank == 1 else own, vllm.reduce, stored_as(order, own), 1)
            assert_after(second, vllm.broadcast, 1)
            assert_after(first, sglang.broadcast, 0)
            assert_after(value(comm, peer), swap)
            for pynccl in (vllm, sglang, aphrodite):
                assert_after(first, pynccl.recv if rank else pynccl.send, peer)
        comm.barrier()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_message_is_the_tensors_memory_as_in_the_originals(comm):
    columns, flat = torch.arange(6.0).view(2, 3).t(), torch.zeros(6)
    with enabled(comm, "vllm") as pynccl:
        pynccl.broadcast(flat if comm.rank else columns, 0)
        assert comm.rank == 0 or flat.tolist() == [0, 1, 2, 3, 4, 5]
        assert pynccl.register_comm_window(columns).value == columns.data_ptr()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_an_order_that_would_give_a_wrong_result_is_refused(comm):
    def rows(*shape):
        return torch.ones(shape)

    def columns(*shape):
        return torch.ones(shape[::-1]).t()

    def refused(call, *args):
        pytest.raises(pl.ArgumentError, call, *args).match(r"has strides \(.*expected contiguous; use \.contiguous")

    with enabled(comm, "vllm") as vllm, enabled(comm, "sglang") as sglang:
        for one, other in ((rows, columns), (columns, rows)):  # an input and its output would not pair up
            refused(vllm.all_reduce, one(4, 4), other(4, 4))
            refused(sglang.outplace_all_reduce, one(4, 4), other(4, 4))
            refused(vllm.reduce, one(4, 4), other(4, 4), comm.rank)
        refused(vllm.all_reduce, columns(2, 6), columns(3, 4))
        refused(vllm.all_reduce, stored_as((1, 0, 2), rows(2, 2, 2)), stored_as((2, 1, 0), rows(2, 2, 2)))
        for one, other in ((rows, columns), (columns, rows), (columns, columns)):  # a rank's part is not in one piece
            for pynccl in (vllm, sglang):
                refused(pynccl.all_gather, one(4, 3), other(2, 3))
                refused(pynccl.reduce_scatter, one(2, 3), other(4, 3))
            refused(vllm.all_gatherv, one(4, 3), other(2, 3), [2, 2])
            refused(vllm.reduce_scatterv, one(2, 3), other(4, 3), [2, 2])
            refused(vllm.scatter, one(2, 3), other(4, 3), [2, 2], comm.rank)
            refused(vllm.all_to_all_single, one(4, 3), other(4, 3), [2, 2], [2, 2])
            refused(sglang.all_to_all_single, one(4, 3), other(4, 3))
        for x in (columns(4, 4)[:2], rows(4, 4)[:, :2].t(), rows(4).expand(3, 4)):  # gaps, and repeats
            for call in (vllm.all_reduce, sglang.all_reduce):
                refused(call, x)
            for call in (vllm.send, sglang.recv, vllm.broadcast):
                refused(call, x, 1 - comm.rank)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls this layout a beta
            sparse = rows(2, 2).to_sparse_csr()
        pytest.raises(pl.ArgumentError, sglang.all_reduce, sparse).match("expected a plain dense one")
        pytest.raises(pl.ArgumentError, vllm.all_reduce, sparse, rows(2, 2)).match("expected a plain dense one")
        assert vllm.history() == sglang.history() == []

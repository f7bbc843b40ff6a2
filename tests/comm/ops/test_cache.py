"""A call that is remembered must never stand in for one that differs, at the same address."""

import pytest
import torch

import pynccl_lite as pl

pytestmark = pytest.mark.sizes(2)


def test_call_in_place_follows_the_size(comm):
    x = torch.ones(6, device=comm.device)
    for view in (x[:2], x[:2], x.view(2, 3), x[:4].view(2, 2), x):
        x.fill_(1)
        assert comm.all_reduce(view) is view
        assert x.tolist() == [2] * view.numel() + [1] * (6 - view.numel())


def test_new_result_follows_the_shape(comm):
    x = torch.ones(12, device=comm.device)
    for rows, columns in ((2, 6), (2, 6), (4, 3)):
        view = x.view(rows, columns)
        assert comm.all_gather(view).shape == (2 * rows, columns)
        assert comm.reduce_scatter(view).shape == (rows // 2, columns)
        assert comm.all_to_all(view).shape == (rows, columns)


def test_shape_that_a_check_reads_is_checked_again(comm):
    x, out = torch.ones(4, 3, device=comm.device), torch.ones(2, 3, device=comm.device)
    for _ in range(2):
        comm.reduce_scatter(x, out=out)
        comm.scatter(x, out=out, sizes=[2, 2])
    pytest.raises(pl.ArgumentError, comm.reduce_scatter, x.view(3, 4), out=out).match("x has 3 rows")
    pytest.raises(pl.ArgumentError, comm.reduce_scatter, x, out=out[:1]).match("out has 3 elements")
    if comm.rank == 1:
        pytest.raises(pl.ArgumentError, comm.scatter, x, out=out.view(3, 2), sizes=[2, 2]).match("out has 3 rows")

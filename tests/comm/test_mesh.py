import os
import signal

import numpy as np
import pytest

import pynccl_lite as pl

from ..jobs import ON_EACH_DEVICE, ends_with, run_job, until


@pytest.mark.sizes(4)
@pytest.mark.parametrize(
    ("sizes", "grid"),
    [
        ({}, (1, 1, 4, 1)),
        ({"tp": 2, "pp": 2}, (2, 1, 1, 2)),
        ({"dp_replicate": 2}, (1, 2, 2, 1)),
        ({"dp_shard": 2, "tp": -1}, (1, 1, 2, 2)),
    ],
)
def test_each_axis_joins_the_ranks_of_its_line(comm, sizes, grid):
    ranks = np.arange(4).reshape(grid)
    ((stage, replica, shard, part),) = np.argwhere(ranks == comm.rank)
    expected = {
        "pp": ranks[:, replica, shard, part],
        "dp_replicate": ranks[stage, :, shard, part],
        "dp_shard": ranks[stage, replica, :, part],
        "tp": ranks[stage, replica, shard, :],
        "dp": ranks[stage, :, :, part].ravel(),
    }
    with pl.Mesh(comm, **sizes) as mesh:
        assert tuple(mesh.shape.values()) == grid
        for axis, members in expected.items():
            assert mesh[axis].all_gather_json(comm.rank) == mesh.ranks(axis) == members.tolist()
        assert (mesh.dp_rank, mesh.dp_size) == (replica * grid[2] + shard, grid[1] * grid[2])
        pytest.raises(pl.ArgumentError, mesh.__getitem__, "cp").match("'cp', expected one of pp, .*tp")
    pytest.raises(pl.ClosedError, mesh["tp"].barrier)
    comm.barrier()


@pytest.mark.host
@pytest.mark.sizes(4)
def test_sizes_that_do_not_fit_show_the_arithmetic(comm):
    for sizes, message in (
        ({"tp": 3}, "pp x dp_replicate x tp = 1 x 1 x 3 = 3, expected a divisor of 4"),
        ({"tp": 2, "dp_shard": 1}, "1 x 1 x 1 x 2 = 2, expected 4"),
        ({"tp": -1}, "dp_shard and tp are -1"),
        ({"pp": 0}, "pp is 0"),
        ({"tp": 2.0}, "tp is 2.0"),
    ):
        pytest.raises(pl.ArgumentError, pl.Mesh, comm, **sizes).match(message)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_ranks_that_differ_on_the_sizes_all_raise(comm):
    error = pytest.raises(pl.MismatchError, pl.Mesh, comm, tp=comm.rank + 1)
    assert error.value.ranks == [1 - comm.rank]
    pytest.raises(pl.ArgumentError if comm.rank else pl.MismatchError, pl.Mesh, comm, tp=1 + 2 * comm.rank)
    comm.barrier()


def lose_the_far_corner(rank):
    mesh = pl.Mesh(rank.join(timeout=50), tp=2, pp=2)
    rank.meet()
    if rank.number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank.number == 0:  # it shares no axis with rank 3, and waits for rank 1, which lives on
        with ends_with(pl.PeerLostError, 5, ranks=[], match="whole mesh: .*rank 3"):
            mesh["tp"].all_reduce(rank.xp.ones(4))
            mesh["tp"].synchronize()
    until(lambda: "failed" in repr(mesh["tp"]) and "failed" in repr(mesh["pp"]))
    with pl.Mesh(mesh.comm.recover()) as smaller:
        mesh.close()
        return smaller["dp"].all_gather_json(rank.number)


@ON_EACH_DEVICE
def test_a_death_fails_every_axis(device):
    assert run_job(lose_the_far_corner, 4, device, lost=[3]) == {rank: [0, 1, 2] for rank in range(3)}

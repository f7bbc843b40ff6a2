"""A state that only one rank has loaded does not go unnoticed."""

import pytest
import torch
from torch import nn

import pynccl_lite as pl

from ...jobs import fresh
from ..training import backward, batch, rank_in, tiny

pytestmark = pytest.mark.sizes(2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_at_stage_0(comm, dtype):
    model = pl.shard(tiny().to(dtype), comm, stage=0)
    if comm.rank == 0:
        model.layers[1].load_state_dict(tiny(seed=1).layers[1].state_dict())
    with pytest.warns(pl.ShardWarning, match=r"layers.1.qkv.weight or another .* differs among the ranks.* every rank"):
        backward(model, batch(0, *rank_in(comm)))


USES = {
    "backward": lambda model: backward(model, batch(0, "cpu")),
    "gathered": lambda model: pl.gathered(model).__enter__(),
    "full_state_dict": pl.full_state_dict,
}


@pytest.mark.host
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_of_shards(comm, stage, use):
    model = pl.shard(tiny(), fresh(comm, timeout=30), stage=stage)
    if comm.rank == 0:
        model.load_state_dict(tiny(seed=1).state_dict())
    with pytest.raises(pl.MismatchError, match=r"did not all .* call load_state_dict"):
        USES[use](model)


@pytest.mark.parametrize("stage", [1, 3])
def test_after_a_load_on_every_rank(comm, stage):
    model = pl.shard(tiny(), fresh(comm, timeout=30), stage=stage)
    model.load_state_dict(tiny(seed=1).state_dict())
    if comm.rank == 0:
        model.load_state_dict(tiny(seed=2).state_dict())
    with pytest.raises(pl.MismatchError, match=r"did not all .* call load_state_dict"):
        pl.full_state_dict(model)


@pytest.mark.parametrize("stage", [1, 2])
def test_before_an_evaluation(comm, stage):
    own = fresh(comm, timeout=20)
    model, ids = pl.shard(tiny(), own, stage=stage), batch(0, comm.device)
    backward(model, ids)
    if comm.rank == 0:
        model.load_state_dict(tiny(seed=1).state_dict())
        with pytest.raises(pl.MismatchError, match=r"did not all .* call load_state_dict"), torch.no_grad():
            model(ids)
    else:
        with torch.no_grad():
            model(ids)
        with pytest.raises(pl.Error, match="compare_units_and_loads"):  # on a GPU, a timeout
            own.barrier()


def test_one_rank_may_evaluate_while_the_others_go_on_to_train(comm):
    model, loaded = pl.shard(tiny(), comm, stage=1), tiny(seed=1).to(comm.device)
    ids = batch(0, comm.device)
    model.load_state_dict(loaded.state_dict())
    if comm.rank == 0:
        with torch.no_grad():
            torch.testing.assert_close(model(ids), loaded(ids))
    backward(model, ids)


@pytest.mark.parametrize("stage", [1, 3])
def test_one_replica_may_export_alone(comm, stage):
    model, loaded = pl.shard(tiny(), pl.Mesh(comm, dp_replicate=2), stage=stage), tiny(seed=1).state_dict()
    model.load_state_dict(loaded)
    if comm.rank == 0:
        torch.testing.assert_close(pl.full_state_dict(model), loaded, rtol=0, atol=0)
    backward(model, batch(0, comm.device))


@pytest.mark.parametrize("stage", [0, 3])
def test_buffers_inside_gathered(comm, stage):
    def norm():
        layer = nn.BatchNorm1d(4)
        layer.mask, layer.empty = nn.Buffer(torch.ones(3, dtype=torch.bool)), nn.Buffer(torch.ones(0))
        return layer

    model, trained = pl.shard(norm(), comm, stage=stage), norm()
    with pl.gathered(model):
        if comm.rank == 0:
            model.load_state_dict(trained.state_dict())  # whose buffers all ranks have
    trained(torch.arange(8.0).view(2, 4))
    with pytest.warns(pl.ShardWarning, match=r"not their running_mean\. Write on every rank"), pl.gathered(model):
        if comm.rank == 0:
            model.load_state_dict(trained.state_dict())

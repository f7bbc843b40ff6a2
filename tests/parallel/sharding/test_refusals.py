"""What cannot be right raises, and names the remedy."""

import copy
import pickle

import pytest
import torch
from torch import nn

import pynccl_lite as pl

from ...jobs import fresh
from ..models import PLAN
from ..training import SGD, STAGES, assert_same, assert_trains_alike, backward, batch, loss_of, tiny

pytestmark = [pytest.mark.host, pytest.mark.sizes(2)]


def refused(match):
    return pytest.raises(pl.ArgumentError, match=match)


def test_bad_arguments_change_nothing(comm):
    model = tiny()
    for options, message in [
        ({"stage": 4}, "stage is 4, expected one of 0, 1, 2, 3"),
        ({"stage": True}, "stage is True"),
        ({"prefetch": "PRE"}, "expected one of 'pre', 'post', 'none'"),
        ({"param_dtype": "bf16"}, "param_dtype is 'bf16'"),
        ({"reduce_dtype": torch.int32}, "reduce_dtype is torch.int32"),
        ({"units": ["Blok"]}, "matches no module. The model's classes are Tiny, Embedding, Sequential, Block"),
        ({"units": [("layers.7", True)]}, "matches no module"),
        ({"units": [3]}, "expected a class, a class name, or a pair"),
        ({"units": 3}, "expected a list"),
        ({"join_bytes": -1}, "join_bytes is -1, expected None or a whole number"),
        ({"broadcast_buffers": "no"}, "broadcast_buffers is 'no'"),
        ({"init_fn": 3}, "init_fn is 3"),
    ]:
        with refused(message):
            pl.shard(model, comm, **options)
    torch.testing.assert_close(model.state_dict(), tiny().state_dict())
    for bad, message in [
        (nn.ReLU(), "no parameters"),
        (nn.LazyLinear(3), "weight is lazy"),
        (nn.Embedding(3, 3, sparse=True), "sparse=True"),
        (pl.tensor_parallel(tiny(), comm, PLAN), "expected the Mesh that was given to tensor_parallel"),
        (nn.Sequential(pl.shard(model, comm)), "sharded already"),
        (None, "got a NoneType and a Communicator"),
    ]:
        with refused(message):
            pl.shard(bad, comm)
    with refused("got a Sequential, expected the Tiny that was given to shard"):
        pl.clip_grad_norm_(model.layers, 1.0)
    with refused("not sharded"), pl.no_sync(tiny()):
        pass


def test_ranks_that_differ_all_raise(comm):
    with pytest.raises(pl.MismatchError, match="stage="):
        pl.shard(tiny(), comm, stage=comm.rank)
    with pytest.raises(pl.MismatchError, match=r"on rank 1, weight is \(3, 2\).*on the first it is \(2, 3\)"):
        pl.shard(nn.Linear(3 - comm.rank, 2 + comm.rank, bias=False), comm)
    with pytest.raises((pl.MismatchError, pl.ArgumentError)[comm.rank], match="stage is 9"):
        pl.shard(tiny(), comm, stage=9 * comm.rank)


@pytest.mark.parametrize("name", ["Adafactor", "LBFGS"])
def test_optimizers_that_need_full_matrices(comm, name):
    model = pl.shard(nn.Linear(4, 4, bias=False), comm, stage=1)
    model(torch.ones(4)).sum().backward()
    with refused(f"{name} needs whole parameters.*stage=0"):
        getattr(torch.optim, name)(model.parameters()).step(lambda: 0)


def test_adafactor_is_right_at_stage_0(comm):
    assert_trains_alike(tiny(), comm, [0], lambda parameters: torch.optim.Adafactor(parameters, eps=(1e-4, 1e-3)))


def test_a_plain_state_dict_or_copy(comm):
    model = pl.shard(tiny(), comm, stage=1)
    for module in (model, model.layers[1].up):
        with refused("full_state_dict.*save_checkpoint.*gathered"):
            module.state_dict()
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="use full_state_dict"):
            duplicate(model)
    with refused(r"head.bias is \(3,\), expected the whole \(37,\)"):
        model.load_state_dict({"head.bias": torch.ones(3)}, strict=False)
    assert_same(pl.shard(tiny(), comm, stage=0), pl.shard(tiny(), comm, stage=0).state_dict())


def test_changes_after_sharding(comm):
    for change, message in [
        (lambda model: model.head.bias.requires_grad_(False), "head.bias has had requires_grad changed"),
        (lambda model: model.float(), "embed.weight has been moved, cast or replaced"),
        (lambda model: setattr(model.head, "bias", None), "head.bias has been moved, cast or replaced"),
    ]:
        model = pl.shard(tiny(), comm)
        change(model)
        with refused(message):
            model(batch(0, "cpu"))
    model = pl.shard(nn.Linear(4, 4), comm, stage=0)
    with torch.no_grad():
        model.weight.t_()
    with refused("weight has been moved, cast or replaced"):
        model(torch.ones(4))


@pytest.mark.parametrize("stage", STAGES)
def test_a_weight_that_is_put_on_a_weights_memory_inside_gathered(comm, stage):
    def swap(x, y):
        old = x.detach()
        x.set_(y)
        y.set_(old)

    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = pl.shard(copy.deepcopy(alone), comm, stage=stage)
    for move in (swap, lambda x, _: x.t_()):
        with refused("0.weight was .* put on a weight's memory.* use copy_"), pl.gathered(model), torch.no_grad():
            move(model[0].weight, model[1].weight)
        assert_same(model, alone, 0)


def test_gradients_that_would_not_be_averaged(comm):
    model, ids = pl.shard(tiny(), comm, stage=1), batch(0, "cpu")
    optimizer = SGD(model.parameters())
    with pl.no_sync(model):
        backward(model, ids)
    for call in (optimizer.step, lambda: pl.clip_grad_norm_(model, 1)):
        with refused("run the last backward outside no_sync"):
            call()
    optimizer.zero_grad(set_to_none=False)
    with refused("set_to_none=True"):
        backward(model, ids)
    optimizer.zero_grad()
    with refused("head.bias was used outside the forward pass of its unit"), pytest.warns(pl.ShardWarning):
        (loss_of(model, ids) + model.head.bias.sum()).backward()
    x = torch.ones(1, 2, 8).double().requires_grad_()
    with refused("create_graph=True"):
        torch.autograd.grad(model.layers(x).sum(), x, create_graph=True)
    with pl.gathered(model):
        loss, late = loss_of(model, ids), SGD(model.parameters())
        with refused("inside gathered"):
            optimizer.step()
    with refused("inside gathered"):
        loss.backward()
    with refused("a gathered copy of embed.weight"):
        late.step()


def test_ranks_that_would_skip_different_steps(comm):
    own = fresh(comm, timeout=30)
    model = pl.shard(tiny().float(), own)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, batch(0, "cpu"))).backward()
    with refused("only under fp16"):
        scaler.step(torch.optim.AdamW(model.parameters(), fused=True))
    if comm.rank:
        SGD(model.parameters()).step()
    with pytest.raises(pl.MismatchError, match="did not all step the optimizer"):
        backward(model, batch(0, "cpu"))
    assert "closed" in repr(own)


class Stashing(nn.Linear):
    """After its output it computes a loss from its weight, which it does not return."""

    def forward(self, x):
        y = super().forward(x)
        self.extra = self.weight.square().sum()
        return y


def test_a_loss_that_goes_round_the_outputs_never_reads_freed_weights(comm):
    model = pl.shard(nn.Sequential(Stashing(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), comm, join_bytes=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (model(torch.ones(4)).sum() + model[0].extra).backward()
    model = pl.shard(nn.Sequential(Stashing(4, 4)), comm, stage=0, join_bytes=0)
    model(torch.ones(4))
    model[0].extra.backward()
    with refused("the loss came from no tensor that a unit returned"):
        SGD(model.parameters()).step()


def test_meta_tensors_that_nothing_sets(comm):
    with torch.device("meta"):
        models = [nn.Linear(3, 3) for _ in range(4)]
        models[1].register_buffer("table", torch.arange(3))
        models[3].register_buffer("mask", torch.ones(3, dtype=torch.bool))
    with refused("bias was left without values"):
        pl.shard(models[0], comm, init_fn=lambda module: nn.init.ones_(module.weight))
    with refused("table was left without values"):
        pl.shard(models[1], comm)
    with refused("mask was left without values"):
        pl.shard(models[3], comm)
    with refused("init_fn has replaced weight"):
        pl.shard(models[2], comm, init_fn=lambda module: setattr(module, "weight", nn.Parameter(torch.ones(3, 3))))

"""Sharding a model that was built on the meta device."""

import pytest
import torch
from torch import nn

import pynccl_lite as pl

from ..models import PLAN, hugging_face
from ..training import batch, tiny


def on_meta(make):
    with torch.device("meta"):
        return make()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_on_meta_an_enclosing_module_sets_its_units_weights_once(comm):
    def init_fn(module):
        for x in module.parameters():
            if isinstance(module, nn.Linear):
                x.normal_()
            else:
                x.abs_().add_(10)

    model = on_meta(lambda: nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9)))
    pl.shard(model, comm, init_fn=init_fn)
    assert all(10 <= x.min() < x.max() < 16 for x in pl.full_state_dict(model).values())


def built_from_meta(comm, stage, tp):
    model = on_meta(lambda: tiny(depth=4))
    matrix_counts = []

    def init_fn(module):
        matrix_counts.append(sum(x.ndim == 2 and not x.is_meta for x in model.layers.parameters()))
        getattr(module, "reset_parameters", lambda: None)()

    with pl.Mesh(comm, tp=tp) as mesh:
        pl.tensor_parallel(model, mesh, PLAN)
        torch.manual_seed(5 + comm.rank)
        pl.shard(model, mesh, stage=stage, init_fn=init_fn)
        assert model.head.weight is model.embed.weight
        assert max(matrix_counts) == 4  # those of one block
        return {name: x.tolist() for name, x in pl.full_state_dict(model).items()}


@pytest.mark.sizes(4)
def test_meta_init_gives_one_model_on_any_mesh_a_unit_at_a_time(comm):
    weights = built_from_meta(comm, 3, 1)
    assert weights == built_from_meta(comm, 0, 1) == built_from_meta(comm, 2, 2)
    first, second = (torch.tensor(weights[f"layers.{index}.down.weight"]) for index in (0, 1))
    assert 0.2 < first.abs().max() <= 16**-0.5 and not torch.equal(first, second)  # the bound of a fan-in of 16


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_meta_init_of_hugging_face_models_needs_no_init_fn(comm, kind):
    model, plain = pl.shard(on_meta(lambda: hugging_face(kind)), comm), hugging_face(kind)
    weights = pl.full_state_dict(model)
    for name, x in plain.state_dict().items():
        assert weights[name].std().item() == pytest.approx(x.std().item(), rel=0.2), name
    plain.load_state_dict(weights)
    torch.testing.assert_close(model(batch(0, "cpu")).logits, plain(batch(0, "cpu")).logits)  # so inv_freq is right

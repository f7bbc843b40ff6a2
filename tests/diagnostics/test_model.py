import math

import pytest
import torch
from torch import nn

import pynccl_lite as pl
from pynccl_lite.diagnostics import model as checker

from ..parallel.models import PLAN, Tiny


def kinds(problems):
    return {(problem.name, problem.kind) for problem in problems}


def test_each_fault_is_found_by_name(monkeypatch):
    monkeypatch.setattr(checker, "_CHUNK", 7)
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 30), nn.Linear(2, 2, device="meta"))
    model.register_buffer("empty", torch.ones(0, 3))
    model.register_buffer("strided", torch.ones(1, 4)[:, 0])
    model.register_buffer("narrow", torch.ones(3).to(torch.float8_e4m3fn))
    assert kinds(pl.check_model(model)) == {("3.weight", "meta"), ("3.bias", "meta")}
    del model[3]
    with torch.no_grad():
        model[0].weight[3, 1:3] = math.nan
        model[1].running_var[0] = -math.inf
        model[2].weight.zero_()
        model[2].bias.copy_(torch.arange(30) * 100.0)
    problems = pl.check_model(model, max_std=500)
    assert list(map(str, problems)) == [
        "0.weight: 2 of 20 values are NaN",
        "2.weight: all 120 values are zero",
        "2.bias: its values run from 0 to 2900, more than 1000 apart",
        f"2.bias: its standard deviation is {model[2].bias.std():.4g}, more than 500",
        "1.running_var: 1 of 4 values are infinite",
    ]
    strict = kinds(pl.check_model(model, max_range=math.inf, may_be_zero=["2.*"]))
    assert {name for name, kind in strict if kind in ("zero", "range")} == {"1.bias", "1.running_mean"}
    pytest.raises(pl.ArgumentError, pl.check_model, model, max_std=math.nan)
    pytest.raises(pl.ArgumentError, pl.check_model, model.state_dict())


@pytest.mark.sizes(4)
def test_shards_are_judged_as_one_tensor_and_replicas_are_compared(comm):
    with pl.Mesh(comm, tp=2) as mesh, torch.no_grad():
        model = pl.tensor_parallel(Tiny(), mesh, PLAN).to(comm.device)
        first, second = model.layers
        first.up.weight.mul_(mesh["tp"].rank)  # half of it is zero, which is no fault
        assert pl.check_model(model, mesh) == []
        first.qkv.weight.add_(2000 * mesh["tp"].rank)  # each shard alone is narrow
        if comm.rank == 3:
            second.up.weight[0, 0] = math.nan
            second.out.bias.copy_(second.out.bias.flip(0))
        problems = pl.check_model(model, mesh, max_std=2000)
    assert kinds(problems) == {
        ("layers.0.qkv.weight", "range"),
        ("layers.1.up.weight", "nan"),
        ("layers.1.up.weight", "drift"),
        ("layers.1.out.bias", "drift"),
    }
    drifts = [problem.detail.partition("between ")[2] for problem in problems if problem.kind == "drift"]
    assert drifts == ["ranks 0, 1, 2 and rank 3", "rank 1 and rank 3"]


@pytest.mark.host
@pytest.mark.sizes(2)
def test_the_stages_of_a_pipeline_are_no_replicas(comm):
    model = Tiny(seed=comm.rank)
    assert pl.check_model(model, pl.Mesh(comm, pp=2)) == []
    assert ("embed.weight", "drift") in kinds(pl.check_model(model, comm))

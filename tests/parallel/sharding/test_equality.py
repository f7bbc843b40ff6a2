"""Every stage and mesh ends with the weights of one process that trains on the joined batch."""

import copy

import pytest
import torch
from torch import nn

import pynccl_lite as pl

from ..models import PLAN
from ..training import (
    ADAMW,
    SGD,
    STAGES,
    assert_same,
    assert_trains_alike,
    backward,
    batch,
    causal,
    loss_of,
    rank_in,
    tiny,
    train,
    trained_alone,
)


def clipped(model, ids):
    backward(model, ids)
    norm = pl.clip_grad_norm_(model, 0.5)
    assert norm > 0.5
    return norm


def clipped_by_torch(model, ids):
    backward(model, ids)
    return nn.utils.clip_grad_norm_(model.parameters(), 0.5)


@pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["sgd", "adamw"])
def test_each_stage(comm, optimizer):
    model = assert_trains_alike(tiny(), comm, optimizer=optimizer)
    assert model.head.weight is model.embed.weight


@pytest.mark.host
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "lora"])
def test_hugging_face_models(comm, kind):
    model = causal(kind)
    assert_trains_alike(model, comm)
    assert_trains_alike(model, comm, stages=[comm.world_size - 1], optimizer=ADAMW)


@pytest.mark.gpu
@pytest.mark.sizes(2)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "lora"])
def test_hugging_face_models_on_nccl(comm, kind):
    assert_trains_alike(causal(kind), comm, stages=[1, 3])


@pytest.mark.sizes(4)
@pytest.mark.parametrize(("replicate", "tp"), [(2, 1), (1, 2), (2, 2)])
def test_meshes_with_clipping(comm, replicate, tp):
    with pl.Mesh(comm, dp_replicate=replicate, tp=tp) as mesh:
        split = (lambda model: pl.tensor_parallel(model, mesh, PLAN)) if tp > 1 else None
        model = assert_trains_alike(tiny(), mesh, run=clipped, reference=clipped_by_torch, prepare=split)
        assert pl.check_model(model, mesh) == []


@pytest.mark.host
@pytest.mark.sizes(4)
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_tensor_parallel_hugging_face_models(comm, kind):
    with pl.Mesh(comm, tp=2) as mesh:
        assert_trains_alike(causal(kind), mesh, [0, 3], ADAMW, prepare=lambda model: pl.tensor_parallel(model, mesh))


@pytest.mark.sizes(3)
@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_the_norm_is_that_of_one_process(comm, norm_type):
    alone = tiny().to(comm.device)
    backward(alone, batch(0, comm.device))
    expected = nn.utils.clip_grad_norm_(alone.parameters(), 1e9, norm_type)
    for stage in STAGES:
        model = pl.shard(tiny(), comm, stage=stage)
        backward(model, batch(0, *rank_in(comm)))
        torch.testing.assert_close(pl.clip_grad_norm_(model, 1e9, norm_type), expected)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_clipping_a_model_that_is_only_tensor_parallel(comm):
    model = pl.tensor_parallel(tiny(), comm, PLAN)
    train(model, SGD(model.parameters()), ("cpu",), run=clipped)
    assert_same(model, trained_alone(tiny(), "cpu", run=clipped_by_torch))


@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    "options",
    [
        {"prefetch": "post"},
        {"prefetch": "none"},
        {"reshard_after_forward": False},
        {"units": []},
        {"units": [nn.Linear, "Block"]},  # nested, and with the tied head among them
        {"units": [("layers.0", False), ("layers.*.up", True), ("layers", True), ("", True)]},
    ],
    ids=str,
)
def test_units_and_prefetch(comm, options):
    assert_trains_alike(tiny(depth=3), comm, stages=[3], **options)


class Awkward(nn.Module):
    """Its parameters are scalar, empty, strided, or of sizes that the ranks do not divide."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scalar, self.one = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.tensor([0.3]))
        self.none, self.table = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.randn(7, 37).t())
        self.layers = nn.Sequential(
            nn.Linear(7, 13), nn.PReLU(), nn.Linear(13, 13), nn.ReLU(inplace=True), nn.Linear(13, 37)
        )

    def forward(self, ids):
        return self.layers(self.table[ids] * self.scalar + self.one + self.none.sum())


def test_sizes_that_do_not_divide(comm):
    assert_trains_alike(Awkward().double(), comm, [1, 3], run=clipped_softly, reference=clipped_softly_by_torch)


def clipped_softly(model, ids):
    backward(model, ids)
    pl.clip_grad_norm_(model, 0.4)


def clipped_softly_by_torch(model, ids):
    backward(model, ids)
    nn.utils.clip_grad_norm_(model.parameters(), 0.4)


@pytest.mark.host
@pytest.mark.sizes(3)
def test_parameter_groups_by_dimensions_and_an_optimizer_made_first(comm):
    def grouped(parameters):
        parameters = list(parameters)
        matrices, others = [x for x in parameters if x.ndim >= 2], [x for x in parameters if x.ndim < 2]
        return ADAMW([{"params": matrices, "weight_decay": 1.0}, {"params": others, "weight_decay": 0, "lr": 0.03}])

    assert_trains_alike(tiny(), comm, optimizer=grouped)
    model = tiny()
    optimizer = grouped(model.parameters())
    train(pl.shard(model, comm), optimizer, rank_in(comm))
    assert_same(model, trained_alone(tiny(), "cpu", grouped))


@pytest.mark.sizes(2)
def test_ranks_take_the_first_ones_weights(comm):
    model = pl.shard(tiny(seed=comm.rank), comm)
    assert_same(model, tiny(seed=0), 0)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("stage", STAGES)
def test_accumulation_with_and_without_no_sync(comm, stage):
    patterns = iter([(1,), (0, 0, 1), (1, 0, 1), (1, 1), (0, 1)])  # whether each micro-batch is synchronised

    def accumulate(model, ids):
        pattern = next(patterns)
        for part, sync in zip(ids.chunk(len(pattern)), pattern, strict=True):
            with torch.enable_grad() if sync else pl.no_sync(model):
                (loss_of(model, part) / len(pattern)).backward()

    model = pl.shard(tiny(), comm, stage=stage)
    optimizer = SGD(model.parameters())
    train(model, optimizer, rank_in(comm), range(3), accumulate)
    with pl.no_sync(model):  # which zero_grad drops
        backward(model, batch(9, *rank_in(comm)))
    train(model, optimizer, rank_in(comm), [3], accumulate)
    optimizer.zero_grad(set_to_none=False)
    accumulate(model, batch(4, *rank_in(comm)))
    optimizer.step()
    assert_same(model, trained_alone(tiny(), comm.device, steps=range(5)))


@pytest.mark.host
@pytest.mark.sizes(2)
def test_several_passes_before_and_through_one_backward(comm):
    def twice(model, ids):
        first, second = (loss_of(model, part) for part in ids.view(-1, 2, 6).unbind(1))
        first.backward(retain_graph=True)
        (first + 3 * second).backward()

    assert_trains_alike(tiny(), comm, run=twice)


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("stage", STAGES)
def test_an_update_by_hand_is_seen(comm, stage):
    model, alone = pl.shard(tiny(), comm, stage=stage), tiny()
    for each, where in ((model, rank_in(comm)), (alone, ("cpu",))):
        for step in range(2):
            loss = loss_of(each, batch(step, *where))
            each.zero_grad()
            loss.backward()
            for parameter in each.parameters():
                parameter.data -= 0.1 * parameter.grad
        each(batch(0, "cpu"))
        with torch.no_grad():
            each.head.bias.mul_(2)
    torch.testing.assert_close(model(batch(5, "cpu")), alone(batch(5, "cpu")))


@pytest.mark.sizes(2)
@pytest.mark.parametrize("reduce_dtype", [None, torch.bfloat16])
def test_mixed_precision_is_a_bf16_copy_of_an_fp32_master(comm, reduce_dtype):
    alone = tiny().float().to(comm.device)
    optimizer = SGD(alone.parameters())
    copies = [copy.deepcopy(alone).bfloat16() for _ in range(2)]
    for rank, half in enumerate(copies):
        backward(half, batch(0, comm.device, rank, 2))
    for master, *halves in zip(*(each.parameters() for each in (alone, *copies)), strict=True):
        master.grad = sum(half.grad.to(reduce_dtype or torch.float32) / 2 for half in halves).float()
    optimizer.step()
    for stage in STAGES:
        model = pl.shard(tiny().float(), comm, stage=stage, param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype)
        train(model, SGD(model.parameters()), rank_in(comm), [0])
        assert_same(model, alone, 1e-6 if comm.device == "cpu" else 1e-4)  # a GPU's sums come in no fixed order
        assert model(batch(0, comm.device)).dtype == torch.bfloat16


@pytest.mark.host
@pytest.mark.sizes(1)
def test_a_bf16_model_gets_an_fp32_master_for_what_trains(comm):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3)).bfloat16()
    pl.shard(model, comm, param_dtype=torch.bfloat16)
    assert [x.dtype for x in model.parameters()] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert model(torch.ones(2, 3)).dtype == torch.bfloat16


@pytest.mark.sizes(2)
@pytest.mark.parametrize("autocast", [False, True])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(comm, autocast):
    kind = torch.device(comm.device).type
    for stage in (0, 1, 3):
        torch.manual_seed(0)
        model = pl.shard(nn.Linear(16, 4, False), comm, stage=stage, param_dtype=None if autocast else torch.float16)
        optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler(kind, init_scale=64.0)
        for overflows in (True, False):
            before = pl.full_state_dict(model)["weight"]
            optimizer.zero_grad()
            with torch.autocast(kind, torch.float16, enabled=autocast):
                y = model(torch.ones(1, 16, device=comm.device)).float()
            # The first row alone, which the first rank owns, overflows on the last.
            scaler.scale(y.sum() + y[0, 0] * (1e9 if overflows and comm.rank else 0)).backward()
            scaler.step(optimizer)
            scaler.update()
            expected = before if overflows else before - 0.05 * (1 + 0.01 * before)
            torch.testing.assert_close(pl.full_state_dict(model)["weight"], expected)
            assert scaler.get_scale() == 32

"""What is wrong on a shard warns or raises the first time, and names the remedy. Reading a shard never communicates."""

import copy
import io
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import pynccl_lite as pl

from ..models import PLAN
from ..training import ADAMW, SGD, STAGES, assert_same, backward, batch, causal, on_shards, rank_in, tiny, train

pytestmark = [pytest.mark.host, pytest.mark.sizes(2)]


@contextmanager
def warns_once(match):
    with pytest.warns(pl.ShardWarning, match=match) as caught:
        yield
    assert [each.filename for each in caught] == [__file__]


def with_gradients(comm, **options):
    model = pl.shard(tiny(), comm, **options)
    backward(model, batch(0, *rank_in(comm)))
    return model


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_torchs_clipping_names_ours(comm, stage):
    model = with_gradients(comm, stage=stage)
    with warns_once(r"call pl\.clip_grad_norm_\(model, max_norm\)"):
        for _ in range(3):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.parametrize("taken", ["before", "inside"])
@pytest.mark.parametrize("stage", STAGES)
def test_torchs_clipping_inside_gathered(comm, stage, taken):
    model, alone = with_gradients(comm, stage=stage), tiny()
    backward(alone, batch(0, "cpu"))
    before = list(model.parameters())
    with warns_once(r"call pl\.clip_grad_norm_") if stage else nullcontext(), pl.gathered(model):
        norm = nn.utils.clip_grad_norm_(before if taken == "before" else model.parameters(), 0.1)
    if stage == 0:
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(alone.parameters(), 0.1))


def test_freezing_inside_gathered(comm):
    model = pl.shard(tiny(), comm)
    with warns_once("head.bias has had requires_grad changed, which has been undone"), pl.gathered(model):
        model.head.bias.requires_grad_(False)
    assert model.head.bias.requires_grad


def test_at_stage_0_only_tensor_parallel_weights_are_shards(comm):
    nn.utils.clip_grad_norm_(with_gradients(comm, stage=0).parameters(), 1.0)  # a warning would be an error
    with pl.Mesh(comm, tp=2) as mesh:
        model = pl.shard(pl.tensor_parallel(tiny(), mesh, PLAN), mesh, stage=0)
        assert model.layers[0].down.bias.shape == (8,)
        with warns_once("layers.0.up.weight"):
            model.layers[0].up.weight.norm()


def mask_rows(weight):
    weight.grad[:4] = 0


USES = {
    "norm": lambda weight: weight.norm(),
    "numel": lambda weight: weight.numel(),
    "shape": lambda weight: weight.shape,
    "__setitem__": mask_rows,
    "sum": lambda weight: (weight.detach().float() - weight.grad.data).pow(2).sum(),
    "_foreach_norm": lambda weight: torch._foreach_norm(torch._foreach_mul([weight.grad], 2)),
    "max": lambda weight: torch.max(weight.abs(), 1),
    "cat": lambda weight: torch.cat(tensors=[weight, weight]),
    "numpy": lambda weight: copy.deepcopy(weight).detach().cpu().numpy(),
    "mul": lambda weight: weight * torch.ones(8),
    "pickle": lambda weight: torch.save(weight, io.BytesIO()),
    "normal_": lambda weight: nn.init.normal_(weight),
    "randn_like": lambda weight: torch.randn_like(weight),
    "view": lambda weight: weight.view(-1),
}


def test_whatever_is_not_elementwise_warns_on_one_rank_alone(comm):
    model = with_gradients(comm)
    before = comm.history()[-1]["sequence"]
    if comm.rank == 0:
        for name, use in USES.items():
            with warns_once(f"^{name} was applied to this rank's shard of layers.0.up.weight.*pl.gathered"):
                use(model.layers[0].up.weight)
    assert comm.history()[-1]["sequence"] == before


def test_averaging_shards_by_hand(comm):
    model = pl.shard(nn.Linear(8, 8, bias=False), comm)
    model(torch.ones(8)).sum().backward()
    with warns_once("shard of weight"):
        comm.all_reduce(model.weight.grad)


def test_shards_that_are_cut_differently(comm):
    model, other = nn.Linear(8, 8), nn.Linear(8, 8)
    other.bias.requires_grad_(False)
    with pytest.raises(pl.ShardWarning, match=r"other elements of weight.*freeze it only after that"):
        pl.shard(other, comm).weight.data.add_(pl.shard(model, comm).weight)


def test_work_on_shards_keeps_its_values_and_can_be_silenced(comm):
    model, saved = pl.shard(tiny(), comm), io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=pl.ShardWarning)
        counts = comm.all_gather_json(sum(x.numel() for x in model.parameters()))
        squares = comm.all_reduce(sum(x.detach().square().sum() for x in model.parameters()))
        torch.save(model.embed.weight, saved)
        assert torch.equal(torch.load(io.BytesIO(saved.getvalue())), model.embed.weight)
    assert sum(counts) == sum(x.numel() for x in tiny().parameters())
    torch.testing.assert_close(squares, sum(x.detach().square().sum() for x in tiny().parameters()))


class Normalized(torch.optim.SGD):
    def step(self):
        for x in self.param_groups[0]["params"]:
            momentum = self.state[x].setdefault("momentum", torch.zeros_like(x)).add_(x.grad)
            x.data -= momentum / momentum.norm()


def test_an_unknown_optimizer_that_needs_whole_tensors(comm):
    model = with_gradients(comm)
    with warns_once("norm was applied.*An optimizer that needs whole tensors needs stage=0"):
        Normalized(model.parameters()).step()


def test_compiled_code_takes_shards_and_views_of_weights(comm):
    class Layer(nn.Linear):
        def forward(self, x):
            return affine(x, self.weight.t(), self.bias)

    def update(x, grad):
        x.sub_(grad.tanh())

    torch.compiler.reset()
    affine = torch.compile(lambda x, weight, bias: x @ weight + bias, backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    alone = Layer(8, 8)
    model = pl.shard(copy.deepcopy(alone), comm)
    for each in (model, alone):
        each(torch.arange(8.0)).sum().backward()
    with torch.no_grad():
        update(alone.weight, alone.weight.grad)
        with warns_once("compiled code was given this rank's shard of weight"):
            torch.compile(update, backend="aot_eager", fullgraph=True)(model.weight, model.weight.grad)
    assert_same(model, alone)


def test_an_optimizers_hooks_and_state_are_watched(comm):
    model = with_gradients(comm)
    optimizer = ADAMW(model.parameters())
    with optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1) and None):
        pytest.raises(pl.ShardWarning, optimizer.step).match("pl.clip_grad_norm_")
    with optimizer.register_step_post_hook(lambda *_: model.embed.weight.norm()):
        pytest.raises(pl.ShardWarning, optimizer.step).match("norm was applied")
    with warns_once("shard of embed.weight"):
        optimizer.state[model.embed.weight]["exp_avg"].norm()


@pytest.mark.parametrize("stage", [1, 3])
def test_writes_to_shards_inside_gathered_are_kept(comm, stage):
    model, alone = pl.shard(tiny(), comm, stage=stage), tiny()

    def edit(each):
        alias, bias = each.layers[0].up.bias.data, each.layers[0].down.bias
        twice = 2 * bias.data
        with pl.gathered(model), torch.no_grad():
            alias += 1
            bias.copy_(twice)
            each.layers[0].up.weight.mul_(3)

    edit(alone)
    with warns_once("shard of layers.0.up.bias was written.*before the block"):
        edit(model)
    assert_same(model, alone)


def test_a_write_inside_a_pass_that_is_rounded(comm):
    def read(module, args):
        module.weight.data.sum()

    def scale(module, args):
        module.weight.data.mul_(0.9999)  # which changes no value in bf16

    model = pl.shard(nn.Linear(8, 8, bias=False), comm, param_dtype=torch.bfloat16)
    model.register_forward_pre_hook(read)
    with torch.inference_mode():
        model(torch.ones(8))
    model(torch.ones(8))
    model.register_forward_pre_hook(scale)
    with warns_once("a pass wrote to weight or its like in torch.bfloat16.*torch.autocast"):
        model(torch.ones(8))


def test_parameters_are_watched_again_after_a_step_that_failed(comm):
    model = with_gradients(comm)
    optimizer = SGD(model.parameters())
    optimizer.param_groups[0]["lr"] = None
    pytest.raises(TypeError, optimizer.step)
    backward(model, batch(0, *rank_in(comm)))
    with warns_once("norm"):
        model.embed.weight.grad.norm()


@pytest.mark.parametrize("stage", [0, 3])
def test_hooks_on_parameters(comm, stage):
    model = nn.Linear(2, 2)
    model.bias.register_hook(print)
    with warns_once("the hook on bias will never run"):
        pl.shard(model, comm, stage=stage)
    with warns_once("the hook on weight will never run"):
        model.weight.register_post_accumulate_grad_hook(print)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_another_ranks_optimizer_state(comm, has_stepped, tmp_path):
    def step(optimizer):
        model(torch.arange(8.0)).square().sum().backward()
        optimizer.step()

    model = pl.shard(nn.Linear(8, 8, bias=False), comm)  # whose shards all have one shape
    optimizer = ADAMW(model.parameters(), fused=True)
    step(optimizer)
    with warns_once("this rank's shards alone.*save_checkpoint"):
        torch.save(optimizer.state_dict(), tmp_path / str(comm.rank))
    comm.barrier()
    if not has_stepped:
        optimizer = ADAMW(model.parameters(), fused=True)
    with pytest.raises(pl.ArgumentError, match=r"another rank or mesh.*load_checkpoint"):
        optimizer.load_state_dict(torch.load(tmp_path / str(1 - comm.rank)))
        optimizer.step()
    pytest.raises(pl.ArgumentError, optimizer.step)
    pytest.raises(pl.ArgumentError, pl.save_checkpoint, tmp_path / "never", model, optimizer).match("another rank")
    optimizer.load_state_dict(torch.load(tmp_path / str(comm.rank)))
    step(optimizer)
    assert optimizer.state[model.weight]["step"] == 2


def test_optimizer_state_of_another_size_never_reaches_a_fused_kernel(comm):
    model, other = with_gradients(comm), tiny(width=4)
    optimizer, others = ADAMW(model.parameters(), fused=True), ADAMW(other.parameters(), fused=True)
    train(other, others, ["cpu"], [0])
    optimizer.load_state_dict(others.state_dict())
    with pytest.raises(pl.ArgumentError, match=r"exp_avg for embed.weight is \(37, 4\), but this rank's shard is"):
        optimizer.step()


KEPT = {
    "itself": lambda weight: weight,
    "detached": lambda weight: weight.detach().cpu(),
    "data": lambda weight: weight.data,
    "transposed": lambda weight: weight.mT,
    "row": lambda weight: weight[0],
    "views": lambda weight: weight.T.flatten(0, 0).chunk(2)[1][1:],
}


@pytest.mark.parametrize("keep", KEPT)
def test_a_weight_that_a_hook_keeps_at_stage_3(comm, keep):
    def hook(module, args, output):
        kept.append(KEPT[keep](module.weight))
        copies.append(kept[-1].clone())

    model, kept, copies = pl.shard(tiny(), comm, join_bytes=0), [], []
    model.layers[0].up.register_forward_hook(hook)
    loss = model(batch(0, "cpu")).sum()
    for then in (loss.backward, lambda: None):
        for read in (torch.sum, repr, copy.deepcopy, lambda x: torch.cat([x, x])):
            with pytest.raises(pl.ArgumentError, match=r"layers.0.up.weight was kept.*clone\(\)"):
                read(kept[0])
        then()
    assert kept[0].shape == copies[0].shape and torch.equal(copies[0], KEPT[keep](tiny().layers[0].up.weight))


@pytest.mark.parametrize("stage", STAGES)
def test_masters_that_a_write_inside_gathered_rounds(comm, stage):
    model = pl.shard(tiny().float(), comm, stage=stage, param_dtype=torch.bfloat16)
    with pl.gathered(model):
        kept = copy.deepcopy(model.state_dict())
    assert_same(model, tiny().float(), 0)
    with warns_once("embed.weight was written in torch.bfloat16.*full_state_dict"), pl.gathered(model):
        model.load_state_dict({name: 2 * x for name, x in kept.items()})


@pytest.mark.parametrize("stage", STAGES)
def test_ranks_that_write_different_values_inside_gathered(comm, stage):
    model = pl.shard(tiny(), comm, stage=stage)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pl.gathered(model):
            model.load_state_dict(tiny(seed=1 + comm.rank).state_dict())
    assert ["different values to embed.weight" in str(each.message) for each in caught] == [True] * comm.rank
    assert_same(model, tiny(seed=1), 0)


def test_one_tensor_parallel_rank_that_writes_inside_gathered(comm):
    with pl.Mesh(comm, tp=2) as mesh:
        model = pl.shard(pl.tensor_parallel(tiny(), mesh, PLAN), mesh)
        with warns_once("only some tensor-parallel ranks wrote"), pl.gathered(model):
            if comm.rank == 0:
                model.embed.weight.data.zero_()


def test_adapters_of_experts_are_no_write(comm):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = pl.shard(get_peft_model(causal("mixtral").float(), config), comm, param_dtype=torch.bfloat16)
    backward(model, batch(0, *rank_in(comm)))  # a ShardWarning would be an error
    assert pl.clip_grad_norm_(model, 1) > 0


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.mark.parametrize("stage", STAGES)
def test_a_parameter_that_a_pass_replaces(comm, stage):
    model = two_layers()
    model[1].register_forward_hook(lambda layer, *_: setattr(layer, "weight", nn.Parameter(layer.weight / 2)))
    pl.shard(model, comm, stage=stage)
    with warns_once("a pass replaced 1.weight .* Assign its .data"), torch.no_grad():
        model(torch.ones(4))
    assert_same(model, two_layers(), 0)


class Substituting(nn.Sequential):
    def forward(self, x):
        return torch.func.functional_call(self[1], {"weight": torch.eye(4), "bias": torch.zeros(4)}, x)


def test_a_functional_call_of_a_unit(comm):
    x = torch.arange(4.0)
    assert torch.equal(pl.shard(Substituting(*two_layers()), comm, units=[])(x), x)
    with warns_once("1.weight was replaced around a call of its unit.* Choose units="):
        pl.shard(Substituting(*two_layers()), comm, join_bytes=0)(x)


@pytest.mark.parametrize("stage", STAGES)
def test_parameters_that_change_modules_inside_gathered(comm, stage):
    model, alone = pl.shard(two_layers(), comm, stage=stage), two_layers()
    with warns_once("0.weight was given one of a sharded.* Tie weights before shard"), pl.gathered(model):
        for first, second in (model, alone):
            first.weight, second.weight = second.weight, first.weight
    assert_same(model, alone, 0)


@pytest.mark.parametrize("where", ["pass", "block"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_view_of_an_old_weight_that_is_kept(comm, stage, where):
    def halve(layer, *_):
        kept.append(layer.weight.data.view(-1)[2:])
        layer.weight.data = layer.weight.data / 2
        layer.bias.data = layer.bias.data.view(2, 2).flatten() / 2  # this view is dropped

    kept, model, alone = [], two_layers(), two_layers()
    model[1].register_forward_pre_hook(halve)
    pl.shard(model, comm, stage=stage)
    block = pl.gathered(model) if where == "block" else nullcontext()
    with warns_once(r"a view of the old \.data of 1\.weight has been kept.* Keep a clone"), torch.no_grad(), block:
        model(torch.ones(4))
    halve(alone[1])
    assert_same(model, alone, 0)


@pytest.mark.parametrize("stage", STAGES)
def test_an_export_in_bf16_that_one_rank_makes(comm, stage):
    model, expected = pl.shard(two_layers(), comm, stage=stage), two_layers().bfloat16()
    warning = warns_once(r"0.weight was cast to a narrower dtype.* pl\.full_parameters")
    with nullcontext() if comm.rank else warning, pl.gathered(model):
        if comm.rank == 0:
            torch.testing.assert_close(model.bfloat16().state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_same(model, expected.float(), 0)


@pytest.mark.parametrize("stage", [0, 3])
def test_parameters_that_shard_never_saw(comm, stage):
    model = pl.shard(two_layers(), comm, stage=stage)
    beside = nn.Parameter(torch.ones(()))
    SGD([beside]).step()  # which may be another model's
    optimizer = SGD(model.parameters())
    optimizer.step()
    optimizer.add_param_group({"params": beside})
    with warns_once("a parameter of no sharded model, so its gradient is not averaged.* before shard"):
        optimizer.step()
    model[1] = nn.Linear(4, 2)
    with warns_once(r"1\.weight was added after shard"):
        SGD(model[1].parameters()).step()


@pytest.mark.parametrize("stage", [0, 3])
def test_a_backward_pass_for_chosen_parameters(comm, stage):
    model = pl.shard(two_layers(), comm, stage=stage)
    optimizer = SGD(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    with warns_once("0.weight will get no gradient.* call backward") if stage else nullcontext():
        model(torch.ones(4)).sum().backward(inputs=list(model.parameters()))
    with warns_once("optimizer.step: no weight has got a gradient.* call backward"):
        optimizer.step()


def zeros_for_missing_gradients(model, optimizer):
    parameters = list(model.parameters())
    grads = torch.autograd.grad(model(torch.ones(4)).sum(), parameters, allow_unused=True, materialize_grads=True)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    optimizer.step()


def in_a_closure(model, optimizer):
    optimizer.step(lambda: model(torch.ones(4)).sum().backward(inputs=list(model.parameters())))


def with_the_input(model, optimizer):
    x = torch.ones(4, requires_grad=True)
    model(x).sum().backward(inputs=[*model.parameters(), x])
    optimizer.step()


@pytest.mark.parametrize("step", [zeros_for_missing_gradients, in_a_closure, with_the_input])
def test_a_step_at_stage_0_that_trains_nothing(comm, step):
    model = pl.shard(two_layers(), comm, stage=0)
    optimizer = SGD(model.parameters())
    model(torch.ones(4)).sum().backward()
    model(torch.ones(4))  # as for a log line, which needs no backward pass
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    with warns_once("optimizer.step: no weight has got a gradient.* call backward"):
        step(model, optimizer)


def test_asking_autograd_for_a_shards_gradient(comm):
    model = pl.shard(two_layers(), comm)
    with warns_once("1.bias will get no gradient.* call backward"):
        torch.autograd.grad(model(torch.ones(4)).sum(), model[1].bias, allow_unused=True)


LATER_USES = {
    "read": lambda weight: torch.cat(tensors=[weight]),
    "write": lambda weight: weight.mul_(2),
    "write to an alias": lambda weight: weight.detach().mul_(2),
    "write to .data": lambda weight: weight.data.mul_(2),
    "assign .data": lambda weight: setattr(weight, "data", torch.ones(4, 4)),
    "save": lambda weight: torch.save(weight, io.BytesIO()),
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("use", LATER_USES)
@pytest.mark.parametrize("stage", [0, 3])
def test_a_parameter_that_outlives_its_block(comm, stage, use):
    model = pl.shard(two_layers(), comm, stage=stage)
    with pl.gathered(model):
        weight = model[1].weight
    assert (weight.shape, weight.numel(), weight.dtype) == ((4, 4), 16, torch.float32)
    with warns_once("1.weight was taken in a gathered.. block that has ended.* keep a clone"), torch.no_grad():
        LATER_USES[use](weight)


@pytest.mark.parametrize("stage", STAGES)
def test_a_parameter_of_an_earlier_block_keeps_its_values(comm, stage):
    model = pl.shard(two_layers(), comm, stage=stage)
    with pl.gathered(model):
        weight = model[1].weight
    with warns_once("Take it from the model in each block"), pl.gathered(model):
        assert torch.equal(nn.Parameter(weight), two_layers()[1].weight)


@pytest.mark.parametrize("stage", STAGES)
def test_gathering_a_weight_that_was_moved_between_passes(comm, stage):
    model = pl.shard(two_layers(), comm, stage=stage)
    with on_shards(), torch.no_grad():
        for x in model[1].parameters():  # each rank has a part of one of them
            x.set_(x * 2)
    with warns_once(r"1\.\w+ has been moved or cast, and is gathered as it was before.* use copy_"):
        pl.full_state_dict(model)
    with warns_once("gathered as it was before"), pl.gathered(model):
        pass

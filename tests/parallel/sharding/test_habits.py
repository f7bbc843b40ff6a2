"""What ordinary training loops do besides forward, backward and step. Each gives one process's result."""

import copy
import functools
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pynccl_lite as pl

from ..models import PLAN, VOCABULARY
from ..training import (
    ADAMW,
    SGD,
    STAGES,
    assert_same,
    assert_trains_alike,
    backward,
    batch,
    on_shards,
    rank_in,
    tiny,
    train,
)

pytestmark = pytest.mark.sizes(2)
AT_EACH_STAGE = pytest.mark.parametrize("stage", STAGES)


def assert_loops_alike(comm, stage, loop, **options):
    """`loop(wrap, where)` returns tensors. It runs with `wrap` sharding its models, and as one process."""
    expected = loop(lambda model: model.to(comm.device), (comm.device,))
    actual = loop(lambda model: pl.shard(model, comm, stage=stage, **options), rank_in(comm))
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def logits_of(model, where):
    return model(batch(9, where[0]))


def update_in_place(average, parameter):
    average.data.mul_(0.5).add_(parameter.data, alpha=0.5)


def update_by_assignment(average, parameter):
    average.data = 0.5 * average.data + 0.5 * parameter.data


def update_with_foreach(average, parameter):
    torch._foreach_lerp_([average.data], [parameter.data], 0.5)


@AT_EACH_STAGE
@pytest.mark.parametrize("update", [update_in_place, update_by_assignment, update_with_foreach])
def test_a_moving_average_in_a_second_model(comm, stage, update):
    def loop(wrap, where):
        model, average = wrap(tiny()), wrap(tiny().requires_grad_(False))
        optimizer, seen = SGD(model.parameters()), []
        for step in range(3):
            train(model, optimizer, where, [step])
            for pair in zip(average.parameters(), model.parameters(), strict=True):
                update(*pair)
            seen.append(logits_of(average, where))
        return seen, pl.full_state_dict(average)

    assert_loops_alike(comm, stage, loop)


def swap_by_copying(parameters, others):
    for parameter, other in zip(parameters, others, strict=True):
        kept = parameter.data.clone()
        parameter.data.copy_(other)
        other.copy_(kept)


def swap_by_assignment(parameters, others):
    for index, parameter in enumerate(parameters):
        parameter.data, others[index] = others[index], parameter.data


@AT_EACH_STAGE
@pytest.mark.parametrize("swap", [swap_by_copying, swap_by_assignment])
def test_swapping_weights_for_an_evaluation(comm, stage, swap):
    def loop(wrap, where):
        model = wrap(tiny())
        parameters, optimizer, seen = list(model.parameters()), SGD(model.parameters()), []
        others = [0.5 * x.detach() for x in parameters]
        for step in range(2):
            train(model, optimizer, where, [step])
            for _ in range(2):
                seen.append(logits_of(model, where))
                swap(parameters, others)
                seen += [logits_of(model, where), pl.full_state_dict(model)]
        return seen

    assert_loops_alike(comm, stage, loop)


@pytest.mark.host
@AT_EACH_STAGE
def test_aliases_keep_their_meaning(comm, stage):
    def loop(wrap, where):
        model = wrap(tiny())
        early, seen = model.head.bias.data, [logits_of(model, where)]
        early += 1
        seen.append(logits_of(model, where))
        model.head.bias.data = assigned = 3 * early
        seen.append(logits_of(model, where))
        assigned -= 2
        early *= 7  # which is no longer the bias
        model.embed.weight.detach().data.mul_(0.9)
        seen.append(logits_of(model, where))
        train(model, ADAMW(model.parameters(), fused=True), where)
        model.head.bias.data = early
        return [*seen, logits_of(model, where)]

    assert_loops_alike(comm, stage, loop)


@pytest.mark.host
def test_a_frozen_weight_is_cast_again_at_stage_0(comm):
    model = pl.shard(nn.Linear(2, 1, bias=False).requires_grad_(False), comm, stage=0, param_dtype=torch.bfloat16)
    for value in (1, 2):
        model.weight.data.fill_(value)
        assert model(torch.ones(2)).item() == 2 * value


@pytest.mark.host
@pytest.mark.parametrize("stage", [1, 2])
def test_ranks_may_evaluate_unequally_often(comm, stage):
    model = pl.shard(tiny(), comm, stage=stage)
    for _ in range(1 + 2 * comm.rank):
        torch.testing.assert_close(logits_of(model, ["cpu"]), logits_of(tiny(), ["cpu"]))
    comm.barrier()


class Contrastive(nn.Module):
    """Like MoCo, it moves its second encoder toward its first inside its forward pass."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = tiny(), tiny(seed=1).requires_grad_(False)

    def forward(self, ids):
        for pair in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            update_by_assignment(*pair)
        return self.student(ids) * self.teacher(ids).sigmoid()


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            self.bias.mul_(0.9)
        return super().forward(x)


class Binary(nn.Linear):
    def forward(self, x):
        real, self.weight.data = self.weight.data, self.weight.data.sign()
        y = x.detach() @ self.weight.T
        self.weight.data = real
        return y + self.bias + x


class WrittenLate(nn.Module):
    """It writes to its second weight when autograd has already saved its first."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width))

    def forward(self, x):
        y = x * self.first
        with torch.no_grad():
            self.second.mul_(0.9)
        return y * self.second


class Transposed(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.t()
        return super().forward(x)


class AssignedLate(nn.Linear):
    """Backward needs the weight that `linear` saw, and the next pass the new one."""

    def forward(self, x):
        y = super().forward(x)
        self.weight.data = self.weight.data.roll(1)
        return y


class Swapping(nn.Module):
    """Its weights are in two buckets."""

    def __init__(self, *widths):
        super().__init__()
        self.trained, self.frozen = nn.Linear(*widths), nn.Linear(*widths).requires_grad_(False)

    def forward(self, x):
        self.trained.weight.data, self.frozen.weight.data = self.frozen.weight.data, self.trained.weight.data
        return self.frozen(self.trained(x))


class SwappingTwice(Swapping):
    """Backward swaps them again."""

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Reloading(nn.Linear):
    def forward(self, x):
        self.load_state_dict({"bias": self.bias * 0.9}, strict=False)
        return super().forward(x)


def writing_layers():
    torch.manual_seed(0)
    layers = Clamped(6, 6), Binary(6, 6), WrittenLate(6)
    return nn.Sequential(nn.Embedding(VOCABULARY, 6), *layers, nn.Linear(6, VOCABULARY)).double()


@pytest.mark.parametrize("make", [Contrastive, writing_layers])
def test_writes_inside_the_forward_pass(comm, make):
    assert_trains_alike(make(), comm)


@pytest.mark.parametrize("layer", [Transposed, AssignedLate, Reloading, Swapping, SwappingTwice])
def test_assigning_weights_that_backward_needs(comm, layer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 6), layer(6, 6), nn.Linear(6, VOCABULARY))
    assert_trains_alike(model.double(), comm)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("stage", [0, 1, 2])  # at stage 3, to read the old one raises
def test_an_old_weight_that_a_pass_keeps(comm, stage, mode):
    def halve(module, args):
        kept.append(module.weight.data)
        module.weight.data = module.weight.data / 2
        module.bias.data = module.bias.data.view(1, -1)

    kept, model = [], nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_pre_hook(halve)
    weight = pl.full_state_dict(pl.shard(model, comm, stage=stage))["0.weight"]
    with mode():
        model(torch.ones(1, 4, device=comm.device))
    assert torch.equal(kept[0].cpu(), weight)
    assert torch.equal(pl.full_state_dict(model)["0.weight"], weight / 2)


def muon_and_adamw(parameters, **options):
    parameters = list(parameters)
    muon = torch.optim.Muon([x for x in parameters if x.ndim == 2], lr=0.05, **options)
    others = ADAMW([x for x in parameters if x.ndim != 2])
    muon.register_step_post_hook(lambda *_: (others.step(), others.zero_grad()))
    return muon


@pytest.mark.sizes(1, 2, 3)
@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}], ids=["plain", "other"]
)
def test_muon(comm, options):
    assert_trains_alike(tiny(), comm, optimizer=functools.partial(muon_and_adamw, **options))


@pytest.mark.sizes(4)
@pytest.mark.parametrize(("replicate", "tp"), [(2, 1), (1, 2)])
def test_muon_on_a_mesh(comm, replicate, tp):
    with pl.Mesh(comm, dp_replicate=replicate, tp=tp) as mesh:
        split = (lambda model: pl.tensor_parallel(model, mesh, PLAN)) if tp > 1 else None
        assert_trains_alike(tiny(), mesh, [0, 3], muon_and_adamw, prepare=split)


@pytest.mark.host
@AT_EACH_STAGE
def test_muon_orthogonalizes_each_matrix_on_one_rank_and_resumes(comm, stage, tmp_path):
    def matrices_only(model):
        return torch.optim.Muon([x for x in model.parameters() if x.ndim == 2], lr=0.05)

    model, alone = pl.shard(tiny(), comm, stage=stage), tiny()
    optimizer, shapes, real = matrices_only(model), [], torch.optim._muon._zeropower_via_newtonschulz
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.optim._muon, real.__name__, lambda x, *args: shapes.append(list(x.shape)) or real(x, *args))
        backward(model, batch(0, *rank_in(comm)))
        optimizer.step()
    first, second = comm.all_gather_json(shapes)
    assert sorted(first + second) == sorted(list(x.shape) for x in alone.parameters() if x.ndim == 2)
    assert abs(len(first) - len(second)) <= 1 and model.embed.weight.grad is not None

    pl.save_checkpoint(tmp_path, model, optimizer)
    resumed = pl.shard(tiny(seed=1), comm, stage=3 - stage)
    optimizer = matrices_only(resumed)
    pl.load_checkpoint(tmp_path, resumed, optimizer)
    assert_same(train(resumed, optimizer, rank_in(comm), [1, 2]), train(alone, matrices_only(alone), ["cpu"]))


@pytest.mark.host
@pytest.mark.parametrize("make", [ADAMW, muon_and_adamw])
def test_a_step_with_a_closure(comm, make):
    def loop(wrap, where):
        model = wrap(tiny())
        optimizer = make(model.parameters())
        assert optimizer.step(lambda: backward(model, batch(0, *where)) or 7) == 7
        optimizer.step(closure=lambda: backward(model, batch(1, *where)))
        return pl.full_state_dict(model)

    assert_loops_alike(comm, 3, loop)


@pytest.mark.host
def test_an_optimizers_own_hooks_come_before_muon(comm):
    def make(parameters):
        optimizer = muon_and_adamw(parameters := list(parameters))
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(parameters, 0.01))
        return optimizer

    assert_trains_alike(tiny(), comm, [0, 3], make)


@pytest.mark.gpu
def test_a_moving_average_that_a_captured_step_updates(comm):
    def loop(wrap, where):
        model, average = wrap(tiny()), wrap(tiny().requires_grad_(False))
        optimizer = SGD(model.parameters())

        def step(ids):
            optimizer.zero_grad()
            backward(model, ids)
            optimizer.step()
            torch._foreach_lerp_([x.data for x in average.parameters()], [x.data for x in model.parameters()], 0.5)

        step = pl.capture_step(step, model, optimizer) if len(where) > 1 else step
        return [step(batch(number, *where)) or logits_of(average, where).float() for number in range(5)]

    assert_loops_alike(comm, 1, loop)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.weight.scale + self.weight.new_ones(1).type_as(self.bias)


@pytest.mark.host
@AT_EACH_STAGE
def test_attributes_of_a_parameter_and_its_use_as_a_template(comm, stage):
    def loop(wrap, where):
        torch.manual_seed(0)
        model = Scaled(2, 2)
        model.weight.scale = 3
        weight = wrap(model).weight
        x = torch.ones(5, 2).to(weight).type_as(weight) + weight.new_zeros(5, 2)
        return model(x), x.sum()

    assert_loops_alike(comm, stage, loop)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            momentum = self.state[x].setdefault("momentum", torch.zeros_like(x))
            x.data -= 0.01 * (0.9 * momentum + 0.1 * x.grad).tanh()
            momentum.lerp_(x.grad, 0.5)


def tame_gradients(model, ids):
    backward(model, ids)
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    for x in model.parameters():
        x.grad[x.grad < -0.04] = 0
        x.grad.data = torch.where(x.grad.isfinite(), x.grad, 0) / 2


@pytest.mark.host
def test_elementwise_work_is_right_and_gets_no_warning(comm):
    assert_trains_alike(tiny(), comm, optimizer=Lion, run=tame_gradients)


@pytest.mark.host
@pytest.mark.parametrize("name", ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"])
def test_the_state_of_one_process_may_be_loaded(comm, name):
    make = functools.partial(getattr(torch.optim, name), lr=0.01)
    alone = tiny()
    optimizer = make(alone.parameters())
    model = pl.shard(copy.deepcopy(train(alone, optimizer, ["cpu"])), comm)
    loaded = make(model.parameters())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(train(model, loaded, rank_in(comm)), train(alone, optimizer, ["cpu"]))


@AT_EACH_STAGE
def test_writes_inside_gathered_through_parameters_taken_before(comm, stage):
    def edit(model, parameters):
        for x in parameters:
            x.mul_(0.5)
            x.data[:3] = x.data.norm()
        parameters[1].data = parameters[1].flip(0)
        return logits_of(model, [comm.device])

    model, alone = pl.shard(tiny(), comm, stage=stage), tiny().to(comm.device)
    parameters = list(model.parameters())
    with torch.no_grad():
        expected = edit(alone, list(alone.parameters()))
        with pl.gathered(model):
            torch.testing.assert_close(edit(model, parameters), expected)
    torch.testing.assert_close(logits_of(model, [comm.device]), expected)
    assert_same(model, alone)


@pytest.mark.host
@AT_EACH_STAGE
def test_swapping_by_assignment_inside_gathered(comm, stage):
    model, other = pl.shard(tiny(), comm, stage=stage), pl.shard(tiny(seed=1), comm, stage=stage)
    kept = [x.detach() for x in tiny(seed=2).parameters()]
    for seed in (2, 0):
        with pl.gathered(model):
            swap_by_assignment(model.parameters(), kept)
        assert_same(model, tiny(seed=seed), 0)
    with pl.gathered(model), pl.gathered(other):
        for x, y in zip(model.parameters(), other.parameters(), strict=True):
            x.data, y.data = y.data, x.data
    assert_same(model, tiny(seed=1), 0)
    assert_same(other, tiny(seed=0), 0)


def assert_edits_alike(alone, comm, stage, edit):
    model = pl.shard(copy.deepcopy(alone), comm, stage=stage)
    with torch.no_grad():
        edit(alone)
        with pl.gathered(model):
            edit(model)
    assert_same(model, alone, 0)


@AT_EACH_STAGE
def test_weights_that_leave_their_place_inside_gathered(comm, stage):
    def assign(x, value):
        x.data = value

    def edit(model):
        model(torch.ones(3, 4, device=comm.device))  # on a GPU, it moves all its weights into a buffer for cuDNN
        model.bias_hh_l0.mul_(2)
        model.bias_ih_l0.set_(model.bias_ih_l0.flip(0))
        model.weight_hh_l0.data = model.weight_hh_l0.data.t()
        torch.compile(assign, backend="aot_eager")(model.weight_ih_l0, model.weight_ih_l0.flip(0))

    torch.compiler.reset()
    torch.manual_seed(0)
    assert_edits_alike(nn.RNN(4, 4).to(comm.device), comm, stage, edit)


@AT_EACH_STAGE
def test_any_view_of_an_old_weight_can_be_swapped_back_inside_gathered(comm, stage):
    def edit(model):
        first, second, third = model
        ones = torch.ones_like(first.weight)
        old = first.weight.data.view(-1)
        first.weight.data = ones
        first.weight.data = old.view(4, 4)
        old = second.weight.data
        second.weight.set_(ones)
        second.weight.data = old
        assert ones.eq(1).all()
        first.bias, second.bias = nn.Parameter(second.bias.data), nn.Parameter(first.bias.data)
        third.weight.set_(third.weight.view(4, 1).t())  # only the stride of its one row changes

    torch.manual_seed(0)
    assert_edits_alike(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)), comm, stage, edit)


@pytest.mark.host
@AT_EACH_STAGE
def test_parameters_taken_in_an_earlier_block(comm, stage):
    model = pl.shard(tiny(), comm, stage=stage)
    with pl.gathered(model):
        parameters = list(model.parameters())
    with pl.gathered(model):
        for x, other in zip(parameters, tiny(seed=1).parameters(), strict=True):
            x.data = other / 2
            x.data.mul_(2)
    assert_same(model, tiny(seed=1), 0)


@pytest.mark.host
@AT_EACH_STAGE
def test_weights_that_are_put_back_in_the_same_block_keep_their_masters(comm, stage):
    model = pl.shard(tiny(), comm, stage=stage, param_dtype=torch.bfloat16)
    with pl.gathered(model):
        old = model.state_dict()
        model.load_state_dict({name: x / 2 for name, x in old.items()}, assign=True)
        model.load_state_dict(old, assign=True)
    assert_same(model, tiny(), 0)


@AT_EACH_STAGE
def test_casting_and_moving_a_model_inside_gathered(comm, stage):
    model, alone, where = pl.shard(tiny().float(), comm, stage=stage), tiny().float(), rank_in(comm)
    ids = batch(0, "cpu")
    backward(model, batch(0, *where))
    backward(alone, ids)
    with pl.gathered(model), torch.no_grad():
        assert torch.equal(model.to("cpu", torch.float64)(ids), copy.deepcopy(alone).double()(ids))
        assert model.state_dict()["head.weight"].dtype == torch.float64
    assert_same(model, alone, 0)
    for each in (model, alone):
        SGD(each.parameters(), fused=True).step()
    assert_same(model, alone, 1e-5)


@pytest.mark.parametrize("stage", [1, 3])
def test_evaluating_an_average_in_fp32_inside_gathered(comm, stage):
    torch.manual_seed(0)
    average, x = nn.Linear(4, 4).to(comm.device), torch.randn(4, device=comm.device)
    model = pl.shard(nn.Linear(4, 4), comm, stage=stage, param_dtype=torch.bfloat16)
    with on_shards(), pl.gathered(model):
        model.weight.data, model.bias.data = average.weight.data, average.bias.data
        assert torch.equal(model(x), average(x))


class CastsForItsHead(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.body = nn.Linear(4, 2), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.body(x).to(self.head.weight.dtype))


@pytest.mark.parametrize("stage", [0, 3])
def test_evaluating_with_an_fp32_head_inside_gathered(comm, stage):
    alone, x = CastsForItsHead().to(comm.device, torch.bfloat16), torch.randn(4, device=comm.device)
    alone.head.float()
    model = pl.shard(CastsForItsHead(), comm, stage=stage, param_dtype=torch.bfloat16)
    with on_shards(), pl.gathered(model):
        model.head.float()
        assert torch.equal(model(x), alone(x.bfloat16()))


@pytest.mark.parametrize("stage", [0, 3])
def test_exporting_leaves_the_gradients_alone(comm, stage):
    model, x = pl.shard(nn.Linear(4, 4), comm, stage=stage), torch.randn(4, device=comm.device)
    model(x).sum().backward()
    with on_shards():
        before = [(p.grad.data_ptr(), p.grad.tolist()) for p in model.parameters()]
    with pl.gathered(model):
        assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
        model.half().float()
    with on_shards():
        assert [(p.grad.data_ptr(), p.grad.tolist()) for p in model.parameters()] == before


@AT_EACH_STAGE
def test_gradients_inside_gathered(comm, stage):
    def run(model, ids, block=pl.gathered):
        backward(model, ids)
        with block(model):
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            model.layers[0].zero_grad()
            del model.head.bias.grad
        backward(model, ids.flip(1))

    assert_trains_alike(tiny(), comm, [stage], run=run, reference=functools.partial(run, block=nullcontext))


@pytest.mark.host
@AT_EACH_STAGE
def test_a_detached_weight_can_be_swapped_back_in_a_later_block(comm, stage):
    model = pl.shard(tiny(), comm, stage=stage)
    weight = model.head.weight
    with pl.gathered(model):
        old = weight.detach()
        weight.data = torch.zeros_like(weight)
    with pl.gathered(model):
        weight.data = old
    assert_same(model, tiny(), 0)


class OwnParameter(nn.Parameter):
    pass


@AT_EACH_STAGE
def test_a_new_parameter_may_be_made_of_a_weight(comm, stage):
    def rewrap(weight):
        new = nn.Parameter(weight, requires_grad=False)
        assert isinstance(new, nn.Parameter) and weight.requires_grad and not new.requires_grad
        assert torch.equal(new, weight)
        assert isinstance(copy.deepcopy(new), nn.Parameter)
        rewrapped.append(type(weight))

    rewrapped, x = [], torch.ones(4, device=comm.device)
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda module, *_: rewrap(module.weight))
    weight = pl.shard(model, comm, stage=stage).weight
    expected = model(x)
    with on_shards():
        rewrap(weight)
    with pl.gathered(model):
        rewrap(weight)
        rewrap(model.weight)
        assert type(OwnParameter(model.weight)) is OwnParameter
        nn.utils.parametrizations.weight_norm(model)
        torch.testing.assert_close(nn.functional.linear(x, model.weight, model.bias), expected)
        nn.utils.parametrize.remove_parametrizations(model, "weight")
    assert len(set(rewrapped)) == 4
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_compiled_unit_that_detaches_its_weights(comm, stage):
    def forward(layer, x):
        return x @ (layer.weight + layer.weight.detach()).T + layer.bias + layer.bias.data

    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4).to(comm.device), torch.ones(4, device=comm.device)
    expected = 2 * model(x)
    model.forward = functools.partial(torch.compile(forward, backend="aot_eager", fullgraph=True), model)
    pl.shard(model, comm, stage=stage)
    torch.testing.assert_close(model(x), expected)
    model(x).sum().backward()
    with pl.gathered(model), torch.no_grad():
        torch.testing.assert_close(model(x), expected)


@AT_EACH_STAGE
def test_all_ranks_take_what_one_writes_inside_gathered(comm, stage):
    model, alone = pl.shard(tiny(), comm, stage=stage), tiny()
    with pl.gathered(model):
        for rank, name in enumerate(("embed", "layers.1.up")):
            alone.get_submodule(name).weight.data.neg_()
            if rank == comm.rank:
                model.get_submodule(name).weight.data.neg_()
        for each in (alone, model)[: 1 + comm.rank]:
            each.state_dict()["head.bias"].data.add_(1)  # which no version shows
    assert_same(model, alone, 0)
    assert pl.check_model(model) == []


class Keeping(nn.Module):
    """It keeps activations: before its units, between them and after them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(VOCABULARY, 4), nn.LayerNorm(4), nn.Linear(4, 2)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, ids):
        self.kept = [self.embed(ids)]
        for layer in (*self.layers, self.norm):
            self.kept.append(layer(self.kept[-1]))
        return self.head(self.kept[-1])


@pytest.mark.parametrize("index", [0, 1, 3])
def test_a_loss_from_an_activation_that_the_root_keeps(comm, index):
    def run(model, ids):
        model(ids)
        model.kept.pop(index).sin().mean().backward()
        del model.kept

    model = Keeping().double()
    model.embed.requires_grad_(index != 1)  # then only a unit's weights come before the activation
    assert_trains_alike(model, comm, run=run, find_unused=True)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("rows", torch.tensor(0))

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


def test_buffers_that_each_rank_counts_in(comm):
    x = torch.ones(1 + comm.rank, 2, device=comm.device)
    model = pl.shard(Counting(), comm, broadcast_buffers=False)
    for _ in range(3):
        model(x).sum().backward()
    assert comm.all_reduce(model.rows).item() == 9

    loss = pl.shard(Counting(), comm)(x).sum()
    if comm.rank:
        with pytest.warns(pl.ShardWarning, match=r"a buffer \(one of rows\) differs.*broadcast_buffers=False"):
            loss.backward()
    else:
        loss.backward()

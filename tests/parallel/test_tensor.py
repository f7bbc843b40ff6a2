"""The reference is always the same model, unsplit."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pynccl_lite as pl
from pynccl_lite import parallel

from .models import PLAN, VOCABULARY, Tiny, greedy, hugging_face, tokens

SAVING = {"context_fn": parallel.save_collectives}


def assert_trains_alike(split, unsplit, ids, run=lambda model, ids: model(ids), rate=0.05, **tolerance):
    """A wrong gradient of any parameter shows in the outputs after it."""
    history = []
    for model in (split, unsplit):
        optimizer, outputs = torch.optim.SGD(model.parameters(), rate), []
        for _ in range(3):
            outputs.append(logits := run(model, ids))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten()).backward()
            optimizer.step()
        history.append(torch.stack(outputs))
    torch.testing.assert_close(*history, **tolerance)
    assert (history[1][2] - history[1][0]).abs().max() > 0.1


def test_every_style_computes_and_learns_as_the_unsplit_model(comm):
    unsplit = Tiny().double().to(comm.device)
    split = Tiny(seed=comm.rank).double()  # split on the CPU, and from other weights than rank 0's
    assert pl.tensor_parallel(split, comm, PLAN).to(comm.device) is split
    assert split.head.weight is split.embed.weight
    assert split.state_dict().keys() == unsplit.state_dict().keys()
    up = split.layers[0].up
    assert isinstance(up, nn.Linear)
    assert up.weight.untyped_storage().nbytes() == up.out_features * 24 * 8 == 48 * 24 * 8 // comm.world_size
    ids = tokens(comm.device)
    with torch.inference_mode():
        torch.testing.assert_close(split(ids), unsplit(ids))
    assert_trains_alike(split, unsplit, ids)


@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("compiled", "checkpointing", "calls"),
    [(True, None, 8), (False, {}, 12), (False, SAVING, 8), (True, SAVING, 8)],
    ids=["compiled", "checkpointed", "saving", "compiled and saving"],
)
def test_training_compiled_or_checkpointed(comm, compiled, checkpointing, calls):
    unsplit, ids = Tiny(depth=1).double().to(comm.device), tokens(comm.device)
    split = pl.tensor_parallel(copy.deepcopy(unsplit), comm, PLAN)

    def step(ids):
        return split(ids) if checkpointing is None else checkpoint(split, ids, use_reentrant=False, **checkpointing)

    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    before = comm.history()[-1]["sequence"]
    assert_trains_alike(split, unsplit, ids, lambda model, ids: (step if model is split else model)(ids))
    assert calls - 1 <= (comm.history()[-1]["sequence"] - before) / 3 <= calls  # the last need not be recomputed


@pytest.mark.sizes(4)
def test_each_group_of_a_mesh_splits_a_model_of_its_own(comm):
    with pl.Mesh(comm, tp=2) as mesh:
        split = pl.tensor_parallel(Tiny(seed=comm.rank).double().to(comm.device), mesh, PLAN)
        ids, unsplit = tokens(comm.device), Tiny(seed=comm.rank // 2 * 2).double().to(comm.device)
        torch.testing.assert_close(split(ids), unsplit(ids))


@pytest.mark.parametrize("split_input", [False, True])
def test_unreduced_outputs_sum_to_the_output_with_one_bias(comm, split_input):
    torch.manual_seed(0)
    unsplit = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 5)).double().to(comm.device)
    x = torch.randn(3, 5).double().to(comm.device)
    plan = {"2": parallel.Rowwise(split_input, reduce=False)} | ({} if split_input else {"0": "colwise"})
    split = pl.tensor_parallel(copy.deepcopy(unsplit), comm, plan)
    before = comm.history()[-1:]
    with torch.no_grad():
        term, expected = split(x), unsplit(x)
    assert [call["sequence"] for call in comm.history()[-1:]] == [call["sequence"] for call in before]
    torch.testing.assert_close(comm.all_reduce(term), expected)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_an_unreduced_layer_compiles_and_refuses_gradients_on_every_rank(comm):
    layer = pl.tensor_parallel(nn.Sequential(nn.Linear(4, 3)), comm, {"0": parallel.Rowwise(reduce=False)})
    x = torch.ones(1, 2)
    for needs_gradient in (x, *layer.requires_grad_(False).parameters()):
        needs_gradient.requires_grad_(True)
        pytest.raises(pl.ArgumentError, layer, x).match(r"reduce=False.* expected torch.no_grad")
        needs_gradient.requires_grad_(False)
    frozen = layer(x)
    with torch.no_grad():
        compiled = torch.compile(layer.requires_grad_(True), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(x), frozen)


class Grouped(nn.Module):
    """Four heads of queries, and two of keys and of values, in one projection."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(5, 24), nn.Linear(12, 5)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, 3)).transpose(1, 2)
        quarter = heads.shape[1] // 4
        q, k, v = heads.split([2 * quarter, quarter, quarter], 1)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


@pytest.mark.host
@pytest.mark.sizes(2)
def test_packed_projections_of_unequal_widths_and_a_split_in_two_steps(comm):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    torch.manual_seed(0)
    unsplit, x = Grouped(), torch.randn(2, 6, 5)
    with_head_counts = copy.deepcopy(unsplit)
    vars(with_head_counts).update(head_dim=3, num_heads=4, num_kv_heads=2)
    for split, style in (
        (copy.deepcopy(unsplit), parallel.Colwise(parts=(4, 2, 2), head_dim=3)),
        (with_head_counts, "packed_qkv"),
    ):
        pl.tensor_parallel(split, comm, {"qkv": style})
        split.qkv = checkpoint_wrapper(split.qkv)  # whose name for a parameter is not the state_dict's
        pl.tensor_parallel(split, comm, {"out": "rowwise"})
        torch.testing.assert_close(split(x), unsplit(x))
    with torch.autocast("cpu"):
        assert split(x).dtype == unsplit(x).dtype == torch.bfloat16


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_model_split_on_the_meta_device_is_filled_by_a_sync(comm):
    with torch.device("meta"):
        split = pl.tensor_parallel(Tiny(), comm, PLAN)
    split.to_empty(device="cpu")
    for source in range(2):  # each rank in turn stands for a trainer, with the unsplit model
        pl.broadcast_weights(Tiny(seed=5) if comm.rank == source else split, comm, source, buffer_bytes=100)
    torch.testing.assert_close(split(tokens("cpu")), Tiny(seed=5)(tokens("cpu")))


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_model_may_have_been_used_or_made_for_inference(comm):
    unsplit, ids = Tiny().double(), tokens("cpu")
    used = copy.deepcopy(unsplit)
    earlier = used(ids)
    with torch.inference_mode():
        made_there, split_there = copy.deepcopy(unsplit), pl.tensor_parallel(used, comm, PLAN)
    with torch.no_grad():
        torch.testing.assert_close(pl.tensor_parallel(made_there, comm, PLAN)(ids), earlier)
    assert_trains_alike(split_there, unsplit, ids)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_ranks_that_differ_on_the_plan_all_raise(comm):
    model = Tiny()
    pytest.raises(pl.MismatchError, pl.tensor_parallel, model, comm, {f"layers.{comm.rank}.up": "colwise"})
    error = pl.ArgumentError if comm.rank else pl.MismatchError
    pytest.raises(error, pl.tensor_parallel, model, comm, {"x": "colwise"} if comm.rank else PLAN).match(
        "names no module"
    )


@pytest.mark.host
@pytest.mark.sizes(1)
def test_what_a_ready_plan_or_the_meta_device_leaves_out_is_warned_of(comm):
    model = hugging_face("llama")
    model.model.layers[1].mlp.act_fn = nn.PReLU()
    with pytest.warns(RuntimeWarning, match="leaves out model.layers.1.mlp.act_fn.weight and 0 more"):
        pl.tensor_parallel(model, comm)
    with pytest.warns(RuntimeWarning, match="no state_dict holds model.rotary_emb.inv_freq"):
        pl.tensor_parallel(hugging_face("llama").to("meta"), comm)


@pytest.mark.host
@pytest.mark.sizes(3)
def test_a_token_outside_the_vocabulary_fails_on_every_rank(comm):
    split = pl.tensor_parallel(Tiny(), comm, PLAN)
    for token in (-1, VOCABULARY):
        pytest.raises(IndexError, split, torch.tensor([[1, token]]))


@pytest.mark.host
@pytest.mark.sizes(4)
def test_a_plan_that_cannot_hold_is_refused_and_changes_nothing(comm):
    model = Tiny(seed=comm.rank, width=12)
    model.extra = nn.ModuleDict({"odd": nn.Linear(6, 7), "torch": nn.MultiheadAttention(8, 4)})
    before, up = copy.deepcopy(model.state_dict()), {"layers.*.up": parallel.Colwise(head_dim=1)}
    for plan, message in (
        ({"layers.*.qkv": "packed-qkv"}, "layers.0.qkv has 6 heads of 2, expected a multiple of 4"),
        ({"extra.odd": "colwise"}, "extra.odd has 7 outputs, expected a multiple of 4"),
        ({"extra.odd": "rowwise"}, "extra.odd has 6 inputs"),
        ({"extra.odd": "packed_qkv"}, "7 outputs, which cannot be cut as 1 : 1 : 1"),
        ({"extra.odd": "embedding"}, "is a Linear, expected an nn.Embedding"),
        ({"extra.torch.out_proj": "rowwise"}, "uses its weights without calling it"),
        ({"layers.0": "colwise"}, "is a Block, expected a plain nn.Linear"),
        ({"embed": "embedding"}, "head.weight is tied to embed.weight"),
        ({"layers.*.dwn": "rowwise"}, "names no module; there is 'layers.[01].down'"),
        ({"*.down": "rowwise"}, "names no module"),
        ({"layers.0.up": "rowwise"}, "two styles"),
        ({"head": "columns"}, "'columns', expected one of colwise, rowwise"),
    ):
        pytest.raises(pl.ArgumentError, pl.tensor_parallel, model, comm, up | plan).match(message)
    pytest.raises(pl.ArgumentError, pl.tensor_parallel, model, comm).match("no ready plan for a Tiny")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    pl.tensor_parallel(model, comm, up)
    pytest.raises(pl.ArgumentError, pl.tensor_parallel, model, comm, up).match("split already")


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_module_that_counts_its_heads_is_checked_and_warned_of(comm):
    model = nn.ModuleDict({"q": nn.Linear(6, 6)})
    model.n_heads = 3
    pytest.raises(pl.ArgumentError, pl.tensor_parallel, model, comm, {"q": "colwise"}).match(r"3 heads \(n_heads")
    model.n_heads = 2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pl.tensor_parallel(model, comm, {"q": "colwise"})
    assert "divide it by 2" in str(caught[0].message)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "gemma2", "phi3"])
def test_ready_plans_decode_and_learn_as_the_unsplit_model(comm, kind):
    unsplit = hugging_face(kind).to(comm.device)
    split, ids = pl.tensor_parallel(copy.deepcopy(unsplit), comm), tokens(comm.device)
    assert sum(map(torch.numel, split.parameters())) < (
        unsplit.num_parameters() * (0.8 if kind == "gpt2" else 0.55)  # GPT-2's positions are not split
    )
    assert greedy(split, ids[:, :4], 6) == greedy(unsplit, ids[:, :4], 6)
    assert_trains_alike(split, unsplit, ids, lambda model, ids: model(ids).logits, rate=0.01, atol=1e-3, rtol=1e-3)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_ready_plans_refuse_what_they_cannot_split(comm):
    with_experts = hugging_face("llama")
    with_experts.config.base_model_tp_plan = {"layers.*.mlp": "moe_tp_experts"}
    for model, message in (
        (hugging_face("llama", num_attention_heads=1, num_key_value_heads=1), "q_proj has 1 heads of 8, expected a"),
        (hugging_face("gpt2", num_attention_heads=1), "c_attn has 1 heads of 32"),
        (with_experts, r"style of 'model.layers.\*.mlp' is 'moe_tp_experts'"),
    ):
        pytest.raises(pl.ArgumentError, pl.tensor_parallel, model, comm).match(message)


def decode_with_distilgpt2(comm, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(folder)("The capital of France is", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = greedy(model, prompt, 16)
    return greedy(pl.tensor_parallel(model, comm), prompt, 16), expected, model.num_parameters()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_distilgpt2_gives_the_same_tokens(ranks):
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            path = hf_hub_download("distilbert/distilgpt2", name)
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    for actual, expected, parameters in ranks(decode_with_distilgpt2, path.rpartition("/")[0]):
        assert actual == expected and len(set(actual[0])) > 5
        assert parameters < 42e6  # of 82 million

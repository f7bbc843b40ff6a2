import json
import math
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import pynccl_lite as pl

from .runs import CORPUS, EXAMPLES, HELD_OUT, assert_alike, bigram, column, run, weights

OWN = {"name": "tests.training.runs:bigram", "kwargs": {}}
DROPOUT = {"kwargs": {"width": 32, "layers": 2, "heads": 2, "dropout": 0.2}}


def alone(comm, folder, name="alone", **sections):
    with comm.split(comm.rank) as own:
        if comm.rank == 0:
            run(own, folder, name, **sections)
    comm.barrier()
    return folder / name


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize("kind", ["adamw", "adam", "sgd"])
def test_it_is_the_plain_loop(comm, tmp_path, kind):
    """With 10 rows, which 3 ranks and micro-batches of 3 do not divide."""
    options = {"momentum": 0.5} if kind == "sgd" else {"betas": (0.8, 0.9), "eps": 1e-4}
    schedule = {"warmup_steps": 2, "schedule": "linear", "min_lr_ratio": 0.2}
    folder = run(
        comm,
        tmp_path,
        model=OWN,
        data={"shuffle_window": 0, "eval": str(HELD_OUT)},
        optimizer={"name": kind, "lr": 0.05, "weight_decay": 0.1, "eps": None, **options, **schedule},
        training={"global_batch_size": 10, "micro_batch_size": 3, "max_grad_norm": 0.2, "seed": 7, "eval_every": 4},
    )
    torch.manual_seed(7)
    model, rates = bigram(), [0.025, 0.05, 0.05, 0.04, 0.03, 0.02]
    groups = [{"params": [x for x in model.parameters() if x.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[kind](groups, **options)
    text, held = (torch.tensor([*path.read_bytes().rstrip(b"\n"), 0]) for path in (CORPUS, HELD_OUT))
    expected = {"loss": [], "grad_norm": [], "eval_loss": [], "lr": rates, "tokens": list(range(160, 961, 160))}
    for step, lr in enumerate(rates):
        ids = text[160 * step : 160 * step + 161]
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(ids[:-1]), ids[1:])).backward()
        expected["loss"].append(loss.item())
        expected["grad_norm"].append(nn.utils.clip_grad_norm_(model.parameters(), 0.2).item())
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        if step in (3, 5):
            expected["eval_loss"].append(nn.functional.cross_entropy(model(held[:-1]), held[1:]).item())
    assert min(expected["grad_norm"]) > 0.2
    torch.testing.assert_close({name: column(folder, name) for name in expected}, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(weights(folder), dict(model.state_dict()), atol=2e-5, rtol=0)
    assert column(folder, "eval_tokens") == [len(held) - 1] * 2


@pytest.mark.sizes(1, 2)
def test_the_loss_falls_alike_under_every_strategy(comm, tmp_path):
    reference = alone(comm, tmp_path, flags={"strategy": "ddp"})
    assert column(reference)[-1] < column(reference)[0] - 1
    for strategy, stage in {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "FSDP": 3, "deepspeed": 2}.items():
        folder = run(comm, tmp_path, strategy, {"strategy": strategy}, training={"micro_batch_size": 4})
        assert f"stage: {stage}" in (folder / "resolved.yaml").read_text()
        assert_alike(folder, reference)


@pytest.mark.sizes(4)
def test_meshes(comm, tmp_path):
    reference = alone(comm, tmp_path)
    for name, mesh in {"tp": {"tp_size": 2, "activation_checkpointing": True}, "hybrid": {"dp_replicate": 2}}.items():
        assert_alike(run(comm, tmp_path, name, distributed=mesh), reference)
    assert len(list((tmp_path / "hybrid/latest").glob("rank*"))) == 2


@pytest.mark.sizes(4)
def test_more_ranks_than_key_value_heads(comm, tmp_path):
    model = {"kwargs": {"width": 32, "layers": 1, "heads": 4, "kv_heads": 2}}
    reference = alone(comm, tmp_path, model=model)
    split = run(comm, tmp_path, "split", model=model, distributed={"tp_size": 4})
    assert_alike(split, reference)
    torch.testing.assert_close(column(split, "grad_norm"), column(reference, "grad_norm"), atol=0, rtol=1e-3)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_resumed_run_is_the_unbroken_one(comm, tmp_path, dtype):
    """Across windows and epochs, with dropout."""
    sections = {"model": DROPOUT, "data": {"train": [str(HELD_OUT)] * 2, "shuffle_window": 8}}
    sections |= {"distributed": {"model_dtype": dtype}, "checkpoint": {"every": 2, "keep_last": 2}}
    whole = run(comm, tmp_path, "whole", **sections)
    for stop_after, kept in ((1, [1]), (2, [2, 3]), (None, [4, 6]), (None, [4, 6])):
        torch.manual_seed(random.randrange(1000))
        parts = run(comm, tmp_path, "parts", stop_after=stop_after, **sections)
        assert sorted(os.listdir(parts / "checkpoints")) == [f"step-0000000{step}" for step in kept]
        comm.barrier()
    assert column(parts, "epoch") == [0, 0, 1, 1, 2, 2]
    assert_alike(parts, whole, 0)
    extras = [json.loads((each / "latest/manifest.json").read_text())["extra"] for each in (parts, whole)]
    assert extras[0]["scaler"] == extras[1]["scaler"] and bool(extras[0]["scaler"]) == (dtype == "fp16")


@pytest.mark.sizes(3)
def test_it_resumes_on_other_ranks_and_another_stage(comm, tmp_path):
    whole = alone(comm, tmp_path)
    with comm.split(int(comm.rank < 2)) as pair:
        if comm.rank < 2:
            run(pair, tmp_path, stop_after=3, distributed={"tp_size": 2})
    comm.barrier()
    assert_alike(run(comm, tmp_path, flags={"strategy": "zero1"}), whole)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_dropout_differs_by_rank_and_step(comm, tmp_path):
    drawn = []
    hook = nn.modules.module.register_module_forward_hook(
        lambda module, *_: drawn.append(torch.rand(()).item()) if isinstance(module, nn.Tanh) else None
    )
    with hook:
        run(comm, tmp_path, model=OWN)
    assert len({number for own in comm.all_gather_json(drawn) for number in own}) == 12


@pytest.mark.host
@pytest.mark.sizes(2)
def test_what_may_change_before_resuming(comm, tmp_path):
    folder = run(comm, tmp_path, model=OWN, stop_after=2)
    for section, match in (
        ({"data": {"seq_len": 8}}, "seq_len is 8, but in .* it is 16"),
        ({"model": {}}, "model.name"),
        ({"model": OWN | {"kwargs": {"width": 8}}}, "model.kwargs.width is 8"),
        ({"data": {"train": str(HELD_OUT)}}, "data.train"),
    ):
        with pytest.raises(pl.ArgumentError, match=match):
            run(comm, tmp_path, **{"model": OWN} | section)
    before = weights(folder)
    run(
        comm,
        tmp_path,
        model=OWN,
        training={"steps": 3},
        optimizer={"lr": 1e-9, "weight_decay": 1e9, "schedule": "constant"},
    )
    assert before["1.weight"].abs().max() > 0.1 > 1e-6 > weights(folder)["1.weight"].abs().max()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_bad_record_is_named_and_the_work_before_it_is_kept(comm, tmp_path):
    lines, path = [json.dumps({"prompt": f"{n}=", "completion": str(n)}) for n in range(72)], tmp_path / "data.jsonl"
    sections = {"model": OWN, "data": {"train": str(path), "shuffle_window": 0}}

    def write(lines):
        if comm.rank == 0:
            path.write_text("\n".join(lines))
        comm.barrier()

    write([*lines[:40], "{", *lines[41:]])
    with pytest.raises(pl.ArgumentError, match=r"data\.jsonl:41: it is not JSON"):
        run(comm, tmp_path, **sections)
    assert (tmp_path / "run/latest").resolve().name == "step-00000003"
    write(lines)
    assert_alike(run(comm, tmp_path, **sections), run(comm, tmp_path, "whole", **sections), 0)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_run_that_diverges_stops_and_keeps_its_checkpoint(comm, tmp_path):
    run(comm, tmp_path, model=OWN, stop_after=2)
    with pytest.raises(pl.Error, match=r"at step \d the loss is (nan|inf).* checkpoint of step 2 is kept"):
        run(comm, tmp_path, model=OWN, optimizer={"lr": 1e30, "weight_decay": 1})
    assert all(x.isfinite().all() for x in weights(tmp_path / "run").values())


@pytest.mark.host
@pytest.mark.sizes(1)
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(comm, tmp_path):
    sections = {"model": OWN, "checkpoint": {"every": 2}}
    folder = run(comm, tmp_path, stop_after=4, **sections)
    next((folder / "latest").glob("rank*")).write_bytes(b"")
    with pytest.raises(pl.CheckpointError, match=r"(?s)is cut or altered.*move \S*step-00000004 away"):
        run(comm, tmp_path, **sections)
    shutil.rmtree(folder / "checkpoints/step-00000004")
    (folder / "checkpoints/step-00000005").mkdir()  # as a kill in the middle of a save leaves it
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert_alike(run(comm, tmp_path, **sections), run(comm, tmp_path, "whole", **sections), 0)
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-00000004", "step-00000006"]


@pytest.mark.sizes(2)
def test_low_memory_keeps_the_batch(comm, tmp_path):
    plain, low = run(comm, tmp_path, "plain"), run(comm, tmp_path, "low", {"low_memory": True})
    assert column(low, "tokens") == column(plain, "tokens")
    assert 1e-6 < max(abs(a - b) for a, b in zip(column(low), column(plain), strict=True)) < 0.05


class FailsInEvaluation(nn.Embedding):
    fails = True

    def __init__(self):
        super().__init__(256, 256)
        self.eval()  # as from_pretrained leaves a model

    def forward(self, ids):
        return super().forward(ids if self.training or not self.fails else ids[:, -1])


@pytest.mark.host
@pytest.mark.sizes(1)
def test_a_failed_evaluation_loses_nothing_and_is_made_up_once(comm, tmp_path):
    sections = {"model": {"name": f"{__name__}:FailsInEvaluation", "kwargs": {}}, "data": {"eval": str(HELD_OUT)}}
    pytest.raises(pl.ArgumentError, run, comm, tmp_path, **sections).match("expected logits")
    assert (tmp_path / "run/latest").resolve().name == "step-00000006"
    with mock.patch.object(FailsInEvaluation, "fails", False):
        for _ in range(2):
            assert column(run(comm, tmp_path, **sections), "step") == [1, 2, 3, 4, 5, 6, 6]


@pytest.mark.host
@pytest.mark.sizes(1)
def test_other_peoples_files_stay(comm, tmp_path):
    for number, name in enumerate(("checkpoints/step-00001000/model.pt", "metrics.jsonl", "resolved.yaml")):
        (path := tmp_path / str(number) / name).parent.mkdir(parents=True)
        path.write_text("theirs")
        pytest.raises(pl.ArgumentError, run, comm, tmp_path, str(number), model=OWN).match("is another program's")
        assert path.read_text() == "theirs"
    sections = {"model": OWN, "checkpoint": {"keep_last": 1}}
    old = (run(comm, tmp_path, stop_after=1, **sections) / "latest").resolve()
    (old / "notes.txt").touch()
    run(comm, tmp_path, **sections)
    assert os.listdir(old) == ["notes.txt"]
    (branch := tmp_path / "branch/checkpoints").mkdir(parents=True)
    (branch / "step-00000006").symlink_to(tmp_path / "run/checkpoints/step-00000006")
    (theirs := branch.with_name("metrics.jsonl")).write_text("theirs")
    pytest.raises(pl.ArgumentError, run, comm, tmp_path, "branch", **sections).match("is another program's")
    theirs.unlink()
    run(comm, tmp_path, "branch", training={"steps": 7}, **sections)
    assert os.listdir(branch) == ["step-00000007"] and len(weights(tmp_path / "run")) == 5


@pytest.mark.host
@pytest.mark.sizes(1)
def test_a_checkpoint_of_version_1_resumes(comm, tmp_path):
    """The sample's data file has moved since, which does no harm."""
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "run/checkpoints/step-00000003")
    resumed, whole = (run(comm, tmp_path, name, model=OWN | {"kwargs": {"width": 2}}) for name in ("run", "whole"))
    torch.testing.assert_close(column(resumed), column(whole)[3:], atol=1e-5, rtol=0)


class Greedy(nn.Embedding):
    def __init__(self):
        super().__init__(256, 256)

    def forward(self, ids):
        return ids.new_empty(2**50)


@pytest.mark.sizes(1)
def test_running_out_of_memory_suggests_low_memory(comm, tmp_path):
    model = {"name": f"{__name__}:Greedy", "kwargs": {}}
    with pytest.raises(pl.Error, match="out of memory: add --low-memory, use --strategy zero3"):
        run(comm, tmp_path, flags={"strategy": "ddp"}, model=model)
    with pytest.raises(pl.Error, match="out of memory: use more ranks"):
        run(comm, tmp_path, flags={"low_memory": True}, model=model)


@pytest.mark.host
@pytest.mark.sizes(1)
def test_models_that_do_not_fit(comm, tmp_path):
    gemma = {"name": str(EXAMPLES / "tiny-gemma2"), "kwargs": {}, "tokenizer": "bytes"}
    for model, match in (
        ({"kwargs": {"widht": 8}}, r"did you mean model\.kwargs\.width"),
        ({"kwargs": {"width": 20}}, "width is 20, expected a multiple of 8"),
        (OWN | {"kwargs": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        (OWN | {"kwargs": {"outputs": 99}}, r"returned \(12, 16, 99\), expected logits of \(12, 16, 256\)"),
        (OWN | {"name": "tests.training.runs:trigram"}, "has no function or class trigram"),
        ({"name": "torch.nn:Tanh", "kwargs": {}}, "no parameter to train"),
        ({"name": "tests.parallel.models:Tiny", "kwargs": {}}, "256 tokens, expected at most 37"),
        (OWN | {"name": "tests.nowhere:f"}, "cannot be imported"),
        (gemma, "(?s)weights of .* cannot be found.*pretrained: false"),
        (gemma | {"tokenizer": None}, "tokenizer"),
        (gemma | {"kwargs": {"vocab_size": 99}}, "256 tokens, expected at most 99"),
        (gemma | {"kwargs": {"max_position_embeddings": 9}}, "seq_len is 16, expected at most 9"),
        (gemma | {"kwargs": {"atn_implementation": "eager"}}, "atn_implementation"),
        (gemma | {"kwargs": {"dtype": "bfloat16"}}, r"set distributed\.model_dtype"),
        (gemma | {"pretrained": False, "lora": {"target_modules": ["q_proj", "vproj"]}}, "'vproj', expected .*v_proj"),
    ):
        with pytest.raises(pl.ArgumentError, match=match):
            run(comm, tmp_path, model=model)


@pytest.mark.gpu
@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_cuda_graph_replays_the_same_run(comm, tmp_path, dtype):
    sections = {"model": DROPOUT, "data": {"eval": str(HELD_OUT)}}
    sections["training"] = {"steps": 9, "micro_batch_size": 3, "eval_every": 4}
    eager = run(comm, tmp_path, "eager", distributed={"model_dtype": dtype}, **sections)
    before = comm.history()[-1]["sequence"]
    for stop_after in (5, None):
        folder = run(
            comm, tmp_path, stop_after=stop_after, distributed={"model_dtype": dtype, "cuda_graph": True}, **sections
        )
    assert sum(call["operation"] == "replay" for call in comm.history() if call["sequence"] > before) == 3 + 2
    assert_alike(folder, eager, 1e-4 if dtype == "fp32" else 1e-2)
    assert math.isclose(column(folder, "eval_loss")[-1], column(eager, "eval_loss")[-1], abs_tol=1e-2)


@pytest.mark.gpu
@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    "keys",
    [
        {"compile": True},
        {"float8_recipe": "tensorwise"},
        {"float8_recipe": "rowwise", "tp_size": 2},
        {
            "float8_recipe": "tensorwise",
            "compile": True,
            "cuda_graph": True,
            "selective_activation_checkpointing": True,
        },
    ],
    ids="+".join,
)
def test_compile_and_float8_follow_the_curve(comm, tmp_path, keys):
    if "float8_recipe" in keys:
        pytest.importorskip("torchao")
    plain = run(comm, tmp_path, "plain", distributed={"model_dtype": "bf16"})
    other = run(comm, tmp_path, distributed={"model_dtype": "bf16"} | keys)
    assert 0 < max(abs(a - b) for a, b in zip(column(other), column(plain), strict=True)) < 0.1

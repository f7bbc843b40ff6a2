import itertools
import json
import time

import pytest
import yaml

import pynccl_lite as pl
from pynccl_lite.cluster.launch.placement import Placement
from pynccl_lite.training.config.arguments import TrainArguments, merge_config, resolve_config
from pynccl_lite.training.config.plan import apply_low_memory, make_plan
from pynccl_lite.training.config.schema import OptimizerConfig
from pynccl_lite.training.job import make_job
from pynccl_lite.training.step import learning_rate

LEAST = "data: a.txt\ntraining: {steps: 5}\n"
FULL = """\
# Größe
model:
  kwargs: {dropout: 1e-1, layers: 010}
data:
  train: [a.txt]
optimizer:
  lr: 1e-4
  schedule: linear
training:
  steps: 1_000
distributed:
  model_dtype: bf16
  fsdp_type: no_shard
  compile: true
"""


@pytest.fixture
def merge(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 1000)

    def merge(content=LEAST, **flags):
        for name, text in {"config": content, **flags}.items():
            if name.endswith("config"):
                text = json.dumps(text, indent="\t") if isinstance(text, dict) else text
                flags[name] = tmp_path / name
                flags[name].write_bytes(text if isinstance(text, bytes) else text.encode())
        return merge_config(TrainArguments(**flags))

    return merge


def planned(merged, ranks=1):
    return make_plan(merged, Placement(ranks, "cpu", False, 60))


def values(merged, *names):
    shown = resolve_config(merged).redacted()
    return [shown[section][key] for section, key in (name.split(".") for name in names)]


def test_configs_as_people_save_them(merge):
    expected = resolve_config(merge(FULL))
    assert (expected.optimizer.lr, expected.training.steps, expected.distributed.stage) == (0.0001, 1000, 0)
    assert expected.model.kwargs == {"dropout": 0.1, "layers": 10}
    forms = [FULL.replace("\n", "\r\n").encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-be")]
    forms += [FULL.replace("\n", "  \n\n"), f"---\n{FULL}checkpoint:\nenv:\n", expected.redacted()]
    changes = {"bf16": "torch.BFloat16", "no_shard": "NO-SHARD", "linear": "Linear", "true": "Yes", "1_000": "1E3"}
    forms += [FULL.replace(*change) for change in (*changes.items(), ("1e-4", "'0.0001'"), ("[a.txt]", "./*.txt"))]
    forms += [FULL.replace("  lr: 1e-4", "  <<: &a {lr: 1e-4}")]
    for form in forms:
        assert resolve_config(merge(form)).redacted() == expected.redacted(), form


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "match"),
    [
        (
            FULL.replace("schedule", "shedule"),
            r"config:8: optimizer.shedule is not a known key; did you mean optimizer.schedule\?",
        ),
        (LEAST + "optimizer: {learning_rate: 1}", r"did you mean optimizer.lr\?"),
        (FULL.replace("lr: ", "lr:\xa0"), "no-break space"),
        (LEAST + "lr: 1", r"config:3: lr is not a known key; did you mean optimizer.lr\?"),
        (LEAST.replace("data", "dta"), r"^\S+config:1: dta is not a known key; did you mean data\?$"),
        (LEAST + "checkpoint: {zzz: 1}", "expected one of every, keep_last"),
        (FULL.replace("1e-4", "0,001"), "config:7: optimizer.lr is '0,001', expected a valid number"),
        (FULL.replace("1e-4", "nan"), "optimizer.lr is 'nan'"),
        (FULL.replace("1_000", "yes"), "config:10: training.steps is True, expected a number"),
        (FULL.replace("bf16", "fp4"), "config:12: .* expected 'fp32', 'bf16' or 'fp16'"),
        (FULL.replace("a.txt", "b.txt"), "config:5: data.train: 'b.txt' does not exist"),
        (FULL.replace("a.txt", "b*.txt"), "matches no file"),
        (FULL.replace("[a.txt]", "."), "is no file|may be"),
        (FULL.replace("  lr", "\tlr"), "config:7: .*indent with spaces"),
        (FULL + "data: b.txt", "config:15: data is given twice, here and on line 4"),
        (FULL.encode("latin-1"), "config:1: it has bytes that are no text"),
        (FULL + "  float8_filter: '('", "config:15: .*expected a regular expression"),
        (FULL + "  cuda_graph: on\n  detect_anomaly: on", "detect_anomaly waits for the GPU"),
        (FULL + "  float8_recipe: rowwise", "config:15: .*needs a GPU"),
        (FULL + "  dp_shard: 2\n  tp_size: 3", "config:11: .*dp_replicate x dp_shard x tp = 1 x 2 x 3 = 6, expected 4"),
        (LEAST + "optimizer: adamw", "expected a section"),
        (LEAST + "optimizer: {momentum: 0.9}", "adamw has no momentum"),
        (LEAST + "model: {lora: true}", "needs a Hugging Face model"),
        (LEAST + "model: ./nowhere", "does not exist"),
        (LEAST + "env: clusetr", "expected one of cluster, debug, safe"),
        (LEAST + "env: {RANK: 1}", "for the launcher"),
        (LEAST + "x: !!python/object/apply:os.getcwd []", "config:3: this value cannot be read"),
        (LEAST + "x: [\n\n", "on line [35]"),
        (LEAST.replace("5", "5, epochs: 1"), "both steps and epochs"),
        (LEAST.replace("5", "5, eval_every: 1"), "no data.eval"),
        ("", "config:1: it is empty"),
        ("- a", "expected lines of the form"),
        (LEAST + "#" * 1_000_000, "larger than 1 MB"),
        (BOMB, "once its aliases are written out"),
        ("a: &a [*a]", "once its aliases are written out"),
        ("a: &a " + "x" * 500_000 + "\nb: [" + "*a, " * 9 + "]", "once its aliases are written out"),
        ("a: " + "[" * 400_000, "nested more than 32 deep"),
    ],
    ids=itertools.count(),
)
def test_bad_configs(merge, content, match):
    began = time.process_time()
    with pytest.raises(pl.ArgumentError, match=match):
        planned(merge(content), 4)
    assert time.process_time() - began < 5


def test_a_name_that_may_be_two_files_is_refused(merge, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    (tmp_path / "here/b.txt").touch()
    assert resolve_config(merge(LEAST.replace("a.txt", "[a.txt, b.txt]"))).data.train == [
        f"{tmp_path}/a.txt",
        f"{tmp_path}/here/b.txt",
    ]
    (tmp_path / "here/a.txt").touch()
    pytest.raises(pl.ArgumentError, resolve_config, merge()).match("may be .* or .*here/a.txt")


@pytest.mark.parametrize(
    ("keys", "ranks", "batch"),
    [
        ({}, 2, (32, 2, 1, 16)),
        ({"micro_batch_size": 3}, 2, (6, 2, 1, 3)),
        ({"micro_batch_size": 3, "gradient_accumulation_steps": 4}, 2, (24, 2, 4, 3)),
        ({"global_batch_size": 24, "gradient_accumulation_steps": 4}, 2, (24, 2, 4, 3)),
        ({"global_batch_size": 24, "micro_batch_size": 5}, 2, (24, 2, 3, 4)),
        ({"global_batch_size": 16, "micro_batch_size": 4}, 3, (16, 3, 2, 3)),
    ],
)
def test_batches(merge, keys, ranks, batch):
    assert planned(merge({"data": "a.txt", "training": {"steps": 1} | keys}), ranks).batch == batch


def test_epochs_become_steps(merge):
    content = {"data": {"train": "a.txt", "seq_len": 10}, "training": {"epochs": 2.5, "global_batch_size": 8}}
    assert make_job(planned(merge(content))).steps == 32  # 100 rows


def test_schedules():
    def rates(**keys):
        return [round(learning_rate(OptimizerConfig(lr=8, warmup_steps=2, **keys), step, 6), 2) for step in range(1, 7)]

    assert rates(min_lr_ratio=0) == [4, 8, 8, 6.83, 4, 1.17]
    assert rates(schedule="linear", decay_steps=4, min_lr_ratio=0.5) == [4, 8, 8, 6, 4, 4]
    assert rates(schedule="constant") == [4, 8, 8, 8, 8, 8]


def test_flags_win_and_say_so(merge):
    merged = merge(FULL, strategy="Zero1", settings=("optimizer.lr=2e-4", "training.epochs=1", "env.HF_TOKEN=abc"))
    assert values(merged, "distributed.stage", "optimizer.lr", "training.steps", "env.HF_TOKEN") == [
        1,
        2e-4,
        None,
        "(hidden)",
    ]
    assert "--strategy zero1 sets distributed.stage to 1, where" in merged.notes[0]
    assert merged.notes[0].endswith("config:13 has fsdp_type: no_shard") and len(merged.notes) == 3
    pytest.raises(pl.ArgumentError, resolve_config, merge(settings=("optimizer.rl=1",))).match("^--set: optimizer.rl")
    pytest.raises(pl.ArgumentError, merge, strategy="zero4").match("expected one of ddp, zero1")


def test_secrets_are_not_shown(merge):
    config = resolve_config(merge(LEAST + "model: {kwargs: {token: s3cret, width: 8}}\nenv: {WANDB_API_KEY: s3cret}"))
    assert "s3cret" not in str(config.redacted()) and config.redacted()["model"]["kwargs"]["width"] == 8
    assert config.model.kwargs["token"] == config.variables["WANDB_API_KEY"] == "s3cret"


def test_keys_that_do_nothing_here_are_named(merge):
    merged = merge(FULL + "  prefetch: post\n  cuda_graph: true\n  compile_cache_size_limit: 3")
    planned(merged)
    assert merged.notes == [
        f"distributed.{each}"
        for each in ("cuda_graph has no effect on the CPU", "prefetch has no effect below stage 3")
    ]


def test_where_deepspeed_is_silent_its_defaults_yield_to_the_config(merge):
    silent, names = (
        {"optimizer": {"type": "AdamW"}, "fp16": {"enabled": False}},
        ("optimizer.schedule", "distributed.model_dtype"),
    )
    assert values(merge(deepspeed_config=silent), "distributed.stage", *names) == [0, "constant", "fp32"]
    full = FULL.replace("no_shard", "full_shard")
    assert values(merge(full, deepspeed_config=silent), "distributed.stage", *names) == [3, "linear", "bf16"]
    assert values(merge(full.replace("bf16", "fp16"), deepspeed_config=silent), names[1]) == ["fp32"]


def test_low_memory_says_what_it_changes(merge):
    merged = merge(LEAST + "distributed: {selective_activation_checkpointing: true}")
    plan = apply_low_memory(merged, planned(merged, 2))
    distributed = plan.config.distributed
    assert (plan.batch, distributed.model_dtype, distributed.activation_checkpointing) == ((32, 2, 16, 1), "bf16", True)
    (note,) = merged.notes
    for change in (
        "micro_batch_size from 16 to 1",
        "steps from 1 to 16",
        "from fp32 to bf16",
        "ing from False to True",
    ):
        assert change in note


def test_low_memory_takes_fp16_on_an_old_gpu(merge, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 0))
    merged = merge()
    assert (
        apply_low_memory(merged, make_plan(merged, Placement(1, "cuda", False, 60))).config.distributed.model_dtype
        == "fp16"
    )


def accelerate(**keys):
    """As accelerate itself writes it."""
    from accelerate.commands.config.config_args import ClusterConfig

    usual = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "no", "use_cpu": False, "debug": False}
    return yaml.safe_dump(ClusterConfig(**usual | {"distributed_type": "FSDP", "num_processes": 4} | keys).to_dict())


@pytest.mark.parametrize(
    ("fsdp", "expected"),
    [
        ({"sharding_strategy": "FULL_SHARD", "backward_prefetch": "BACKWARD_POST"}, [3, True, "post", None, False]),
        ({"sharding_strategy": 2, "backward_prefetch_policy": "NO_PREFETCH"}, [3, False, "none", None, False]),
        (
            {"sharding_strategy": "no_shard", "transformer_layer_cls_to_wrap": "A, B"},
            [0, True, "pre", ["A", "B"], False],
        ),
        (
            {"version": 2, "reshard_after_forward": False, "activation_checkpointing": True},
            [3, False, "pre", None, True],
        ),
        ({"reshard_after_forward": "SHARD_GRAD_OP", "auto_wrap_policy": "NO_WRAP"}, [3, False, "pre", [], False]),
    ],
)
def test_accelerate_with_fsdp(merge, fsdp, expected):
    section = {
        f"fsdp_{key}": value for key, value in (fsdp | {"use_orig_params": True, "offload_params": False}).items()
    }
    merged = merge(accelerate_config=accelerate(fsdp_config=section, mixed_precision="bf16", gpu_ids="2,3"))
    keys = "stage", "reshard_after_forward", "prefetch", "units", "activation_checkpointing", "model_dtype"
    assert values(merged, *(f"distributed.{key}" for key in keys)) == [*expected, "bf16"]
    assert resolve_config(merged).ranks == 4 and resolve_config(merged).variables == {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert "no effect here: fsdp_config." in merged.notes[-1] and "fsdp_use_orig_params" in merged.notes[-1]


DEEPSPEED = {
    "zero_optimization": {
        "stage": 1,
        "reduce_bucket_size": "auto",
        "offload_optimizer": {"device": "none", "pin_memory": True},
    },
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
    "bf16": {"enabled": True},
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": 0.2}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_min_lr": 0, "warmup_num_steps": 7, "total_num_steps": "auto"},
    },
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": 3,
    "gradient_accumulation_steps": 5,
    "gradient_clipping": 0.5,
}


def test_deepspeed(merge):
    merged = merge(FULL, deepspeed_config=DEEPSPEED, strategy="deepspeed")
    names = "distributed.stage", "optimizer.lr", "optimizer.betas", "optimizer.warmup_steps", "training.max_grad_norm"
    assert values(merged, *names, "optimizer.name") == [1, 1e-4, [0.8, 0.9], 7, 0.5, "adamw"]
    assert planned(merged, 2).batch == (30, 2, 5, 3) and "zero_optimization.reduce_bucket_size" in merged.notes[-1]
    wrong = merge(deepspeed_config=DEEPSPEED | {"train_batch_size": 32})
    pytest.raises(pl.ArgumentError, planned, wrong, 2).match(r"deepspeed_config:\d+: .* is 32, .* = 2 x 5 x 3 = 30")
    pointing = accelerate(distributed_type="DEEPSPEED", deepspeed_config={"deepspeed_config_file": "deepspeed_config"})
    assert values(merge(accelerate_config=pointing, strategy="deepspeed"), "distributed.stage") == [1]
    auto = {"zero_optimization": {"stage": "auto"}}
    assert values(merge(FULL, deepspeed_config=auto, strategy="deepspeed"), "distributed.stage") == [2]


@pytest.mark.parametrize(
    ("flag", "content", "match"),
    [
        (
            "deepspeed",
            {"zero_optimization": {"offload_param": {"device": "cpu"}}},
            ":3: zero_optimization.offload_param .*offloaded",
        ),
        ("deepspeed", {"zero_optimization": {"stage": 4}}, "deepspeed_config:3: distributed.stage is 4"),
        ("deepspeed", {"zero_optimization": {"zero_quantized_weights": True}}, "no counterpart"),
        ("deepspeed", {"gradient_cliping": 1}, r"did you mean gradient_clipping\?"),
        (
            "deepspeed",
            {"optimizer": {"type": "Lamb"}, "fp16": {"enabled": True, "loss_scale": 8}},
            "(?s)loss_scale.*Lamb",
        ),
        ("deepspeed", {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16 is enabled too"),
        (
            "accelerate",
            {"fsdp_config": {"fsdp_offload_params": True}},
            "fsdp_offload_params is True: nothing is offloaded",
        ),
        ("accelerate", {"fsdp_config": {"fsdp_auto_wrap_policy": "SIZE_BASED_WRAP"}}, "SIZE_BASED_WRAP"),
        ("accelerate", {"deepspeed_config": {"offload_optimizer_device": "cpu"}}, "offloaded"),
        ("accelerate", {"distributed_type": "MEGATRON_LM"}, "MEGATRON_LM"),
        ("accelerate", {"distributed_type": "MULTI_GPU", "fsdp_config": {"fsdp_version": 2}}, "would not be used"),
        ("accelerate", {"num_machines": 2}, "torchrun or srun"),
        ("accelerate", {"parallelism_config": {"parallelism_config_cp_size": 2}}, "cp_size is 2"),
    ],
)
def test_what_cannot_be_honoured_is_named(merge, flag, content, match):
    with pytest.raises(pl.ArgumentError, match=match):
        resolve_config(merge(**{f"{flag}_config": content}))

import contextlib
import json
import multiprocessing
import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
from typer.testing import CliRunner

import pynccl_lite as pl
from pynccl_lite.cli import app
from pynccl_lite.cluster.launch.placement import Placement
from pynccl_lite.training.config.arguments import TrainArguments, merge_config
from pynccl_lite.training.config.plan import make_plan
from pynccl_lite.training.display import ProgressDisplay
from pynccl_lite.training.estimate import estimate_memory
from pynccl_lite.training.folder import RunFolder
from pynccl_lite.training.job import make_job
from pynccl_lite.training.start import dry_run

from ..jobs import until
from ..programs import ROOT, finish, python, start, torchrun
from .runs import EXAMPLES, assert_alike, bigram, column, run, write_config

TRAIN = "-m", "pynccl_lite", "train"
OWN = {"name": "tests.training.runs:bigram", "kwargs": {}}


def on_two(device):
    return "--ranks", 2, *(["--share-gpu"] if device == "cuda" else ["--device", "cpu"])


def steps_made(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.sizes(2)
def test_killed_and_warned_it_ends_with_the_weights_of_an_unbroken_run(tmp_path, ranks, place):
    """The unbroken run is made on the shared ranks, which have one thread each."""
    model = {"kwargs": {"width": 32, "layers": 1, "heads": 2, "dropout": 0.1}}
    sections = {"model": model, "training": {"steps": 60}, "checkpoint": {"every": 7}}
    config, folder = write_config(tmp_path, distributed={"spawn_method": None}, **sections), tmp_path / "parts"
    command = *TRAIN, "--config", config, *on_two(place[0]), "--output-dir", folder
    env = {"OMP_NUM_THREADS": 1}

    killed = start(*command, env=env)
    try:
        until(lambda: steps_made(folder) > 9 or killed.poll(), 120)
        family = descendants(killed.pid)
    finally:
        killed.kill()
    finish(killed, -signal.SIGKILL)
    until(lambda: not any(map(is_running, family)))
    made = steps_made(folder)
    assert len(family) >= 4 and made < 50

    warned = start(*command, "--json", tmp_path / "result.json", env=env)
    try:
        until(lambda: steps_made(folder) > made or warned.poll(), 120)
    finally:
        warned.send_signal(signal.SIGUSR2)
    assert "resuming after step" in finish(warned).stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["stopped"] and result["step"] == steps_made(folder)
    assert result["checkpoint"].endswith(str(result["step"]))

    assert "step 60/60  loss" in python(*command, env=env).stdout
    ranks(run, tmp_path, "whole", **sections)
    assert_alike(folder, tmp_path / "whole", 0)


def test_a_dry_run_starts_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--strategy zero1 --num_gpus 4 --device cpu --dry_run --set distributed.tp_size=2 --json plan.json"
    with mock.patch.dict(os.environ):
        done = CliRunner().invoke(app, ["train", "--config", str(EXAMPLES / "tiny.yaml"), *flags.split()])
    assert done.exit_code == 0, done.exception
    for part in ("dp_replicate 1 x dp_shard 2 x tp 2 = 4", "  lr: 0.005\n", "estimated memory a rank"):
        assert part in done.stdout
    plan = json.loads((tmp_path / "plan.json").read_text())
    count = 2 * 256 * 64 + 2 * (4 * 64 * 64 + 3 * 64 * 192 + 128) + 64
    assert plan["parameters"] == count and plan["estimated_bytes"]["optimizer"] == 8 * count // 4
    assert os.listdir(tmp_path) == ["plan.json"]


def test_a_dry_run_refuses_a_model_that_cannot_be_split(tmp_path):
    merged = merge_config(TrainArguments(write_config(tmp_path, distributed={"tp_size": 4})))
    pytest.raises(pl.ArgumentError, dry_run, make_job(make_plan(merged, Placement(4, "cpu", False, 60)))).match(
        "2 heads"
    )


def test_a_dry_run_counts_the_replicas_of_key_value_heads(tmp_path):
    def optimizer_bytes(kv_heads):
        model = {"kwargs": {"width": 48, "layers": 1, "heads": 12, "kv_heads": kv_heads}}
        merged = merge_config(TrainArguments(write_config(tmp_path, model=model, distributed={"tp_size": 4})))
        return estimate_memory(make_job(make_plan(merged, Placement(4, "cpu", False, 60)))).estimated_bytes["optimizer"]

    for kv_heads in (1, 2):  # a rank holds one head, as it does of four
        assert optimizer_bytes(kv_heads) == pytest.approx(optimizer_bytes(4), abs=1)
    pytest.raises(pl.ArgumentError, optimizer_bytes, 3).match("attention.k has 3 key-value heads of 4")


def test_refusals_come_before_any_rank_and_before_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    config = "--config", EXAMPLES / "tiny.yaml"
    for flags, message in (
        (("--config", "none.yaml"), "error: none.yaml cannot be read: No such file"),
        ((*config, "--ranks", 99, "--device", "cuda"), "GPU"),
        (
            (*config, "--device", "cpu", "--ranks", 3, "--set", "distributed.tp_size=2"),
            "1 x 2 = 2, expected a divisor of 3",
        ),
    ):
        assert message in python(*TRAIN, *flags, status=2, cwd=tmp_path, first_on_path=tmp_path).stderr


def spy():
    print("seen:", *map(os.environ.get, ("GREETING", "SWITCH", "NCCL_ALGO", "NCCL_IB_DISABLE")), flush=True)
    return bigram()


def test_on_a_terminal_with_variables_and_safe(tmp_path):
    env = {"preset": "Safe", "GREETING": "hello", "SWITCH": False, "NCCL_ALGO": "Tree"}
    config = write_config(tmp_path, model=OWN | {"name": f"{__name__}:spy"}, env=env)
    ours, theirs = pty.openpty()
    flags = "--config", config, "--safe", "--device", "cpu", "--output-dir", tmp_path / "run"
    command = [sys.executable, *TRAIN, *flags]
    try:
        subprocess.run(command, stdout=theirs, cwd=ROOT, env=os.environ | {"TERM": "xterm"}, timeout=150, check=True)
        shown = re.sub(r"\x1b\[[\d;?]*\w", "", os.read(ours, 1 << 16).decode())
    finally:
        os.close(ours)
        os.close(theirs)
    assert "seen: hello 0 Tree 1" in shown and "communication test of 1 rank(s) passed" in shown
    assert re.search(rf"6/6 ━+ .* loss {column(tmp_path / 'run')[-1]:.4f}  [\d,]+ tokens/s  [\d.]+ [MG]iB", shown)


def fill_the_disk():
    """Only rank 0's is full, and it reports its error after the others have."""
    if multiprocessing.current_process().name == "rank 0" or os.environ.get("RANK") == "0":
        RunFolder.write_tokenizer = lambda *_: Path("/dev/full").write_text("tokenizer")
        slow_exit = contextlib.ExitStack()
        slow_exit.callback(time.sleep, 2)
        ProgressDisplay.bar = lambda *_: slow_exit
    return bigram()


@pytest.mark.parametrize("launched", [False, True])
def test_a_full_disk_on_rank_0_is_blamed_on_rank_0(tmp_path, launched):
    config = write_config(tmp_path, model=OWN | {"name": f"{__name__}:fill_the_disk"})
    launch = ["-m", "pynccl_lite", "launch", *on_two("cpu")] if launched else []
    flags = "--config", config, *on_two("cpu"), "--output-dir", tmp_path / "run"
    errors = python(*launch, *TRAIN, *flags, status=2).stderr
    assert re.search(r"^(error|pynccl-lite launch): rank 0 .*\n\Z", errors, re.MULTILINE) and "No space left" in errors


def test_it_joins_a_launchers_job(tmp_path):
    flags = "--config", write_config(tmp_path, model=OWN), "--device", "cpu", "--output-dir", tmp_path / "run"
    out = torchrun(2, *TRAIN, *flags).stdout
    assert out.count("= 2 rank(s)") == out.count("step 6/6") == 1
    assert len(list((tmp_path / "run/latest").glob("rank*"))) == 2


@pytest.mark.gpu
def test_safe_gets_round_a_setting_under_which_nccl_fails(tmp_path):
    flags = "--config", write_config(tmp_path), *on_two("cuda"), "--safe", "--output-dir", tmp_path / "run"
    out = python(*TRAIN, *flags, env={"NCCL_ALGO": "NVLS"}).stdout
    assert "test of 2 rank(s) failed" in out and "falling back to the safe preset" in out and "step 6/6" in out


def test_distilgpt2_with_lora_trains_exports_and_generates(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import pipeline

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    config = EXAMPLES / "distilgpt2-lora.yaml"
    assert "stage 3" in python(*TRAIN, "--config", config, cwd=tmp_path).stdout
    losses = column(folder := tmp_path / "runs/distilgpt2-lora")
    assert losses[-1] < losses[0] / 2
    pl.export_checkpoint(folder / "latest", tmp_path / "tuned", merge=True)
    generate = pipeline("text-generation", str(tmp_path / "tuned"), device="cpu")
    (answer,) = generate(
        "Question: What is a lane?\nAnswer:", do_sample=False, max_new_tokens=2, return_full_text=False
    )
    assert answer["generated_text"].startswith(" It")

"""A training run in which a rank is killed again and again, at any moment from its start to a save."""

import random
import time
from contextlib import suppress

import psutil

import pynccl_lite as pl

from ..jobs import until
from ..programs import finish, python, start
from ..training.runs import assert_alike, write_config
from ..training.test_command import TRAIN, descendants, is_running, steps_made

KILLS = 50
SECONDS_TO_END = 30


def ranks_of(pid):
    with suppress(psutil.Error):
        return [child for child in psutil.Process(pid).children() if "spawn_main" in " ".join(child.cmdline())]
    return []


def newest(folder):
    return max(folder.glob("checkpoints/*/manifest.json"), default=None)


def kill_a_rank(process, folder, rng):
    """A fifth of the kills come while it starts or loads, and the rest while it steps or saves."""
    before = newest(folder)
    until(lambda: len(ranks_of(process.pid)) == 2, 60)
    if rng.random() < 0.2:
        time.sleep(rng.uniform(0, 4))
    else:
        until(lambda: newest(folder) != before, 120)
        time.sleep(rng.uniform(0, 0.15))
    family = descendants(process.pid)
    rng.choice(ranks_of(process.pid)).kill()
    process.wait(SECONDS_TO_END)
    until(lambda: not any(map(is_running, family)), SECONDS_TO_END)


def test_50_kills_lose_no_checkpoint(tmp_path):
    model = {"kwargs": {"width": 64, "layers": 2, "heads": 2, "dropout": 0.1}}
    sections = {
        "training": {"steps": 10**9},
        "optimizer": {"decay_steps": 500},
        "checkpoint": {"every": 2, "keep_last": 1},
    }
    config = write_config(tmp_path, model=model, distributed={"spawn_method": None}, **sections)
    command, folder = (*TRAIN, "--config", config, "--ranks", 2, "--device", "cpu", "--output-dir"), tmp_path / "run"
    rng = random.Random(0)
    saved = within_a_save = 0
    for kill in range(KILLS):
        process, left_before = start(*command, folder), set(folder.glob("checkpoints/*"))
        try:
            kill_a_rank(process, folder, rng)
        finally:
            process.kill()
        result = finish(process, 1)
        assert "was killed by signal 9" in result.stderr, result.stderr
        announced = [int(line.split()[1][:-1]) for line in result.stdout.splitlines() if ": saved " in line]
        if manifest := newest(folder):
            step = int(manifest.parent.name.removeprefix("step-"))
            assert max([saved, *announced]) <= step <= steps_made(folder)
            pl.export_checkpoint(manifest.parent, tmp_path / f"{kill}.safetensors")  # which verifies it
            left = set(folder.glob("checkpoints/*"))
            saved = step
            if len(left) > 1 and left != left_before:
                within_a_save += 1
        assert manifest or not (saved or announced)
    assert within_a_save
    print(f"{within_a_save} kills came within a save; the last checkpoint was of step {saved}")
    for each in (folder, tmp_path / "whole"):
        python(*command, each, "--set", f"training.steps={saved + 5}")
    assert_alike(folder, tmp_path / "whole", 0)

"""A checkpoint's manifest: damaged, or altered by a program that mends its checksum."""

import hashlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from torch import nn

import pynccl_lite as pl

from .tools import altered, edited, fewer

STORED = Path(__file__).parents[1] / "parallel/checkpoint/version_1"
TEXT = (STORED / "manifest.json").read_bytes()
HEADER = {key: value for key, value in json.loads(TEXT).items() if key in ("format", "version", "sha256")}
CONTENT = {key: value for key, value in json.loads(TEXT).items() if key not in HEADER}
UNTOUCHED = -7.0


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("fuzz") / "checkpoint")

    def run(text):
        """The model and the optimizer, or None after an error that has changed neither."""
        (folder / "manifest.json").write_bytes(text)
        model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3))
        for x in model.parameters():
            nn.init.constant_(x, UNTOUCHED)
        optimizer = torch.optim.Adam(model.parameters())
        try:
            pl.load_checkpoint(folder, model, optimizer)
        except (pl.CheckpointError, pl.ArgumentError) as error:
            assert error.__cause__ is None, "a foreign exception in our wrapping is not a clear error"
            assert str(folder) in str(error)
            assert not optimizer.state and all((x == UNTOUCHED).all() for x in model.parameters())
            return None
        return model, optimizer

    return run


def as_documented(stored):
    """Elements that no chunk holds are NaN."""
    full = np.full(math.prod(stored["shape"]), np.nan, stored["dtype"])
    for chunk in stored["chunks"]:
        index = np.arange(full.size).reshape(stored["shape"])
        if chunk.get("dim") is not None:
            index = index.take([i for low, high in chunk["ranges"] for i in range(low, high)], chunk["dim"])
        full[index.flatten()[chunk["start"] : chunk["stop"]]] = load_file(STORED / chunk["file"])[chunk["key"]]
    return torch.from_numpy(full.reshape(stored["shape"]))


def assert_loaded(content, model, optimizer):
    for name, x in model.named_parameters():
        assert torch.equal(x, as_documented(content["tensors"][content["aliases"].get(name, name)]))
        state = content["optimizer"]["state"].get(name, {})
        for key, stored in (state.get("whole", {}) | state.get("elementwise", {})).items():
            assert torch.equal(optimizer.state[x][key], as_documented(stored))


@fewer(4)
@given(edited(st.just(TEXT), st.binary(max_size=2) | st.sampled_from([b" ", b"1", b"e999", b"[" * 5000])))
@example(TEXT)
def test_damaged_manifest_is_refused_unless_it_means_the_same(load, text):
    if loaded := load(text):
        assert json.loads(text) == json.loads(TEXT)
        assert_loaded(CONTENT, *loaded)
    else:
        assert text != TEXT


def with_changes(*path, to):
    content = parent = json.loads(json.dumps(CONTENT))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = to
    return content


def with_checksum(content):
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps(HEADER | {"sha256": digest} | content).encode()


BIAS = CONTENT["tensors"]["0.bias"]
MOMENT = "optimizer", "state", "0.weight", "elementwise", "exp_avg"


@fewer(2)
@given(
    altered(CONTENT)
    | st.sampled_from(sorted(CONTENT)).flatmap(lambda key: altered({key: CONTENT[key]})).map(CONTENT.__or__)
)
@example(with_changes("tensors", "0.bias", "chunks", to=BIAS["chunks"][:1] * 2))
@example(with_changes("tensors", "0.bias", "chunks", 0, "start", to="0"))
@example(with_changes("tensors", "0.bias", "chunks", 0, "key", to="\ud800"))
@example(with_changes(*MOMENT, to=BIAS))
@example(with_changes(*MOMENT[:3], "whole", "step", to={"dtype": "int8", "shape": [0, 2**62, 2**62], "chunks": []}))
@example(with_changes(*MOMENT[:3], "whole", to={}))
@example(with_changes("extra", to={"$pairs": 1}))
@example(with_changes("optimizer", "groups", 0, "options", "lr", to={"$pairs": [[[], 0]]}))
def test_manifest_with_a_mended_checksum_is_refused_or_loaded_as_documented(load, content):
    if loaded := load(with_checksum(content)):
        assert_loaded(content, *loaded)


def test_mended_checksum_is_accepted(load):
    content = with_changes("extra", to="other")
    assert_loaded(content, *load(with_checksum(content)))

"""The programs in examples/, and what they print."""

import contextlib
import io
import pickle
import runpy
import sys
from unittest import mock

import pytest
import torch

import pynccl_lite as pl

from .jobs import ON_EACH_DEVICE
from .programs import ROOT, finish, free_port, python, start

EXAMPLES = ROOT / "examples"


def call_on_ranks(comm, path, function, world_size, args):
    """Call one of an example's functions on the first `world_size` ranks. Return its result, and what it printed."""
    own = comm.split(0 if comm.rank < world_size else None)
    if own is None:
        return None
    with own, torch.random.fork_rng([]), contextlib.redirect_stdout(io.StringIO()) as output:
        result = runpy.run_path(path)[function](own, *args)
    return result, output.getvalue()


@pytest.fixture
def run_example(ranks, place, capsys):
    """A function that runs an example and returns its output.

    On a GPU the example is a program of its own. On the CPU it runs here, and its `pl.spawn` gets the shared ranks,
    because new ones would spend ten seconds on imports.
    """
    if place[0] == "cuda":
        return lambda name: python(EXAMPLES / name).stdout

    def run(name):
        path = str(EXAMPLES / name)

        def spawn(fn, world_size, args=(), **options):
            pickle.dumps((fn, args))  # as the real one must
            replies = ranks(call_on_ranks, path, fn.__name__, world_size, args)[:world_size]
            results, outputs = zip(*replies, strict=True)
            print(*outputs, sep="", end="")
            return list(results)

        ranks(repr)  # this starts the shared ranks, which takes the real spawn
        with mock.patch.object(pl, "spawn", autospec=True, side_effect=spawn), mock.patch.object(sys, "argv", [path]):
            runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_all_reduce():
    assert python(EXAMPLES / "all_reduce.py").stdout == f"{[[3.0] * 4] * 2}\n"


@pytest.mark.gpu
def test_graph_replay():
    assert python(EXAMPLES / "graph_replay.py").stdout.count("3 replays match") == 2


@pytest.mark.gpu
def test_cupy_only():
    assert python(EXAMPLES / "cupy_only.py").stdout == f"ranks [0, 1], x {[10.0] * 4}, torch imported: False\n" * 2


@pytest.mark.sizes(2)
def test_decode(run_example):
    assert run_example("decode.py").count("3 answers match") == 2


@ON_EACH_DEVICE
def test_weight_sync(device):
    address = f"127.0.0.1:{free_port()}"
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    both = [start(EXAMPLES / "weight_sync.py", role, address, env=env) for role in ("server", "trainer")]
    served, trained = ([float(line.split()[1]) for line in finish(each).stdout.splitlines()] for each in both)
    assert len(served) == 3 and served == trained and served[2] < served[0]


@pytest.mark.sizes(2)
def test_train_sharded(run_example):
    lines = run_example("train_sharded.py").splitlines()
    assert [line.split(":")[0] for line in lines] == ["step 0 on 2", "step 15 on 2", "step 30 on 1", "step 45 on 1"]
    assert float(lines[2].split()[-1]) < float(lines[0].split()[-1]) / 4

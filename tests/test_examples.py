"""The programs in examples/, and what they print."""

import contextlib
import http.client
import io
import itertools
import json
import os
import pickle
import re
import runpy
import signal
import sys
import threading
from unittest import mock

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite import cuda

from .jobs import ON_EACH_DEVICE
from .parallel.models import hugging_face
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
def test_decode(run_example, place):
    output = run_example("decode.py")
    assert output.count("3 answers match") == 2 and "no fusion" not in output
    if place[0] == "cpu":
        assert output.count("no low-latency kernels: enable_low_latency") == 1


def decode_saved_model(comm, folder):
    """Return what the example printed, and whether it fused."""
    with comm.split(0) as own, torch.random.fork_rng([]), contextlib.redirect_stdout(io.StringIO()) as output:
        print(runpy.run_path(str(EXAMPLES / "decode.py"))["serve"](own, folder))
        return output.getvalue(), "all_reduce_rms_norm" in {call["operation"] for call in own.history()}


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("kind", "changes", "fuses"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, True),
        ("qwen2", {"num_key_value_heads": 1}, True),
        ("mistral", {"sliding_window": None}, True),
        ("qwen2", {}, True),
        ("qwen3", {}, True),
        ("mistral", {"sliding_window": 4}, False),
        ("granite", {"residual_multiplier": 0.5}, False),
        ("gpt2", {}, False),
    ],
)
def test_decode_fuses_only_what_computes_as_a_llama(ranks, tmp_path, kind, changes, fuses):
    model = hugging_face(kind, vocab_size=256, **changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # new norms are all alike, and new biases zero
            parameter.data += torch.randn_like(parameter) / 2
    model.save_pretrained(tmp_path)
    outputs, fused = zip(*ranks(decode_saved_model, str(tmp_path)), strict=True)
    assert "".join(outputs).count("3 answers match") == 2
    assert fused == (fuses, fuses) and ("no fusion" in outputs[0]) != fuses


@pytest.mark.host
@pytest.mark.sizes(2)
@torch.no_grad()
def test_the_decode_benchmark_compares_logits_from_the_example(comm):
    with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]), torch.random.fork_rng([]):
        benchmark = runpy.run_path(str(ROOT / "benchmarks" / "decode_step.py"))
        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
        models = benchmark["split_models"](comm, benchmark["LLAMA"] | sizes)
        plain, fused = (benchmark["Contender"](*each, comm, 3).forced_logits() for each in models.values())
    assert 0 < benchmark["difference"](fused, plain) < benchmark["TOLERANCE"]
    assert benchmark["difference"](fused.roll(1, 0), plain) > benchmark["TOLERANCE"]


def ask(port, prompt):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=100)) as connection:
        connection.request("POST", "/", json.dumps(prompt))
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else response.status


@ON_EACH_DEVICE
@pytest.mark.slow
def test_server_gives_the_same_tokens_after_the_death_of_each_rank(device, tmp_path):
    model, port, prompt = hugging_face("llama", vocab_size=256).eval(), free_port(), [5, 6, 7]
    model.save_pretrained(tmp_path)
    options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), **options)[0, -8:].tolist()
    where = "--share-gpu" if device == "cuda" and cuda.device_count() < 2 else f"--device={device}"
    launch = "-m", "pynccl_lite", "launch", "--ranks=2", where, "--respawn=1"
    server = start(*launch, EXAMPLES / "serve.py", tmp_path, f"--port={port}")

    def pids_by_rank():
        lines = (re.search(r"process (\d+) serves as rank (\d)", line) for line in server.stdout)
        return {int(found[2]): int(found[1]) for found in itertools.islice(filter(None, lines), 2)}

    try:
        pids = pids_by_rank()
        assert (ask(port, prompt), ask(port, [256])) == (expected, 400)
        os.kill(pids[1], signal.SIGKILL)
        assert ask(port, prompt) == expected  # it waits through the recovery
        assert pids_by_rank()[0] == pids[0]
        os.kill(pids[0], signal.SIGKILL)
        assert pids_by_rank()[0] != pids[0]
        assert ask(port, prompt) == expected
    finally:
        server.terminate()
        finish(server, 128 + signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_an_idle_server_names_a_frozen_rank(frozen, tmp_path):
    hugging_face("llama", vocab_size=256).save_pretrained(tmp_path)
    launch = "-m", "pynccl_lite", "launch", "--ranks=2", "--device=cpu", "--respawn=1"
    server = start(*launch, EXAMPLES / "serve.py", tmp_path, f"--port={free_port()}", "--patience=3")

    def wait_for(pattern):
        return next(filter(None, (re.search(pattern, line) for line in server.stdout)))

    give_up = threading.Timer(90, server.terminate)
    give_up.start()
    try:
        pid = int(wait_for(rf"process (\d+) serves as rank {frozen}")[1])
        os.kill(pid, signal.SIGSTOP)
        try:
            assert wait_for(r"lost ranks (.*);")[1] == f"[{frozen}]"
        finally:
            os.kill(pid, signal.SIGKILL)
        wait_for(f"serves as rank {frozen} in generation 1")
    finally:
        give_up.cancel()
        server.terminate()
        finish(server, 128 + signal.SIGTERM)


@pytest.mark.slow
def test_the_recovery_benchmark_shrinks_and_replaces_in_time():
    table = python(ROOT / "benchmarks" / "recovery.py", "--ranks=2", "--device=cpu").stdout
    ranks, shrink, replace, _ = map(float, table.splitlines()[-1].strip("|").split("|"))
    assert (ranks, shrink < 2, replace < 2) == (2, True, True), table


@ON_EACH_DEVICE
def test_weight_sync(device):
    address = f"127.0.0.1:{free_port()}"
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    both = [start(EXAMPLES / "weight_sync.py", role, address, env=env) for role in ("server", "trainer")]
    served, trained = ([float(line.split()[1]) for line in finish(each).stdout.splitlines()] for each in both)
    assert len(served) == 3 and served == trained and served[2] < served[0]


@ON_EACH_DEVICE
def test_train_and_serve(device):
    address = f"127.0.0.1:{free_port()}"
    env = {"CUDA_VISIBLE_DEVICES": "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    env["PYNCCL_LITE_TOKEN"] = os.urandom(16).hex()
    both = [start(EXAMPLES / "train_and_serve.py", role, address, env=env) for role in ("server", "trainer")]
    served, _ = (finish(each).stdout for each in both)
    losses = [float(loss) for loss in re.findall(r"the logits are the trainer's, and their loss is (\S+)", served)]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.5


@pytest.mark.sizes(2)
def test_train_sharded(run_example):
    lines = run_example("train_sharded.py").splitlines()
    assert [line.split(":")[0] for line in lines] == ["step 0 on 2", "step 15 on 2", "step 30 on 1", "step 45 on 1"]
    assert float(lines[2].split()[-1]) < float(lines[0].split()[-1]) / 4

"""examples/vllm_weight_sync.py, against the code with which stock vLLM receives weights."""

import contextlib
import os
import random
import runpy
import socket
import sys
import urllib.request
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import pynccl_lite as pl

from ..jobs import until
from ..parallel.models import hugging_face
from ..programs import ROOT, free_port, python
from . import vllm_server
from .ranks import mark, run_ranks, run_to_the_end
from .vllm_setup import prepare

EXAMPLE = str(ROOT / "examples" / "vllm_weight_sync.py")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MODES = ["unpacked", "packed"]
STEPS, LAYERS = 3, 4
BUFFER_BYTES = 16000  # several of a layer's tensors fit, and the embedding does not


@pytest.fixture
def folder(tmp_path):
    """A Qwen3 with tied embeddings, whose norms have 72 bytes and so need padding."""
    sizes = {"vocab_size": 256, "hidden_size": 36, "head_dim": 32, "num_hidden_layers": LAYERS}
    model = hugging_face("qwen3", tie_word_embeddings=True, initializer_range=0.002, **sizes)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # new norms are all alike
            parameter.data += torch.randn_like(parameter) / 2
    model.bfloat16().save_pretrained(tmp_path)
    return str(tmp_path)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_example(rank, size, port, device, folder, http_port, mode):
    """Be one rank of the trainer, which saves its weights whenever it sends them."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    arguments = [EXAMPLE, folder, f"--server=http://127.0.0.1:{http_port}", f"--buffer-bytes={BUFFER_BYTES}"]
    full_parameters, steps = pl.full_parameters, iter(range(1, STEPS + 1))

    def watched_parameters(model, dtype):
        state = {name: x.to(dtype) for name, x in pl.full_state_dict(model).items()}
        torch.save(state, f"{folder}/trained-{mode}-{next(steps)}-{rank}.pt")
        largest, alive = max(x.nbytes for x in state.values()), weakref.WeakValueDictionary()
        for name, x in full_parameters(model, dtype):
            alive[name] = own = x.clone()
            assert sum(each.nbytes for each in alive.values()) <= 3 * largest, "two batches, and the next tensor"
            yield name, own

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", arguments + ["--packed"] * (mode == "packed")))
        stack.enter_context(mock.patch.object(pl, "full_parameters", watched_parameters))
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            on_the_host = {"unique_id": vllm_server.host_id, "Communicator": vllm_server.join_on_the_host}
            stack.enter_context(mock.patch.multiple(pl, **on_the_host))
        until(lambda: is_listening(http_port), 180)
        mark("trainer started")
        runpy.run_path(EXAMPLE, run_name="__main__")


def serve_or_train(rank, size, port, device, folder, http_port, trainer_ports):
    """The last two ranks run the example once in each mode, against one server."""
    workers = size - 2
    if rank < workers:
        vllm_server.serve(rank, workers, port, device, folder, http_port)
    for mode, trainer_port in zip(MODES, trainer_ports, strict=True):
        run_example(rank - workers, 2, trainer_port, device, folder, http_port, mode)
    if rank == workers:
        with contextlib.suppress(ConnectionError):  # it does not stay to answer
            urllib.request.urlopen(f"http://127.0.0.1:{http_port}/exit", b"")


def share_of(trained, rank, size):
    """What one of vLLM's workers keeps of a Hugging Face Qwen3."""

    def part(name, dim=0):
        return trained[f"{name}.weight"].chunk(size, dim)[rank]

    share = {name: x for name, x in trained.items() if "norm" in name}
    share["model.embed_tokens.weight"] = part("model.embed_tokens")
    for layer in range(LAYERS):
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        share[f"{attention}.qkv_proj.weight"] = torch.cat([part(f"{attention}.{each}_proj") for each in "qkv"])
        share[f"{attention}.o_proj.weight"] = part(f"{attention}.o_proj", 1)
        share[f"{mlp}.gate_up_proj.weight"] = torch.cat([part(f"{mlp}.gate_proj"), part(f"{mlp}.up_proj")])
        share[f"{mlp}.down_proj.weight"] = part(f"{mlp}.down_proj", 1)
    return share


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("device", DEVICES)
def test_each_worker_has_the_trainers_weights_after_each_step_in_both_modes(device, workers, folder):
    arguments = folder, free_port(), [free_port() for _ in MODES]
    outputs = run_to_the_end(serve_or_train, device, *arguments, size=workers + 2, env=vllm_server.ENVIRONMENT)
    assert outputs[workers].count("vLLM serves the weights of step") == len(MODES) * STEPS

    for mode in MODES:
        trained = [torch.load(f"{folder}/trained-{mode}-{step + 1}-0.pt") for step in range(STEPS)]
        assert len({state["model.embed_tokens.weight"].double().sum().item() for state in trained}) == STEPS
        for step, state in enumerate(trained, 1):
            for rank in range(workers):
                served = torch.load(f"{folder}/served-{mode}-{step}-{rank}.pt")
                torch.testing.assert_close(served["weights"], share_of(state, rank, workers), rtol=0, atol=0)
                if device == "cuda":
                    assert served["communicator"] == "vllm.distributed.device_communicators.pynccl"


def refuse_or_train(rank, size, port, device, folder, http_port, trainer_port):
    if rank == 0:
        vllm_server.serve(0, 1, port, device, folder, http_port, weight_transfer=False)
    run_example(0, 1, trainer_port, device, folder, http_port, "packed")


@pytest.mark.parametrize("device", DEVICES)
def test_a_refusal_ends_the_trainer_at_once_with_the_servers_reason(device, folder):
    arguments = folder, free_port(), free_port()
    _, trainer = run_ranks(refuse_or_train, device, *arguments, env=vllm_server.ENVIRONMENT, lost=[0])
    assert trainer.status == 1
    assert "vLLM answered /init_weight_transfer_engine with 500" in trainer.output
    assert "Please set weight_transfer_config" in trainer.output
    assert trainer.time - trainer.time_of("trainer started") < 100  # and not after its timeout


def unpack_random_tensors(rank, size, port, device):
    prepare(device)
    vllm_server.receive_on_the_host()
    from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_consumer

    example, generator = runpy.run_path(EXAMPLE), random.Random(0)

    def unpack(batch, buffer_bytes):
        messages, received = list(example["pack"](batch.values(), buffer_bytes)), {}

        def broadcast(buffer, src):
            assert buffer.shape == messages[0].shape
            buffer.copy_(messages.pop(0))

        specs = ((name, (x.shape, x.dtype)) for name, x in batch.items())
        group = SimpleNamespace(broadcast=broadcast)
        packed_nccl_broadcast_consumer(specs, group, 0, received.update, buffer_bytes, device=device)
        assert not messages
        return received

    for _ in range(300):
        shapes = generator.choices([(), (0,), (1,), (7,), (8,), (3, 5), (16,), (31,), (4, 8), (33,)], k=6)
        dtypes = generator.choices([torch.uint8, torch.bfloat16, torch.float32], k=6)
        sent = {str(i): (100 * torch.rand(shapes[i])).to(dtypes[i]) for i in range(6)}
        buffer_bytes, received = generator.choice([16, 32, 64, 128, 4096]), {}
        for batch in example["batches"](sent.items(), buffer_bytes):
            received |= unpack(batch, buffer_bytes)
        torch.testing.assert_close(received, sent, rtol=0, atol=0)


def test_vllm_expects_the_very_messages_that_are_packed_at_any_size_and_alignment():
    run_to_the_end(unpack_random_tensors, "cpu", size=1)


def test_a_buffer_that_vllm_would_round_is_refused():
    assert "expected a positive multiple of 16" in python(EXAMPLE, "model", "--buffer-bytes=1000", status=2).stderr

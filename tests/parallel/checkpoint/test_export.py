"""`export_checkpoint`, and the `export` command."""

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import pynccl_lite as pl
from pynccl_lite.cli import app

from ..training import SGD, batch, causal, rank_in, tiny, train, trained_alone


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize(("kind", "tp", "file_bytes"), [("gpt2", 2, 5e9), ("gemma2", 1, 3e4), ("lora", 1, 5e9)])
def test_from_pretrained_opens_it(comm, tmp_path, kind, tp, file_bytes):
    from transformers import AutoModelForCausalLM

    model, alone = causal(kind), causal(kind)
    model.generation_config.eos_token_id = [2, 5]
    with pl.Mesh(comm, tp=tp) as mesh:
        pl.shard(pl.tensor_parallel(model, mesh) if tp > 1 else model, mesh)
        pl.save_checkpoint(tmp_path / "saved", train(model, SGD(model.parameters()), rank_in(mesh)))
    if comm.rank == 0:
        written = pl.export_checkpoint(tmp_path / "saved", tmp_path / "out", file_bytes=file_bytes)
        assert sorted(written) == sorted((tmp_path / "out").iterdir())
        assert (tmp_path / "out/model.safetensors.index.json").exists() == (kind == "gemma2")
        alone.load_state_dict(trained_alone(alone, "cpu"))
        opened = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert opened.generation_config.eos_token_id == [2, 5]
        torch.testing.assert_close(*(each(batch(9, "cpu")).logits for each in (opened, alone)), atol=1e-5, rtol=0)


def test_the_command(tmp_path):
    pl.save_checkpoint(tmp_path / "saved", tiny())
    out = tmp_path / "new/tiny.safetensors"
    result = CliRunner().invoke(app, ["export", str(tmp_path / "saved"), str(out)], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (0, f"{out}\n")
    torch.testing.assert_close(load_file(out), tiny().state_dict(), atol=0, rtol=0)
    assert out.stat().st_mode == (tmp_path / "saved/manifest.json").stat().st_mode


def test_it_overwrites_nothing_and_leaves_nothing_after_an_error(tmp_path):
    pl.save_checkpoint(tmp_path / "saved", tiny())
    pl.export_checkpoint(tmp_path / "saved", tmp_path / "out")
    with pytest.raises(pl.ArgumentError, match=r"model\.safetensors is there already"):
        pl.export_checkpoint(tmp_path / "saved", tmp_path / "out", file_bytes=1000)
    (file,) = (tmp_path / "saved").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(pl.CheckpointError, match=f"{file.name} is altered"):
        pl.export_checkpoint(tmp_path / "saved", tmp_path / "other", file_bytes=1000)
    assert not list((tmp_path / "other").iterdir())

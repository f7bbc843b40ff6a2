import json
import re
from pathlib import Path

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.training.estimate import estimate_memory
from pynccl_lite.training.models import build_model, transformer

from ..parallel.models import hugging_face
from ..parallel.training import calls_of, on_shards
from .runs import EXAMPLES, assert_alike, column, job_for, run, weights


def saved(comm, folder, kind, **changes):
    model = hugging_face(kind, vocab_size=256, initializer_range=0.1, **changes)
    if comm.rank == 0:
        model.save_pretrained(folder / kind, max_shard_size=changes.get("hidden_size", 32) ** 2 * 40)
    comm.barrier()
    return model, {"name": str(folder / kind), "kwargs": {}, "tokenizer": "bytes"}


def loaded(comm, mesh, job):
    deferred = build_model(job.plan.config, 256)
    assert all(x.is_meta for x in deferred.model.parameters())
    model = pl.parallelize(deferred.model, mesh, {}, init_fn=deferred.init_fn)
    return model, lambda: deferred.load_pretrained(comm)


def test_the_built_in_model_is_a_llama():
    sizes = {"vocab_size": 256, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    llama, ids = hugging_face("llama", **sizes), torch.randint(256, (2, 40))
    ours = transformer.Transformer(
        transformer.TransformerConfig(width=32, layers=2, heads=4, kv_heads=2, hidden=48), 256
    )
    renames = {r"model\.|_tokens|_proj|mlp\.|lm_": "", "self_attn": "attention", r"\.o\.": ".out."}
    renames |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    state = llama.state_dict()
    for pattern, ours_says in renames.items():
        state = {re.sub(pattern, ours_says, name): x for name, x in state.items()}
    ours.load_state_dict(state)
    torch.testing.assert_close(ours(ids), llama(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.sizes(4)
@pytest.mark.parametrize(("kind", "tp"), [("gpt2", 2), ("gemma2", 2), ("mixtral", 1)])
def test_pretrained_weights_arrive(comm, tmp_path, kind, tp):
    reference, section = saved(comm, tmp_path, kind)
    with pl.Mesh(comm, tp=tp) as mesh:
        model, load = loaded(comm, mesh, job_for(comm, tmp_path, model=section))
        assert ("its own share" in load()) == (kind != "mixtral")  # whose experts are joined on loading
        torch.testing.assert_close(pl.full_state_dict(model), dict(reference.state_dict()), atol=0, rtol=0)
        ids = torch.arange(32).view(2, 16)
        with torch.no_grad():
            logits = model.eval()(ids.to(comm.device)).logits.cpu()
            torch.testing.assert_close(logits, reference(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.host
@pytest.mark.sizes(4)
def test_a_rank_reads_only_its_shard(comm, tmp_path):
    reference, section = saved(comm, tmp_path, "llama", hidden_size=1024, intermediate_size=4096)
    _, load = loaded(comm, comm, job_for(comm, tmp_path, model=section))

    def kib(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    before, grown, copy = kib("VmRSS"), [], torch.Tensor.copy_
    with pytest.MonkeyPatch.context() as patch, on_shards():
        patch.setattr(torch.Tensor, "copy_", lambda *args: (copy(*args), grown.append(kib("VmRSS") - before)))
        load()
    assert 1024 * max(grown) < 0.5 * sum(x.nbytes for x in reference.parameters())


@pytest.mark.sizes(2)
def test_lora_trains_the_adapter_alone_and_exports_either_way(comm, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    reference, section = saved(comm, tmp_path, "gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    section |= {"lora": {"r": 4, "alpha": 12}}
    folder = run(comm, tmp_path, model=section)
    assert_alike(run(comm, tmp_path, "ddp", {"strategy": "ddp"}, model=section), folder)
    if comm.rank == 0:
        adapter = pl.export_checkpoint(folder / "latest", tmp_path / "adapter", adapter_only=True)
        assert [path.name for path in adapter] == ["adapter_config.json", "adapter_model.safetensors"]
        pl.export_checkpoint(folder / "latest", tmp_path / "merged", merge=True)
        assert not list((tmp_path / "merged").glob("adapter*"))
        merged, trained = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), weights(folder)
        for name, before in reference.state_dict().items():
            a, b = (trained.get(f"base_model.model.{name.replace('weight', f'lora_{x}.default.weight')}") for x in "AB")
            change = 3 * (b @ a).T if name.endswith("c_attn.weight") else 0
            assert not name.endswith("c_attn.weight") or change.abs().max() > 0.01
            torch.testing.assert_close(merged.state_dict()[name], before + change, atol=1e-6, rtol=0)
        ids = torch.arange(16)[None]
        adapted = PeftModel.from_pretrained(reference, tmp_path / "adapter", torch_device="cpu")
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-5, rtol=0)
        with pytest.raises(pl.ArgumentError, match="not both"):
            pl.export_checkpoint(folder / "latest", tmp_path / "both", merge=True, adapter_only=True)


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_compiling_changes_no_result_of_lora(comm, tmp_path):
    section = saved(comm, tmp_path, "llama")[1] | {"lora": {"r": 4, "alpha": 12}}
    compiled = run(comm, tmp_path, "compiled", model=section, distributed={"compile": True})
    assert_alike(compiled, run(comm, tmp_path, model=section))


@pytest.mark.host
@pytest.mark.sizes(1)
@pytest.mark.parametrize(("kind", "targets"), [("mixtral", "all-linear"), ("gemma2", ["q_proj", "lm_head"])])
def test_merging_adapters_of_experts_and_of_a_tied_head(comm, tmp_path, kind, targets):
    from transformers import AutoModelForCausalLM

    reference, section = saved(comm, tmp_path, kind)
    section |= {"lora": {"target_modules": targets}}
    folder = run(comm, tmp_path, model=section)
    trained, _ = loaded(comm, comm, job_for(comm, tmp_path, model=section))
    pl.load_checkpoint(folder / "latest", trained)
    pl.export_checkpoint(folder / "latest", tmp_path / "merged", merge=True)
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(16)[None]
    with torch.no_grad():
        torch.testing.assert_close(merged(ids).logits, trained.eval()(ids).logits, atol=1e-4, rtol=0)
        assert (merged(ids).logits - reference(ids).logits).abs().max() > 0.1


@pytest.mark.host
@pytest.mark.sizes(1)
def test_an_encoder_is_refused(comm, tmp_path):
    section = saved(comm, tmp_path, "bert")[1]
    pytest.raises(pl.ArgumentError, run, comm, tmp_path, model=section).match("is an encoder")
    assert len(column(run(comm, tmp_path, model=section | {"kwargs": {"is_decoder": True}}))) == 6


@pytest.mark.sizes(2)
def test_gemma_2_from_an_accelerate_file(comm, tmp_path):
    section = {"name": str(EXAMPLES / "tiny-gemma2"), "pretrained": False, "tokenizer": "bytes"}
    section["kwargs"] = {"attn_implementation": "eager", "intermediate_size": 8192}  # blocks too large to be joined
    comm.barrier()  # so that the record has a last call
    with calls_of(comm) as calls:
        losses = column(run(comm, tmp_path, flags={"accelerate_config": EXAMPLES / "accelerate.yaml"}, model=section))
    gathers = [call for call in calls if call["dtype"] == "bfloat16"]
    assert losses[-1] < losses[0] - 1 and len(gathers) == 6 * (1 + 2 + 1)
    assert (
        build_model(job_for(comm, tmp_path, model=section).plan.config, 256).model.config._attn_implementation
        == "eager"
    )
    manifest = json.loads((tmp_path / "run/latest/manifest.json").read_text())
    assert manifest["configs"]["model"]["architectures"] == ["Gemma2ForCausalLM"]


@pytest.mark.gpu
@pytest.mark.sizes(2)
@pytest.mark.parametrize("keys", [{"stage": 0}, {"model_dtype": "bf16"}, {"activation_checkpointing": True}], ids=str)
def test_the_estimate_is_near_the_peak(comm, tmp_path, keys):
    sections = {"model": {"kwargs": {"width": 512, "layers": 6, "heads": 8}}, "distributed": keys}
    sections |= {"data": {"seq_len": 512}, "training": {"steps": 2, "global_batch_size": 16}}
    pl.release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    peak = column(run(comm, tmp_path, **sections), "memory_bytes")[-1] - before
    needs = estimate_memory(job_for(comm, tmp_path, **sections)).estimated_bytes
    assert 0.7 < sum(needs.values()) / peak < 1.3, (needs, peak)

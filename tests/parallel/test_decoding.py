"""A random Llama decodes with a KV cache in each way that a server runs it. The reference is `generate`, unsplit."""

import copy
import os
import signal

import pytest
import torch

import pynccl_lite as pl

from ..jobs import ends_with, run_job
from .models import greedy, hugging_face, tokens

NEW = 6


def new_cache(model):
    from transformers import StaticCache

    return StaticCache(model.config, max_cache_len=16)


def decode(cache, last, prompts, advance, step):
    cache.reset()
    advance(prompts)
    new = [last.clone()]
    for _ in range(NEW - 1):
        step()
        new.append(last.clone())
    return torch.cat(new, 1).tolist()


@pytest.mark.sizes(2)
@torch.no_grad()
def test_eager_compiled_and_replayed(comm):
    unsplit, prompts = hugging_face("llama").to(comm.device), tokens(comm.device, 2, 4)
    model, expected = pl.tensor_parallel(copy.deepcopy(unsplit), comm), greedy(unsplit, prompts, NEW)
    assert len(set(expected[0] + expected[1])) > 4
    cache, last = new_cache(model), prompts[:, :1].clone()

    def advance(ids):
        last.copy_(model(ids, past_key_values=cache).logits[:, -1:].argmax(-1))

    # Inductor's code for a CPU takes minutes to build.
    compiled = torch.compile(advance, fullgraph=True, backend="inductor" if comm.engine == "nccl" else "aot_eager")
    for step in (advance, compiled):
        assert decode(cache, last, prompts, advance, lambda: step(last)) == expected  # noqa: B023
        if comm.engine == "nccl":
            with pl.capture(comm) as graph:
                step(last)
            assert decode(cache, last, prompts, advance, graph.replay) == expected
            assert comm.history()[-1]["operation"] == "replay"
            graph.close()


class Stage:
    """Half of the layers, for one batch size. The last stage sends its tokens back to the first."""

    def __init__(self, model, pp, batch):
        self.model, self.pp, self.cache = model, pp, new_cache(model)
        self.last = torch.zeros(batch, 1, dtype=torch.long, device=pp.device)

    def advance(self, ids):
        if self.pp.rank == 0:
            self.pp.send(self.model.model(ids, past_key_values=self.cache).last_hidden_state, 1)
        else:
            hidden = self.pp.recv(torch.empty(*ids.shape, self.model.config.hidden_size, device=ids.device), 0)
            self.last.copy_(self.model(inputs_embeds=hidden, past_key_values=self.cache).logits[:, -1:].argmax(-1))
        self.pp.broadcast(self.last, 1)


def half_of(unsplit, stage):
    half = hugging_face("llama", num_hidden_layers=1).to(unsplit.device)
    state = unsplit.state_dict()
    half.load_state_dict({name: state[name.replace("layers.0", f"layers.{stage}")] for name in half.state_dict()})
    if stage == 0:
        half.model.norm = torch.nn.Identity()
    return half


@torch.no_grad()
def serve_in_a_pipeline(rank):
    comm = rank.join(timeout=100)
    mesh, unsplit = pl.Mesh(comm, tp=2, pp=2), hugging_face("llama").to(comm.device)
    model = pl.tensor_parallel(half_of(unsplit, mesh["pp"].rank), mesh)
    stages = {batch: Stage(model, mesh["pp"], batch) for batch in (3, 1)}
    graphs, pool = {}, None
    for batch, stage in stages.items():
        stage.advance(stage.last)
        with pl.capture(mesh["tp"], mesh["pp"], pool=pool) as graphs[batch]:
            stage.advance(stage.last)
        pool = graphs[batch].pool
    assert len({each["segment_pool_id"] for each in torch.cuda.memory_snapshot()} - {(0, 0)}) == 1
    for batch, length in ((1, 3), (3, 5), (1, 4)):
        stage, prompts = stages[batch], tokens(comm.device, batch, length)
        actual = decode(stage.cache, stage.last, prompts, stage.advance, graphs[batch].replay)
        assert actual == greedy(unsplit, prompts, NEW)
    assert [mesh[axis].history()[-1]["operation"] for axis in ("tp", "pp")] == ["replay"] * 2

    rank.meet()
    if rank.number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    with ends_with(pl.PeerLostError, 10):
        graphs[1].replay()
        torch.cuda.synchronize()
        mesh["tp"].synchronize()
    pytest.raises(pl.PeerLostError, graphs[3].replay)
    assert pytest.raises(pl.PeerLostError, comm.barrier).value.ranks == [3]


@pytest.mark.gpu
def test_two_by_two_ranks_decode_from_graphs_and_notice_a_death():
    run_job(serve_in_a_pipeline, 4, "cuda", lost=[3], seconds=150)

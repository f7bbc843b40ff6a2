"""Tensor-parallel greedy decoding with a KV cache, from one CUDA graph a batch size. Without a GPU it runs eagerly.

The all-reduces run on the low-latency kernels, each fused with the residual add and the RMSNorm that follow it.

python examples/decode.py [MODEL]     a Hugging Face name or folder; by default a small random Llama
"""

import functools
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache
from transformers.masking_utils import create_causal_mask

import pynccl_lite as pl

NEW_TOKENS = 8
MAX_LENGTH = 32
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")  # others may have the same modules, and compute something else


def plain_forward(model, comm, tokens, cache):
    return model(tokens, past_key_values=cache).logits


def fused_plan(model):
    """The ready plan, but o_proj and down_proj leave their sums to `fused_forward`."""
    plan = pl.parallel.plan_for(model)
    return plan | {name: pl.parallel.Rowwise(reduce=False) for name in plan if name.endswith(("o_proj", "down_proj"))}


def fused_forward(model, comm, tokens, cache):
    """A Llama's forward pass, with one call for each all-reduce, residual add and norm."""
    body = model.model
    residual = body.embed_tokens(tokens)
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + cache.get_seq_length()
    rotation = body.rotary_emb(residual, positions)
    mask = create_causal_mask(model.config, residual, attention_mask=None, past_key_values=cache)

    def add_and_norm(x, norm):  # it updates the residual in place
        return comm.all_reduce_rms_norm(x, residual, norm.weight, eps=norm.variance_epsilon)[0]

    norms = [layer.input_layernorm for layer in body.layers] + [body.norm]
    x = norms[0](residual)
    for layer, next_norm in zip(body.layers, norms[1:], strict=True):
        x, _ = layer.self_attn(x, position_embeddings=rotation, attention_mask=mask, past_key_values=cache)
        x = add_and_norm(x, layer.post_attention_layernorm)
        x = add_and_norm(layer.mlp(x), next_norm)
    return model.lm_head(x)


class Decoder:
    """Decodes batches of one size. A graph needs fixed addresses, so the cache and the last tokens never move."""

    def __init__(self, forward, model, comm, batch, pool=None, max_length=MAX_LENGTH):
        self.cache = StaticCache(model.config, max_cache_len=max_length)
        self.forward = functools.partial(forward, model, comm, cache=self.cache)
        self.graph = None
        self.last = torch.zeros(batch, 1, dtype=torch.long, device=comm.device)
        self.advance(self.last)  # allocates the cache, and lets torch set itself up
        if comm.device.type == "cuda":
            with pl.capture(comm, pool=pool) as self.graph:
                self.advance(self.last)

    def advance(self, tokens):
        self.last.copy_(self.forward(tokens)[:, -1:].argmax(-1))

    def step(self):
        if self.graph:
            self.graph.replay()
        else:
            self.advance(self.last)

    def generate(self, prompts):
        self.cache.reset()
        self.advance(prompts)  # prompts differ in length, so this step is eager
        new = [self.last.clone()]
        for _ in range(NEW_TOKENS - 1):
            self.step()
            new.append(self.last.clone())
        return torch.cat(new, 1)


def load(name):
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # 16 bits may round to other tokens
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, eos_token_id=None, **sizes)).eval()


@torch.no_grad()
def serve(comm, name=None):
    torch.manual_seed(0)
    model = load(name).to(comm.device)
    requests = [torch.randint(256, shape).to(comm.device) for shape in ((1, 5), (4, 3), (1, 7))]
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    expected = [model.generate(prompts, **options)[:, -NEW_TOKENS:] for prompts in requests]

    fuse = model.config.model_type in LLAMA_LIKE and not getattr(model.config, "sliding_window", None)
    if not fuse and comm.rank == 0:
        print(f"no fusion: this {model.config.model_type} is not one of {LLAMA_LIKE}, or has a sliding window")
    try:
        comm.enable_low_latency()
    except pl.Error as error:  # on all ranks, and the communicator works as before
        if comm.rank == 0:
            print(f"no low-latency kernels: {error}")
    pl.tensor_parallel(model, comm, fused_plan(model) if fuse else None)

    decoders = {}
    pool = None
    for batch in (4, 1):  # the largest first, so that the others fit in its memory
        decoders[batch] = Decoder(fused_forward if fuse else plain_forward, model, comm, batch, pool)
        if decoders[batch].graph:
            pool = decoders[batch].graph.pool
    answers = [decoders[len(prompts)].generate(prompts) for prompts in requests]
    comm.synchronize()  # raises if a rank has failed, and the answers are garbage
    torch.testing.assert_close(answers, expected)
    return f"rank {comm.rank}: {len(answers)} answers match the unsplit model's, the last {answers[-1].tolist()}"


if __name__ == "__main__":
    print(*pl.spawn(serve, 2, sys.argv[1:2], share_gpu=torch.cuda.device_count() == 1), sep="\n")

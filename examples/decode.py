"""Tensor-parallel greedy decoding with a KV cache, from one CUDA graph a batch size. Without a GPU it runs eagerly.

python examples/decode.py [MODEL]     a Hugging Face name or folder; by default a small random Llama
"""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import pynccl_lite as pl

NEW_TOKENS = 8
MAX_LENGTH = 32


class Decoder:
    """Decodes batches of one size. A graph needs fixed addresses, so the cache and the last tokens never move."""

    def __init__(self, model, comm, batch, pool=None):
        self.model = model
        self.graph = None
        self.cache = StaticCache(model.config, max_cache_len=MAX_LENGTH)
        self.last = torch.zeros(batch, 1, dtype=torch.long, device=comm.device)
        self.advance(self.last)  # allocates the cache, and lets torch set itself up
        if comm.device.type == "cuda":
            with pl.capture(comm, pool=pool) as self.graph:
                self.advance(self.last)

    def advance(self, tokens):
        logits = self.model(tokens, past_key_values=self.cache).logits
        self.last.copy_(logits[:, -1:].argmax(-1))

    def generate(self, prompts):
        self.cache.reset()
        self.advance(prompts)  # prompts differ in length, so this step is eager
        new = [self.last.clone()]
        for _ in range(NEW_TOKENS - 1):
            if self.graph:
                self.graph.replay()
            else:
                self.advance(self.last)
            new.append(self.last.clone())
        return torch.cat(new, 1)


def load(name):
    if name:
        return AutoModelForCausalLM.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, eos_token_id=None, **sizes)).eval()


@torch.no_grad()
def serve(comm, name=None):
    torch.manual_seed(0)
    model = load(name).to(comm.device)
    requests = [torch.randint(256, shape).to(comm.device) for shape in ((1, 5), (4, 3), (1, 7))]
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    expected = [model.generate(prompts, **options)[:, -NEW_TOKENS:] for prompts in requests]

    pl.tensor_parallel(model, comm)
    decoders = {}
    pool = None
    for batch in (4, 1):  # the largest first, so that the others fit in its memory
        decoders[batch] = Decoder(model, comm, batch, pool)
        if decoders[batch].graph:
            pool = decoders[batch].graph.pool
    answers = [decoders[len(prompts)].generate(prompts) for prompts in requests]
    comm.synchronize()  # raises if a rank has failed, and the answers are garbage
    torch.testing.assert_close(answers, expected)
    return f"rank {comm.rank}: {len(answers)} answers match the unsplit model's, the last {answers[-1].tolist()}"


if __name__ == "__main__":
    print(*pl.spawn(serve, 2, sys.argv[1:2], share_gpu=torch.cuda.device_count() == 1), sep="\n")

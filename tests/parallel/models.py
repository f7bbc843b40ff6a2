"""Small models with random weights, and a tensor-parallel plan that uses every style on `Tiny`."""

import torch
from torch import nn

VOCABULARY = 37  # which no number of ranks divides
PLAN = {
    "embed": "embedding",
    "layers.*.qkv": "packed_qkv",
    "layers.*.head_norm": "replicated_with_grad_allreduce",
    "layers.*.out": "rowwise",
    "layers.*.up": "colwise",
    "layers.*.down": "rowwise",
    "head": "colwise_gather_output",
}


class Block(nn.Module):
    """Attention with a packed projection and a norm of each head, and then an MLP."""

    head_dim = 2

    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.head_norm = nn.RMSNorm(self.head_dim)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        attended = nn.functional.scaled_dot_product_attention(self.head_norm(q), k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).tanh())


class Tiny(nn.Module):
    """A language model whose head is tied to its embedding."""

    def __init__(self, seed=0, width=24, depth=2):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, width, padding_idx=30)
        self.layers = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


def tokens(device, rows=2, length=19):
    """Every token of the vocabulary, by default."""
    return (torch.arange(rows * length, device=device) * 7 % VOCABULARY).view(rows, length)


def hugging_face(kind, **changes):
    """A two-layer causal model of a Hugging Face `model_type`, in eval mode."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes)).eval()


def greedy(model, prompt, count):
    """The next `count` tokens of each row, by `generate`."""
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False)[:, -count:].tolist()

"""The built-in model: a transformer in the style of Llama."""

import torch
from pydantic import model_validator
from torch import Tensor, nn

from ..config.fields import Fraction, Section, Size

TP_PLAN = {
    "embed": "embedding",
    "layers.*.attention.[qkv]": "colwise",
    "layers.*.attention.out": "rowwise",
    "layers.*.gate": "colwise",
    "layers.*.up": "colwise",
    "layers.*.down": "rowwise",
    "head": "colwise_gather_output",
}
_EPS, _ROPE_BASE, _STD = 1e-5, 10_000.0, 0.02


class Sizes(Section):
    width: Size = 128
    layers: Size = 4
    heads: Size = 4
    kv_heads: Size | None = None
    hidden: Size | None = None
    dropout: Fraction = 0

    @model_validator(mode="after")
    def _divisible(self) -> "Sizes":
        if self.width % (2 * self.heads):
            raise ValueError(f"width is {self.width}, expected a multiple of {2 * self.heads} (2 x heads)")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads is {self.kv_heads}, expected a divisor of {self.heads} (heads)")
        return self


class Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head_dim = sizes.width // sizes.heads
        shared = self.head_dim * (sizes.kv_heads or sizes.heads)
        self.q, self.k, self.v = (nn.Linear(sizes.width, n, bias=False) for n in (sizes.width, shared, shared))
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (each(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in (self.q, self.k, self.v))
        y = nn.functional.scaled_dot_product_attention(
            _rotated(q, cos, sin), _rotated(k, cos, sin), v, is_causal=True, enable_gqa=k.shape != q.shape
        )
        return self.out(y.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, hidden = sizes.width, sizes.hidden or -(-sizes.width // 24) * 64  # 8/3 of the width
        self.attention_norm, self.attention = nn.RMSNorm(width, _EPS), Attention(sizes)
        self.mlp_norm = nn.RMSNorm(width, _EPS)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cos, sin))
        y = self.mlp_norm(x)
        return x + self.dropout(self.down(nn.functional.silu(self.gate(y)) * self.up(y)))  # type: ignore[no-any-return]


class Transformer(nn.Module):
    def __init__(self, sizes: Sizes, vocabulary: int) -> None:
        super().__init__()
        self._pairs = sizes.width // sizes.heads // 2
        self.embed = nn.Embedding(vocabulary, sizes.width)
        self.layers = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.norm, self.head = nn.RMSNorm(sizes.width, _EPS), nn.Linear(sizes.width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        rates = _ROPE_BASE ** (torch.arange(self._pairs, device=x.device) / -self._pairs)
        angles = torch.arange(ids.shape[1], device=x.device)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))  # type: ignore[no-any-return]


def initialize(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=_STD)
    elif isinstance(module, nn.RMSNorm):
        nn.init.ones_(module.weight)

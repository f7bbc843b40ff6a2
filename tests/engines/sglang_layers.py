"""Decoder layers with SGLang's own norms and stage boundaries, and one matrix each for attention and the FFN."""

import torch

WIDTH = 64
EPS = 1e-5


class Layers:
    """Two layers, wired as SGLang's Llama is. `kind` is "plain", "gemma", or "cast", which our kernel cannot do."""

    def __init__(self, kind, rank, device):
        from sglang.srt.layers import layer_boundary
        from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

        self.norms, self.matrices, self.boundaries = [], [], []
        for stage in range(4):
            norm = (
                GemmaRMSNorm(WIDTH, EPS)
                if kind == "gemma"
                else RMSNorm(WIDTH, EPS, cast_x_before_out_mul=kind == "cast")
            )
            norm.weight.data.copy_(_weight(stage))
            norm.forward = norm.forward_native  # SGLang's own kernel is not installed
            self.norms.append(norm.to(device))
            self.matrices.append(_matrix(stage, rank).to(device))
        with layer_boundary.layer_stack():
            for first in (0, 2):
                self.boundaries += layer_boundary.append_stages(
                    (layer_boundary.declare_attn(), self.norms[first]),
                    (layer_boundary.declare_ffn(), self.norms[first + 1]),
                )

    def __call__(self, x):
        """The final norm of the residual."""
        from sglang.srt.layers.layer_boundary.residual import batch as residual
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch
        from sglang.srt.model_executor.forward_mode import ForwardMode

        rows = len(x)
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE, batch_size=rows, input_ids=torch.empty(rows), req_pool_indices=None,
            seq_lens=None, out_cache_loc=None, seq_lens_sum=rows,
        )  # fmt: skip
        residual.start(batch)
        x = x.clone()
        for boundary, matrix in zip(self.boundaries, self.matrices, strict=True):
            x = boundary.finish(boundary.prepare(x, batch) @ matrix, batch)
        return residual.final_norm(x, batch, self.norms[0])


def expected(kind, size, x):
    """The same on one CPU, in float64."""

    def norm(x, stage):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * (_weight(stage) + (kind == "gemma"))

    x = x.double()
    for stage in range(4):
        x = x + norm(x, stage) @ sum(_matrix(stage, rank).double() for rank in range(size))
    return norm(x, 0).float()


def _weight(stage):
    return torch.rand(WIDTH, generator=torch.Generator().manual_seed(stage)) + 0.5


def _matrix(stage, rank):
    return torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(100 + 10 * stage + rank)) / WIDTH

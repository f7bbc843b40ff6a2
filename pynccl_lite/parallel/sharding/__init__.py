"""Data parallelism, from replicas to ZeRO-3, as one engine under ordinary torch modules and optimizers."""

from .access import clip_grad_norm_, full_state_dict, gathered, no_sync, state_bytes
from .start import shard
from .step import capture_step

__all__ = ["capture_step", "clip_grad_norm_", "full_state_dict", "gathered", "no_sync", "shard", "state_bytes"]

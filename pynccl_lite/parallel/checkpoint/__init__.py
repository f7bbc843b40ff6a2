"""Checkpoints that open at any world size, stage and tensor-parallel size."""

from .export import export_checkpoint
from .load import load_checkpoint
from .save import save_checkpoint

__all__ = ["export_checkpoint", "load_checkpoint", "save_checkpoint"]

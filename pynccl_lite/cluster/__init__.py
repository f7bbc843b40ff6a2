"""Which rank a process is, its environment, how ranks meet, and starting and ending them."""

from .environment import apply_preset, clean_env, preset
from .job import Job, detect

__all__ = ["Job", "apply_preset", "clean_env", "detect", "preset"]

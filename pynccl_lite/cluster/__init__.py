"""Which rank a process is, its environment variables, the rendezvous, and starting and ending ranks."""

from .environment import apply_preset, clean_env, preset
from .job import Job, detect

__all__ = ["Job", "apply_preset", "clean_env", "detect", "preset"]

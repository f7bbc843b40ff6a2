"""The variables that set a communicator's options where an engine makes it, and passes none."""

import os

from ..cluster.deadline import checked_timeout
from ..comm.options import OnFailure
from ..errors import ArgumentError


def seconds_variable(name: str, default: float) -> float:
    """Read a timeout. An empty variable counts as unset."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    try:
        return checked_timeout(float(text))
    except ValueError:
        raise ArgumentError(f"{name} is {text!r}, expected a positive number of seconds, such as 120, or inf") from None


def on_failure_variable(default: OnFailure) -> OnFailure:
    """Read PYNCCL_LITE_ON_FAILURE likewise."""
    text = os.environ.get("PYNCCL_LITE_ON_FAILURE", "").strip()
    if text.lower() not in ("", "raise", "exit"):
        raise ArgumentError(f"PYNCCL_LITE_ON_FAILURE is {text!r}, expected raise or exit")
    return text.lower() or default

"""The entry points that vLLM and SGLang call in each of their processes, whether or not the user wants a plugin.

So this file imports nothing heavy. `vllm` and `sglang` have each engine's hooks, `hooks` sets and checks them, and
`communicator` has what the communicators of both share.
"""

import importlib
import os
from enum import Enum

from ...errors import Error

VARIABLE = "PYNCCL_LITE_PLUGIN"

_installed: set[str] = set()


class Mode(Enum):
    """The values of PYNCCL_LITE_PLUGIN."""

    WATCH = "watch"
    LOW_LATENCY = "low-latency"


def load_vllm() -> None:
    _load("vllm")


def load_sglang() -> None:
    _load("sglang")


def _load(engine: str) -> None:
    text = os.environ.get(VARIABLE, "").strip()
    if not text or engine in _installed:
        return
    # An engine may log a plugin's Exception and go on. The server would then run unwatched.
    try:
        mode = Mode(text.lower())
    except ValueError:
        raise SystemExit(f"pynccl_lite: {VARIABLE} is {text!r}, expected watch or low-latency") from None
    try:
        importlib.import_module(".communicator", __name__).check_variables()
        importlib.import_module(f".{engine}", __name__).install(mode)
    except Error as error:
        raise SystemExit(f"pynccl_lite: {error}") from error
    _installed.add(engine)

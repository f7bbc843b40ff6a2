"""Other projects' pynccl APIs, over our communicator: `aphrodite`, `vllm` and `sglang`.

The same call means different things in the three: `all_reduce(x)`, for one, works in place or does not. So each has
its own class.
"""

import importlib
from types import ModuleType

__all__ = ["aphrodite", "sglang", "vllm"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)

"""What the study runs: the configs, and the size of the workload."""

from dataclasses import dataclass
from typing import NamedTuple

from ...errors import ArgumentError

BATCH = 16  # samples a rank
ITEM_BYTES = 4  # fp32
WIDTH, LAYERS = 2048, 8
_NARROWEST, _DEEPEST = 16, 64


class Config(NamedTuple):
    name: str
    stage: int
    reshard_after_forward: bool = True
    prefetch: str = "pre"


CONFIGS = (
    Config("zero0_ddp", 0),
    Config("zero1_zro", 1),
    Config("zero2", 2),
    Config("zero2_fsdp", 3, reshard_after_forward=False),
    Config("zero3_pre", 3),
    Config("zero3_post", 3, prefetch="post"),
    Config("zero3_none", 3, prefetch="none"),
)
REPLICATES = CONFIGS, CONFIGS[::-1]  # so that a drift in the machine's speed favours none


@dataclass(frozen=True)
class Plan:
    ranks: int
    width: int
    layers: int
    cycles: int
    warmup: int
    profile_capture: bool = False

    def __post_init__(self) -> None:
        reason = "or the signal dies in the stack, and rounding decides the comparison of weights"
        if self.layers > _DEEPEST:
            raise ArgumentError(f"--layers is {self.layers}, expected at most {_DEEPEST}, {reason}")
        if self.width < max(_NARROWEST, self.layers):
            raise ArgumentError(f"--width is {self.width}, expected at least {max(_NARROWEST, self.layers)}, {reason}")

    @property
    def model_bytes(self) -> int:
        """P."""
        return self.layers * self.width**2 * ITEM_BYTES

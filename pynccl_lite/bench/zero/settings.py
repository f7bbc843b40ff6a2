"""What the study runs: the configs, and the size of the workload."""

from dataclasses import dataclass
from typing import NamedTuple

from ...errors import ArgumentError

BATCH = 16  # samples on each rank
ITEM_BYTES = 4  # fp32
WIDTH, LAYERS = 2048, 8  # the defaults
_MIN_WIDTH = 16
_MAX_LAYERS = 64


class ZeroConfig(NamedTuple):
    """One way to shard the model: its name in the tables, and the options of `shard`. The manifest has these keys."""

    name: str
    stage: int
    reshard_after_forward: bool = True
    prefetch: str = "pre"


CONFIGS = (
    ZeroConfig("zero0_ddp", 0),
    ZeroConfig("zero1_zro", 1),
    ZeroConfig("zero2", 2),
    ZeroConfig("zero2_fsdp", 3, reshard_after_forward=False),
    ZeroConfig("zero3_pre", 3),
    ZeroConfig("zero3_post", 3, prefetch="post"),
    ZeroConfig("zero3_none", 3, prefetch="none"),
)
# The configs are timed twice, in opposite orders, so that a drift in the machine's speed favours none.
REPLICATES = (CONFIGS, CONFIGS[::-1])


@dataclass(frozen=True)
class StudySettings:
    """The size of a study. The fields' names are keys of the manifest.

    Attributes:
        ranks: The number of ranks.
        width: The inputs and outputs of each Linear layer.
        layers: The number of layers, each of which is sharded as one unit.
        cycles: The timed steps of each config in each replicate.
        warmup: The steps before those.
        profile_capture: Whether Nsight Systems traces a step of each config, in place of torch.profiler.

    Raises:
        ArgumentError: The model is too deep, or too narrow for its depth.
    """

    ranks: int
    width: int
    layers: int
    cycles: int
    warmup: int
    profile_capture: bool = False

    def __post_init__(self) -> None:
        reason = "or the signal dies in the stack, and rounding decides the comparison of weights"
        if self.layers > _MAX_LAYERS:
            raise ArgumentError(f"--layers is {self.layers}, expected at most {_MAX_LAYERS}, {reason}")
        min_width = max(_MIN_WIDTH, self.layers)
        if self.width < min_width:
            raise ArgumentError(f"--width is {self.width}, expected at least {min_width}, {reason}")

    @property
    def model_bytes(self) -> int:
        """The bytes of all weights, which the tables call P."""
        return self.layers * self.width**2 * ITEM_BYTES

"""The choices of `shard`, and the communicators that follow from them."""

from dataclasses import dataclass

import torch

from ...comm import Communicator, Mesh
from ...errors import ArgumentError

_FLOATS = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Settings:
    stage: int
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    find_unused: bool
    reshard_after_forward: bool
    prefetch: str

    def __post_init__(self) -> None:
        choices = {"stage": (0, 1, 2, 3), "param_dtype": _FLOATS, "reduce_dtype": _FLOATS}
        choices |= {"find_unused": (False, True), "reshard_after_forward": (False, True)}
        for name, allowed in (choices | {"prefetch": ("pre", "post", "none")}).items():
            value = getattr(self, name)
            if not any(type(value) is type(each) and value == each for each in allowed):
                raise ArgumentError(f"{name} is {value!r}, expected one of {', '.join(map(repr, allowed))}")


class Axes:
    """Of the mesh, as a stage uses it. An axis that it does not use is None."""

    def __init__(self, mesh: Mesh | Communicator, stage: int) -> None:
        lines = {} if isinstance(mesh, Communicator) else {name: mesh[name] for name in ("dp", *mesh.shape)}
        self.world = mesh if isinstance(mesh, Communicator) else mesh.comm
        self.dp = lines.get("dp", self.world)
        self.shard = lines.get("dp_shard", self.world) if stage else None
        used = {name: comm for name, comm in lines.items() if comm.world_size > 1}
        self.replicate = used.get("dp_replicate") if stage else self.dp
        self.tp, self.pp = used.get("tp"), used.get("pp")
        self.all = list(dict.fromkeys((self.world, self.dp, self.shard or self.dp, *used.values())))

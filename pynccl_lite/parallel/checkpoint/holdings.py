"""What a rank has to save or load, by name, and how all ranks fail together."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from ...comm import agreement, internal
from ...errors import ArgumentError, CheckpointError, Error, name_ranks
from ..sharding.access import own_state
from ..sharding.guards import engine_of, layout_of
from ..sharding.layout import Place

Result = TypeVar("Result")


class Holdings:
    def __init__(self, model: nn.Module, doing: str) -> None:
        self._model, self._doing = model, doing
        self.layout, self.engine = layout_of(model, doing), engine_of(model, doing)
        if self.layout.pp:
            raise ArgumentError(f"{doing}: the mesh has pipeline stages; give each stage its own mesh and folder")
        self.world = world = self.layout.world
        self.rank, self.world_size = (world.rank, world.world_size) if world else (0, 1)
        # After a failure they raise here, so that what unfinished collectives have left is never saved.
        for comm in self.engine.axes.all if self.engine else [world] if world else []:
            internal.require_open(comm, doing)
            comm.synchronize()

    def survey(self, path: object, optimizer: object) -> None:
        if not isinstance(path, str | os.PathLike) or not isinstance(optimizer, Optimizer | None):
            got = f"a {type(path).__name__} and a {type(optimizer).__name__}"
            raise ArgumentError(f"got {got}, expected a path, and a torch optimizer or None")
        self.folder = Path(path)
        self.names: dict[Tensor, list[str]] = {}  # several, if it is tied
        buffers = set(self._model.buffers())
        for name, x in own_state(self._model, self._doing).items():
            if not (isinstance(x, Tensor) and (x in self.layout.places or x in buffers)):
                raise ArgumentError(f"the model's state has {name}, which is neither a parameter nor a buffer")
            if x.is_meta:
                raise ArgumentError(f"{name} is on the meta device; shard the model first, or call to_empty")
            self.names.setdefault(x, []).append(name.replace("_orig_mod.", ""))
        groups = optimizer.param_groups if optimizer else []
        if any(x not in self.names for group in groups for x in group["params"]):
            raise ArgumentError("the optimizer has a parameter that is not the model's")

    def place_of(self, x: Tensor) -> Place:
        return self.layout.places.get(x) or Place.of(x)

    def everyones(self, value: object) -> list[Any]:
        return self.world.all_gather_json(value) if self.world else [value]

    def together(self, work: Callable[[], Result]) -> Result:
        """Return when it has gone well on all ranks, or raise on all."""
        return agreement.run_on_all(self.world, work, self._error_for)

    def _error_for(self, problem: agreement.Problem) -> Error:
        kind = ArgumentError if problem.is_refusal else CheckpointError
        where = f" (on {name_ranks(problem.ranks)})" if len(problem.ranks) < self.world_size else ""
        return kind(f"{self._doing}: {problem.text}{where}")

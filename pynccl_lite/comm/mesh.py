"""Ranks as a grid, with a communicator along each axis."""

import itertools
import math
from contextlib import ExitStack

from ..errors import ArgumentError
from . import agreement
from .arguments import integer
from .communicator import Communicator, core_of, split
from .fault.handler import MeshLink
from .lifecycle import Lifecycle

# Outermost first, so that the ranks that talk most are neighbours, and likely on one machine.
_GRID = ("pp", "dp_replicate", "dp_shard", "tp")
_AXES = {name: (name,) for name in _GRID} | {"dp": ("dp_replicate", "dp_shard")}


class Mesh:
    """The ranks of a communicator as a grid of pp x dp_replicate x dp_shard x tp. Every rank makes it.

    `mesh["tp"]` is the communicator of the ranks that differ from this one on that axis alone, and "dp" spans both
    data-parallel axes. If `comm` fails, so do they all. As a context manager, it closes at the end of the block.

    Args:
        comm: The communicator of all the ranks.
        dp_replicate: The number of copies of the sharded model. Any one size may be -1, for the ranks that are left.
        dp_shard: The number of ranks that one copy is sharded over.
        tp: The number of ranks that split each layer.
        pp: The number of pipeline stages.

    Attributes:
        comm: As given.
        shape: The sizes by axis, none of them -1.
        dp_rank: This rank's place among those that see different data.
        dp_size: The number of those.

    Raises:
        ArgumentError: The sizes do not multiply to the world size.
        MismatchError: Another rank has other sizes, or ones that were refused.
    """

    def __init__(self, comm: Communicator, dp_replicate: int = 1, dp_shard: int = -1, tp: int = 1, pp: int = 1) -> None:
        if not isinstance(comm, Communicator):
            raise ArgumentError(f"Mesh: comm is {comm!r}, expected a Communicator")
        self.comm = comm
        sizes = {"pp": pp, "dp_replicate": dp_replicate, "dp_shard": dp_shard, "tp": tp}
        with agreement.local_checks(comm, "Mesh"):
            self.shape = resolved_shape(sizes, comm.world_size)
        agreement.require_same(comm, "Mesh", str(self.shape))
        self._members = {axis: self._ranks_along(spanned) for axis, spanned in _AXES.items()}
        self.dp_rank = self._members["dp"].index(comm.rank)
        self.dp_size = len(self._members["dp"])
        # Axes of the same ranks share a communicator: each costs sockets, threads and GPU memory.
        self._comms = {tuple(range(comm.world_size)): comm}
        root = core_of(comm)
        lifecycles: list[Lifecycle] = []
        with ExitStack() as made:
            for members in self._members.values():
                if members not in self._comms:
                    axis = split(root, color=members[0], key=comm.rank, mesh=MeshLink(root.faults, members, lifecycles))
                    assert axis
                    self._comms[members] = made.enter_context(axis)
            self._made = made.pop_all()

    def _ranks_along(self, spanned: tuple[str, ...]) -> tuple[int, ...]:
        """Those whose coordinates are this rank's on all other axes."""
        coordinates = itertools.product(*map(range, self.shape.values()))  # in rank order
        fixed = [[at for axis, at in zip(_GRID, each, strict=True) if axis not in spanned] for each in coordinates]
        return tuple(rank for rank, own in enumerate(fixed) if own == fixed[self.comm.rank])

    def ranks(self, axis: str) -> list[int]:
        """List the ranks of `mesh[axis]`.

        Args:
            axis: "pp", "dp_replicate", "dp_shard", "tp" or "dp".

        Returns:
            The ranks in order, as `mesh.comm` counts them.

        Raises:
            ArgumentError: There is no such axis.
        """
        if not isinstance(axis, str) or axis not in _AXES:
            raise ArgumentError(f"Mesh: the axis is {axis!r}, expected one of {', '.join(_AXES)}")
        return list(self._members[axis])

    def __getitem__(self, axis: str) -> Communicator:
        """The communicator of `ranks(axis)`."""
        return self._comms[tuple(self.ranks(axis))]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.shape.items())
        return f"<Mesh {sizes}; rank {self.comm.rank} on {self.comm.device}>"

    def close(self) -> None:
        """Close the communicators that it made. `comm` stays open."""
        self._made.close()

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *exception: object) -> None:
        self._made.__exit__(*exception)  # type: ignore[arg-type]


def resolved_shape(sizes: dict[str, int], world_size: int) -> dict[str, int]:
    """The sizes, with the ranks that are left in the place of a -1. Raises ArgumentError if they do not fit."""
    for name, size in sizes.items():
        if integer(size) < 1 and not (isinstance(size, int) and size == -1):
            raise ArgumentError(f"{name} is {size!r}, expected a positive integer or -1")
    given = {name: int(size) for name, size in sizes.items() if size != -1}
    open_axes = [name for name in sizes if name not in given]
    if len(open_axes) > 1:
        raise ArgumentError(f"{' and '.join(open_axes)} are -1, expected one at most (dp_shard is -1 by default)")
    product = math.prod(given.values())
    arithmetic = f"{' x '.join(given)} = {' x '.join(map(str, given.values()))} = {product}"
    if open_axes and world_size % product:
        raise ArgumentError(f"{arithmetic}, expected a divisor of {world_size}, the world size")
    if not open_axes and product != world_size:
        raise ArgumentError(f"{arithmetic}, expected {world_size}, the world size")
    return {name: given.get(name, world_size // product) for name in sizes}

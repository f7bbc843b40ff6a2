"""Ranks as a grid, with a communicator along each axis."""

import itertools
import math
from contextlib import ExitStack

from ..errors import ArgumentError
from . import agreement
from .arguments import integer
from .communicator import Communicator

# Outermost first, so that the ranks that talk most are neighbours, and likely on one machine.
_GRID = ("pp", "dp_replicate", "dp_shard", "tp")
_AXES = {name: (name,) for name in _GRID} | {"dp": ("dp_replicate", "dp_shard")}


class Mesh:
    """The ranks of `comm` as a grid of pp x dp_replicate x dp_shard x tp. One size may be -1, for what is left.

    Every rank makes it. `mesh["tp"]` is the communicator of the ranks that differ from this one on that axis alone,
    and "dp" spans both data-parallel axes. If `comm` fails, so do they all.
    """

    def __init__(self, comm: Communicator, dp_replicate: int = 1, dp_shard: int = -1, tp: int = 1, pp: int = 1) -> None:
        if not isinstance(comm, Communicator):
            raise ArgumentError(f"Mesh: comm is {comm!r}, expected a Communicator")
        self.comm = comm
        sizes = {"pp": pp, "dp_replicate": dp_replicate, "dp_shard": dp_shard, "tp": tp}
        with agreement.local_checks(comm, "Mesh"):
            self.shape = resolved_shape(sizes, comm.world_size)
        agreement.require_same(comm, "Mesh", str(self.shape))
        self._members = {axis: self._line_through(comm.rank, spanned) for axis, spanned in _AXES.items()}
        self.dp_rank, self.dp_size = self._members["dp"].index(comm.rank), len(self._members["dp"])
        # Axes of the same ranks share a communicator: each costs sockets, threads and GPU memory.
        self._comms = {tuple(range(comm.world_size)): comm}
        healths = [comm._engine.health]
        with ExitStack() as made:
            for members in self._members.values():
                if members not in self._comms:
                    part = comm.split(members[0])
                    assert part
                    self._comms[members] = made.enter_context(part)
                    healths.append(health := part._engine.health)
                    health.relatives = healths
                    health.follow(healths[0], members)
            self._made = made.pop_all()

    def _line_through(self, rank: int, spanned: tuple[str, ...]) -> tuple[int, ...]:
        places = itertools.product(*map(range, self.shape.values()))
        fixed = [[at for name, at in zip(_GRID, place, strict=True) if name not in spanned] for place in places]
        return tuple(other for other, place in enumerate(fixed) if place == fixed[rank])

    def ranks(self, axis: str) -> list[int]:
        """The ranks of `mesh[axis]`, as `mesh.comm` counts them."""
        if not isinstance(axis, str) or axis not in _AXES:
            raise ArgumentError(f"Mesh: the axis is {axis!r}, expected one of {', '.join(_AXES)}")
        return list(self._members[axis])

    def __getitem__(self, axis: str) -> Communicator:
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
    for name, size in sizes.items():
        if integer(size) < 1 and not (isinstance(size, int) and size == -1):
            raise ArgumentError(f"{name} is {size!r}, expected a positive integer or -1")
    given = {name: int(size) for name, size in sizes.items() if size != -1}
    rest, product = [name for name in sizes if name not in given], math.prod(given.values())
    if len(rest) > 1:
        raise ArgumentError(f"{' and '.join(rest)} are -1, expected one at most (dp_shard is -1 by default)")
    if world_size % product if rest else world_size != product:
        arithmetic = f"{' x '.join(given)} = {' x '.join(map(str, given.values()))} = {product}"
        raise ArgumentError(f"{arithmetic}, expected {'a divisor of ' * len(rest)}{world_size}, the world size")
    return {name: given.get(name, world_size // product) for name in sizes}

"""Looking for values in a model that should not be there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..comm import Communicator, Mesh
from ..errors import ArgumentError, name_ranks
from ..parallel.packing import bytes_of
from ..parallel.sharding.layout import ShardSpec
from ..parallel.sharding.registry import shard_specs_of

_CHUNK = 1 << 21  # Elements that are looked at together, which bounds the memory needed.


class ModelProblem(NamedTuple):
    """Something wrong with one parameter or buffer."""

    name: str
    kind: str  # "nan", "inf", "zero", "range", "deviation", "drift" or "meta"
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


class _ValueStats(NamedTuple):
    """Statistics of some values. The last four are of the finite ones only."""

    size: int = 0
    nans: int = 0
    infs: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    squares: float = 0.0  # The sum of the squared distances from the mean.

    @property
    def finite(self) -> int:
        """How many of the values are finite."""
        return self.size - self.nans - self.infs

    def merged(self, other: "_ValueStats") -> "_ValueStats":
        """The statistics of both sets of values together."""
        shift = other.mean - self.mean
        weight = other.finite / max(1, self.finite + other.finite)
        return _ValueStats(
            size=self.size + other.size,
            nans=self.nans + other.nans,
            infs=self.infs + other.infs,
            low=min(self.low, other.low),
            high=max(self.high, other.high),
            mean=self.mean + shift * weight,
            squares=self.squares + other.squares + shift * shift * self.finite * weight,
        )


class _EqualReplicas(NamedTuple):
    """The ranks that hold the same bits for one shard of a tensor."""

    stats: _ValueStats | None  # None if the tensor has no values yet.
    ranks: list[int]


_ReplicasByChecksum = dict[int, _EqualReplicas]  # A healthy shard has one entry.


def check_model(
    model: nn.Module,
    mesh: Mesh | Communicator | None = None,
    *,
    max_range: float = 1e3,
    max_std: float = 1e3,
    may_be_zero: Sequence[str] = ("*bias", "*running_mean", "*lora_B*"),
) -> list[ModelProblem]:
    """List the parameters and buffers that hold NaN, Inf, only zeros, or values too far apart.

    Args:
        model: Any module, which may be sharded or split.
        mesh: With a mesh or communicator this is a collective: a tensor's shards are judged as one, replicas are
            compared bit for bit, and every rank gets the same answer. Without, it looks at this rank's tensors alone.
        max_range: The most by which a tensor's largest and smallest value may differ.
        max_std: The largest standard deviation that a tensor may have.
        may_be_zero: Shell-style patterns for the names of tensors that may be all zeros.

    Returns:
        The problems, each with a tensor's `name`, a `kind` and a `detail`. A healthy model has none.

    Raises:
        ArgumentError: If `model` or `mesh` is of another type, or a limit is not a number from 0.
    """
    if not (isinstance(model, nn.Module) and isinstance(mesh, Mesh | Communicator | None)):
        got = f"a {type(model).__name__} and a {type(mesh).__name__}"
        raise ArgumentError(f"check_model: got {got}, expected a torch module, and a Mesh, Communicator or None")
    if not all(isinstance(limit, Real) and float(limit) >= 0 for limit in (max_range, max_std)):
        raise ArgumentError(f"check_model: the limits are {max_range!r} and {max_std!r}, expected numbers from 0")
    zero_patterns = [may_be_zero] if isinstance(may_be_zero, str) else may_be_zero or ()
    problems = []
    for (_, name), shards in _gather_shards(model, mesh).items():
        details = dict(_find_problems(list(shards.values()), max_range, max_std))
        if any(fnmatchcase(name, pattern) for pattern in zero_patterns):
            details.pop("zero", None)
        problems += [ModelProblem(name, kind, detail) for kind, detail in details.items()]
    return problems


def _gather_shards(
    model: nn.Module, mesh: Mesh | Communicator | None
) -> dict[tuple[int, str], dict[str, _ReplicasByChecksum]]:
    """For each tensor, by its pipeline stage and its name: what the ranks hold of each of its shards."""
    comm = mesh.comm if isinstance(mesh, Mesh) else mesh
    own_stage = mesh["pp"].rank if isinstance(mesh, Mesh) else 0
    places = shard_specs_of(model)
    own = [
        (own_stage, name, str(place), *_stats_and_checksum(values, with_checksum=comm is not None))
        for name, x in (*model.named_parameters(), *model.named_buffers())
        for place, values in _parts(x, places.get(x))
    ]
    entries_by_rank: list[Any] = [own] if comm is None else comm.all_gather_json(own)
    tensors: dict[tuple[int, str], dict[str, _ReplicasByChecksum]] = defaultdict(dict)
    for rank, entries in enumerate(entries_by_rank):
        for stage, name, shard, stats, checksum in entries:
            replicas = tensors[stage, name].setdefault(shard, {})
            if checksum not in replicas:
                replicas[checksum] = _EqualReplicas(_ValueStats(*stats) if stats else None, [])
            replicas[checksum].ranks.append(rank)
    return tensors


def _parts(x: Tensor, place: ShardSpec | None) -> Iterator[tuple[ShardSpec | None, Tensor]]:
    """Yield a shard whole, or else range by range if other ranks hold only some of it, such as its key-value heads."""
    if not (place and place.tp_shard and place.tp_shard.replicas):
        yield place, x
        return
    for each in place.tp_shard.ranges:
        part = place.part_in((each,))
        yield part, place.select(x.detach(), part)


def _find_problems(shards: list[_ReplicasByChecksum], max_range: float, max_std: float) -> Iterator[tuple[str, str]]:
    """Yield the kind and the detail of each problem of one tensor."""
    total = _ValueStats()
    for replicas in shards:
        if len(replicas) > 1:
            groups = " and ".join(name_ranks(each.ranks) for each in replicas.values())
            yield "drift", f"its replicas differ, between {groups}"
        stats = [each.stats for each in replicas.values() if each.stats]
        if len(stats) < len(replicas):
            yield "meta", "it has no values yet: it is lazy, or on the meta device"
        worst = max(stats, key=lambda each: (each.nans, each.infs, each.high - each.low), default=_ValueStats())
        total = total.merged(worst)
    if total.nans:
        yield "nan", f"{total.nans} of {total.size} values are NaN"
    if total.infs:
        yield "inf", f"{total.infs} of {total.size} values are infinite"
    if total.finite == total.size and total.low == total.high == 0:
        yield "zero", f"all {total.size} values are zero"
    if total.high - total.low > max_range:
        yield "range", f"its values run from {total.low:.4g} to {total.high:.4g}, more than {max_range:g} apart"
    deviation = math.sqrt(total.squares / max(1, total.finite - 1))
    if deviation > max_std:
        yield "deviation", f"its standard deviation is {deviation:.4g}, more than {max_std:g}"


@torch.no_grad()
def _stats_and_checksum(x: Tensor, *, with_checksum: bool) -> tuple[_ValueStats | None, int]:
    if nn.parameter.is_lazy(x) or x.is_meta:
        return None, -1
    if x.is_quantized:
        x = x.dequantize()
    elif x.layout is not torch.strided:
        x = x.to_dense()
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    stats = _ValueStats()
    checksum = 0
    if x.numel() == 0:
        return stats, checksum
    # Integers are counters and indices, so they are only compared between replicas.
    has_stats = x.is_floating_point() and x.dtype != torch.float4_e2m1fn_x2
    for chunk in bytes_of(x).view(x.dtype).split(_CHUNK):
        if with_checksum:
            checksum = (31 * checksum + _checksum(chunk)) % 2**64
        if has_stats:
            stats = stats.merged(_stats(chunk))
    return stats, checksum


def _checksum(chunk: Tensor) -> int:
    """A sum of the bytes, each with a weight of its own. Integers overflow in the same way on every GPU."""
    values = chunk.view(torch.uint8).long()
    weights = torch.arange(1, len(values) + 1, device=chunk.device).mul_(0x3779B97F4A7C15F1)
    weights.bitwise_xor_(weights >> 29).bitwise_or_(1)
    return int(values.mul_(weights).sum()) + len(values)


def _stats(chunk: Tensor) -> _ValueStats:
    values = chunk.double()
    counts = _ValueStats(len(values), int(values.isnan().sum()), int(values.isinf().sum()))
    finite = values[values.isfinite()]
    if len(finite) == 0:
        return counts
    mean = finite.mean()
    squares = (finite - mean).square().sum()
    return counts._replace(low=float(finite.min()), high=float(finite.max()), mean=float(mean), squares=float(squares))

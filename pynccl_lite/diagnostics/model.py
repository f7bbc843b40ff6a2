"""Looking for values in a model that should not be there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..comm import Communicator, Mesh
from ..errors import ArgumentError, name_ranks
from ..parallel.packing import bytes_of
from ..parallel.sharding.guards import places_of

_CHUNK = 1 << 21  # elements at a time, which bounds the memory that it takes


class Problem(NamedTuple):
    name: str
    kind: str  # "nan", "inf", "zero", "range", "deviation", "drift" or "meta"
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


class _Summary(NamedTuple):
    """Of some values. The last four are of the finite ones."""

    size: int = 0
    nans: int = 0
    infs: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    squares: float = 0.0  # of the distances from the mean

    @property
    def finite(self) -> int:
        return self.size - self.nans - self.infs

    def joined(self, other: "_Summary") -> "_Summary":
        step, weight = other.mean - self.mean, other.finite / max(1, self.finite + other.finite)
        return _Summary(
            *(self.size + other.size, self.nans + other.nans, self.infs + other.infs),
            *(min(self.low, other.low), max(self.high, other.high), self.mean + step * weight),
            self.squares + other.squares + step * step * self.finite * weight,
        )


def check_model(
    model: nn.Module, mesh: Mesh | Communicator | None = None, *, max_range: float = 1e3, max_std: float = 1e3,
    may_be_zero: Sequence[str] = ("*bias", "*running_mean", "*lora_B*"),
) -> list[Problem]:  # fmt: skip
    """The parameters and buffers that hold NaN, Inf, only zeros, or values too far apart.

    With a mesh or communicator it is a collective: a tensor's parts are judged as one, replicas are compared bit for
    bit, and every rank gets the same answer.
    """
    if not (isinstance(model, nn.Module) and isinstance(mesh, Mesh | Communicator | None)):
        got = f"a {type(model).__name__} and a {type(mesh).__name__}"
        raise ArgumentError(f"check_model: got {got}, expected a torch module, and a Mesh, Communicator or None")
    if not all(isinstance(limit, Real) and float(limit) >= 0 for limit in (max_range, max_std)):
        raise ArgumentError(f"check_model: the limits are {max_range!r} and {max_std!r}, expected numbers from 0")
    patterns = [may_be_zero] if isinstance(may_be_zero, str) else may_be_zero or ()
    stage, places = mesh["pp"].rank if isinstance(mesh, Mesh) else 0, places_of(model)
    own = [
        (stage, name, str(places.get(x)), *_survey(x, checksum=mesh is not None))
        for name, x in (*model.named_parameters(), *model.named_buffers())
    ]
    everyones = [own] if mesh is None else (mesh.comm if isinstance(mesh, Mesh) else mesh).all_gather_json(own)
    # For each tensor, and each part of it: the versions that there are of that part, and who holds them.
    tensors: dict[tuple[int, str], dict[str, dict[tuple[_Summary | None, int], list[int]]]] = defaultdict(dict)
    for rank, entries in enumerate(everyones):
        for stage, name, part, summary, checksum in entries:
            versions = tensors[stage, name].setdefault(part, {})
            same = next((version for version in versions if version[1] == checksum), None)
            versions.setdefault(same or (summary and _Summary(*summary), checksum), []).append(rank)
    problems = []
    for (_, name), parts in tensors.items():
        found = dict(_judge(list(parts.values()), max_range, max_std))
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            found.pop("zero", None)
        problems += [Problem(name, kind, detail) for kind, detail in found.items()]
    return problems


def _judge(
    parts: list[dict[tuple[_Summary | None, int], list[int]]], max_range: float, max_std: float
) -> Iterator[tuple[str, str]]:
    whole = _Summary()
    for versions in parts:
        if len(versions) > 1:
            yield "drift", f"its replicas differ, between {' and '.join(map(name_ranks, versions.values()))}"
        summaries = [summary for summary, _ in versions if summary]
        if len(summaries) < len(versions):
            yield "meta", "it has no values yet: it is lazy, or on the meta device"
        worst = max(summaries, key=lambda each: (each.nans, each.infs, each.high - each.low), default=_Summary())
        whole = whole.joined(worst)
    if whole.nans:
        yield "nan", f"{whole.nans} of {whole.size} values are NaN"
    if whole.infs:
        yield "inf", f"{whole.infs} of {whole.size} values are infinite"
    if whole.finite == whole.size and whole.low == whole.high == 0:
        yield "zero", f"all {whole.size} values are zero"
    if whole.high - whole.low > max_range:
        yield "range", f"its values run from {whole.low:.4g} to {whole.high:.4g}, more than {max_range:g} apart"
    if (deviation := math.sqrt(whole.squares / max(1, whole.finite - 1))) > max_std:
        yield "deviation", f"its standard deviation is {deviation:.4g}, more than {max_std:g}"


@torch.no_grad()
def _survey(x: Tensor, *, checksum: bool) -> tuple[_Summary | None, int]:
    """Integers are counters and indices, so they are only compared."""
    if nn.parameter.is_lazy(x) or x.is_meta:
        return None, -1
    x = x.dequantize() if x.is_quantized else x if x.layout is torch.strided else x.to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    summary, total = _Summary(), 0
    for chunk in bytes_of(x).view(x.dtype).split(_CHUNK) if x.numel() else ():
        if checksum:  # of the bytes, each with a weight of its own. Integers wrap round alike on every GPU.
            bits = chunk.view(torch.uint8).long()
            weights = torch.arange(1, len(bits) + 1, device=x.device).mul_(0x3779B97F4A7C15F1)
            weights.bitwise_xor_(weights >> 29).bitwise_or_(1)
            total = (31 * total + int(bits.mul_(weights).sum()) + len(bits)) % 2**64
        if x.is_floating_point() and x.dtype != torch.float4_e2m1fn_x2:
            values = chunk.double()
            nans, infs, finite = int(values.isnan().sum()), int(values.isinf().sum()), values[values.isfinite()]
            mean = finite.mean()
            spread = [finite.min(), finite.max(), mean, (finite - mean).square().sum()] if len(finite) else []
            summary = summary.joined(_Summary(len(values), nans, infs, *map(float, spread)))
    return summary, total

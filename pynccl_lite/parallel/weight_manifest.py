"""The tensors that each rank brings to a weight sync, and the check that they fit the root's."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..comm import Communicator, agreement, internal
from ..errors import ArgumentError, MismatchError
from .packing import TensorSpecs, bytes_of
from .tp_shard import TPShard, tp_shards_of

_COMPILED = "_orig_mod."  # what torch.compile puts in a module's names
_MAX_SHOWN = 8


class WeightManifest:
    """One rank's tensors, checked and sorted by name. Every sync makes one anew, so it must be cheap.

    Attributes:
        tensors: The tensors by name.
        ties: For each name whose tensor also has an earlier name, the first such name.
        tp_shards: By name, the shards of the tensors that tensor parallelism has split.
    """

    def __init__(self, weights: object, *, receiving: bool) -> None:
        shards: dict[Tensor, TPShard] = {}
        if isinstance(weights, nn.Module):
            shards = tp_shards_of(weights)
            weights = _state_dict(weights, receiving)
        if not (isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights)):
            raise ArgumentError(f"got a {type(weights).__name__}, expected a module or a mapping of names to tensors")
        renamed = {name.replace(_COMPILED, ""): x for name, x in weights.items()}
        self.tensors: dict[str, Tensor] = {name: renamed[name] for name in sorted(renamed)}

        self.ties: dict[str, str] = {}
        first_names: dict[object, str] = {}
        for name, x in self.tensors.items():
            identity = _checked_identity(name, x, receiving)
            if identity and first_names.setdefault(identity, name) != name:
                self.ties[name] = first_names[identity]

        self.tp_shards: dict[str, TPShard] = {}
        if shards:
            self.tp_shards = {name: shards[x] for name, x in self.tensors.items() if x in shards}

    def specs(self, *, full: bool = True) -> TensorSpecs:
        """Describe the tensors. With `full`, their shapes are those from before any tensor-parallel split."""
        full_shapes = {name: shard.full_shape for name, shard in self.tp_shards.items()} if full else {}
        return tuple([(name, x.dtype, full_shapes.get(name) or x.shape) for name, x in self.tensors.items()])


class RootWeights(NamedTuple):
    """What all ranks know of the root's tensors once they have agreed."""

    specs: TensorSpecs
    ties: dict[str, str]
    is_split: bool  # whether it holds tensor-parallel shards


def _state_dict(model: nn.Module, receiving: bool) -> Mapping[str, Any]:
    state = model.state_dict(keep_vars=True)
    if receiving:
        writable_ids = set(map(id, (*model.parameters(), *model.buffers())))
        for name, x in state.items():
            if id(x) not in writable_ids:
                raise ArgumentError(
                    f"{name} is no parameter or buffer, so it cannot be written in place; pass a mapping"
                )
    return state


def _checked_identity(name: str, x: Any, receiving: bool) -> object:
    """Raise unless x can be synced. Return a key that is equal only for tied tensors, or None for an empty tensor."""
    if type(x) not in (Tensor, nn.Parameter) and (
        not isinstance(x, Tensor) or nn.parameter.is_lazy(x) or type(x.data) is not Tensor
    ):
        raise ArgumentError(f"{name} is a {type(x).__name__}, expected a plain torch tensor")
    if x.layout is not torch.strided or x.is_quantized or x.is_nested:
        raise ArgumentError(f"{name} is sparse, nested or quantized, expected a dense tensor")
    if x.is_conj() or x.is_neg():
        raise ArgumentError(f"{name} is a lazy conjugate or negation; use .resolve_conj().resolve_neg()")
    address, shape, strides = x.data_ptr(), x.shape, x.stride()
    if 0 in shape:
        return None
    if address == x.storage_offset() * x.itemsize or not address:  # the storage's own address is null
        raise ArgumentError(f"{name} has no memory: it is on the meta device, or its storage was freed")
    if receiving and 0 in strides and any(size > 1 and not step for size, step in zip(shape, strides, strict=True)):
        raise ArgumentError(f"{name} is expanded, with several elements in one place, and cannot be written")
    return address, x.dtype, shape, strides


@contextmanager
def local_checks(comm: Communicator) -> Iterator[None]:
    """Wrap a rank's checks of its own arguments, just before `agree_with_root`.

    If they fail, this rank still makes the two collectives with which the others begin `agree_with_root`.
    """
    with agreement.local_checks(comm, "broadcast_weights"):
        try:
            yield
        except ArgumentError:
            internal.barrier_and_compare(comm, "broadcast_weights", f"refused by {comm.rank}")
            raise


def agree_with_root(comm: Communicator, manifest: WeightManifest, root: int, buffer_bytes: int) -> RootWeights:
    """Check that every rank can take what the root has, or raise a MismatchError on all."""
    specs = manifest.specs()
    summary: dict[str, Any] = {
        "settings": {"root": root, "buffer_bytes": buffer_bytes},
        "specs": _digest_of_specs(specs),
        "ties": manifest.ties,
    }
    # Nearly always the summaries are alike, and one barrier shows that. A root that is split makes its digest differ
    # on purpose, because then the ranks' shards must be compared too.
    is_split_root = comm.rank == root and bool(manifest.tp_shards)
    if internal.barrier_and_compare(comm, "broadcast_weights", _digest([summary, is_split_root])):
        return RootWeights(specs, manifest.ties, is_split=False)

    summary["shares"] = _digest(sorted(manifest.tp_shards.items())) if manifest.tp_shards else None
    summaries, refusals = agreement.gather(comm, summary)
    _raise_if_any(refusals)
    _require_same(summaries, "settings", 0, "it has {own}, and rank 0 has {other}")
    if any(each["specs"] != summaries[root]["specs"] for each in summaries):
        _raise_differences(comm, specs, root)
    is_split = summaries[root]["shares"] is not None
    if is_split:
        _require_same(summaries, "shares", root, "the root holds a tensor-parallel share, and not the one needed here")
    _check_ties(comm, manifest, [each["ties"] for each in summaries], root)
    return RootWeights(manifest.specs(full=not is_split), summaries[root]["ties"], is_split)


def _require_same(summaries: list[dict[str, Any]], key: str, reference_rank: int, template: str) -> None:
    values = [summary[key] for summary in summaries]
    other = values[reference_rank]
    _raise_if_any({rank: template.format(own=own, other=other) for rank, own in enumerate(values) if own != other})


def _raise_differences(comm: Communicator, specs: TensorSpecs, root: int) -> None:
    """Each rank compares its tensors with the root's, and all raise with what was found."""
    described = {name: f"{dtype} {tuple(shape)}" for name, dtype, shape in specs}
    differences = list(_differences(described, comm.broadcast_json(described, root)))
    shown = differences[:_MAX_SHOWN]
    if len(differences) > _MAX_SHOWN:
        shown.append(f"and {len(differences) - _MAX_SHOWN} more")
    _raise_if_any(agreement.gather_problems(comm, "; ".join(shown)))


def _differences(local: dict[str, str], on_root: dict[str, str]) -> Iterator[str]:
    for name in sorted(local.keys() | on_root.keys()):
        if name not in local:
            yield f"{name} is missing"
        elif name not in on_root:
            yield f"{name} is not on the root"
        elif local[name] != on_root[name]:
            yield f"{name} is {local[name]}, and on the root {on_root[name]}"


def _check_ties(comm: Communicator, manifest: WeightManifest, ties_by_rank: list[dict[str, str]], root: int) -> None:
    """Where a receiver ties two tensors that the root does not, the root's two must have equal values."""
    root_ties = ties_by_rank[root]
    untied_on_root = [
        (rank, name, other)
        for rank, ties in enumerate(ties_by_rank)
        for name, other in ties.items()
        if root_ties.get(name, name) != root_ties.get(other, other)
    ]
    if not untied_on_root:
        return
    problems = []
    if comm.rank == root:
        for rank, name, other in untied_on_root:
            if not _same_bits(manifest.tensors[name], manifest.tensors[other]):
                problems.append((rank, f"{name} is tied to {other}, and on the root their values differ"))
    _raise_if_any(dict(comm.broadcast_json(problems, root)))


def _same_bits(x: Tensor, y: Tensor) -> bool:
    """Unlike `torch.equal`, it finds a NaN equal to its copy."""
    return torch.equal(bytes_of(x), bytes_of(y.to(x.device)))


def _raise_if_any(problems: dict[int, str]) -> None:
    if problems:
        lines = "".join(f"\n  on rank {rank}: {text}" for rank, text in list(problems.items())[:_MAX_SHOWN])
        raise MismatchError(f"broadcast_weights: nothing was written, because{lines}", problems)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


@functools.lru_cache(4)
def _digest_of_specs(specs: TensorSpecs) -> str:
    return _digest([(name, dtype, tuple(shape)) for name, dtype, shape in specs])

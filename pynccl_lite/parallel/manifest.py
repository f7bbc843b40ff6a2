"""What each side of a weight sync holds, and whether they fit."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Communicator, agreement, internal
from ..errors import ArgumentError, MismatchError
from .packing import Specs, bytes_of
from .shares import Share, shares_of

_COMPILED = "_orig_mod."  # what torch.compile puts in a module's names
_MOST_SHOWN = 8


class Manifest:
    """A rank's tensors. Every sync makes one anew, so it asks each tensor as little as it can."""

    def __init__(self, weights: object, *, receiving: bool) -> None:
        split: dict[Tensor, Share] = {}
        if isinstance(weights, nn.Module):
            split, weights = shares_of(weights), _state_of(weights, receiving)
        if not (isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights)):
            raise ArgumentError(f"got a {type(weights).__name__}, expected a module or a mapping of names to tensors")
        renamed = {name.replace(_COMPILED, ""): x for name, x in weights.items()}
        self.tensors: dict[str, Tensor] = {name: renamed[name] for name in sorted(renamed)}
        self.ties: dict[str, str] = {}  # for each name whose tensor is that of an earlier one, the first such
        first: dict[object, str] = {}
        for name, x in self.tensors.items():
            if (view := _checked_view(name, x, receiving)) and first.setdefault(view, name) != name:
                self.ties[name] = first[view]
        self.shares = {name: split[x] for name, x in self.tensors.items() if x in split} if split else {}

    def specs(self, *, whole: bool = True) -> Specs:
        """With `whole`, as they were before any tensor-parallel split."""
        shapes = {name: share.shape for name, share in self.shares.items() if whole}
        return tuple([(name, x.dtype, shapes.get(name) or x.shape) for name, x in self.tensors.items()])


def _state_of(model: nn.Module, receiving: bool) -> Mapping[str, Any]:
    state = model.state_dict(keep_vars=True)
    if receiving:
        own = set(map(id, (*model.parameters(), *model.buffers())))
        if name := next((name for name, x in state.items() if id(x) not in own), None):
            raise ArgumentError(f"{name} is no parameter or buffer, so it cannot be written in place; pass a mapping")
    return state


def _checked_view(name: str, x: Any, receiving: bool) -> object:
    """What is equal for tied tensors alone, or None for an empty one."""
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
    if address == x.storage_offset() * x.itemsize or not address:
        raise ArgumentError(f"{name} has no memory: it is on the meta device, or its storage was freed")
    if receiving and 0 in strides and any(n > 1 and not step for n, step in zip(shape, strides, strict=True)):
        raise ArgumentError(f"{name} is expanded, with several elements in one place, and cannot be written")
    return address, x.dtype, shape, strides


@contextmanager
def local_checks(comm: Communicator) -> Iterator[None]:
    """Around a rank's checks of its arguments. If they fail, it still takes part in what `agree` begins with."""
    with agreement.local_checks(comm, "broadcast_weights"):
        try:
            yield
        except ArgumentError:
            internal.barrier_and_compare(comm, "broadcast_weights", f"refused by {comm.rank}")
            raise


def agree(comm: Communicator, manifest: Manifest, root: int, limit: int) -> tuple[Specs, dict[str, str], bool]:
    """Raise on every rank unless all can take what the root has.

    Return the root's tensors, its ties, and whether it holds only shares.
    """
    specs, settings = manifest.specs(), {"root": root, "buffer_bytes": limit}
    card: dict[str, Any] = {"settings": settings, "specs": _digest_of_specs(specs), "ties": manifest.ties}
    # Nearly always the cards are alike. A root that holds shares makes its own differ, so that those are compared.
    digest = _digest([card, comm.rank == root and bool(manifest.shares)])
    if internal.barrier_and_compare(comm, "broadcast_weights", digest):
        return specs, manifest.ties, False
    shares = manifest.shares and _digest(sorted(manifest.shares.items()))
    cards, refusals = agreement.gather(comm, card | {"shares": shares})
    _refuse(refusals)
    _require_same(cards, "settings", 0, "it has {own}, and rank 0 has {other}")
    roots = cards[root]
    if any(card["specs"] != roots["specs"] for card in cards):
        spelt = {name: f"{dtype} {tuple(shape)}" for name, dtype, shape in specs}
        differences = list(_differences(spelt, comm.broadcast_json(spelt, root)))
        more = [f"and {len(differences) - _MOST_SHOWN} more"] * (len(differences) > _MOST_SHOWN)
        _refuse(dict(enumerate(comm.all_gather_json("; ".join(differences[:_MOST_SHOWN] + more)))))
    if roots["shares"]:
        _require_same(cards, "shares", root, "the root holds a tensor-parallel share, and not the one needed here")
    _check_ties(comm, manifest, [card["ties"] for card in cards], root)
    return manifest.specs(whole=not roots["shares"]), roots["ties"], bool(roots["shares"])


def _require_same(cards: list[dict[str, Any]], key: str, model: int, problem: str) -> None:
    other = cards[model][key]
    _refuse({rank: problem.format(own=card[key], other=other) for rank, card in enumerate(cards) if card[key] != other})


def _differences(own: dict[str, str], roots: dict[str, str]) -> Iterator[str]:
    for name in sorted(own.keys() | roots.keys()):
        if name not in own:
            yield f"{name} is missing"
        elif name not in roots:
            yield f"{name} is not on the root"
        elif own[name] != roots[name]:
            yield f"{name} is {own[name]}, and on the root {roots[name]}"


def _check_ties(comm: Communicator, manifest: Manifest, ties: list[dict[str, str]], root: int) -> None:
    """Two of the root's tensors can go into one only if they are equal, as copies of a tied one are."""
    loose = [
        (rank, name, other)
        for rank, own in enumerate(ties)
        for name, other in own.items()
        if ties[root].get(name, name) != ties[root].get(other, other)
    ]
    if loose:
        problems = [
            (rank, f"{name} is tied to {other}, and on the root their values differ")
            for rank, name, other in loose
            if comm.rank == root and not _equal(manifest.tensors[name], manifest.tensors[other])
        ]
        _refuse(dict(comm.broadcast_json(problems, root)))


def _equal(x: Tensor, y: Tensor) -> bool:
    """Bit for bit, so NaNs too."""
    return torch.equal(bytes_of(x), bytes_of(y.to(x.device)))


def _refuse(problems: dict[int, str]) -> None:
    if problems := {rank: text for rank, text in problems.items() if text}:
        lines = "".join(f"\n  on rank {rank}: {text}" for rank, text in list(problems.items())[:_MOST_SHOWN])
        raise MismatchError(f"broadcast_weights: nothing was written, because{lines}", problems)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


@functools.lru_cache(4)
def _digest_of_specs(specs: Specs) -> str:
    return _digest([(name, dtype, tuple(shape)) for name, dtype, shape in specs])

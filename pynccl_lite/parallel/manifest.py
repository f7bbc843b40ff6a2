"""What each side of a weight sync holds, and whether they fit."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Communicator
from ..errors import ArgumentError, MismatchError
from .shares import Share, shares_of

_COMPILED = "_orig_mod."  # what torch.compile puts in a module's names
_MOST_SHOWN = 8


class Manifest:
    """A rank's tensors, in order of name."""

    def __init__(self, weights: object, *, receiving: bool) -> None:
        self.shares: dict[str, Share] = {}
        if isinstance(weights, nn.Module):
            self.shares = {name.replace(_COMPILED, ""): share for name, share in shares_of(weights).items()}
            weights = _state_of(weights, receiving)
        if not isinstance(weights, Mapping):
            raise ArgumentError(f"got a {type(weights).__name__}, expected a module or a mapping of names to tensors")
        for name, x in weights.items():
            _check(name, x, receiving)
        self.tensors: dict[str, Tensor] = dict(sorted((name.replace(_COMPILED, ""), x) for name, x in weights.items()))
        self.ties: dict[str, str] = {}  # for each name whose tensor is that of an earlier one, the first such
        first: dict[object, str] = {}
        for name, x in self.tensors.items():
            view = x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()
            if x.numel() and first.setdefault(view, name) != name:
                self.ties[name] = first[view]

    def whole(self) -> dict[str, str]:
        """Each tensor as it was before any tensor-parallel split."""
        shapes = {name: share.shape for name, share in self.shares.items()}
        return {name: f"{x.dtype} {tuple(shapes.get(name, x.shape))}" for name, x in self.tensors.items()}


def _state_of(model: nn.Module, receiving: bool) -> Mapping[str, Any]:
    state = model.state_dict(keep_vars=True)
    own = set(map(id, (*model.parameters(), *model.buffers()))) if receiving else set()
    for name, x in state.items() if receiving else ():
        if id(x) not in own:
            raise ArgumentError(f"{name} is no parameter or buffer, so it cannot be written in place; pass a mapping")
    return state


def _check(name: object, x: object, receiving: bool) -> None:
    if not (isinstance(name, str) and isinstance(x, Tensor)):
        raise ArgumentError(f"{name!r} is a {type(x).__name__}, expected a string for a name and a torch tensor")
    if x.layout != torch.strided or x.is_quantized or x.is_nested or type(x.data) is not Tensor:
        raise ArgumentError(f"{name} is sparse, nested, quantized or of a subclass, expected a plain dense tensor")
    if x.is_meta or (x.numel() and not x.untyped_storage().nbytes()):
        raise ArgumentError(f"{name} has no memory: it is on the meta device, or its storage was freed")
    if receiving and x.numel() and any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True)):
        raise ArgumentError(f"{name} is expanded, with several elements in one place, and cannot be written")


def agree(
    comm: Communicator, manifest: Manifest | ArgumentError, root: int, settings: dict[str, int]
) -> tuple[dict[str, str], bool]:
    """Raise on every rank unless all can take what the root has. Return its ties, and whether it holds shares."""
    if isinstance(manifest, ArgumentError):
        comm.all_gather_json({"refused": str(manifest)})
        raise ArgumentError(f"broadcast_weights: {manifest}")
    whole = manifest.whole()
    shares = manifest.shares and _digest(sorted(manifest.shares.items()))
    cards = comm.all_gather_json(
        {"settings": settings, "whole": _digest(whole), "shares": shares, "ties": manifest.ties}
    )
    _refuse({rank: card["refused"] for rank, card in enumerate(cards) if "refused" in card})
    _refuse(
        {
            rank: f"it has {card['settings']}, and rank 0 has {cards[0]['settings']}"
            for rank, card in enumerate(cards)
            if card["settings"] != cards[0]["settings"]
        }
    )
    ours = cards[root]
    if any(card["whole"] != ours["whole"] for card in cards):
        differences = list(_differences(whole, comm.broadcast_json(whole, root)))
        more = [f"and {len(differences) - _MOST_SHOWN} more"] * (len(differences) > _MOST_SHOWN)
        _refuse(dict(enumerate(comm.all_gather_json("; ".join(differences[:_MOST_SHOWN] + more)))))
    if ours["shares"]:
        problem = "the root holds a tensor-parallel share, and this rank needs other parts of the whole"
        _refuse({rank: problem for rank, card in enumerate(cards) if card["shares"] != ours["shares"]})
    _check_ties(comm, manifest, [card["ties"] for card in cards], root)
    return ours["ties"], bool(ours["shares"])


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
        bits = {name: manifest.tensors[name] for _, *names in loose for name in names} if comm.rank == root else {}
        problems = [
            (rank, f"{name} is tied to {other}, and on the root their values differ")
            for rank, name, other in loose
            if bits and not torch.equal(as_integers(bits[name]), as_integers(bits[other]).to(bits[name].device))
        ]
        _refuse(dict(comm.broadcast_json(problems, root)))


def _refuse(problems: dict[int, str]) -> None:
    if problems := {rank: text for rank, text in problems.items() if text}:
        lines = "".join(f"\n  on rank {rank}: {text}" for rank, text in list(problems.items())[:_MOST_SHOWN])
        raise MismatchError(f"broadcast_weights: nothing was written, because{lines}", problems)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(x: Tensor) -> Tensor:
    """The same memory as bits, since torch cannot copy or compare every dtype. Complex ones may be lazy conjugates."""
    return x.detach() if x.is_complex() or x.is_neg() else x.detach().view(_INTEGERS[x.itemsize])

"""The ways to split one module. A style checks that it can, and says what would change; it changes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ..errors import ArgumentError
from . import layers
from .shares import Share, lengths, own_ranges

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")
_QUERY_HEADS = ("num_heads", "n_heads", "n_head", "nheads", "heads", "num_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads")


class Change(NamedTuple):
    mixin: type[layers.Split]
    shares: dict[str, Share]  # by parameter name
    attributes: dict[str, Any]
    of_parent: dict[str, Any] = {}  # noqa: RUF012
    warning: str = ""


class Style(ABC):
    @abstractmethod
    def change(self, module: Any, parent: nn.Module | None, rank: int, ranks: int) -> Change:
        """An ArgumentError continues a sentence that begins with the module's name."""


@dataclass(frozen=True)
class Colwise(Style):
    """A linear layer split by its outputs.

    `parts` are the relative widths of projections that are packed in it, each of which is split. With `gather`, every
    rank gets the whole output. `head_dim` outputs stay together; by default it is read from the enclosing module.
    """

    parts: Sequence[int] = (1,)
    gather: bool = False
    head_dim: int | None = None

    def __post_init__(self) -> None:
        parts = self.parts if isinstance(self.parts, Sequence) and self.parts else [0]
        if not all(isinstance(n, int) and n > 0 for n in (*parts, 1 if self.head_dim is None else self.head_dim)):
            raise ArgumentError(f"{self}: expected positive integers for parts and head_dim")
        if self.gather and len(parts) > 1:
            raise ArgumentError(f"{self}: a gathered output is whole again, so expected no parts")

    def change(self, module: Any, parent: nn.Module | None, rank: int, ranks: int) -> Change:
        dim = 1 - _input_dim(module)
        total, parts = module.weight.shape[dim], self.parts
        queries, keys = ([*_integers(parent, names).values()] for names in (_QUERY_HEADS, _KEY_HEADS))
        if tuple(parts) == (1, 1, 1) and queries and keys:  # grouped queries: the thirds are not equal
            parts = queries[0], keys[0], keys[0]
        if any(total * part % sum(parts) for part in parts):
            raise ArgumentError(f"has {total} outputs, which cannot be cut as {' : '.join(map(str, parts))}")
        widths = [total * part // sum(parts) for part in parts]
        warning = "" if self.gather else self._check_heads(widths, parent, ranks)
        for width in widths:
            _require_enough(width, "outputs", ranks, even=not self.gather)
        ranges, own = own_ranges(widths, rank, ranks), lengths(total, ranks)[rank]
        shares = {"weight": Share(tuple(module.weight.shape), dim, ranges)}
        if module.bias is not None:
            shares["bias"] = Share((total,), 0, ranges)
        attributes = {
            "nf" if layers.is_transposed(module) else "out_features": own,
            "tp_lengths": lengths(total, ranks),
        }
        # GPT-2's attention cuts its packed projection by a width that it keeps.
        keeps_width = len(widths) > 1 and getattr(parent, "split_size", None) == widths[0]
        of_parent = {"split_size": widths[0] // ranks} if keeps_width else {}
        return Change(layers.Colwise, shares, attributes, of_parent, warning)

    def _check_heads(self, widths: list[int], parent: nn.Module | None, ranks: int) -> str:
        head_dim = self.head_dim or next(iter(_integers(parent, _HEAD_SIZES).values()), None)
        if head_dim:
            for width in widths:
                if width % head_dim == 0:  # or else these are no heads, and the module only shares their parent
                    _require_enough(width // head_dim, f"heads of {head_dim}", ranks, even=True)
                elif self.head_dim:
                    raise ArgumentError(f"has {width} outputs, expected a multiple of head_dim, {head_dim}")
            return ""
        counts = _integers(parent, _QUERY_HEADS + _KEY_HEADS)
        for name, count in counts.items():
            _require_enough(count, f"heads ({name} of its parent)", ranks, even=True)
        if not counts or ranks == 1:
            return ""
        return (
            f"{type(parent).__name__} keeps a number of heads ({', '.join(counts)}) and no head_dim. If it shapes "
            f"tensors by that number, divide it by {ranks} now. Colwise(head_dim=...) turns this warning off."
        )


@dataclass(frozen=True)
class Rowwise(Style):
    """A linear layer split by its inputs, whose outputs are summed. With `split_input`, it is given the whole input."""

    split_input: bool = False

    def change(self, module: Any, parent: nn.Module | None, rank: int, ranks: int) -> Change:
        dim = _input_dim(module)
        total = module.weight.shape[dim]
        _require_enough(total, "inputs", ranks, even=not self.split_input)
        share = Share(tuple(module.weight.shape), dim, own_ranges([total], rank, ranks))
        attributes = {"nx" if layers.is_transposed(module) else "in_features": lengths(total, ranks)[rank]}
        return Change(layers.Rowwise, {"weight": share}, attributes)


@dataclass(frozen=True)
class Embedding(Style):
    """An embedding split by its vocabulary, whose outputs are summed."""

    def change(self, module: Any, parent: nn.Module | None, rank: int, ranks: int) -> Change:
        if not isinstance(module, nn.Embedding):
            raise ArgumentError(f"is a {type(module).__name__}, expected an nn.Embedding")
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise ArgumentError("has max_norm or scale_grad_by_freq, which would be wrong on a part of the table")
        _require_enough(len(module.weight), "rows", ranks, even=False)
        ((start, stop),) = ranges = own_ranges([len(module.weight)], rank, ranks)
        padding = module.padding_idx
        attributes = {
            "num_embeddings": stop - start,
            "padding_idx": padding - start if padding is not None and start <= padding < stop else None,
        }
        return Change(layers.Vocabulary, {"weight": Share(tuple(module.weight.shape), 0, ranges)}, attributes)


@dataclass(frozen=True)
class Replicated(Style):
    """A module between a colwise and a rowwise layer, such as a norm of each head. Its gradients are summed."""

    def change(self, module: Any, parent: nn.Module | None, rank: int, ranks: int) -> Change:
        if any("." in name for name, _ in module.named_parameters()):
            raise ArgumentError("has modules with parameters inside it, expected the plan to name those")
        return Change(layers.Replicated, {}, {})


BY_NAME: dict[str, Style] = {
    "colwise": Colwise(),
    "rowwise": Rowwise(),
    "packed_qkv": Colwise(parts=(1, 1, 1)),
    "embedding": Embedding(),
    # The rest are as Hugging Face's plans spell them.
    "packed_colwise": Colwise(parts=(1, 1)),
    "colwise_gather_output": Colwise(gather=True),
    "rowwise_split_input": Rowwise(split_input=True),
    "embedding_rowwise": Embedding(),
    "replicated_with_grad_allreduce": Replicated(),
}


def _input_dim(module: nn.Module) -> int:
    """Of a linear layer's weight. A subclass with a forward of its own may do what a share cannot."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return 1
    if forward.__qualname__ == "Conv1D.forward" and layers.is_transposed(module):
        return 0
    raise ArgumentError(f"is a {type(module).__name__}, expected a plain nn.Linear or Hugging Face's Conv1D")


def _integers(module: nn.Module | None, names: Sequence[str]) -> dict[str, int]:
    return {name: value for name in names if isinstance(value := getattr(module, name, None), int)}


def _require_enough(count: int, what: str, ranks: int, *, even: bool) -> None:
    if count % ranks if even else count < ranks:
        expected = "a multiple of" if even else "at least"
        raise ArgumentError(f"has {count} {what}, expected {expected} {ranks} (the tensor-parallel ranks)")

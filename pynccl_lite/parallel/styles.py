"""The ways to split one module. A style checks that it can, and says what would change; it changes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import ArgumentError
from . import heads, layers
from .tp_shard import TPShard, local_ranges, split_sizes


@dataclass(frozen=True)
class ModuleChange:
    """What splitting does to one module, on one rank."""

    mixin: type[layers.TPMixin]
    shards: dict[str, TPShard]  # by parameter name
    attributes: dict[str, Any]  # to set on the module
    parent_attributes: dict[str, Any] = field(default_factory=dict)
    warning: str = ""


class Style(ABC):
    """A way to split a module."""

    @abstractmethod
    def change(self, module: Any, parent: nn.Module | None, rank: int, world_size: int) -> ModuleChange:
        """Work out how to split a module.

        Args:
            module: The module to split.
            parent: The module that encloses it, or None if it is the model itself.
            rank: The tensor-parallel rank to work it out for.
            world_size: The number of tensor-parallel ranks.

        Returns:
            What `tensor_parallel` must do to the module.

        Raises:
            ArgumentError: It cannot be split so. The text continues a sentence that begins with the module's name.
        """


def _is_positive_integer(value: object) -> bool:
    return isinstance(value, int) and value > 0


@dataclass(frozen=True)
class Colwise(Style):
    """Split a linear layer by its outputs.

    If there are fewer key-value heads than ranks, each is replicated on the ranks that have its query heads.

    Args:
        parts: The relative widths of the projections that are packed in the layer. Each is split on its own. Of three
            or more, those that are narrower than the widest are keys and values.
        gather: Whether every rank gets the full output, and not only its shard.
        head_dim: How many outputs must stay together. By default it is read from the enclosing module.
        kv: Whether the layer projects only keys or values. A name such as `k_proj`, `wv` or `kv` says so too.

    Raises:
        ArgumentError: A number is not a positive integer, or `gather` comes with several parts or with `kv`.
    """

    parts: Sequence[int] = (1,)
    gather: bool = False
    head_dim: int | None = None
    kv: bool = False

    def __post_init__(self) -> None:
        has_parts = isinstance(self.parts, Sequence) and len(self.parts) > 0
        valid_parts = has_parts and all(map(_is_positive_integer, self.parts))
        valid_head_dim = self.head_dim is None or _is_positive_integer(self.head_dim)
        if not (valid_parts and valid_head_dim):
            raise ArgumentError(f"{self}: expected positive integers for parts and head_dim")
        if self.gather and (len(self.parts) > 1 or self.kv):
            raise ArgumentError(f"{self}: a gathered output is whole again, so expected no parts and no kv")

    def change(self, module: Any, parent: nn.Module | None, rank: int, world_size: int) -> ModuleChange:
        dim = 1 - _input_dim(module)
        total = module.weight.shape[dim]
        widths = self._projection_widths(total, parent)
        head_dim = self.head_dim or heads.head_dim(parent)
        replicas: tuple[int, ...] = ()
        warning = ""
        if self.gather:
            _require_splittable(total, "outputs", world_size, evenly=False)
        elif head_dim:
            replicas = self._replicas(widths, head_dim, heads.has_key_value_name(module, parent), world_size)
            if replicas and len(widths) == 1 and not self.kv and heads.has_fused_name(module, parent):
                raise ArgumentError(
                    "has both keys and values, and too few heads to give each rank its own. Expected "
                    "'packed_colwise', or Colwise(kv=True) with a head_dim that spans a key and its value"
                )
        else:
            warning = self._check_without_head_dim(widths, parent, world_size)

        ranges = local_ranges(widths, rank, world_size, replicas)
        shards = {"weight": TPShard(tuple(module.weight.shape), dim, ranges, replicas)}
        if module.bias is not None:
            shards["bias"] = TPShard((total,), 0, ranges, replicas)
        size_attribute = "nf" if layers.is_transposed(module) else "out_features"
        attributes: dict[str, Any] = {size_attribute: sum(shards["weight"].lengths)}
        parent_attributes = {}
        # GPT-2's attention cuts its packed projection by a width that it keeps.
        if len(widths) > 1 and getattr(parent, "split_size", None) == widths[0]:
            parent_attributes["split_size"] = widths[0] // world_size
        if replicas:
            parent_attributes |= heads.local_group_sizes(parent, lambda size: size // max(replicas))
            return ModuleChange(layers.KeyValueMixin, shards, attributes, parent_attributes)
        if head_dim and not self.gather and heads.is_only_projection(module, parent):
            query_heads = total // head_dim // world_size
            parent_attributes |= heads.local_group_sizes(parent, lambda size: min(size, query_heads))
        attributes["tp_output_sizes"] = split_sizes(total, world_size)
        return ModuleChange(layers.ColwiseMixin, shards, attributes, parent_attributes, warning)

    def _projection_widths(self, total: int, parent: nn.Module | None) -> list[int]:
        parts = self.parts
        if tuple(parts) == (1, 1, 1):
            parts = heads.qkv_counts(parent) or parts  # under grouped-query attention, the three are not equal
        if any(total * part % sum(parts) for part in parts):
            raise ArgumentError(f"has {total} outputs, which cannot be cut as {' : '.join(map(str, parts))}")
        return [total * part // sum(parts) for part in parts]

    def _replicas(self, widths: list[int], head_dim: int, has_kv_name: bool, world_size: int) -> tuple[int, ...]:
        """The `replicas` of the layer's shards. Raise if the split would cut through a head."""
        replicas = []
        for width in widths:
            count, remainder = divmod(width, head_dim)
            is_kv = self.kv or has_kv_name or (len(widths) >= 3 and width < max(widths))
            if remainder:
                if self.head_dim or self.kv:
                    raise ArgumentError(f"has {width} outputs, expected a multiple of head_dim, {head_dim}")
                # A layer of another width has no heads. It only has the same parent as layers that do.
                _require_splittable(width, "outputs", world_size, evenly=True)
                replicas.append(1)
            else:
                replicas.append(_ranks_per_head(count, f"heads of {head_dim}", world_size, is_kv=is_kv))
        return tuple(replicas) if max(replicas) > 1 else ()

    def _check_without_head_dim(self, widths: list[int], parent: nn.Module | None, world_size: int) -> str:
        """Raise if the split would cut through a head that the parent counts. Return a warning for the user, or ""."""
        if self.kv:
            raise ArgumentError("has kv=True and a parent that keeps no head_dim, expected Colwise(head_dim=...)")
        counts = heads.counts(parent)
        for name, count in counts.items():
            hint = "; key-value heads can be replicated, given Colwise(head_dim=...)" if count < world_size else ""
            _require_splittable(count, f"heads ({name} of its parent)", world_size, evenly=True, hint=hint)
        for width in widths:
            _require_splittable(width, "outputs", world_size, evenly=True)
        if not counts or world_size == 1:
            return ""
        return (
            f"{type(parent).__name__} keeps a number of heads ({', '.join(counts)}) and no head_dim. If it shapes "
            f"tensors by that number, divide it by {world_size} now. Colwise(head_dim=...) turns this warning off."
        )


@dataclass(frozen=True)
class Rowwise(Style):
    """Split a linear layer by its inputs, and sum the ranks' outputs.

    Args:
        split_input: Whether the layer is given the full input, and not the shard that a colwise layer leaves.
        reduce: Whether the layer sums. If not, it returns this rank's term of the sum, with the bias in the first
            rank's. That is for inference: a call that would need a gradient raises `ArgumentError`.
    """

    split_input: bool = False
    reduce: bool = True

    def change(self, module: Any, parent: nn.Module | None, rank: int, world_size: int) -> ModuleChange:
        dim = _input_dim(module)
        total = module.weight.shape[dim]
        _require_splittable(total, "inputs", world_size, evenly=not self.split_input)
        shard = TPShard(tuple(module.weight.shape), dim, local_ranges([total], rank, world_size))
        size_attribute = "nx" if layers.is_transposed(module) else "in_features"
        attributes = {size_attribute: split_sizes(total, world_size)[rank]}
        return ModuleChange(layers.RowwiseMixin, {"weight": shard}, attributes)


@dataclass(frozen=True)
class Embedding(Style):
    """Split an embedding by its vocabulary, and sum the ranks' outputs."""

    def change(self, module: Any, parent: nn.Module | None, rank: int, world_size: int) -> ModuleChange:
        if not isinstance(module, nn.Embedding):
            raise ArgumentError(f"is a {type(module).__name__}, expected an nn.Embedding")
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise ArgumentError("has max_norm or scale_grad_by_freq, which would be wrong on a part of the table")
        _require_splittable(len(module.weight), "rows", world_size, evenly=False)
        shard = TPShard(tuple(module.weight.shape), 0, local_ranges([len(module.weight)], rank, world_size))
        start, stop = shard.ranges[0]
        local_padding_idx = None
        if module.padding_idx is not None and start <= module.padding_idx < stop:
            local_padding_idx = module.padding_idx - start
        attributes = {"num_embeddings": stop - start, "padding_idx": local_padding_idx}
        return ModuleChange(layers.VocabularyMixin, {"weight": shard}, attributes)


@dataclass(frozen=True)
class Replicated(Style):
    """Keep a module's full parameters on every rank, and sum their gradients.

    It is for a module between a colwise and a rowwise layer, such as a norm of each head.
    """

    def change(self, module: Any, parent: nn.Module | None, rank: int, world_size: int) -> ModuleChange:
        if any("." in name for name, _ in module.named_parameters()):
            raise ArgumentError("has modules with parameters inside it, expected the plan to name those")
        return ModuleChange(layers.ReplicatedMixin, {}, {})


STYLES_BY_NAME: dict[str, Style] = {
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
    """The dimension of a linear layer's weight that runs over its inputs.

    A subclass with a forward of its own is refused, because that forward may be wrong on a shard.
    """
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return 1
    if forward.__qualname__ == "Conv1D.forward" and layers.is_transposed(module):
        return 0
    raise ArgumentError(f"is a {type(module).__name__}, expected a plain nn.Linear or Hugging Face's Conv1D")


def _ranks_per_head(count: int, what: str, world_size: int, *, is_kv: bool) -> int:
    """How many ranks hold each of a projection's heads. Only those of keys and values can be on several."""
    if count % world_size == 0:
        return 1
    if not is_kv:
        hint = "; only key-value heads can be replicated, which Colwise(kv=True) marks" if count < world_size else ""
        _require_splittable(count, what, world_size, evenly=True, hint=hint)
    if world_size % count:
        raise ArgumentError(
            f"has {count} key-value {what}, expected a multiple of {world_size} (the tensor-parallel ranks), "
            "or a divisor, so that each is replicated on equally many"
        )
    return world_size // count


def _require_splittable(count: int, what: str, world_size: int, *, evenly: bool, hint: str = "") -> None:
    fits = count % world_size == 0 if evenly else count >= world_size
    if not fits:
        expected = "a multiple of" if evenly else "at least"
        raise ArgumentError(f"has {count} {what}, expected {expected} {world_size} (the tensor-parallel ranks){hint}")

"""A model whose weights take no memory until each rank has only its share of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...comm import Communicator


class Blank(NamedTuple):
    model: nn.Module
    init_fn: Callable[[nn.Module], object] | None = None
    tp_plan: Mapping[str, str] | None = None
    load: Callable[[Communicator], str] | None = None  # fills in pretrained weights after sharding, and says how


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters go to the meta device. Buffers do not, since no weights file has those that a model computes."""

    def to_meta(module: nn.Module, name: str, x: Tensor) -> nn.Parameter | None:
        return nn.Parameter(x.to("meta"), x.requires_grad) if not x.is_meta else None

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield

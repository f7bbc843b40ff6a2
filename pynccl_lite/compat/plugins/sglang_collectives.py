"""Our communicator inside SGLang, and the collectives of its `GroupCoordinator` that would not ask for one."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...comm import internal
from ...errors import ClosedError
from .. import sglang
from ..tensors import in_memory_order
from .communicator import EngineCommunicator
from .hooks import Engine
from .imports import after_import

SGLANG = Engine("SGLang", "sglang", "1.0.1")
PARALLEL_STATE = "sglang.srt.distributed.parallel_state"
GROUP = f"{PARALLEL_STATE}:GroupCoordinator"


class PyNcclCommunicator(EngineCommunicator, sglang.PyNcclCommunicator):
    """What SGLang gets in place of its own."""

    _made: ClassVar[list["weakref.ref[PyNcclCommunicator]"]] = []  # in order, which is the same on all ranks

    def _set_up(self, *args: Any, **kwargs: Any) -> bool:
        self._made.append(weakref.ref(self, self._made.remove))
        return super()._set_up(*args, **kwargs)

    @classmethod
    def destroy_all_of(cls, group: object) -> None:
        """Destroy those that were made from this torch group."""
        for each in [reference() for reference in cls._made]:
            if each is not None and each.group is group:
                each.destroy()

    def broadcast(self, tensor: Tensor, src: int) -> None:
        """SGLang has an operator for each of the other collectives that a compiled model makes."""
        if torch.compiler.is_compiling() and not self.disabled:
            _broadcast(tensor, src, internal.key_of(self.communicator))
        else:
            super().broadcast(tensor, src)


@torch.library.custom_op("pynccl_lite::sglang_broadcast", mutates_args=["tensor"])
def _broadcast(tensor: Tensor, src: int, key: str) -> None:
    communicator = internal.with_key(key)
    if communicator is None:
        raise ClosedError("broadcast: the communicator that this graph was compiled for is gone")
    communicator.broadcast(in_memory_order(tensor), src)


def install() -> None:
    after_import(SGLANG, PARALLEL_STATE, _hook_lists)


def _hook_lists() -> None:
    """The forms that take a list of tensors always go to torch.distributed. We make them of the other forms."""
    SGLANG.find(f"{GROUP}.all_gather_into_tensor", "output", "input")
    SGLANG.find(f"{GROUP}.all_gatherv", "sizes", "output")
    SGLANG.find(f"{GROUP}.reduce_scatter_tensor", "output", "input")
    SGLANG.find(f"{GROUP}.reduce_scatterv", "sizes", "output")
    SGLANG.wrap(f"{GROUP}.all_gather", _all_gather, "input_", "dim", "output_tensor_list")
    SGLANG.wrap(f"{GROUP}.reduce_scatter", _reduce_scatter, "output", "input_list")


def _is_ours(group: Any, x: Tensor) -> bool:
    ours = group.pynccl_comm
    return ours is not None and not ours.disabled and x.device.type == ours.device.type


def _all_gather(
    original: Callable[..., Any], group: Any, input_: Tensor, dim: int = -1,
    output_tensor_list: list[Tensor] | None = None,
) -> Any:  # fmt: skip
    if output_tensor_list is None or not _is_ours(group, input_):
        return original(group, input_, dim=dim, output_tensor_list=output_tensor_list)
    sizes = [part.numel() for part in output_tensor_list]
    own, whole = input_.contiguous().view(-1), input_.new_empty(sum(sizes))
    if all(size == sizes[0] for size in sizes):
        group.all_gather_into_tensor(output=whole, input=own)
    else:
        group.all_gatherv(own, sizes=sizes, output=whole)
    for part, values in zip(output_tensor_list, whole.split(sizes), strict=True):
        part.copy_(values.view(part.shape))
    return None


def _reduce_scatter(original: Callable[..., Any], group: Any, output: Tensor, input_list: list[Tensor]) -> Any:
    if not _is_ours(group, output):
        return original(group, output=output, input_list=input_list)
    sizes = [part.numel() for part in input_list]
    own, whole = output.new_empty(output.numel()), torch.cat([part.reshape(-1) for part in input_list])
    if all(size == sizes[0] for size in sizes):
        group.reduce_scatter_tensor(output=own, input=whole)
    else:
        group.reduce_scatterv(whole, sizes=sizes, output=own)
    return output.copy_(own.view(output.shape))

"""The originals take a tensor as bare memory. These views give our communicator the same, where that is right."""

from torch import Tensor


def in_memory_order(x: Tensor) -> Tensor:
    """For a call that treats all elements alike: a contiguous view of a dense tensor, such as a transposed one.

    Anything else comes back as it is, for the communicator to take or to refuse.
    """
    try:
        return x if not isinstance(x, Tensor) or x.is_contiguous() else _permuted_like(x, x)
    except RuntimeError:  # a sparse or nested tensor has no strides
        return x


def both_in_memory_order(x: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """The same for an input and its output, whose elements pair up only if they lie in the same order."""
    try:
        if not (isinstance(x, Tensor) and isinstance(out, Tensor)) or x.is_contiguous() or x.shape != out.shape:
            return x, out
        views = _permuted_like(x, x), _permuted_like(out, x)
    except RuntimeError:
        return x, out
    return (x, out) if views[1] is out else views


def _permuted_like(x: Tensor, model: Tensor) -> Tensor:
    """x with its dimensions in the order of the model's strides, if that makes it contiguous."""
    view = x.permute(sorted(range(model.ndim), key=model.stride, reverse=True))
    return view if view.is_contiguous() else x


def flattened_if_uneven(x: Tensor, parts: int) -> Tensor:
    """The originals split a tensor by elements and we by rows, so flatten one whose rows do not split evenly."""
    if isinstance(x, Tensor) and x.ndim > 1 and len(x) % parts != 0 and x.is_contiguous():
        return x.view(-1)
    return x

"""Making room for the weights that a pass has moved off their flat buffers, as by assigning `.data`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import private_api
from .bucket import Bucket

KEPT_VIEW = "a view of the old .data of {} has been kept, and now has the assigned values. Keep a clone() of it"


def copy_old_values(buckets: list[Bucket], outputs: Sequence[Tensor] = (), first_node: int = 0) -> list[str]:
    """Before moved weights are copied back to their views, give memory of its own to whatever still lies there.

    That may be another moved weight, as after a swap, an old `.data`, or a view that `linear` has saved for backward.
    `first_node` is the number of the first autograd node that a forward pass may have made.
    Return the names of the weights whose old `.data` the program has kept a view of, which cannot be copied.
    """
    moved = [pair for bucket in buckets for pair in bucket.moved_weights()]
    if not moved:
        return []
    weights, views = zip(*moved, strict=True)
    aliases = [x for bucket in buckets for x in bucket.data_aliases]
    saved = private_api.saved_tensors(outputs, first_node)
    with private_api.untracked(), private_api.plain_tensors(), torch.no_grad():
        with_kept_views = [weight for weight, view in moved if is_viewed_through(aliases, view)]
        for x in (*weights, *aliases, *saved):
            if any(_starts_within(x, view) for view in views):
                x.data = x.clone()
    return [vars(weight)["shard_origin"].name for weight in with_kept_views]


def is_viewed_through(aliases: Iterable[Tensor], place: Tensor) -> bool:
    """Whether the program has kept a view of an old `.data` that lies there. We cannot find it, to copy it."""
    return any(_starts_within(alias, place) and private_api.has_views(alias) for alias in aliases)


def _starts_within(x: Tensor, view: Tensor) -> bool:
    return private_api.shares_storage(x, view) and 0 <= x.data_ptr() - view.data_ptr() < view.nbytes

"""One bucket during a `gathered` block."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import private_api
from ..packing import bytes_of
from .bucket import Bucket
from .flat_layout import make_views, occupies
from .gathered_tensor import FormerWeight, StandIn, WholeWeight, is_in_a_flat_buffer
from .moved_weights import KEPT_VIEW

_UNSEEN = (
    "this rank's shard of {} was written. That is kept, but inside the block the model still had the old weight. "
    "Write to shards before the block"
)
_FROZEN = "{} has had requires_grad changed, which has been undone. Do that before shard()"
_NARROWED = (
    "{} was cast to a narrower dtype, or assigned one. It is back in its own, but keeps those values. "
    "To leave the model as it is, export pl.full_parameters(model, dtype)"
)
_UNTIED = (
    "{} was given one of a sharded model's parameters, and took only its present values. "
    "Tie weights before shard(), and keep a clone() of one that you will put back"
)


class GatheredBucket:
    """Gives a bucket's modules whole weights, each with a version counter of its own, and takes their changes back."""

    def __init__(self, bucket: Bucket, stage: int) -> None:
        self.bucket = bucket
        self.rejected: list[str] = []  # the names of the parameters that were removed, reshaped or moved
        self.problems: list[tuple[str, str]] = []  # what to warn of: a message, and the name that goes into it
        if stage == 3:  # the bucket's own buffer would be freed under any views that the caller keeps
            self.flat = bucket.gather_copy(bucket.key.compute_dtype)
        else:
            bucket.wait_for_gather()
            self.flat = bucket.unsharded.data
        self.views = make_views(self.flat, bucket.layout.unsharded_view_args)
        self._own = self.flat[bucket.layout.local_range]
        self._before = None if bucket.master_is_view else self._own.clone()
        self._sums = self._sum_each()
        self._shard_versions = bucket.sharded.versions()
        self._weights: list[WholeWeight] = []
        for view, parameter in zip(self.views, bucket.sharded_params, strict=True):
            self._weights.append(WholeWeight.at(view, parameter, bucket.key.trainable))
            parameter.__class__ = StandIn
            vars(parameter)["whole"] = self._weights[-1]
        bucket.use_unsharded_params(self._weights)

    def _sum_each(self) -> Tensor:
        """These show most of the writes that torch does not count, such as NumPy's. As bytes, NaN equals NaN."""
        views = self.views if self.flat.itemsize > 1 else [bytes_of(view) for view in self.views]  # float8 has no sum
        dtype = torch.promote_types(views[0].dtype, torch.float32)
        return bytes_of(torch.stack([view.sum(dtype=dtype) for view in views])).view(len(views), -1)

    def replacements(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each weight whose module was given another parameter of its shape, and the values of that."""
        for info, weight in zip(self.bucket.infos, self._weights, strict=True):
            for parameters, key in info.slots:
                x = parameters.get(key)
                x = x.whole if isinstance(x, StandIn) else x
                if x is None or x.shape != info.shape:
                    self.rejected.append(info.name)
                elif x is not weight:
                    if isinstance(x, WholeWeight):
                        self.problems.append((_UNTIED, info.name))
                    yield weight, weight.safe_from_overwriting(x).to(weight)

    def close(self) -> list[int]:
        """Put the sharded parameters back. Return the indices of the weights that the block wrote or assigned."""
        bucket, written = self.bucket, []
        has_other_sum = (self._sum_each() != self._sums).any(1).tolist()
        shard_versions = bucket.sharded.versions()
        for index, (info, view, weight) in enumerate(zip(bucket.infos, self.views, self._weights, strict=True)):
            del vars(info.parameter)["whole"]
            if weight.requires_grad != bucket.key.trainable:
                self.problems.append((_FROZEN, info.name))
            has_moved = not occupies(weight, view)  # by `.data`, or by `set_`, as cuDNN's RNNs and compiled code do
            if info.name in self.rejected or (has_moved and is_in_a_flat_buffer(weight)):
                self.rejected.append(info.name)
                continue
            if has_moved:
                if weight.has_kept_view():
                    self.problems.append((KEPT_VIEW, info.name))
                if weight.itemsize < view.itemsize:
                    self.problems.append((_NARROWED, info.name))
                weight.move_back()
            wrote_shard = shard_versions[index] != self._shard_versions[index]
            if wrote_shard and (bucket.is_cut or not bucket.master_is_view):
                self.problems.append((_UNSEEN, info.name))
            if private_api.version_of(weight) or (has_other_sum[index] and not wrote_shard):
                written.append(index)
        for weight in self._weights:
            weight.__class__ = FormerWeight
        bucket.sharded.track()
        bucket.use_sharded_params()
        return written

    def store(self) -> None:
        """Write this rank's part of the changes to its shard."""
        if self._before is not None:
            self.bucket.sharded.store_changes(self._own, self._before)

"""When whole weights are gathered, and when they are let go."""

from .. import private_api
from .bucket import Bucket
from .tape import Unit


class Resident:
    """Stages 0 to 2: whole weights stay, and are gathered again when the masters may have changed."""

    def __init__(self, buckets: list[Bucket], stage: int) -> None:
        self._buckets, self._free = buckets, stage == 0  # of collectives
        self._versions: dict[Bucket, list[int]] = {}  # of the parameters, when they were gathered

    def begin_forward(self) -> None:
        """All at once and in one order, so that ranks may then run different units."""
        self._refresh(self._buckets)

    def refresh_frozen(self) -> None:
        """A captured step does not gather them."""
        frozen = [bucket for bucket in self._buckets if not bucket.kind.trainable]
        self._refresh(frozen)
        for bucket in frozen:
            bucket.wait()

    def _refresh(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            versions = list(map(private_api.version_of, bucket.parameters))
            if not bucket.filled or versions != self._versions.get(bucket) or (self._free and bucket.kind.trainable):
                bucket.gather()
                self._versions[bucket] = versions

    def end_forward(self, backward_follows: bool) -> None:
        for bucket in self._buckets:
            bucket.wait()

    def end_backward(self, synchronised: bool) -> None:
        """An update through `.data` may follow, which leaves no trace."""
        if synchronised:
            self.invalidate()

    def invalidate(self, *, frozen_too: bool = False) -> None:
        for bucket in self._buckets:
            bucket.wait()
            bucket.filled &= not (frozen_too or bucket.kind.trainable)

    def acquire(self, unit: Unit, upcoming: Unit | None) -> None:
        for bucket in unit.buckets:
            bucket.wait()

    def prefetch(self, unit: Unit | None) -> None:
        pass

    def keep(self, unit: Unit) -> None:
        pass

    def release(self, unit: Unit) -> None:
        pass


class Transient:
    """Stage 3. A unit that nothing uses stays until another is needed, since it may be the next one itself."""

    def __init__(self) -> None:
        self._gathered: dict[Unit, None] = {}  # less those that are kept
        self._kept: dict[Unit, None] = {}  # until their backward pass

    def begin_forward(self) -> None:
        self.invalidate()

    def refresh_frozen(self) -> None:
        pass

    def end_forward(self, backward_follows: bool) -> None:
        if backward_follows:
            for unit in self._gathered:
                for bucket in unit.buckets:
                    bucket.wait()
        else:
            self.invalidate()

    def end_backward(self, synchronised: bool) -> None:
        self.invalidate()

    def invalidate(self, *, frozen_too: bool = False) -> None:
        for unit in [*self._gathered, *self._kept]:
            self.release(unit)

    def acquire(self, unit: Unit, upcoming: Unit | None) -> None:
        for other in [other for other in self._gathered if other is not unit and other is not upcoming]:
            self.release(other)
        self.prefetch(unit)
        for bucket in unit.buckets:
            bucket.wait()

    def prefetch(self, unit: Unit | None) -> None:
        if unit and unit not in self._gathered and unit not in self._kept:
            self._gathered[unit] = None
            for bucket in unit.buckets:
                bucket.gather()

    def keep(self, unit: Unit) -> None:
        self._gathered.pop(unit, None)
        self._kept[unit] = None

    def release(self, unit: Unit) -> None:
        if not unit.users:
            self._gathered.pop(unit, None)
            self._kept.pop(unit, None)
            for bucket in unit.buckets:
                bucket.release()

"""A checkpoint's safetensors files: writing one durably, and reading verified parts of them."""

import fcntl
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...cluster.deadline import Deadline
from ...errors import CheckpointError
from ...timing import DEFAULT_TIMEOUT
from ..packing import bytes_of
from ..sharding.layout import Place
from .boxes import Window, boxes, in_common
from .schema import BLOCK, Chunk, Stored, read_manifest


def checksums(flat: Tensor) -> str:
    data = bytes_of(flat).numpy()
    return "".join(f"{zlib.crc32(data[at : at + BLOCK].data):08x}" for at in range(0, len(data), BLOCK))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """Processes that know nothing of each other may use one folder, such as the replicas of a plain model."""
    deadline = Deadline(DEFAULT_TIMEOUT)
    with ExitStack() as stack:
        # A folder that is missing gets its error later. Some network file systems have no locks.
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            while not _try_lock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH):
                if deadline.passed:
                    raise CheckpointError(f"another process has been using {folder} for {deadline}")
                time.sleep(0.01)
        yield


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors replaces the file with one that only its owner may read
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise CheckpointError(f"{path} cannot be written: {error}") from None
    path.chmod(mode)
    flush(path)


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self._open: dict[str, Any] = {}

    def require_files(self, names: Iterable[str]) -> None:
        for name in names:
            self._file(name)

    def _file(self, name: str) -> Any:
        if name not in self._open:
            path, expected = self.folder / name, self.manifest.files[name]
            if not path.is_file():
                raise CheckpointError(f"{path} is missing")
            if (size := path.stat().st_size) != expected:
                raise CheckpointError(f"{path} is cut or altered: it has {size} bytes, expected {expected}")
            try:
                self._open[name] = safe_open(path, "pt")
            except SafetensorError as error:
                raise CheckpointError(f"{path} is altered: {error}") from None
        return self._open[name]

    def _verified(self, chunk: Chunk, dtype: torch.dtype, window: Window) -> Tensor:
        """A view of the mapped file, of which only the blocks that it touches are read."""
        path, step = self.folder / chunk.file, BLOCK // dtype.itemsize
        first, last = window.offset // step, -(-window.end // step)
        try:
            flat = self._file(chunk.file).get_tensor(chunk.key)
        except (SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"{path} is altered: {error}") from None
        if (flat.dtype, flat.shape) != (dtype, (chunk.stop - chunk.start,)) or (
            checksums(flat[first * step : last * step]) != chunk.crc32[8 * first : 8 * last]
        ):
            raise CheckpointError(f"{path} is altered: the checksum of {chunk.key} differs")
        return _through(window, flat)

    def part(self, stored: Stored, place: Place) -> Callable[[Tensor], Tensor]:
        """Verify a part of a tensor now, and return what copies it into a tensor of as many elements."""
        wanted = boxes(place)
        copies = [
            (target, self._verified(chunk, stored.torch_dtype, source))
            for chunk in stored.chunks
            for source, target in in_common(boxes(chunk.place(stored.shape)), wanted)
        ]
        if not _tile([target for target, _ in copies], place.stop - place.start):
            raise CheckpointError(f"the manifest in {self.folder} is altered: the chunks of a tensor overlap")

        def copy_into(x: Tensor) -> Tensor:
            dense = x if x.is_contiguous() else torch.empty_like(x, memory_format=torch.contiguous_format)
            for target, source in copies:
                _through(target, dense).copy_(source)
            return x if dense is x else x.copy_(dense)

        return copy_into

    def whole(self, stored: Stored) -> Tensor:
        place = Place(tuple(stored.shape), None, 0, math.prod(stored.shape))
        return self.part(stored, place)(torch.empty(stored.shape, dtype=stored.torch_dtype, device="cpu"))


def _tile(windows: list[Window], count: int) -> bool:
    """Whether each element is in exactly one window. One that is in none would keep whatever its memory held."""
    if sum(math.prod(window.shape) for window in windows) != count:
        return False
    covered = torch.zeros(count, dtype=torch.bool, device="cpu")
    for window in windows:
        _through(window, covered).fill_(True)
    return bool(covered.numpy().all())


def _through(window: Window, x: Tensor) -> Tensor:
    return x.as_strided(window.shape, window.strides, x.storage_offset() + window.offset)

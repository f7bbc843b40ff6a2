"""A run's folder: its checkpoints, its metrics and its config. Rank 0 alone changes it."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import ArgumentError
from ..parallel.checkpoint.export import TOKENIZER
from ..parallel.checkpoint.schema import DATA_FILE, NAME

_CHECKPOINT = re.compile(r"step-(\d{8,})")
_UNFINISHED = re.compile(rf"{NAME}\.new|\.tmp\w{{6}}")  # the second is safetensors'
_HEADER = "# As pynccl-lite train resolved it.\n"


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.metrics, self._resolved = self.path / "metrics.jsonl", self.path / "resolved.yaml"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08}"

    def _steps(self) -> list[int]:
        names = (_CHECKPOINT.fullmatch(path.name) for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[1]) for name in names if name)

    def finished(self) -> list[int]:
        """The steps of the checkpoints whose save has ended."""
        return [step for step in self._steps() if (self.checkpoint(step) / NAME).exists()]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise ArgumentError(f"output_dir is {self.path}, which cannot be written: {error.strerror}") from None
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, a forked child does not hold it too
            except (BlockingIOError, PermissionError):
                raise ArgumentError(f"another run is using {self.path}; choose another --output-dir") from None
            except OSError:
                pass  # some network file systems have no locks
            yield

    def require_ours(self, resuming: bool) -> None:
        """A run may not begin among files that it would change."""
        with suppress(OSError), self._resolved.open("rb") as file:
            if _HEADER.encode().startswith(file.read(len(_HEADER))):  # a kill may have cut it
                return
        checkpoints = () if resuming else (self.path / "latest", *self.path.glob("checkpoints/step-*"))
        for path in (self._resolved, *[self.metrics] * (not (resuming and self._has_our_metrics())), *checkpoints):
            if os.path.lexists(path):
                raise ArgumentError(f"{path} is another program's, and would be lost; choose another --output-dir")

    def _has_our_metrics(self) -> bool:
        with suppress(OSError), self.metrics.open("rb") as file:
            return bool(re.match(rb'\{"step": \d+, "epoch": \d+, "loss": ', file.read(100)))
        return False

    def has_evaluation(self, step: int) -> bool:
        with suppress(FileNotFoundError), self.metrics.open("rb") as file:
            return any(line.startswith(b'{"step": %d, "eval_loss"' % step) and line.endswith(b"\n") for line in file)
        return False

    def begin(self, step: int, config: dict[str, Any]) -> None:
        """Metrics of later steps are dropped, since those will be made again."""
        self._resolved.write_text(_HEADER + yaml.safe_dump(config, sort_keys=False))
        with self.metrics.open("a+b") as file:
            file.seek(0)
            end = 0
            with suppress(ValueError, KeyError, TypeError):  # a line that a kill has cut
                for line in file:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    end += len(line)
            file.truncate(end)

    def record(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def write_tokenizer(self, step: int, files: dict[str, bytes]) -> None:
        """Before the manifest, so that every whole checkpoint has it."""
        for name, content in files.items():
            (folder := self.checkpoint(step) / TOKENIZER).mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def tidy(self, keep: int) -> None:
        """After a save."""
        if not (kept := self.finished()[-keep:]):
            return
        link, draft = self.path / "latest", self.path / ".latest"
        draft.unlink(missing_ok=True)
        with suppress(OSError):  # some file systems have no links
            draft.symlink_to(self.checkpoint(kept[-1]).relative_to(self.path))
            os.replace(draft, link)
        for step in self._steps():
            if step not in kept:
                _remove(self.checkpoint(step))


def _remove(checkpoint: Path) -> None:
    """The manifest goes first, so that half of one is never taken for whole. What a user has put there stays."""
    if checkpoint.is_symlink():  # to another run's
        return checkpoint.unlink()
    (checkpoint / NAME).unlink(missing_ok=True)
    shutil.rmtree(checkpoint / TOKENIZER, ignore_errors=True)
    for path in checkpoint.iterdir():
        if DATA_FILE.fullmatch(path.name) or _UNFINISHED.fullmatch(path.name):
            path.unlink()
    with suppress(OSError):
        checkpoint.rmdir()

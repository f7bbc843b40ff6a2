"""What rank 0 shows: a progress bar on a terminal, and lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..errors import spell_bytes


class Display:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
        elif self._shown:
            print(text, flush=True)

    @contextmanager
    def bar(self, done: int, steps: int) -> Iterator[None]:
        if not (self._shown and sys.stdout.isatty()):
            yield
            return
        columns = MofNCompleteColumn(), BarColumn(None), TimeRemainingColumn(), TextColumn("{task.description}")
        with Progress(*columns, refresh_per_second=4) as self._bar:
            self._task = self._bar.add_task("", total=steps, completed=done)
            try:
                yield
            finally:
                self._bar = None

    def step(self, metrics: dict[str, Any], steps: int, logged: bool) -> None:
        loss = "overflowed" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
        text = f"loss {loss}  {metrics['tokens_per_second']:,.0f} tokens/s  {spell_bytes(metrics['memory_bytes'])}"
        if self._bar:
            self._bar.update(self._task, completed=metrics["step"], description=text)
        elif logged:
            self.say(f"step {metrics['step']}/{steps}  {text}  lr {metrics['lr']:.3g}")

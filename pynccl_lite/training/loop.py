"""One rank's part in a training run."""

import functools
import math
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from ..comm import Communicator, Mesh, Preemption, agreement, reduce_metrics
from ..diagnostics.memory import release_memory
from ..errors import ArgumentError, CheckpointError, Error
from ..parallel.checkpoint import load_checkpoint, save_checkpoint
from .data.batches import Share
from .data.reader import ahead
from .display import Display
from .folder import RunFolder
from .job import TrainingJob
from .models import build
from .parallelize import parallelize
from .resume import Progress, resumed
from .step import Stepper, learning_rate

_MOST_AHEAD = 256  # batches
_MOST_OVERFLOWS = 64  # in a row, after which the loss scale has long been below 1


def train(comm: Communicator, job: TrainingJob, preemption: Preemption) -> dict[str, Any]:
    try:
        with ExitStack() as stack:
            return _Run(comm, job, stack).to_the_end(preemption)
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        remedies = ["add --low-memory"] * (not job.low_memory)
        remedies += ["use --strategy zero3"] * (job.plan.config.distributed.stage < 3)
        remedies += ["use more ranks", "or shorten data.seq_len"]
        cause = ". ".join(str(error).split(". ")[:3])
        raise Error(f"out of memory: {', '.join(remedies)}. --dry-run estimates the need.\n{cause}") from None


class _Run:
    def __init__(self, comm: Communicator, job: TrainingJob, stack: ExitStack) -> None:
        self._comm, self._job, self._config = comm, job, job.plan.config
        self._folder, self._display = RunFolder(self._config.output_dir), Display(comm.rank == 0)
        self._mesh = stack.enter_context(Mesh(comm, **job.plan.mesh))
        self._first_does(lambda: stack.enter_context(self._folder.claimed()))
        self._saved = self._first_does(lambda: max(self._folder.finished(), default=0))
        self._progress = self._starting_point()
        self._results: dict[str, Any] = {"loss": None, "eval_loss": None}
        self._overflows = 0
        saved, every = self._saved, self._config.training.eval_every
        self._owes_evaluation = bool(saved and self._config.data.eval and self._is_due(every))
        self._owes_evaluation &= not self._first_does(lambda: self._folder.has_evaluation(saved))
        if saved < job.steps or self._owes_evaluation:
            self._shares = self._start_reading(stack)
            self._stepper = self._start_model()
            self._first_does(lambda: self._folder.begin(saved, self._progress.config))

    def _first_does(self, work: Callable[[], Any]) -> Any:
        """Its result or its error on all ranks."""

        def step() -> Any:
            try:
                return None if self._comm.rank else work()
            except OSError as error:
                raise ArgumentError(str(error)) from None

        result = agreement.run_on_all(self._comm, step, lambda problem: ArgumentError(problem.text), (ArgumentError,))
        return self._comm.broadcast_json(result)

    def _starting_point(self) -> Progress:
        # On one rank, since a corpus may be thousands of files.
        fresh = Progress(**self._first_does(lambda: Progress.at_the_start(self._config).model_dump()))
        self._first_does(lambda: self._folder.require_ours(resuming=bool(self._saved)))
        if not self._saved:
            return fresh
        progress, notes = self._loading(lambda path: resumed(path, fresh))
        for note in notes:
            self._display.say(f"note: {note}")
        return progress  # type: ignore[no-any-return]

    def _loading(self, read: Callable[[Any], Any]) -> Any:
        try:
            return read(path := self._folder.checkpoint(self._saved))
        except CheckpointError as error:
            raise CheckpointError(f"{error}\nTo resume from the checkpoint before it, move {path} away") from None

    @property
    def _trims(self) -> bool:
        """Whether batches may differ in width."""
        return not (self._config.distributed.compile or self._config.distributed.cuda_graph)

    def _start_reading(self, stack: ExitStack) -> Iterator[Share]:
        batch, config = self._job.plan.batch, self._config
        make = functools.partial(
            self._job.source.training, self._progress.position, batch, self._mesh.dp_rank, self._trims
        )
        count = min(_MOST_AHEAD, 2 + config.data.shuffle_window // batch.rows)  # to last while a window is read
        return stack.enter_context(
            ahead(make, count, config.distributed.spawn_method or "spawn", config.training.timeout)
        )

    def _start_model(self) -> Stepper:
        config, vocabulary = self._config, self._job.source.tokenizer.size
        blank = build(config, vocabulary)
        torch.manual_seed(config.training.seed)
        section = config.distributed.model_dump() | {"cuda_graph": False}
        plan = config.model.tp_plan or blank.tp_plan
        model = parallelize(blank.model, self._mesh, section, tp_plan=plan, init_fn=blank.init_fn)
        stepper = Stepper(config, model, self._mesh, vocabulary)
        if self._saved:
            self._loading(lambda path: load_checkpoint(path, model, stepper.optimizer))
            if self._progress.scaler:
                stepper.scaler.load_state_dict(self._progress.scaler)
            self._display.say(f"resuming after step {self._saved}, from {self._folder.checkpoint(self._saved)}")
        elif blank.load:
            self._display.say(blank.load(self._comm))
            self._comm.barrier(timeout=math.inf)  # another rank may still be downloading
        if self._job.safe:
            release_memory(self._comm.device)
        return stepper

    def to_the_end(self, preemption: Preemption) -> dict[str, Any]:
        progress, steps, config, stopped = self._progress, self._job.steps, self._config, False
        if self._owes_evaluation:
            self._evaluate()
        elif progress.step >= steps:
            self._first_does(lambda: self._folder.tidy(config.checkpoint.keep_last))
            remedy = "raise training.steps, or choose another --output-dir"
            self._display.say(f"nothing to do: {self._folder.path} has reached step {progress.step}; {remedy}")
        with self._display.bar(progress.step, steps):
            while progress.step < steps and not stopped:
                self._step()
                stopped = progress.step < steps and preemption.should_stop()
                if stopped or self._is_due(config.checkpoint.every):
                    self._save()
                if config.data.eval and self._is_due(config.training.eval_every) and not stopped:
                    self._evaluate()
        if stopped:
            self._display.say(f"stopped by a signal after step {progress.step}; the same command resumes")
        path = str(self._folder.checkpoint(self._saved))
        return {"step": progress.step, "steps": steps, "stopped": stopped, "checkpoint": path, **self._results}

    def _is_due(self, every: int) -> bool:
        return self._progress.step == self._job.steps or bool(every and self._progress.step % every == 0)

    def _step(self) -> None:
        began, progress, steps = time.perf_counter(), self._progress, self._job.steps
        try:
            share = next(self._shares)
        except ArgumentError:  # all ranks read the same files, so all are here
            self._save()
            raise
        lr = learning_rate(self._config.optimizer, progress.step + 1, steps)
        loss, norm = self._stepper.train(share, progress.step + 1, lr)
        loss, peak = reduce_metrics(loss, self._comm), reduce_metrics(_peak_bytes(self._comm), self._comm, "max")
        self._require_finite(loss, norm)
        progress.step, progress.tokens, progress.position = (
            progress.step + 1,
            progress.tokens + share.tokens,
            share.position,
        )
        seconds = time.perf_counter() - began
        metrics = {"step": progress.step, "epoch": share.position.epoch, "loss": _finite(loss), "lr": lr}
        metrics |= {"grad_norm": _finite(norm), "tokens": progress.tokens, "seconds": seconds}
        metrics |= {"tokens_per_second": share.tokens / seconds, "memory_bytes": int(peak)}
        self._record(metrics, "loss")
        self._display.step(metrics, steps, progress.step == 1 or self._is_due(self._config.training.log_every))

    def _require_finite(self, loss: float, norm: float) -> None:
        """Under fp16 the scaler skips such a step. Otherwise it spoils the weights, which must not be saved."""
        self._overflows = 0 if math.isfinite(loss + norm) else self._overflows + 1
        if self._overflows > _MOST_OVERFLOWS * self._stepper.scaler.is_enabled():
            found = f"at step {self._progress.step + 1} the loss is {loss} and the gradients' norm {norm}"
            kept = f"The checkpoint of step {self._saved} is kept" if self._saved else "Nothing has been saved"
            raise Error(f"{found}. {kept}. Lower optimizer.lr, or find the cause with distributed.detect_anomaly")

    def _record(self, metrics: dict[str, Any], result: str) -> None:
        self._results[result] = metrics[result]
        if self._comm.rank == 0:
            self._folder.record(metrics)

    def _evaluate(self) -> None:
        job, step = self._job, self._progress.step
        shares = job.source.evaluation(self._config.training.eval_rows, job.plan.batch, self._mesh.dp_rank, self._trims)
        loss, tokens = self._stepper.evaluate(shares)
        self._record({"step": step, "eval_loss": _finite(loss), "eval_tokens": tokens}, "eval_loss")
        self._display.say(f"step {step}: eval loss {loss:.4f}, over {tokens:,} tokens")

    def _save(self) -> None:
        progress, stepper, path = self._progress, self._stepper, self._folder.checkpoint(self._progress.step)
        if progress.step == self._saved:
            return
        progress.scaler = stepper.scaler.state_dict()
        self._first_does(lambda: self._folder.write_tokenizer(progress.step, self._job.tokenizer_files))
        save_checkpoint(path, stepper.model, stepper.optimizer, progress.model_dump())
        self._saved = progress.step
        self._first_does(lambda: self._folder.tidy(self._config.checkpoint.keep_last))
        self._display.say(f"step {progress.step}: saved {path}")


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _peak_bytes(comm: Communicator) -> int:
    if str(comm.device) == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated(comm.device)

"""One update of the weights, and the learning rate of each."""

import math
import random
import zlib
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..comm import Mesh, reduce_metrics
from ..errors import ArgumentError
from ..parallel.sharding import capture_step, clip_grad_norm_, no_sync
from .config.schema import Config, Optimizer
from .data.batches import IGNORED, Share


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """Of a step that counts from 1. The first after the warm-up has the full rate."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    done = min(
        1, (step - 1 - optimizer.warmup_steps) / max(1, (optimizer.decay_steps or steps) - optimizer.warmup_steps)
    )
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optimizer.schedule]
    return optimizer.lr * (optimizer.min_lr_ratio + (1 - optimizer.min_lr_ratio) * left)


class Stepper:
    def __init__(self, config: Config, model: nn.Module, mesh: Mesh, vocabulary: int) -> None:
        self._config, self.model, self._mesh, self._vocabulary = config, model, mesh, vocabulary
        self._device = torch.device(mesh.comm.device)
        self._options = {"use_cache": False} if config.model.kind == "hugging_face" else {}
        trained = [x for x in model.parameters() if x.requires_grad]
        groups = [{"params": [x for x in trained if (x.ndim >= 2) == decays]} for decays in (True, False)]
        if (name := config.optimizer.name) == "sgd":
            self.optimizer: torch.optim.Optimizer = torch.optim.SGD(groups)
        else:
            self.optimizer = (torch.optim.AdamW if name == "adamw" else torch.optim.Adam)(groups, fused=True)
        half = "fp16" in (config.distributed.model_dtype, config.distributed.reduce_dtype)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=half)
        self._run = capture_step(self._update, model, self.optimizer) if config.distributed.cuda_graph else self._update

    def _prepare(self, step: int, lr: float) -> None:
        """The random state follows from the step, and the options from the config, whatever a checkpoint had."""
        seed = zlib.crc32(repr((self._config.training.seed, step, self._mesh.dp_rank)).encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        own = self._config.optimizer
        options = {"momentum": own.momentum} if own.name == "sgd" else {"betas": own.betas, "eps": own.eps}
        for group, decay in zip(self.optimizer.param_groups, (own.weight_decay, 0.0), strict=True):
            group.update(options, lr=lr, weight_decay=decay)

    def _tensors(self, share: Share) -> list[Tensor]:
        return [torch.from_numpy(ids).to(self._device, torch.long) for ids in (share.inputs, share.targets)]

    def _summed_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        output = self.model(inputs, **self._options)
        logits: Any = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != inputs.shape or logits.shape[-1] < self._vocabulary:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ArgumentError(f"the model returned {got}, expected logits of {(*inputs.shape, self._vocabulary)}")
        logits = logits.flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum")

    def _update(self, inputs: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        total = torch.zeros_like(weight)
        for index in range(len(inputs)):
            with no_sync(self.model) if index < len(inputs) - 1 else nullcontext():
                loss = self._summed_loss(inputs[index], targets[index]) * weight
                self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        norm = clip_grad_norm_(self.model, self._config.training.max_grad_norm or math.inf)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack([total, norm.to(total)])

    def train(self, share: Share, step: int, lr: float) -> list[float]:
        """The loss, of which the mean over the ranks is that of a token, and the gradients' norm."""
        self._prepare(step, lr)
        inputs, targets = self._tensors(share)
        weight = torch.tensor(
            self._mesh.dp_size / share.tokens, device=self._device
        )  # the ranks' gradients are averaged
        result = self._run(inputs, targets, weight)
        self._mesh.comm.synchronize()  # under a deadline, which a copy has not
        return result.tolist()

    @torch.no_grad()
    def evaluate(self, shares: Iterable[Share]) -> tuple[float, int]:
        """The loss of a token, and how many there were."""
        total, tokens = torch.zeros((), dtype=torch.float64, device=self._device), 0
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            for share in shares:
                inputs, targets = self._tensors(share)
                total += self._summed_loss(inputs[0], targets[0])
                tokens += share.tokens
        finally:
            for module, mode in modes.items():
                module.training = mode
        return reduce_metrics(total, self._mesh.comm) * self._mesh.dp_size / tokens, tokens

"""The model, its data and its optimizer, chosen so that rounding cannot part two runs and a wrong gradient does."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...comm import Communicator
from ...parallel.sharding import shard
from .plan import BATCH, Config, Plan

# One for each step that is compared. A step that moves weights by 1e-2 swamps the signal, and the gradients after it
# would count for nothing. So it comes last, and applies the moments of all three.
RATES = 5e-4, 5e-4, 5e-2
_CANDIDATES = 4  # samples drawn for each that is used


class Recipe(NamedTuple):
    """All that a run depends on. It is on the CPU, and the same on every rank."""

    weights: list[Tensor]
    batches: Tensor  # by step, input or target, sample and feature
    eps: float


def build(weights: list[Tensor]) -> nn.Sequential:
    """Each Linear and its ReLU are one unit. The model shares memory with the weights."""
    model = nn.Sequential()
    for weight in weights:
        linear = nn.Linear(len(weight), len(weight), bias=False, device="meta")
        linear.weight = nn.Parameter(weight)
        model.append(nn.Sequential(linear, nn.ReLU()))
    return model


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    """The cosine distance, which stays bounded however the stack scales its signal."""
    inputs, targets = batch
    return 1 - torch.cosine_similarity(model(inputs), targets).mean()


class Run:
    """One config in training."""

    def __init__(self, comm: Communicator, config: Config, recipe: Recipe) -> None:
        self._comm, self._recipe = comm, recipe
        self.model = shard(
            build(recipe.weights),
            comm,
            stage=config.stage,
            reshard_after_forward=config.reshard_after_forward,
            prefetch=config.prefetch,
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), eps=recipe.eps)
        self.turn_to(0)

    def turn_to(self, step: int) -> None:
        """Take that step's learning rate, and this rank's part of its batch."""
        self.optimizer.param_groups[0]["lr"] = RATES[step]
        self.batch = self._recipe.batches[step].split(BATCH, dim=1)[self._comm.rank].to(self._comm.device, copy=True)

    def forward(self) -> Tensor:
        return loss_of(self.model, self.batch)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


def prepare(comm: Communicator, plan: Plan) -> tuple[Recipe, list[Tensor]]:
    """With, on rank 0, the weights that plain torch reaches on the CPU, in one process and on the joined batches."""
    generator, shape = torch.Generator().manual_seed(0), (plan.width, plan.width)
    weights = [torch.randn(shape, generator=generator).mul_(math.sqrt(2 / plan.width)) for _ in range(plan.layers)]
    batches = torch.randn(len(RATES), 2, BATCH * plan.ranks, plan.width, generator=generator)
    eps, reference = _train_alone(weights, batches, generator) if comm.rank == 0 else (0.0, [])
    eps = comm.broadcast_json(eps)
    batches = comm.broadcast(batches.to(comm.device))
    comm.synchronize()
    return Recipe(weights, batches.cpu(), eps), reference


def _train_alone(weights: list[Tensor], batches: Tensor, generator: torch.Generator) -> tuple[float, list[Tensor]]:
    """It chooses the batches' inputs, and eps, as it goes."""
    model = build([weight.clone() for weight in weights])
    optimizer = torch.optim.AdamW(model.parameters())
    group = optimizer.param_groups[0]
    for step, batch in enumerate(batches):
        batch[0] = _clear_of_kinks(model, *batch[0].shape, generator=generator)
        loss_of(model, batch).backward()
        if step == 0:  # with an eps far below the gradients, Adam would ignore their scale, and magnify their rounding
            group["eps"] = min(float(x.grad.abs().max()) for x in group["params"]) / 4
        group["lr"] = RATES[step]
        optimizer.step()
        optimizer.zero_grad()
    return group["eps"], [x.detach() for x in model.parameters()]


@torch.no_grad()
def _clear_of_kinks(model: nn.Module, count: int, width: int, *, generator: torch.Generator) -> Tensor:
    """Random inputs that bring no ReLU near zero, where rounding would switch a gradient on in one run alone."""
    x = candidates = torch.randn(count * _CANDIDATES, width, generator=generator)
    clearances = []
    for weight in model.parameters():
        x = x @ weight.T
        clearances.append((x.abs().amin(1) / x.abs().mean(1)).nan_to_num(0))
        x = x.relu()
    return candidates[torch.stack(clearances).amin(0).topk(count).indices]

"""A whole training step as one CUDA graph."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...comm import Graph, capture
from ...errors import ArgumentError
from .. import private_api
from .engine import Engine
from .guards import required_engine
from .tape import tensors_in

Step = TypeVar("Step", bound=Callable[..., Any])

# The first makes the optimizer's state and NCCL's connections. The second runs as all later ones will.
_EAGER_CALLS = 2


def capture_step(step: Step, model: nn.Module, optimizer: Optimizer) -> Step:
    """A function that does what `step` does, and from its third call does it by replaying one CUDA graph.

    `step` runs forward, backward and the optimizer, on tensors of fixed shapes, and never waits for the GPU.
    A scheduler steps outside it. On the CPU this returns `step`.
    """
    engine = required_engine(model, "capture_step")
    if not (callable(step) and isinstance(optimizer, Optimizer)):
        got = f"a {type(step).__name__} and a {type(optimizer).__name__}"
        raise ArgumentError(f"capture_step: got {got}, expected a function and a torch optimizer")
    if engine.lane.stream is None:
        return step
    if engine.settings.find_unused:
        raise ArgumentError("capture_step: find_unused=True decides on the host in every step, which a graph cannot")
    for group in optimizer.param_groups:
        _flags_for_capture(optimizer, group)
    return cast(Step, _CapturedStep(step, engine, optimizer))


def _flags_for_capture(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """With which the step reads its learning rate on the GPU, and keeps the state that it has."""
    if isinstance(optimizer, SGD):
        return {"fused": True, "foreach": False}
    if "capturable" in group and (group["capturable"] or group.get("fused")):
        return {"capturable": True}
    options = " or ".join(f"{name}=True" for name in ("fused", "capturable") if name in group)
    remedy = f"make it with {options}" if "capturable" in group else "use SGD, or AdamW with fused=True"
    raise ArgumentError(f"capture_step: this {type(optimizer).__name__} cannot be captured; {remedy}")


def _constants(optimizer: Optimizer) -> list[dict[str, Any]]:
    """What a graph holds as it was."""
    simple = bool, int, float, tuple
    return [
        {key: value for key, value in group.items() if key in optimizer.defaults and isinstance(value, simple)}
        | {"lr": None, "parameters": len(group["params"])}
        for group in optimizer.param_groups
    ]


def _signature(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return f"a {leaf.dtype} tensor of {tuple(leaf.shape)}"
    if not isinstance(leaf, nn.Module) and any(True for _ in tensors_in(leaf)):
        raise ArgumentError(f"capture_step: a {type(leaf).__name__} hides its tensors; pass them in a dict or a tuple")
    return leaf


class _CapturedStep:
    def __init__(self, step: Callable[..., Any], engine: Engine, optimizer: Optimizer) -> None:
        self._step, self._engine, self._optimizer = step, engine, optimizer
        self._device, self._stream = engine.lane.device, engine.axes.world.stream
        self._graph: Graph | None = None
        self._first: tuple[list[object], Any] | None = None
        self._state, self._calls = optimizer.state, 0
        self._kept_state: list[dict[str, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, dict(sorted(kwargs.items()))))
        self._require_like_the_first([_signature(leaf) for leaf in leaves], structure)
        self._engine.require_at_rest("capture_step")
        state = self._optimizer.state
        if state is not self._state or len(state) < len(self._kept_state):  # the graph would update the old tensors
            self._state, self._kept_state, self._calls, self._graph = state, [], 0, None
        if self._calls < _EAGER_CALLS:
            result = self._run_eagerly(*tree_unflatten(self._copies(leaves), structure))
            self._kept_state = [dict(own) for own in state.values()]
            self._calls += 1
            return result
        if self._graph is None:
            self._inputs = self._copies(leaves)
            self._graph = self._capture(*tree_unflatten(self._inputs, structure))
        else:
            for static, leaf in zip(self._inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static.detach().copy_(leaf, non_blocking=leaf.is_cuda)
        return self._replay(self._graph)

    def _require_like_the_first(self, signatures: list[object], structure: Any) -> None:
        self._first = firsts, first_structure = self._first or (signatures, structure)
        if structure != first_structure:
            raise ArgumentError("capture_step: the arguments differ in number, names or nesting from the first call's")
        for index, (own, first) in enumerate(zip(signatures, firsts, strict=True)):
            if own is not first and own != first:
                raise ArgumentError(
                    f"capture_step: input {index} is {own}, expected {first} as in the first call. "
                    "Only the values in tensors may change: pad the batch, or give it to the plain step"
                )

    def _copies(self, leaves: list[Any]) -> list[Any]:
        return [x.detach().to(self._device, copy=True) if isinstance(x, Tensor) else x for x in leaves]

    def _renew(self) -> None:
        self._engine.weights.invalidate()
        for bucket in self._engine.buckets:
            bucket.renew_weights()

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        """On the stream of the capture, for which libraries then have their workspaces."""
        current = torch.cuda.current_stream(self._device)
        self._renew()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                result = self._step(*args, **kwargs)
        finally:
            current.wait_stream(self._stream)
            self._renew()
        return _copied(result)

    def _capture(self, args: Any, kwargs: Any) -> Graph:
        engine = self._engine
        self._renew()
        engine.weights.refresh_frozen()
        self._constants, self._training = _constants(self._optimizer), engine.model.training
        self._rates = [torch.zeros((), device=self._device) for _ in self._optimizer.param_groups]
        self._rates_held: list[object] = [None] * len(self._rates)
        torch.cuda.empty_cache()  # the graph's pool cannot use what the eager calls have left cached
        try:
            with self._rates_on_the_gpu(), capture(*engine.axes.all) as graph:
                try:
                    self._result = _mapped(Tensor.detach, self._step(*args, **kwargs))
                finally:
                    engine.reset()  # joins the side stream
        except RuntimeError as error:
            if "captur" not in str(error).lower():
                raise
            raise ArgumentError(
                "capture_step: the step does what a CUDA graph cannot hold, such as .item(), printing or branching on "
                "a tensor, or a copy from the CPU. Return tensors from it, and look at them outside"
            ) from error
        finally:
            self._renew()
        # It may add to these in place, also after a `zero_grad` outside has dropped them.
        self._gradients = [parameter.grad for parameter in engine.layout.places]
        return graph

    @contextmanager
    def _rates_on_the_gpu(self) -> Iterator[None]:
        """Only for the capture, so that schedulers and checkpoints go on seeing the optimizer as it was made."""
        optimizer = self._optimizer
        groups = list(zip(optimizer.param_groups, self._rates, strict=True))
        before = [dict(group) for group, _ in groups]
        for group, rate in groups:
            group.update(_flags_for_capture(optimizer, group), lr=rate)
        try:
            yield
            if any(group["lr"] is not rate or private_api.version_of(rate) for group, rate in groups):
                raise ArgumentError("capture_step: the step sets the learning rate; step the scheduler outside it")
        finally:
            for (group, _), own in zip(groups, before, strict=True):
                group.update(own)

    def _replay(self, graph: Graph) -> Any:
        engine = self._engine
        if (now := _constants(self._optimizer)) != self._constants:
            pairs = zip(now, self._constants, strict=False)
            name = next((key for own, old in pairs for key in own if own[key] != old.get(key)), "number of groups")
            raise ArgumentError(f"capture_step: the optimizer's {name} has changed, but in a graph only lr may")
        if engine.model.training != self._training:
            raise ArgumentError("capture_step: the model has changed between train() and eval() since the capture")
        for index, (group, rate) in enumerate(zip(self._optimizer.param_groups, self._rates, strict=True)):
            if isinstance(lr := group["lr"], Tensor):
                rate.copy_(lr.reshape(()))
            elif lr != self._rates_held[index]:
                rate.fill_(lr)
            self._rates_held[index] = None if isinstance(lr, Tensor) else lr
        for bucket in engine.buckets:
            bucket.require_unchanged()
        engine.weights.invalidate()
        engine.weights.refresh_frozen()
        graph.replay()
        return _copied(self._result)


def _copied(result: Any) -> Any:
    """The next replay overwrites the graph's own."""
    return _mapped(lambda x: x.detach().clone(), result)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    return copy.deepcopy(value, {id(x): function(x) for x in tensors_in(value)})

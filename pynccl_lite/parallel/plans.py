"""Tensor-parallel plans, which give modules their styles: the ready ones, and finding the modules that a plan names."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..errors import ArgumentError
from .styles import STYLES_BY_NAME, Colwise, Style

TPPlan = Mapping[str, str | Style]  # by a pattern of module paths

_GPT2 = {
    "h.*.attn.c_attn": "packed_qkv",
    "h.*.attn.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}


def plan_for(model: Any) -> dict[str, str | Style]:
    """Make the plan that `tensor_parallel` uses when it is given none.

    It warns of parameters that the plan leaves out beside a split layer.

    Args:
        model: A Hugging Face GPT-2, or a model such as Llama whose config has a `base_model_tp_plan`.

    Returns:
        A new dict from patterns of module names to styles. It splits the embedding and the head too.

    Raises:
        ArgumentError: There is no ready plan for the model, or that plan has a style that is not supported.
    """
    config = getattr(model, "config", None)
    if getattr(config, "model_type", None) == "gpt2":
        base_plan: Any = _GPT2
    else:
        base_plan = getattr(config, "base_model_tp_plan", None)
    if not base_plan or not hasattr(model, "base_model"):
        raise ArgumentError(
            f"there is no ready plan for a {type(model).__name__}, "
            "expected one such as {'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
        )
    paths = {module: path for path, module in model.named_modules()}
    plan = {f"{paths[model.base_model]}.{pattern}".lstrip("."): style for pattern, style in base_plan.items()}
    # A config's plan also covers variants of its model, so patterns that match nothing are dropped. One that matches
    # a parameter stays in, and is refused below.
    names = [*paths.values(), *dict(model.named_parameters())]
    plan = {pattern: style for pattern, style in plan.items() if paths_matching(pattern, names)}
    if not plan:
        raise ArgumentError(f"the plan in the config of this {type(model).__name__} names none of its modules")
    _warn_of_omitted_parameters(model, styles_by_path(model, plan))

    embedding = model.get_input_embeddings()
    if isinstance(embedding, nn.Embedding):
        plan[paths[embedding]] = "embedding"
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear):
        plan[paths[head]] = "colwise_gather_output"
    return plan


def _warn_of_omitted_parameters(model: nn.Module, styles: dict[str, Style]) -> None:
    """A parameter beside a colwise layer probably meets sharded activations, and so needs a style too."""
    colwise = {path for path, style in styles.items() if isinstance(style, Colwise) and not style.gather}
    prefixes = tuple({f"{parent_path(path)}." for path in colwise})
    neighbours = [name for name, _ in model.named_parameters() if name.startswith(prefixes)]
    omitted = [name for name in neighbours if parent_path(name) not in styles]
    if omitted:
        warnings.warn(
            f"the ready plan leaves out {omitted[0]} and {len(omitted) - 1} more beside split layers. Their shapes or "
            "gradients may be wrong: add them to pl.parallel.plan_for(model), perhaps as Replicated().",
            RuntimeWarning,
            stacklevel=4,
        )


def styles_by_path(model: nn.Module, plan: TPPlan) -> dict[str, Style]:
    """Resolve a plan's patterns to module paths, and its style names to styles.

    Raises:
        ArgumentError: A style is unknown, a pattern matches no module, or a module gets two styles.
    """
    if not isinstance(plan, Mapping) or not plan:
        raise ArgumentError(f"plan is {plan!r}, expected a mapping from module names to styles, with some in it")
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    styles: dict[str, Style] = {}
    for pattern, given in plan.items():
        style = STYLES_BY_NAME.get(given.replace("-", "_").lower()) if isinstance(given, str) else given
        if not isinstance(style, Style):
            raise ArgumentError(f"the style of {pattern!r} is {given!r}, expected one of {', '.join(STYLES_BY_NAME)}")
        matching = paths_matching(str(pattern), paths)
        if not matching:
            similar = difflib.get_close_matches(str(pattern), paths, n=1, cutoff=0.5)
            hint = f"; there is {similar[0]!r}" if similar else ""
            raise ArgumentError(f"{pattern!r} names no module{hint}")
        for path in matching:
            if styles.setdefault(path, style) != style:
                raise ArgumentError(f"the plan gives {path} two styles, {styles[path]} and {style}")
    return styles


def paths_matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """The dotted paths that match a pattern. A wildcard never matches a dot."""
    parts = pattern.split(".")
    return [
        path for path in paths if path.count(".") == len(parts) - 1 and all(map(fnmatchcase, path.split("."), parts))
    ]


def parent_path(path: str) -> str:
    """The path of the module that holds this module or parameter. That of the model itself is ""."""
    return path.rpartition(".")[0]

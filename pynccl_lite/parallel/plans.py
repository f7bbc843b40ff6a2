"""Plans, which say how to split which modules: finding the modules they name, and the ready ones."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..errors import ArgumentError
from .styles import BY_NAME, Colwise, Style

Plan = Mapping[str, str | Style]

_GPT2 = {
    "h.*.attn.c_attn": "packed_qkv",
    "h.*.attn.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}


def plan_for(model: Any) -> dict[str, str | Style]:
    """The plan for a Hugging Face GPT-2, or a model like Llama whose config has one. It splits the vocabulary too."""
    config = getattr(model, "config", None)
    blocks = _GPT2 if getattr(config, "model_type", None) == "gpt2" else getattr(config, "base_model_tp_plan", None)
    if not blocks or not hasattr(model, "base_model"):
        raise ArgumentError(
            f"there is no ready plan for a {type(model).__name__}, "
            "expected one such as {'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}"
        )
    paths = {module: path for path, module in model.named_modules()}
    plan = {f"{paths[model.base_model]}.{pattern}".lstrip("."): style for pattern, style in blocks.items()}
    # A config's plan also covers variants of its model. A parameter that it names stays in, to be refused.
    names = [*paths.values(), *dict(model.named_parameters())]
    plan = {pattern: style for pattern, style in plan.items() if paths_matching(pattern, names)}
    if not plan:
        raise ArgumentError(f"the plan in the config of this {type(model).__name__} names none of its modules")
    _warn_of_strays(model, styles_by_path(model, plan))
    if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
        plan[paths[embedding]] = "embedding"
    if isinstance(head := model.get_output_embeddings(), nn.Linear):
        plan[paths[head]] = "colwise_gather_output"
    return plan


def _warn_of_strays(model: nn.Module, styles: dict[str, Style]) -> None:
    """A parameter beside a colwise layer probably meets activations that are split."""
    split = {path for path, style in styles.items() if isinstance(style, Colwise) and not style.gather}
    blocks = tuple({f"{path.rpartition('.')[0]}." for path in split})
    names = (name for name, _ in model.named_parameters() if name.startswith(blocks))
    if strays := [name for name in names if name.rpartition(".")[0] not in styles]:
        warnings.warn(
            f"the ready plan leaves out {strays[0]} and {len(strays) - 1} more beside split layers. Their shapes or "
            "gradients may be wrong: add them to pl.parallel.plan_for(model), perhaps as Replicated().",
            RuntimeWarning,
            stacklevel=4,
        )


def styles_by_path(model: nn.Module, plan: Plan) -> dict[str, Style]:
    if not isinstance(plan, Mapping) or not plan:
        raise ArgumentError(f"plan is {plan!r}, expected a mapping from module names to styles, with some in it")
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    styles: dict[str, Style] = {}
    for pattern, given in plan.items():
        style = BY_NAME.get(given.replace("-", "_").lower()) if isinstance(given, str) else given
        if not isinstance(style, Style):
            raise ArgumentError(f"the style of {pattern!r} is {given!r}, expected one of {', '.join(BY_NAME)}")
        if not (matching := paths_matching(str(pattern), paths)):
            close = difflib.get_close_matches(str(pattern), paths, n=1, cutoff=0.5)
            raise ArgumentError(f"{pattern!r} names no module" + "".join(f"; there is {path!r}" for path in close))
        for path in matching:
            if styles.setdefault(path, style) != style:
                raise ArgumentError(f"the plan gives {path} two styles, {styles[path]} and {style}")
    return styles


def paths_matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """A wildcard stays within one part of a dotted name."""
    parts = pattern.split(".")
    return [
        path for path in paths if path.count(".") == len(parts) - 1 and all(map(fnmatchcase, path.split("."), parts))
    ]

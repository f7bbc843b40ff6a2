"""The model that a config names, before it is split or sharded."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import ArgumentError
from ..config.fields import checked
from ..config.schema import Config
from . import hugging_face, transformer
from .blank import Blank, without_weights


def build(config: Config, vocabulary: int) -> Blank:
    if config.model.kind == "hugging_face":
        return hugging_face.build(config, vocabulary)
    if config.model.kind == "builtin":
        sizes = checked(transformer.Sizes, config.model.kwargs, lambda _: "the built-in model", ("model", "kwargs"))
        with without_weights():
            return Blank(transformer.Transformer(sizes, vocabulary), transformer.initialize, transformer.TP_PLAN)
    name, function = config.model.name, _function(config.model.name)
    try:
        inspect.signature(function).bind(**config.model.kwargs)
    except TypeError as error:
        raise ArgumentError(f"model.kwargs do not fit {name}: {error}") from None
    torch.manual_seed(config.training.seed)
    model = function(**config.model.kwargs)
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{name} returned a {type(model).__name__}, expected a torch module")
    if not any(x.requires_grad for x in model.parameters()):
        raise ArgumentError(f"{name} returned a model with no parameter to train")
    if 0 < (rows := max((each.num_embeddings for each in embeddings_in(model)), default=0)) < vocabulary:
        raise ArgumentError(f"the tokenizer has {vocabulary} tokens, expected at most {rows}, which {name} embeds")
    return Blank(model if model.training else model.train())  # modes that it has chosen for its parts stay


def embeddings_in(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def _function(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    folder, module = (Path(source).parent, Path(source).stem) if source.endswith(".py") else (os.getcwd(), source)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"model.name is {name!r}, which cannot be imported: {error}") from None
    if source.endswith(".py") and not os.path.samefile(loaded.__file__ or os.devnull, source):
        raise ArgumentError(f"model.name is {name!r}, but Python has another module {module}; rename the file")
    try:
        function = attrgetter(attribute)(loaded)
    except AttributeError:
        function = None
    if not callable(function):
        raise ArgumentError(f"model.name is {name!r}, but {source} has no function or class {attribute}")
    return function  # type: ignore[no-any-return]

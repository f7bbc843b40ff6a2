"""Filling a sharded Hugging Face model from its safetensors files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...comm import Communicator
from ...errors import ArgumentError
from ...parallel.sharding.guards import places_of
from ...parallel.sharding.layout import Place

_WEIGHTS = "model.safetensors"


class Pretrained:
    """It is made before the model is wrapped or split, when its tensors have the names that the files know."""

    def __init__(self, name: str, hub: dict[str, Any], model: Any) -> None:
        import transformers
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._name, self._model = name, model
        self._where = {key: value for key, value in hub.items() if key != "trust_remote_code"}
        self._names: dict[Tensor, list[str]] = {}  # several, if it is tied
        for key, x in model.state_dict(keep_vars=True).items():
            self._names.setdefault(x, []).append(key)
        self._shapes = {x: tuple(x.shape) for x in self._names}
        self._converts = any(isinstance(each, WeightConverter) for each in get_model_conversion_mapping(model))
        if self._file("generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **self._where)

    def _file(self, name: str) -> str | None:
        from transformers.utils.hub import cached_file

        try:
            return cached_file(self._name, name, **self._where)
        except OSError:
            return None

    def _files(self) -> list[str]:
        from transformers.utils.hub import cached_file

        try:
            index = None if self._file(_WEIGHTS) else self._file(f"{_WEIGHTS}.index.json")
            names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())) if index else [_WEIGHTS]
            return [str(cached_file(self._name, name, **self._where)) for name in names]
        except (OSError, ValueError, KeyError) as error:
            remedy = "Only safetensors are read; `model.pretrained: false` starts from random weights"
            raise ArgumentError(f"the weights of {self._name} cannot be found: {error}\n{remedy}") from None

    def _mapped(self) -> dict[Tensor, Tensor] | None:
        """Views of the files, of which only what is used is read. None if the model lays its weights out otherwise."""
        stored: dict[str, Tensor] = {}
        for path in self._files():
            try:
                file: Any = safe_open(path, "pt")
                stored |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise ArgumentError(f"{path} is cut or altered: {error}") from None
        prefix, found = f"{self._model.base_model_prefix}.", {}
        for x, names in self._names.items():
            keys = [key for name in names for key in (name, name.removeprefix(prefix)) if key in stored]
            if not keys or stored[keys[0]].shape != self._shapes[x]:
                return None
            found[x] = stored[keys[0]]
        return None if self._converts else found

    def _converted(self) -> dict[Tensor, Tensor]:
        options = {"dtype": "auto", "use_safetensors": True, "output_loading_info": True, **self._where}
        try:
            whole, report = type(self._model).from_pretrained(self._name, config=self._model.config, **options)
        except (OSError, RuntimeError, ValueError) as error:
            raise ArgumentError(f"the weights of {self._name} do not fit its model: {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise ArgumentError(f"{self._name} has no weights for {missing[0]}, and {len(missing) - 1} more")
        state = whole.state_dict()
        return {x: state[names[0]] for x, names in self._names.items()}

    @torch.no_grad()
    def load(self, comm: Communicator) -> str:
        places, wholes = places_of(self._model), self._mapped()
        if direct := wholes is not None:
            how = "each rank has read its own share"
        else:
            how = "its files are laid out otherwise than the model, so rank 0 has held all of it for a while"
            wholes = None if comm.rank else self._converted()
            comm.barrier(timeout=float("inf"))
        for x, shape in self._shapes.items():
            whole = torch.empty(shape, dtype=x.dtype, device=x.device) if wholes is None else wholes[x]
            if not direct:
                whole = comm.broadcast(whole.to(x).contiguous())
            x.copy_((places.get(x) or Place.of(x)).piece_of(whole).view(x.shape))
        return f"loaded {self._name}: {how}"

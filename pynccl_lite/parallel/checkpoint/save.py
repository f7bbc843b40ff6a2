"""Saving: new files beside the old, and then the manifest, in one rename."""

import json
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import ArgumentError, CheckpointError
from ..sharding.layout import Place
from .files import checksums, flush, locked, write_tensors
from .holdings import Holdings
from .hugging_face import configs_of
from .schema import DATA_FILE, FORMAT, NAME, Manifest, with_pairs

# Of torch's optimizers. On a scalar parameter their shape does not tell them from the moments.
_COUNTERS = {"step", "mu_product", "eta", "mu"}


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, extra: object = None
) -> None:
    """Save to a folder that all ranks see. Every rank calls it; the JSON value `extra` is rank 0's.

    A checkpoint that is there already stays whole until the new one is.
    """
    own = Holdings(model, "save_checkpoint")
    own.together(lambda: own.survey(path, optimizer))
    token, first_path = own.everyones([secrets.token_hex(8), os.path.abspath(path)])[0]
    writer = _Writer(own, f"rank{own.rank}-{token}.safetensors")

    def prepare() -> dict[str, Any]:
        if os.path.abspath(path) != first_path:
            raise ArgumentError(
                f"the path is {os.path.abspath(path)}, and on rank 0 {first_path}; expected one for all"
            )
        return {
            "tensors": {names[0]: writer.add(names[0], x, own.place_of(x)) for x, names in own.names.items()},
            "aliases": {alias: names[0] for names in own.names.values() for alias in names[1:]},
            "optimizer": optimizer and _describe(optimizer, own, writer),
            "configs": configs_of(model),
            "extra": _as_json(extra, "extra"),
        }

    def claim() -> None:
        own.folder.mkdir(parents=True, exist_ok=True)
        if own.rank == 0:
            stack.enter_context(locked(own.folder, writing=True))
            _require_ours(own.folder / NAME)

    content = own.together(prepare)
    with ExitStack() as stack:
        own.together(claim)
        try:
            reports = own.everyones(own.together(writer.write))
        except CheckpointError:  # a full disk, most likely
            with suppress(OSError):
                (own.folder / writer.name).unlink()
            raise
        own.together(lambda: None if own.rank else _commit(own.folder, content, reports))


def _require_ours(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if FORMAT.encode() not in file.read(4096):
                raise ArgumentError(f"{path} is not a checkpoint's, and would be overwritten; choose another folder")


def _as_json(value: object, name: str) -> Any:
    try:
        return json.loads(json.dumps(with_pairs(value)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} cannot be written as JSON: {error}") from None


class _Writer:
    """Of one rank's file."""

    def __init__(self, own: Holdings, name: str) -> None:
        self._own, self.name = own, name
        self._tensors: dict[str, Tensor] = {}
        self._chunks: dict[str, dict[str, Any]] = {}

    def add(self, key: str, x: Tensor, place: Place, *, cut: bool | None = None) -> dict[str, Any]:
        """One of the ranks that hold the same values writes them. The chunks stand as their key until all are known."""
        layout = self._own.layout
        cut = x in layout.places if cut is None else cut
        replicas = [layout.replicate, None if cut else layout.shard]
        if x.numel() and layout.counts(place) and not any(comm and comm.rank for comm in replicas):
            self._tensors[key] = x
            share = {"dim": place.share.dim, "ranges": place.share.ranges} if place.share else {}
            self._chunks[key] = {"file": self.name, "key": key, **share, "start": place.start, "stop": place.stop}
        return {"dtype": str(x.dtype).removeprefix("torch."), "shape": place.shape, "chunks": key}

    def write(self) -> dict[str, Any]:
        path = self._own.folder / self.name
        if not self._tensors:
            return {"files": {}, "chunks": {}}
        flats = {key: x.detach().reshape(-1).to("cpu", copy=True) for key, x in self._tensors.items()}
        write_tensors(path, flats)
        chunks = {key: self._chunks[key] | {"crc32": checksums(flat)} for key, flat in flats.items()}
        return {"files": {self.name: path.stat().st_size}, "chunks": chunks}


def _describe(optimizer: Optimizer, own: Holdings, writer: _Writer) -> dict[str, Any]:
    groups = []
    states: dict[str, dict[str, dict[str, Any]]] = {}
    for group in optimizer.param_groups:
        options = {key: _number(value) for key, value in group.items() if key not in ("params", "param_names")}
        names = [own.names[parameter][0] for parameter in group["params"]]
        groups.append({"parameters": names, "options": _as_json(options, "an option of the optimizer")})
        for name, parameter in zip(names, group["params"], strict=True):
            for key, x in optimizer.state.get(parameter, {}).items():
                state = states.setdefault(name, {"elementwise": {}, "whole": {}, "plain": {}})
                if not isinstance(x, Tensor):
                    state["plain"][key] = _as_json(x, f"the optimizer's {key} of {name}")
                elif x.shape == parameter.shape and (x.ndim or key not in _COUNTERS):
                    state["elementwise"][key] = writer.add(f"{name}/{key}", x, own.place_of(parameter), cut=True)
                elif x.ndim and (own.layout.shard or own.place_of(parameter).share):
                    raise ArgumentError(f"the optimizer's {key} of {name} is neither a scalar nor one for each element")
                else:
                    state["whole"][key] = writer.add(f"{name}/{key}", x, Place.of(x))
    return {"kind": type(optimizer).__name__, "groups": groups, "state": states}


def _number(value: object) -> object:
    if isinstance(value, tuple):
        return [_number(each) for each in value]
    return value.item() if isinstance(value, torch.Tensor) else value


def _commit(folder: Path, content: dict[str, Any], reports: list[dict[str, Any]]) -> None:
    files = {name: size for report in reports for name, size in report["files"].items()}
    if unseen := [name for name in files if not (folder / name).exists()]:
        raise CheckpointError(f"rank 0 does not see {folder / unseen[0]}; the folder must be on a shared file system")
    states = content["optimizer"]["state"].values() if content["optimizer"] else ()
    for group in (content["tensors"], *(state[kind] for state in states for kind in ("elementwise", "whole"))):
        for stored in group.values():
            key = stored["chunks"]
            stored["chunks"] = [report["chunks"][key] for report in reports if key in report["chunks"]]
    draft = folder / f"{NAME}.new"
    draft.write_text(Manifest(files=files, **content).spelt())
    flush(draft)
    flush(folder)  # the files' names, before a manifest names them
    draft.replace(folder / NAME)
    flush(folder)
    for path in folder.iterdir():
        if DATA_FILE.fullmatch(path.name) and path.name not in files:
            path.unlink()

"""Reads weights from a run, a checkpoint, or the files that other tools write. None of them can run code."""

import copy
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file

from launcher.core import checkpoints
from launcher.core.checkpoints import Empty
from launcher.core.upgrade import JOB
from launcher.errors import UserError, listed
from launcher.job.callbacks import whole_numbers
from launcher.job.weights.choosing import (
    USUAL_KEYS,
    holds_tensors,
    innermost,
    part_of,
    session_model,
    session_part,
)
from launcher.runs.finding import find_run

WEIGHTS = ("model", "evaluated", "callbacks")  # the keys of a Job's checkpoint that hold some
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_HUGGING_FACE_FILES = [
    f"{stem}{suffix}{index}"
    for suffix, stems in (
        (".safetensors", ("model", "diffusion_pytorch_model", "adapter_model")),
        (".bin", ("pytorch_model", "diffusion_pytorch_model", "adapter_model")),
    )
    for stem in stems
    for index in ("", ".index.json")
]
_UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError, SafetensorError)


def trained_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """With what the optimizers swap in for evaluation, but without any average."""
    weights = copy.copy(checkpoint["model"])  # with the versions that a state dict carries
    weights.update(checkpoint["evaluated"])
    return weights


def evaluation_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that validation saw."""
    weights = trained_weights(checkpoint)
    for index in checkpoint["averages"]:
        state = checkpoint["callbacks"][index]
        kept = whole_numbers({key: weights[key] for key in state["buffers"] if key in weights})
        average = {key: value for key, value in state["average"].items() if key in weights and key not in kept}
        weights.update({key: value.to(weights[key].dtype) for key, value in average.items()})
    return weights


def read_checkpoint(name: str | Path, with_weights: bool = True) -> tuple[Path, dict[str, Any]]:
    """Of a run, its newest whole one."""
    path, state = _open(name)
    if _is_of_a_script(state):
        raise UserError(f"{path} was saved by a script, and this needs a Job's. `export` gives its weights.")
    _refuse_a_foreign_file(path, state)
    if with_weights:
        checkpoints.join_parts(state, path.parent, WEIGHTS)
    return path, state


def read_weights(name: str | Path, empty: Empty | None = None) -> dict[str, Any]:
    """From a run, a checkpoint, a Hugging Face folder, a state dict, or a file with one under a usual key."""
    return _weights_in(*_open(name), empty)


def read_trained(name: str | Path, module: str | None = None) -> tuple[Path, int, dict[str, Any]]:
    """The file, step and weights of a Job's checkpoint or a script's: all of them, or those of one `module`."""
    path, state = _open(name)
    _refuse_a_foreign_file(path, state)
    if module and "objects" in state:
        checkpoints.join_parts(state, path.parent, ["objects"])
        return path, step_in_run(state), session_part(state, module)
    weights = _weights_in(path, state)
    return path, step_in_run(state), part_of(weights, module) if module else weights


def step_in_run(state: dict[str, Any]) -> int:
    """It counts a command's earlier trainings too."""
    return state.get("steps_before", 0) + state["step"]


def read_of_a_script(name: str | Path) -> tuple[Path, dict[str, Any] | None]:
    """The checkpoint file, and what it holds if a Session or a callback has saved it."""
    path, state = _open(name)
    return path, state if _is_of_a_script(state) else None


def without_values(mark: dict[str, Any]) -> torch.Tensor:
    """As `empty`, it has no shard read."""
    return torch.empty(mark["shape"], dtype=mark["dtype"], device="meta")


def _refuse_a_foreign_file(path: Path, state: Any) -> None:
    if not checkpoints.is_ours(state):
        raise UserError(
            f"{path} is not a launcher checkpoint. To use its weights, submit a config with train.init_from={path}."
        )


def _weights_in(path: Path, state: Any, empty: Empty | None = None) -> dict[str, Any]:
    if checkpoints.is_ours(state):
        checkpoints.join_parts(state, path.parent, (*WEIGHTS, "objects"), empty)
        if state["kind"] == JOB:
            return evaluation_weights(state)
    if not _is_of_a_script(state):
        state = innermost(state)
    elif "objects" in state:
        state = session_model(state)
    else:
        state = innermost(state.get("lightning") or _hugging_face_weights(state["files"]))
    if not holds_tensors(state):
        has = (
            f"It has {listed(list(map(str, state)))}."
            if isinstance(state, dict) and state
            else "Save model.state_dict()."
        )
        raise UserError(f"{path} holds no state dict, neither plain nor under {', '.join(USUAL_KEYS)}. {has}")
    return {str(key): value for key, value in state.items() if not isinstance(value, _Skipped)}


def _is_of_a_script(state: Any) -> bool:
    return checkpoints.is_ours(state) and state["kind"] != JOB


def _hugging_face_weights(files: Mapping[str, Any]) -> dict[str, Any]:
    shards = [bytes(data.numpy()) for name, data in files.items() if name.endswith(".safetensors")]
    return {key: value for shard in shards for key, value in load(shard).items()}


def _open(name: str | Path) -> tuple[Path, Any]:
    """The file that `name` stands for, and what it holds."""
    path = Path(name).expanduser()
    for file in (path, *(path / each for each in _HUGGING_FACE_FILES)):
        if file.is_file():
            found = file.parent.resolve() / file.name if file.suffix in (".safetensors", ".json") else file.resolve()
            return found, _read(found)
    if path.suffix in _SUFFIXES:
        raise UserError(f"There is no file {path}. Correct the path.")
    if (final := checkpoints.final_weights(run := find_run(name))).is_file():
        return final.resolve(), _read(final)
    newest, _ = checkpoints.newest_whole(run)
    if newest is None and run.config_values().get("command"):
        raise UserError(
            f"{name} has no checkpoint of a Session or a callback. If its script has one of those, wait for the "
            "first save. Otherwise take the file that the script itself has saved."
        )
    if newest is None:
        raise UserError(f"{name} has no checkpoint yet. Wait for its first one.")
    return newest.resolve(), checkpoints.load(newest, mapped=True)  # finding it has verified it


def _read(path: Path) -> Any:
    try:
        if path.name.endswith(".index.json"):
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return {key: value for shard in shards for key, value in _read(path.with_name(shard)).items()}
        # The first release wrote torch's format under any name.
        return load_file(path) if path.suffix == ".safetensors" and not _is_torch_file(path) else _read_torch(path)
    except FileNotFoundError:
        raise UserError(f"There is no file {path}. Copy the whole folder.") from None
    except _UNREADABLE:
        raise UserError(f"{path} is cut short, or is not a file of tensors and plain values. Use another.") from None


def _is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _read_torch(path: Path) -> Any:
    """Other objects beside the weights, such as a script's arguments, are passed over without being made."""
    if not zipfile.is_zipfile(path):
        return checkpoints.load(path)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: Any = [(_SkippedDict if name.lower().endswith("dict") else _Skipped, name) for name in foreign]
    with torch.serialization.safe_globals(stand_ins):
        damage = checkpoints.damage_in(path)
        if damage is None:
            return checkpoints.load(path, mapped=True)
    if foreign:
        raise UserError(f"{path} cannot be loaded: {damage}: {listed(sorted(foreign))}. Save the state dict alone.")
    raise UserError(f"{path} cannot be loaded: {damage}. Use another file.")


class _Skipped:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _SkippedDict:
    """torch's safe loader fills no other kind of dict."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()

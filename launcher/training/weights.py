"""A run's weights outside its training: loading a job, exporting, and starting another run from them."""

import logging
import pickle
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from launcher.config.schema import Config
from launcher.config.validation import parse
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import publishing
from launcher.session import checkpoints
from launcher.training.importing import import_class
from launcher.training.job import Job, Progress


def build_job(config: Config, code: Path | None) -> Job:
    kind = import_class(config.job, Job, code)
    job = kind(parse(kind.Params, config.params or {}))
    if not hasattr(job, "progress"):
        raise UserError(f"{kind.__name__}.__init__ must call super().__init__(params).")
    return job


def load_job(run: str | Path, device: str | torch.device = "cpu") -> Job:
    """The trained job of a run or a checkpoint file, in eval mode, with the weights that validation saw."""
    path, state = read_checkpoint(run)
    own = sys.path.copy()
    try:
        job = build_job(parse(Config, state["config"]), Run(path.parents[1]).code())
    finally:
        # The run's copy goes last: it serves the job's late imports, but must not hide the caller's modules.
        sys.path[:] = own + [entry for entry in sys.path if entry not in own]
    _warn_of_other_code(Run(path.parents[1]).code())
    try:
        job.load_state_dict(evaluation_weights(state))
    except RuntimeError as error:
        raise UserError(f"The job's code no longer fits {path}. Undo the change to the model.\n{error}") from None
    job.progress = Progress(*state["progress"])
    return job.to(device).eval()


def _warn_of_other_code(code: Path) -> None:
    """A package that this process has imported already stays as it is, and may differ from the run's copy."""
    for copy in code.glob("*/**/*.py"):
        module = sys.modules.get(".".join(copy.relative_to(code).with_suffix("").parts))
        file = getattr(module, "__file__", None)
        if file and Path(file).is_file() and Path(file).read_bytes() != copy.read_bytes():
            logging.getLogger(__name__).warning("Using %s, which differs from the run's copy in %s.", file, code)


def export_weights(run: str | Path, out: Path) -> int:
    """Writes a plain state dict. Returns its step."""
    path, state = read_checkpoint(run)
    if out.resolve().parent == path.parent:
        raise UserError(f"{out} is among the checkpoints, and could replace one. Choose another folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with publishing(out) as file:
        torch.save(evaluation_weights(state), file)
    return state["step"]


def evaluation_weights(state: Mapping[str, Any]) -> dict[str, Any]:
    weights = state["model"]
    for entry, saved in zip(state["config"]["callbacks"], state["callbacks"], strict=True):
        if entry["name"] == "ema":
            weights.update(saved["average"])
    return weights


def read_checkpoint(name: str | Path) -> tuple[Path, dict[str, Any]]:
    path, state = _read(name)
    if not _is_checkpoint(state):
        raise UserError(
            f"{path} is not a launcher checkpoint. To use its weights, submit a config with train.init_from={path}."
        )
    return path, state


def read_weights(name: str | Path) -> dict[str, Any]:
    """From a run, a checkpoint, a state dict, or a file with one under a usual key."""
    path, state = _read(name)
    if _is_checkpoint(state):
        return evaluation_weights(state)
    for key in ("model_state_dict", "state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not any(isinstance(value, torch.Tensor) for value in state.values()):
        raise UserError(f"{path} holds no state dict, neither plain nor under model_state_dict, state_dict or model.")
    return dict(state)


def initialise(job: Job, source: Path) -> str:
    """Loads what fits. Returns a line that names what did not."""
    weights, own = read_weights(source), job.state_dict()
    for prefix in ("module.", "_orig_mod."):  # added by DDP and torch.compile
        weights = {key if key in own else key.removeprefix(prefix): value for key, value in weights.items()}
    if not weights.keys() & own.keys():
        # A bare network's weights, for a job that holds that network as one attribute.
        homes = [name for name, child in job.named_children() if child.state_dict().keys() == weights.keys()]
        if len(homes) != 1:
            raise UserError(
                f"train.init_from: no key of {source} matches the job: it has {next(iter(weights))!r}, "
                f"the job has {next(iter(own), None)!r}. Rename its keys."
            )
        weights = {f"{homes[0]}.{key}": value for key, value in weights.items()}
    for key in weights.keys() & own.keys():
        if (shape := getattr(weights[key], "shape", None)) != (wanted := getattr(own[key], "shape", None)):
            raise UserError(
                f"train.init_from: {key} is {shape} in {source} but {wanted} in the job. "
                "Match the sizes, or remove the key from the file."
            )
    result = job.load_state_dict(weights, strict=False)
    return (
        f"Started from the weights in {source}. Missing keys: {', '.join(result.missing_keys) or 'none'}. "
        f"Unexpected keys: {', '.join(result.unexpected_keys) or 'none'}."
    )


def _is_checkpoint(state: Any) -> bool:
    return isinstance(state, dict) and {"format", "config", "loop"} <= state.keys()


def _read(name: str | Path) -> tuple[Path, Any]:
    path: Path | None = Path(name).expanduser()
    assert path
    if not path.is_file():
        if path.suffix in (".pt", ".pth", ".ckpt"):
            raise UserError(f"There is no file {path}. Correct the path.")
        path, _ = checkpoints.newest_whole(Run.find(name))
        if path is None:
            raise UserError(f"{name} has no checkpoint yet. Wait for its first one.")
    elif zipfile.is_zipfile(path) and (damage := checkpoints.damage_in(path)):
        raise UserError(f"{path} cannot be loaded: {damage}. Use another file.")
    try:
        return path.resolve(), checkpoints.load(path)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError):
        raise UserError(
            f"{path} is cut short, or is not a torch file of tensors and plain values. Use another file."
        ) from None

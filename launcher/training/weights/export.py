"""Writes a run's weights for other tools."""

import logging
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from launcher.errors import UserError, suggestion
from launcher.runs.files import publishing
from launcher.training.names import listed
from launcher.training.weights.files import read_trained
from launcher.training.weights.loading import load_job

log = logging.getLogger(__name__)


def export_weights(run: str | Path, out: Path, module: str | None = None) -> int:
    """Writes a state dict, of the job or of one `module` in it. Returns its step."""
    path, step, weights = read_trained(run)
    if out.resolve().parent == path.parent:
        raise UserError(f"{out} is among the checkpoints, and could replace one. Choose another folder.")
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file in it, such as {out / 'model.safetensors'}.")
    if module:
        weights = _part_of(weights, module)
    out.parent.mkdir(parents=True, exist_ok=True)
    with publishing(out) as file:
        if out.suffix == ".safetensors":
            file.write(_as_safetensors(weights))
        else:
            torch.save(weights, file)
    return step


def export_pretrained(run: str | Path, out: Path, module: str | None) -> int:
    """Has a Hugging Face or peft model write its own folder, with its config. Returns the step."""
    job = load_job(run)
    savers = {name: each for name, each in job.named_modules() if hasattr(each, "save_pretrained")}
    outermost = [name for name in savers if not any(name.startswith(f"{other}.") for other in savers)]
    name = module or (outermost[0] if len(outermost) == 1 else "")
    if name not in savers:
        choices = f"Choose with --module: {listed(outermost)}." if outermost else "The job has none that does."
        raise UserError(f"--pretrained needs one module that has save_pretrained(). {choices}")
    if out.is_file():
        raise UserError(f"{out} is a file, and --pretrained writes a folder. Choose another --out.")
    saver: Any = savers[name]
    saver.save_pretrained(out)
    return job.progress.step


def _part_of(weights: dict[str, Any], module: str) -> dict[str, Any]:
    prefix = f"{module.removesuffix('.')}."
    plain = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}  # torch.compile adds that
    part = {key.removeprefix(prefix): value for key, value in plain.items() if key.startswith(prefix)}
    if not part:
        depth = prefix.count(".")
        modules = dict.fromkeys(".".join(key.split(".")[:-1][:depth]) for key in plain if "." in key)
        raise UserError(f"--module: the job has no weights under {module!r}. {suggestion(module, modules)}")
    return part


def _as_safetensors(weights: dict[str, Any]) -> bytes:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    tensors = {
        key: value.to_dense().clone(memory_format=torch.contiguous_format)
        for key, value in weights.items()
        if isinstance(value, torch.Tensor)
    }
    if others := [key for key in weights if key not in tensors]:
        log.warning("Left out %s: safetensors holds only tensors.", listed(others))
    return safetensors.torch.save(tensors, metadata={"format": "pt"})

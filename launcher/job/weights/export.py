"""Brings a run's weights out of it: as a trained job, or as files for other tools."""

import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from launcher.config.stored import read_stored
from launcher.core.checkpoints import final_weights
from launcher.core.world import World
from launcher.errors import UserError, listed
from launcher.job.job import Job, Progress
from launcher.job.model.attributes import attributes_of, load_attributes
from launcher.job.model.building import build_job, fill_whole, load_weights
from launcher.job.model.hooks import Hooks
from launcher.job.model.parameters import regrow
from launcher.job.weights.files import evaluation_weights, read_checkpoint, read_of_a_script, read_trained, step_in_run
from launcher.job.weights.own_code import code_of_a_run
from launcher.runs.directory import Run
from launcher.runs.files import publishing

# What the Hugging Face Trainer saves in order to resume, beside the model and its tokenizer.
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state(_\d+)?|trainer_state|training_args)\.\w+")

log = logging.getLogger(__name__)


def export_weights(run: str | Path, out: Path, module: str | None = None) -> int | None:
    """Writes a state dict, of the whole model or of one `module`. Returns its step, or None after a `break`."""
    path, step, weights = read_trained(run, module)
    if out.resolve().parent == path.parent:
        raise UserError(f"{out} is among the checkpoints, and could replace one. Choose another folder.")
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file in it, such as {out / 'model.safetensors'}.")
    if out.exists() and not _may_be_replaced(out):
        raise UserError(f"{out} exists, and is no file of weights as export writes them. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with publishing(out) as file:
        if out.suffix == ".safetensors":
            file.write(_as_safetensors(weights))
        else:
            torch.save(weights, file)
    return None if path.name == final_weights(Run(path.parent.parent)).name else step


def _may_be_replaced(path: Path) -> bool:
    """Whether it is an empty file, or by its content one of torch or of safetensors."""
    if not path.is_file():
        return False
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith("/data.pkl") for name in archive.namelist())
        with safetensors.safe_open(path, "pt"):
            return True
    except (safetensors.SafetensorError, zipfile.BadZipFile):
        return path.stat().st_size == 0


def export_pretrained(run: str | Path, out: Path, module: str | None) -> int:
    """Writes the folder of a Hugging Face or peft model, with its config. Returns the step."""
    if out.is_file():
        raise UserError(f"{out} is a file, and --pretrained writes a folder. Choose another --out.")
    has_a_model = any(file.suffix in (".safetensors", ".bin") for file in out.glob("*model*"))
    if not has_a_model and (own := [name for name in ("config.json", "README.md") if (out / name).exists()]):
        raise UserError(f"{out} is no model's folder, and its {own[0]} could be replaced. Choose another --out.")
    path, of_a_script = read_of_a_script(run)
    if of_a_script:
        _write_trainers_model(path, of_a_script.get("files", {}), out, module)
        return step_in_run(of_a_script)
    job = load_job(path)
    savers = {name: each for name, each in job.named_modules() if hasattr(each, "save_pretrained")}
    outermost = [name for name in savers if not any(name.startswith(f"{other}.") for other in savers)]
    name = module or (outermost[0] if len(outermost) == 1 else "")
    if name not in savers:
        choices = f"Choose with --module: {listed(outermost)}." if outermost else "The job has none that does."
        raise UserError(f"--pretrained needs one module that has save_pretrained(). {choices}")
    saver: Any = savers[name]
    saver.save_pretrained(out)
    return job.progress.step


def _write_trainers_model(checkpoint: Path, files: dict[str, torch.Tensor], out: Path, module: str | None) -> None:
    """The Hugging Face Trainer has called `save_pretrained`, and the checkpoint holds the files."""
    if not any(Path(name).name in ("config.json", "adapter_config.json") for name in files):
        raise UserError(
            f"--pretrained: {checkpoint} was saved by a script, and holds no Hugging Face config. "
            "Drop --pretrained for a state dict."
        )
    if module:
        raise UserError("--module: the Hugging Face Trainer's model can only be written whole. Drop one of the flags.")
    for name, content in files.items():
        if _TRAINER_STATE.fullmatch(name):
            continue
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(f"{checkpoint} names a file outside its folder: {name}. Use another checkpoint.")
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with publishing(out / name) as file:
            file.write(content.numpy().data)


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


def load_job(run: str | Path, device: str | torch.device = "cpu") -> Job:
    """The trained job of a run or a checkpoint file, in eval mode, with the weights that validation saw."""
    path, state = read_checkpoint(run)
    beside, params = _run_beside(path), state["config"]["params"]
    code = beside.code() if beside else None
    if beside and beside.config_values()["params"] == params:
        params = beside.config().params  # with the secrets, which a checkpoint does not hold
    with code_of_a_run(code):
        job = build_job(state["config"]["job"], params, code)
        fill_whole(job)
        job.train()  # as it was when it was saved
        attributes = attributes_of(job, [], world := World(), set())
        if state["parameters"]["growth"]:
            config, cpu = read_stored(state["config"], path), torch.device("cpu")
            regrow(job, Hooks(job, config, code, cpu, None), state, job.train_data, config.train, cpu)
    load_weights(job, evaluation_weights(state), path)
    world.device = torch.empty(0, device=device).device  # with its index
    load_attributes(attributes, state)
    job.progress = Progress(*state["progress"])
    job.to(device).eval()
    return job


def _run_beside(checkpoint: Path) -> Run | None:
    """None for a checkpoint that has been copied out of its run: a folder called `code` near it is not the run's."""
    run = Run(checkpoint.parent.parent)
    return run if checkpoint.parent == run.checkpoints and run.config_file().is_file() else None

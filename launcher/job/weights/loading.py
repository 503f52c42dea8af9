"""Brings a trained job back, outside its run."""

import logging
import sys
from pathlib import Path

import torch

from launcher.config.stored import read_stored
from launcher.job.job import Job, Progress
from launcher.job.model.building import build_job, fill_whole, load_weights
from launcher.job.model.growth import growth_in, regrow
from launcher.job.model.hooks import Hooks
from launcher.job.weights.files import evaluation_weights, read_checkpoint
from launcher.runs.directory import Run

log = logging.getLogger(__name__)


def load_job(run: str | Path, device: str | torch.device = "cpu") -> Job:
    """The trained job of a run or a checkpoint file, in eval mode, with the weights that validation saw."""
    path, state = read_checkpoint(run)
    code = _code_beside(path)
    own = sys.path.copy()
    try:
        job = build_job(state["config"]["job"], state["config"]["params"], code)
        fill_whole(job)
        job.train()  # as it was when it was saved
        if growth_in(state):
            config, cpu = read_stored(state["config"], path), torch.device("cpu")
            regrow(job, Hooks(job, config, code, cpu, None), state, job.train_data, config.train, cpu)
    finally:
        # The run's copy goes last: it serves the job's late imports, but must not hide the caller's modules.
        sys.path[:] = own + [entry for entry in sys.path if entry not in own]
    if code:
        _warn_of_other_code(code)
    load_weights(job, evaluation_weights(state), path)
    job.progress = Progress(*state["progress"])
    job.to(device).eval()
    return job


def _code_beside(checkpoint: Path) -> Path | None:
    """None for a checkpoint that has been copied out of its run: a folder called `code` near it is not the run's."""
    run = Run(checkpoint.parent.parent)
    return run.code() if checkpoint.parent == run.checkpoints and run.config_file().is_file() else None


def _warn_of_other_code(code: Path) -> None:
    """A package that this process has imported already stays as it is, and may differ from the run's copy."""
    for copy in code.glob("*/**/*.py"):
        module = sys.modules.get(".".join(copy.relative_to(code).with_suffix("").parts))
        file = getattr(module, "__file__", None)
        if file and Path(file).is_file() and Path(file).read_bytes() != copy.read_bytes():
            log.warning("Using %s, which differs from the run's copy in %s.", file, code)

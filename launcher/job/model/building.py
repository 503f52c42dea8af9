"""Makes the job that a config names, and loads a checkpoint's weights into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config.validation import parse
from launcher.errors import UserError
from launcher.job.importing import import_class
from launcher.job.job import Job, Progress
from launcher.job.model.blocks import blocks_of, fill, make_job


def build_job(name: str, params: dict[str, Any] | None, code: Path | None) -> Job:
    """If it has `init_weights`, its parameters have no memory yet."""
    kind = import_class(name, Job, code)
    job = make_job(kind, parse(kind.Params, params or {}))
    if not hasattr(job, "progress"):
        raise UserError(f"{kind.__name__}.__init__ must call super().__init__(params).")
    return job


def fill_whole(job: Job) -> None:
    """In the order in which a sharded job is filled, so that both start from the same weights."""
    if any(parameter.is_meta for parameter in job.parameters()):
        for module in (*blocks_of(job), job):
            fill(job, module)


def load_weights(job: Job, weights: Mapping[str, Any], source: Path) -> None:
    try:
        job.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The job's code no longer fits {source}. Undo the change to the model.\n{error}") from None


def set_progress(job: Job, progress: Progress) -> None:
    vars(job)["progress"] = progress  # past nn.Module's __setattr__, which is slow

"""Train a PyTorch model on SLURM or a workstation, and end with the same weights whatever interrupts it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.actions.control import cancel, status
    from launcher.actions.scripting import create, resume, submit
    from launcher.actions.shards import map_shards
    from launcher.errors import UserError
    from launcher.job.callbacks import Callback
    from launcher.job.job import DynamicBatchSize, Job, Output, Progress, Step
    from launcher.job.trainer import Trainer
    from launcher.job.weights.export import load_job
    from launcher.runs.logger import Logger
    from launcher.session import Session

__version__ = "0.2.0"  # pyproject.toml reads it from here, so a submission's copy knows its own

__all__ = [
    "Callback",
    "DynamicBatchSize",
    "Job",
    "Logger",
    "Output",
    "Progress",
    "Session",
    "Step",
    "Trainer",
    "UserError",
    "cancel",
    "create",
    "load_job",
    "map_shards",
    "resume",
    "status",
    "submit",
]

# Imported on first use, so that `status` and the supervisor never pay for torch.
_HOMES = {
    "Callback": "job.callbacks",
    "DynamicBatchSize": "job.job",
    "Job": "job.job",
    "Logger": "runs.logger",
    "Output": "job.job",
    "Progress": "job.job",
    "Session": "session",
    "Step": "job.job",
    "Trainer": "job.trainer",
    "UserError": "errors",
    "cancel": "actions.control",
    "create": "actions.scripting",
    "load_job": "job.weights.export",
    "map_shards": "actions.shards",
    "resume": "actions.scripting",
    "status": "actions.control",
    "submit": "actions.scripting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"launcher.{_HOMES[name]}"), name)  # a job may ask in every step
    return globals()[name]

"""Keeps up with a run by reading its checkpoints. The run never knows."""

import json
from pathlib import Path

import torch

import launcher
from jobs.radiance_field.job import RadianceField
from launcher import UserError


class Follower:
    def __init__(self, run: str, device: str) -> None:
        status = launcher.status(run)
        if isinstance(status, list):
            raise UserError(f"{run} is a sweep. Name one of its runs, such as {status[0]['run']}.")
        self.folder, self._device = Path(status["run"]), _usable(device)
        self.job: RadianceField | None = None
        self._seen: set[Path] = set()
        if not json.loads((self.folder / "config.json").read_bytes())["job"]:
            raise UserError(f"{run} is the run of a command. Name a run of jobs.radiance_field:RadianceField.")
        self.look()
        if self.job is None and status["state"] not in ("pending", "running"):
            raise UserError(f"{run} has no checkpoint, and its state is {status['state']}. Resume it first.")

    def look(self) -> None:
        """Loads the newest whole checkpoint, if the run has saved since the last look."""
        saved = set((self.folder / "checkpoints").glob("step-*.pt"))
        if saved <= self._seen:
            return
        self._seen = saved  # one that cannot be loaded is not tried again
        job = launcher.load_job(self.folder, self._device)
        if not isinstance(job, RadianceField):
            raise UserError(f"{self.folder} trains a {type(job).__name__}. Name a run of the radiance field.")
        self.job = job


def _usable(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name}: {str(error).splitlines()[0]}. Use cpu, or a GPU that is there.") from None

"""Keeps up with a run by reading its checkpoints and its state. The run never knows."""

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
        self.state: str = status["state"]
        self.job: RadianceField | None = None
        self._saved: dict[int, int] = {}  # when each step's checkpoint was written
        if (self.folder / ".launcher").exists() or not json.loads((self.folder / "config.json").read_bytes())["job"]:
            raise UserError(f"{run} is the run of a command. Name a run of jobs.radiance_field:RadianceField.")
        self.look()
        if self.job is None and self.state not in ("pending", "running"):
            raise UserError(f"{run} has no checkpoint, and its state is {self.state}. Resume it first.")

    def look(self) -> None:
        """Loads the newest whole checkpoint, if the run has saved since the last look or the one on show is gone."""
        files = (self.folder / "checkpoints").glob(f"step-{'[0-9]' * 9}.pt")
        before, self._saved = self._saved, {int(path.stem[5:]): path.stat().st_mtime_ns for path in files}
        is_gone = self.job is not None and self.job.progress.step not in self._saved
        if not is_gone and self._saved.items() <= before.items():
            return  # so one that cannot be loaded is not tried again
        job = None if is_gone else self.job
        try:
            job = self._load() if self._saved else None
        finally:
            self.job = job

    def ask_state(self) -> None:
        """On SLURM this is a call to the controller, so it is for now and then."""
        if not self.folder.exists():
            self.state = "removed"
        elif isinstance(status := launcher.status(self.folder), dict):
            self.state = status["state"]

    def _load(self) -> RadianceField:
        job = launcher.load_job(self.folder, self._device)
        if not isinstance(job, RadianceField):
            raise UserError(f"{self.folder} trains a {type(job).__name__}. Name a run of the radiance field.")
        return job


def _usable(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name}: {str(error).splitlines()[0]}. Use cpu, or a GPU that is there.") from None

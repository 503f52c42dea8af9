"""Every use of what submitit does not document. A test checks each, and pyproject.toml caps submitit's version."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import submitit
from submitit.core import utils

REFUSALS = (utils.FailedJobError, utils.FailedSubmissionError)


class EditingExecutor(submitit.SlurmExecutor):
    """An executor whose sbatch script can be read and edited before it is submitted."""

    def edit_script(self, text: str) -> str:
        return text

    def script(self, tasks: int = 1) -> str:
        with self._as_array(tasks):
            return self._make_submission_file_text(self._submitit_command_str, "")

    def submit_array_as_is(self, tasks: Sequence[Callable[[], Any]]) -> list[submitit.Job[Any]]:
        """submitit's own arrays go through a new stock executor, which would not edit the script."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._as_array(len(tasks)):
            array_id = self._submit_command(self._submitit_command_str).job_id
        jobs: list[submitit.Job[Any]] = [self.job_class(self.folder, f"{array_id}_{n}") for n in range(len(tasks))]
        for job, task in zip(jobs, tasks, strict=True):
            with utils.temporary_save_path(job.paths.submitted_pickle) as path:
                utils.DelayedSubmission(task).dump(path)
        return jobs

    def _as_array(self, tasks: int) -> AbstractContextManager[Any]:
        return patch.dict(self.parameters, {"map_count": tasks} if tasks > 1 else {})

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self.edit_script(super()._make_submission_file_text(command, uid))


def task_file(folder: str, job_id: str) -> Path:
    return utils.JobPaths(folder, job_id).submitted_pickle


def read_task(path: Path) -> Any:
    """The callable that was submitted."""
    return utils.DelayedSubmission.load(path).function


def read_result(job: submitit.Job[Any]) -> tuple[str, Any]:
    """`success` and the value, or `error` and the traceback. `Job.result()` would need SLURM's accounting."""
    return utils.pickle_load(job.paths.result_pickle)

"""Only one submission may have a run at a time. Creating its numbered file is the claim."""

import os

from launcher import __version__
from launcher.errors import UserError
from launcher.runs.events import record_event
from launcher.runs.files import is_disk_full
from launcher.runs.protocol import Submitted
from launcher.supervisor.processes import identity
from launcher.supervisor.status import Status


def refuse_if_live(status: Status) -> None:
    if not status.is_live:
        return
    submission = status.history.submissions[-1]
    if submission.pid is None:
        raise UserError(f"Another command is just starting {status.run.path}. See `launcher status`.")
    where = f"as job {submission.job_id}" if submission.job_id else f"in process {submission.pid} on {submission.host}"
    detail = f" ({status.detail})" if status.detail else ""
    raise UserError(f"{status.run.path} is already {status.state} {where}{detail}. Wait for it, or cancel it first.")


def claim(status: Status, backend: str, job_id: str | None = None, total_steps: int | None = None) -> int:
    """Returns the new submission's number. `status` is what the caller has seen of the run."""
    refuse_if_live(status)
    run, submissions = status.run, status.history.submissions
    # A snapshot is named after its submission, and outlives events/.
    number = 1 + max(submissions[-1].number if submissions else 0, int(run.code().name.partition("-")[2] or 0))
    try:
        run.make_folders()
        run.fill_reserve()
        event = Submitted(backend=backend, job_id=job_id, total_steps=total_steps, **identity()._asdict())
        event.path, event.uid, event.version = str(run.path), os.getuid(), __version__
        record_event(run.submission_file(number), event, first=True)
    except FileExistsError:
        raise UserError(f"Another command has just started {run.path}. See `launcher status`.") from None
    except OSError as error:
        fix = "Free some space." if is_disk_full(error) else "Check its permissions."
        raise UserError(f"Cannot write to {run.path}: {error.strerror}. {fix}") from None
    return number

"""Only one submission may have a run at a time. Creating its numbered file is the claim."""

from launcher.backends.processes import identity
from launcher.backends.status import Status, status_of
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import is_disk_full, record_event


def refuse_if_live(status: Status) -> None:
    if not status.is_live:
        return
    submission = status.history.submissions[-1]
    where = f"as job {submission.job_id}" if submission.job_id else f"in process {submission.pid} on {submission.host}"
    detail = f" ({status.detail})" if status.detail else ""
    raise UserError(f"{status.run.path} is already {status.state} {where}{detail}. Wait for it, or cancel it first.")


def claim(status: Status, backend: str, **fields: object) -> int:
    """Returns the new submission's number. `status` is what the caller has seen of the run."""
    refuse_if_live(status)
    run, submissions = status.run, status.history.submissions
    number = submissions[-1].number + 1 if submissions else 1
    try:
        run.fill_reserve()
        record_event(run.submission_file(number), "submitted", first=True, backend=backend, **identity(), **fields)
    except FileExistsError:
        raise UserError(f"Another command has just started {run.path}. See `launcher status`.") from None
    except OSError as error:
        fix = "Free some space." if is_disk_full(error) else "Check its permissions."
        raise UserError(f"Cannot write to {run.path}: {error.strerror}. {fix}") from None
    return number


def claim_external(run: Run, job_id: str | None) -> int | None:
    """For ranks that the user has started. None if the run has completed."""
    status = status_of(run)
    if status.state == "completed":
        return None
    last = status.history.submissions[-1] if status.history.submissions else None
    if last and last.backend == "external" and job_id and last.job_id == job_id and not last.cancelled:
        attempts = status.history.attempts_of(last.number)
        if attempts and attempts[-1].action == "requeue":
            record_event(run.submission_file(last.number), "returned", **identity())
            return last.number
        if last.host != identity()["host"]:  # its job lives on, but that job is us
            status = Status(run, status.history, "stopped")
    return claim(status, "external", job_id=job_id)

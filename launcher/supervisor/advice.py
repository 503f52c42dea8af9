"""What `status` suggests: for steps that were lost, and for a run that spends its time badly."""

from launcher.runs.goodput import TimeSpent
from launcher.runs.history import Attempt, History

WORTH_ADVICE = 0.05  # of the allocated time
LONG_QUEUE_SECONDS = 600

_GRACE = "a step and a save must fit into the time that `launcher doctor` shows"
_CUT_OFF = {
    "time_limit": "raise slurm.warning_seconds above the time for a step and a save",
    "cancelled": _GRACE,
    "preempted": _GRACE,
    "requeued": _GRACE,
}


def note_on_loss(attempt: Attempt, lost_steps: int) -> str | None:
    """A note on what an ended attempt has lost. It has no `action` if SLURM's KILL ended the supervisor too."""
    lost = f"lost {lost_steps:,} step{'' if lost_steps == 1 else 's'}" if lost_steps else None
    if not attempt.job_id or attempt.reason not in _CUT_OFF:
        return lost
    if lost:
        return f"{lost}: SLURM ended it before it had saved; {_CUT_OFF[attempt.reason]}, or save more often"
    if attempt.action is None and attempt.is_command and attempt.end_step is None:
        return f"SLURM killed the command before it had left, so it may not have saved; {_CUT_OFF[attempt.reason]}"
    return None


def what_would_help(history: History, spent: TimeSpent) -> str | None:
    """One line on the largest loss of time that a setting can reduce, if any is large enough."""
    if spent.goodput is None:
        return None
    first, last = history.attempts[0], history.attempts[-1]
    first_start_up = first.seconds.get("start-up", first.end_time - first.start_time)  # no setting avoids that
    losses = spent.seconds | {"restarts": spent.seconds["start-up"] - first_start_up}
    remedies = _remedies(last.is_command)
    if any(attempt.reason == "hung" for attempt in history.attempts):
        losses["hangs"], remedies["hangs"] = losses["other"], "lower recovery.hang_timeout"
    use = max(remedies, key=lambda use: losses[use])
    if spent.queued > max(LONG_QUEUE_SECONDS, losses[use], spent.allocated / 2):
        share = spent.queued / (spent.queued + spent.allocated)
        return f"the queue took {share:.0%} of the time: allow a range of --nodes, or set slurm.min_time"
    if losses[use] < WORTH_ADVICE * spent.allocated:
        return None
    return f"{use} took {losses[use] / spent.allocated:.0%} of the time: {remedies[use]}"


def _remedies(is_command: bool) -> dict[str, str]:
    workers = "the loader's workers and slurm.cpus_per_task" if is_command else "train.workers"
    return {
        "waiting for data": f"raise {workers}, or make a sample cheaper to load",
        "repeated work": "lower checkpoint.every_minutes",
        "validation": "validate less often, or on fewer samples",
        "saving": "save less often, or keep the run on a faster disk",
        "restarts": "make set-up quicker, or ask for allocations that last longer",
    }

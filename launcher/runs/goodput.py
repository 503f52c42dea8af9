"""Where a run's allocated time went, and how fast its steps go."""

from dataclasses import dataclass

from launcher.runs.history import History

USES = ("useful steps", "waiting for data", "repeated work", "validation", "saving", "start-up", "other")
# A shorter time says little: the first step is slow, and the record's clock may be a second behind its step.
MIN_PACE_SECONDS = 3.0


@dataclass(frozen=True)
class TimeSpent:
    seconds: dict[str, float]  # by use; they add up to the allocated time
    queued: float
    has_steps: bool = True  # a command need not report any

    @property
    def allocated(self) -> float:
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float | None:
        """The share of allocated time that went into computing steps which the run kept."""
        return self.seconds["useful steps"] / self.allocated if self.allocated and self.has_steps else None


def time_spent(history: History, kept_step: int) -> TimeSpent:
    """Splits the attempts' time up by use. `kept_step` is the step that the run would go on from."""
    seconds = dict.fromkeys(USES, 0.0)
    has_steps = any(attempt.end_step is not None or not attempt.is_command for attempt in history.attempts)
    for attempt in reversed(history.attempts):
        total = max(0.0, attempt.end_time - attempt.start_time)
        if attempt.start_step is None or attempt.end_step is None:
            seconds["start-up" if has_steps else "other"] += total
            continue
        phases = attempt.seconds
        steps = attempt.end_step - attempt.start_step
        kept = min(max(kept_step - attempt.start_step, 0), steps) / steps if steps else 0.0
        waiting, computing = phases.get("data", 0.0), phases.get("compute", 0.0)
        seconds["useful steps"] += computing * kept
        seconds["waiting for data"] += waiting
        seconds["repeated work"] += computing * (1 - kept)
        for use in ("validation", "saving", "start-up"):
            seconds[use] += phases.get(use, 0.0)
        seconds["other"] += max(0.0, total - sum(phases.values()))
        kept_step = min(kept_step, attempt.start_step)
    return TimeSpent(seconds, _queued(history), has_steps)


def seconds_per_step(history: History, min_seconds: float = MIN_PACE_SECONDS) -> float | None:
    """The pace of the latest attempt, or of as many of the latest as it takes to cover `min_seconds`."""
    steps, seconds = 0, 0.0
    for attempt in reversed(history.attempts):
        if done := (attempt.end_step or 0) - (attempt.start_step or 0):
            steps += done
            seconds += sum(spent for phase, spent in attempt.seconds.items() if phase != "start-up")
            if seconds >= min_seconds:
                return seconds / steps
    return None


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def _queued(history: History) -> float:
    seconds = 0.0
    for submission in history.submissions:
        waiting_since = submission.time
        for attempt in history.attempts_of(submission.number) if submission.job_id else []:
            seconds += max(0.0, attempt.start_time - waiting_since)
            waiting_since = attempt.end_time
    return seconds

"""What happens after an attempt: one pure function of the evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from launcher.runs.history import Attempt
from launcher.runs.protocol import Action, Completed, Exited, Failed, Failure, ProgressRecord, RankEvent
from launcher.supervisor.allocation import Notice
from launcher.supervisor.faults import OUT_OF_MEMORY

FAILURES_BEFORE_LEAVING_A_NODE = 3
BRIEF_SECONDS = 600  # of training. A run that lasts longer between its faults is making real progress
BRIEF_ATTEMPTS_PER_FAILURE = 3  # of recovery.max_failures
MAX_REPEATS_WITHOUT_STEPS = 20  # of one fault. A command may write another checkpoint each time, and get no further

_REASONS = {"error": "error", "crashed": "crashed", "killed": "killed", "hung": "hung", "peer": "node_failure"}
# Preemptions and signals are no fault of the run, so they never count towards recovery.max_failures.
_FAULTS = {*_REASONS.values(), "time_limit", "lost", None}


@dataclass(frozen=True)
class Evidence:
    completed: bool = False
    cancel_requested: bool = False  # by `launcher cancel`
    why_pruned: str | None = None
    notice: Notice | None = None  # None outside an allocation
    supervised: bool = True
    supervisor_signalled: bool = False
    warned: bool = False  # a rank received the time limit's warning
    failure: Failure | None = None
    made_progress: bool = False  # whether it saved a later step than it started from
    progress_is_slight: bool = False  # it was brief, and saved only recovery checkpoints
    reports_no_steps: bool = False  # a command without a Session
    progress_shows_later: bool = False  # such a one without command.checkpoints: only the next attempt can tell
    starts_over: bool = False  # such a one that has not been seen to go on from earlier work
    node_can_be_spared: bool = False  # whether the job could do without the failure's node
    earlier: tuple[Attempt, ...] = ()  # this submission's attempts before this one
    max_failures: int = 5


class Decision(NamedTuple):
    action: Action
    reason: str
    note: str | None = None
    exclude: str | None = None


def decide(evidence: Evidence) -> Decision:
    decision = _decide_without_limits(evidence)
    if decision.action not in ("restart", "requeue"):
        return decision
    has_failed = evidence.failure and not (evidence.notice and evidence.notice.cause)  # not by the scheduler's KILL
    if evidence.starts_over and not has_failed and (why := _why_starting_over_is_futile(evidence, decision)):
        return Decision("fail", decision.reason, why)
    if decision.reason in _FAULTS and (why := _why_give_up(evidence)):
        return Decision("fail", decision.reason, f"{why} (recovery.max_failures)")
    return decision


def _why_starting_over_is_futile(evidence: Evidence, decision: Decision) -> str | None:
    """A short command may start from nothing until it gets through. One that outlasts its allocation never will."""
    if decision.reason == "time_limit" and any(attempt.reason == "time_limit" for attempt in evidence.earlier):
        return "it has reached the time limit twice, and was not seen to go on from a checkpoint"
    if len(evidence.earlier) >= evidence.max_failures:
        count = len(evidence.earlier) + 1
        return f"in {count} attempts it was not seen to go on from a checkpoint (recovery.max_failures)"
    return None


def work_is_done(
    events: Sequence[RankEvent], progress: ProgressRecord | None, is_command: bool, keepers: int | None
) -> bool:
    """Whether the run has completed. `keepers` is how many an attempt has, or None for one with no supervisor.

    A Job's ranks record `Completed` together, after the last save. A command's work goes on after its loop, and its
    exit code may hide a crash, so there every rank and keeper has a say.
    """
    loop_has_ended = any(isinstance(event, Completed) for event in events)
    if not is_command:
        return loop_has_ended
    if any(isinstance(event, Failed) for event in events):
        return False
    if keepers is None:
        return loop_has_ended
    all_have_finished = 0 < sum(isinstance(event, Exited) and event.finished for event in events) == keepers
    return all_have_finished and (progress is None or loop_has_ended or progress.has_saved_last_step)


def is_brief(seconds: Mapping[str, float]) -> bool:
    """Whether an attempt with these times by phase has trained only briefly."""
    return seconds.get("data", 0.0) + seconds.get("compute", 0.0) < BRIEF_SECONDS


def _why_give_up(evidence: Evidence) -> str | None:
    """The reason to stop retrying, or None.

    Survivors save after each fault, so every attempt may gain a step. Quick faults therefore have a limit of their own.
    """
    earlier = fruitless_attempts(evidence.earlier)
    # Where only the next attempt can tell, this one counts only as a fault that follows a fruitless attempt.
    fruitless = earlier + (not evidence.progress_shows_later or bool(earlier and evidence.failure))
    if not evidence.made_progress and fruitless >= evidence.max_failures:
        what = "left nothing that a later one loaded" if evidence.progress_shows_later else "saved nothing new"
        return f"{fruitless} attempt{'s in a row' * (fruitless > 1)} {what}"
    streak = takewhile(_gained_little, reversed(evidence.earlier))
    faults = 1 + sum(attempt.reason in _FAULTS for attempt in streak)
    gained_little = evidence.progress_is_slight or not evidence.made_progress
    if gained_little and faults >= BRIEF_ATTEMPTS_PER_FAILURE * evidence.max_failures:
        return f"{faults} faults came in quick succession, with no regular checkpoint between them"
    return None


def _gained_little(attempt: Attempt) -> bool:
    return not attempt.made_progress or (attempt.only_for_recovery and is_brief(attempt.seconds))


def fruitless_attempts(attempts: tuple[Attempt, ...]) -> int:
    """How many attempts have ended in a fault since the run last saved new work."""
    return sum(attempt.reason in _FAULTS for attempt in _since_progress(attempts))


def _since_progress(attempts: tuple[Attempt, ...]) -> tuple[Attempt, ...]:
    return tuple(takewhile(lambda attempt: not attempt.made_progress, reversed(attempts)))


def _decide_without_limits(evidence: Evidence) -> Decision:
    cause = evidence.notice.cause if evidence.notice else None
    if evidence.completed:
        return Decision("finish", "completed")
    if evidence.why_pruned:
        return Decision("prune", "pruned", evidence.why_pruned)
    # A requeue would bring a cancelled job back to life, so it needs positive evidence.
    if evidence.cancel_requested or cause == "cancelled":
        return Decision("cancel", "cancelled")
    if evidence.failure and evidence.failure.kind == "error" and not (evidence.notice and evidence.notice.requeued):
        return Decision("fail", "error")
    if cause:
        return Decision("requeue", cause)
    if evidence.supervisor_signalled:
        return Decision("stop", "signal")
    if evidence.failure:
        return _after_failure(evidence, evidence.failure)
    if evidence.notice and evidence.warned:
        return Decision("requeue", "time_limit")
    # Someone signalled the ranks alone. If the job still has its allocation, they start again in it.
    return Decision("restart" if evidence.notice and evidence.supervised else "stop", "signal")


def _after_failure(evidence: Evidence, failure: Failure) -> Decision:
    reason = _REASONS[failure.kind]
    if not evidence.supervised:
        return Decision("fail", reason)
    earlier = [attempt.failure for attempt in evidence.earlier if attempt.failure]
    repeats = 1 + sum(_fingerprint(other) == _fingerprint(failure) for other in earlier)
    if evidence.reports_no_steps and repeats >= max(MAX_REPEATS_WITHOUT_STEPS, evidence.max_failures):
        return Decision("fail", reason, f"the same fault came {repeats} times (recovery.max_failures)")
    same = _same_crashes(evidence, failure)
    node_may_be_at_fault = (
        failure.hardware and evidence.node_can_be_spared and all(other.node == failure.node for other in same)
    )
    if same and not node_may_be_at_fault:
        where = "" if failure.step is None else " at the same step"
        return Decision("fail", reason, f"the same error came{where} again")
    if evidence.node_can_be_spared and (same or _points_at_its_node(evidence, failure)):
        return Decision("requeue", reason, f"{failure.node} keeps failing, so the job leaves it", failure.node)
    if evidence.notice and evidence.warned:
        return Decision("requeue", reason, "the time limit is near")
    return Decision("restart", reason)


def _points_at_its_node(evidence: Evidence, failure: Failure) -> bool:
    """A kill or a hang may come on any node. It counts only while the run gets nowhere on this one."""
    in_a_row = (
        [] if evidence.made_progress else [failure, *(each.failure for each in _since_progress(evidence.earlier))]
    )

    def is_unexplained_here(each: Failure | None) -> bool:
        return (
            each is not None and each.node == failure.node and each.kind != "crashed" and each.message != OUT_OF_MEMORY
        )

    if len([*takewhile(is_unexplained_here, in_a_row)]) >= FAILURES_BEFORE_LEAVING_A_NODE:
        return True
    failures = [failure, *(attempt.failure for attempt in evidence.earlier if attempt.failure)]
    of_the_node = [each for each in failures if each.hardware and each.node == failure.node]
    return failure.hardware and len(of_the_node) >= FAILURES_BEFORE_LEAVING_A_NODE


def _same_crashes(evidence: Evidence, failure: Failure) -> list[Failure]:
    """The earlier crashes that this one repeats."""
    if failure.kind != "crashed" or (failure.step is None and evidence.made_progress):
        return []
    # An error during start-up has no step, so it is the same only while the run has not moved on.
    recent = evidence.earlier if failure.step is not None else _since_progress(evidence.earlier)
    same = [each.failure for each in recent if each.failure and _fingerprint(each.failure) == _fingerprint(failure)]
    # Where no steps can be seen, only the very same output shows that the command got no further.
    return [other for other in same if other.traceback == failure.traceback or not evidence.progress_shows_later]


def _fingerprint(failure: Failure) -> tuple[int | None, str]:
    """What makes two failures the same: the step, and the message without its addresses, ids and amounts."""
    words = (word for word in failure.first_line.split() if not any(map(str.isdigit, word)))
    return failure.step, " ".join(words)

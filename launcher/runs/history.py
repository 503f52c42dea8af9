"""What a run's events add up to: its submissions and its attempts."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field

from launcher.runs.directory import Run
from launcher.runs.events import first_failure, rank_events, read_events, read_progress, with_rescue
from launcher.runs.heartbeat import last_beat
from launcher.runs.protocol import (
    Action,
    Ended,
    Ending,
    Event,
    Failure,
    NodesLost,
    Progressed,
    ProgressRecord,
    Queued,
    Returned,
    Started,
    Submitted,
    Withdrawn,
)

_FILE = re.compile(r"(submission|attempt)-(\d+)\.jsonl")


@dataclass
class Submission:
    """One `submit`, `resume` or `eval`; or a start under the user's own launcher, whose backend is `external`."""

    number: int
    time: float = 0.0
    backend: str = "local"
    host: str | None = None
    pid: int | None = None
    process_start: float | None = None
    job_id: str | None = None
    log: str | None = None
    comment: str | None = None
    pack: list[str] = field(default_factory=list)  # the names of its job's runs, if that has several
    path: str | None = None
    uid: int | None = None
    version: str | None = None
    total_steps: int | None = None
    cancelled: bool = False
    withdrawn: bool = False  # a local sweep was stopped before this run's turn

    @property
    def is_being_queued(self) -> bool:
        return self.backend == "slurm" and self.job_id is None


@dataclass
class Attempt:
    """One start of the ranks. `action` is None until its end has been recorded."""

    number: int
    submission: int = 0
    job_id: str | None = None
    job_script: str | None = None
    nodes: str | None = None
    lost_nodes: str | None = None
    is_command: bool = False
    ranks: int | None = None
    start_time: float = 0.0
    end_time: float = 0.0  # for an attempt that has not ended, when it was last heard of
    start_step: int | None = None
    end_step: int | None = None
    saved_step: int | None = None
    total_steps: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    reason: str | None = None
    action: Action | None = None
    note: str | None = None  # why it ended as it did
    remarks: list[str] = field(default_factory=list)  # the other notes that `status` shows
    failure: Failure | None = None
    has_progressed: bool = False  # for a command that reports no steps, or in a long validation
    only_for_recovery: bool = False
    step_time: float | None = None  # when it reached `end_step`
    report_time: float | None = None  # when rank 0 last showed that work goes on, which a validation does too

    @property
    def made_progress(self) -> bool:
        return self.has_progressed or (self.saved_step or 0) > (self.start_step or 0)


@dataclass
class History:
    submissions: list[Submission]
    attempts: list[Attempt]

    def attempts_of(self, submission: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.submission == submission]

    @property
    def last_with_steps(self) -> Attempt | None:
        """The last attempt that got as far as training."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.end_step is not None), None)

    @property
    def saved_step(self) -> int:
        return next((attempt.saved_step for attempt in reversed(self.attempts) if attempt.saved_step is not None), 0)


def read_history(run: Run) -> History:
    folder = str(run.events)  # text, since Path objects would double the time for a thousand runs
    history = History([], [])
    try:
        names = set(os.listdir(folder))
    except FileNotFoundError:  # its checkpoints are all that a run needs to go on
        return history
    for match in sorted(filter(None, map(_FILE.fullmatch, names)), key=lambda match: int(match[2])):
        number, events = int(match[2]), read_events(f"{folder}/{match[0]}")
        if match[1] == "submission":
            cancelled = f"submission-{match[2]}.cancel" in names
            history.submissions.append(submission := _submission(number, events, cancelled))
            if not events:  # a claim whose line is about to be written
                with suppress(FileNotFoundError):
                    submission.time = os.path.getmtime(f"{folder}/{match[0]}")
        else:
            history.attempts.append(_attempt(run, number, events))
    if history.attempts and (last := history.attempts[-1]).is_command and last.action is None:
        last.end_time = max(last.end_time, last_beat(run))
    return history


def _submission(number: int, events: list[Event], cancelled: bool) -> Submission:
    submission = Submission(number, cancelled=cancelled)
    for event in events:
        if isinstance(event, Submitted):
            submission.time, submission.backend, submission.path = event.time, event.backend, event.path
            submission.job_id, submission.total_steps, submission.uid = event.job_id, event.total_steps, event.uid
            submission.version = event.version
        if isinstance(event, Submitted | Returned):
            submission.host, submission.pid, submission.process_start = event.host, event.pid, event.process_start
        elif isinstance(event, Queued):
            submission.job_id, submission.log, submission.comment = event.job_id, event.log, event.comment
            submission.pack = event.pack
        elif isinstance(event, Withdrawn):
            submission.withdrawn = True
    return submission


def _attempt(run: Run, number: int, events: list[Event]) -> Attempt:
    attempt = Attempt(number)
    for event in events:
        if isinstance(event, Started):
            attempt.submission, attempt.ranks = event.submission, event.ranks
            attempt.job_id, attempt.job_script, attempt.nodes = event.job_id, event.job_script, event.nodes
            attempt.is_command, attempt.remarks = event.is_command, event.remarks
            attempt.start_time = attempt.end_time = event.time
        elif isinstance(event, Progressed):
            attempt.has_progressed = True
        elif isinstance(event, NodesLost):
            attempt.lost_nodes = event.nodes
        elif isinstance(event, Ending):
            attempt.reason, attempt.end_time = event.reason, event.time
        elif isinstance(event, Ended):
            attempt.action, attempt.reason, attempt.note = event.action, event.reason, event.note
            attempt.failure, attempt.end_time = event.failure, event.end_time
            _take_progress(attempt, event)
    if attempt.action is None:
        # Still running, or its supervisor died: only the ranks' own files can tell.
        of_ranks = rank_events(run, number)
        attempt.failure = first_failure(of_ranks)
        if progress := read_progress(run, number):
            attempt.end_time = max(attempt.end_time, progress.time)
            _take_progress(attempt, with_rescue(progress, of_ranks))
    return attempt


def _take_progress(attempt: Attempt, progress: ProgressRecord | Ended) -> None:
    attempt.start_step, attempt.end_step = progress.start_step, progress.end_step
    attempt.saved_step, attempt.total_steps = progress.saved_step, progress.total_steps
    attempt.seconds, attempt.metrics = progress.seconds, progress.metrics
    attempt.only_for_recovery = progress.only_for_recovery
    attempt.step_time, attempt.report_time = progress.step_time or progress.time, progress.time
    attempt.has_progressed |= progress.has_validated
    attempt.remarks = list(dict.fromkeys(attempt.remarks + progress.remarks))

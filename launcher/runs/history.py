"""What a run's events add up to: its submissions and its attempts."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from launcher.runs.directory import Run
from launcher.runs.files import Record, read_records

Action = Literal["finish", "restart", "requeue", "stop", "cancel", "fail"]

_FILE = re.compile(r"(submission|attempt)-(\d+)\.(.+)")
_Built = TypeVar("_Built", "Submission", "Attempt", "Failure")


@dataclass(frozen=True)
class Failure:
    """`kind` is `error` (bad input), `crashed` (an exception), `killed`, `hung`, or `peer` (another rank vanished)."""

    kind: str
    message: str
    rank: int | None = None
    node: str | None = None
    step: int | None = None
    traceback: str | None = None
    hardware: bool = False  # whether another node might not have the fault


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
    nodes: str | None = None
    ranks: int | None = None
    start_time: float = 0.0
    end_time: float = 0.0  # for an attempt that has not ended, when it was last heard of
    start_step: int | None = None
    end_step: int | None = None
    saved_step: int | None = None
    total_steps: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    reason: str | None = None
    action: Action | None = None
    note: str | None = None  # on its end
    remarks: list[str] = field(default_factory=list)  # on its start
    failure: Failure | None = None

    @property
    def made_progress(self) -> bool:
        return (self.saved_step or 0) > (self.start_step or 0)


@dataclass
class History:
    submissions: list[Submission]
    attempts: list[Attempt]

    def attempts_of(self, submission: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.submission == submission]

    @property
    def saved_step(self) -> int:
        return next((attempt.saved_step for attempt in reversed(self.attempts) if attempt.saved_step is not None), 0)


def read_history(run: Run) -> History:
    folder = f"{run.path}/events"
    files = {
        (match[1], int(match[2]), match[3]): match[0] for match in map(_FILE.fullmatch, os.listdir(folder)) if match
    }
    history = History([], [])
    for (writer, number, kind), name in sorted(files.items()):
        if kind != "jsonl":
            continue
        values: Record = {"number": number}
        for record in read_records(f"{folder}/{name}"):
            values.update(record, time=values.get("time", record["time"]))
        if writer == "submission":
            history.submissions.append(_build(Submission, values | {"cancelled": (writer, number, "cancel") in files}))
        else:
            history.attempts.append(_attempt(run, values))
    return history


def _attempt(run: Run, values: Record) -> Attempt:
    started = values.get("time", 0.0)
    if "action" not in values:
        # Still running, or its supervisor died: only the ranks' own files can tell.
        progress = read_progress(run, values["number"])
        values = {"end_time": progress.get("time", started), **progress, **values}
        failure = first_failure(rank_records(run, values["number"]))
    else:
        failure = _build(Failure, values["failure"]) if values.get("failure") else None
    return _build(Attempt, values | {"start_time": started, "failure": failure})


def read_progress(run: Run, attempt: int) -> Record:
    """What rank 0 last said of an attempt; empty until it is ready to train."""
    try:
        return json.loads(run.attempt_file(attempt, "progress.json").read_bytes())
    except (OSError, ValueError):
        return {}


def rank_records(run: Run, attempt: int) -> list[Record]:
    """Why each rank left, in the order of their clocks."""
    paths = run.events.glob(run.attempt_file(attempt, "rank-*.jsonl").name)
    return sorted((record for path in paths for record in read_records(path)), key=lambda record: record["time"])


def first_failure(records: list[Record]) -> Failure | None:
    """The cause rather than its echo: when one rank dies, the others fail too, for want of a peer."""
    first_of_rank: dict[int, Record] = {}
    for record in records:
        if record["event"] == "failed":
            first_of_rank.setdefault(record["rank"], record)
    cause = min(first_of_rank.values(), key=lambda record: record["kind"] == "peer", default=None)
    return None if cause is None else _build(Failure, cause)


_NAMES = {kind: {item.name for item in fields(kind)} for kind in (Submission, Attempt, Failure)}


def _build(kind: type[_Built], values: dict[str, Any]) -> _Built:
    return kind(**{name: value for name, value in values.items() if name in _NAMES[kind]})

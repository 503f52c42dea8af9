"""Writes and reads the protocol's records. What is read has been checked against its type."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.config.secrets import hidden
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import RESERVE, is_disk_full, publishing, read_records, write_json
from launcher.runs.protocol import (
    CLEAN_ENDS,
    AnyEvent,
    Ended,
    Event,
    Failed,
    Failure,
    ProgressRecord,
    RankEvent,
    Rejoined,
    Rescued,
)

MAX_RANK_FILES = 16  # that a past attempt leaves in events/


def record_event(path: Path, event: Event, *, first: bool = False) -> None:
    """Appends an event. With `first`, raises FileExistsError unless this call is the one that creates the file."""
    secrets: Collection[str] | None = None
    if isinstance(event, Failed | Ended):  # these quote a program's output
        secrets = ()
        with suppress(UserError):  # the config is gone, but the environment's secrets are still known
            secrets = Run(path.parents[1]).secrets()
    line = _line(event, secrets)
    try:
        with path.open("xb" if first else "ab") as file:
            file.write(line)
    except OSError as error:
        if not is_disk_full(error):
            raise
        # The reserve exists so that a run can still say why it ended.
        path.with_name(RESERVE).unlink(missing_ok=True)
        with path.open("ab") as file:
            file.write(b"\n" + line)


def _line(event: Event, secrets: Collection[str] | None = None) -> bytes:
    record = msgspec.to_builtins(event)
    # msgspec's own JSON refuses undecodable file names.
    return json.dumps(record if secrets is None else hidden(record, secrets)).encode() + b"\n"


def read_events(path: Path | str) -> list[Event]:
    """A file's events, without damaged ones and those that only a newer launcher knows."""
    events = []
    for record in read_records(path):
        with suppress(msgspec.ValidationError):
            events.append(msgspec.convert(record, AnyEvent))
    return events


def write_progress(run: Run, attempt: int, progress: ProgressRecord) -> None:
    write_json(run.progress_file(attempt), msgspec.to_builtins(progress), durable=False)


def read_progress(run: Run, attempt: int) -> ProgressRecord | None:
    """An attempt's progress record, or None until rank 0 is ready to train."""
    try:
        return msgspec.convert(json.loads(run.progress_file(attempt).read_bytes()), ProgressRecord)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def write_kept(run: Run, names: list[str]) -> None:
    write_json(run.kept, names, durable=False)


def read_kept(run: Run) -> list[str]:
    with suppress(FileNotFoundError, ValueError):  # a node that is lost may leave it empty
        return json.loads(run.kept.read_bytes())
    return []


def with_rescue(progress: ProgressRecord, events: list[RankEvent]) -> ProgressRecord:
    """Adds what the survivors of a fault know and have saved. Rank 0, which keeps the record, may be the victim."""
    rescues = [event for event in events if isinstance(event, Rescued)]
    end_step = max([progress.end_step, *(each.step for each in rescues)])
    saved_step = max([progress.saved_step, *(each.step for each in rescues if each.why_not is None)])
    reasons = [each.why_not for each in rescues if each.why_not and each.is_final and each.step > saved_step]
    return msgspec.structs.replace(
        progress,
        end_step=end_step,
        saved_step=saved_step,
        only_for_recovery=progress.only_for_recovery or progress.start_step == progress.saved_step < saved_step,
        remarks=[
            *progress.remarks,
            *(f"Step {end_step} could not be saved after the fault: {why}." for why in reasons[:1]),
        ],
    )


def failed_event(failure: Failure, signals: list[str] | None = None) -> Failed:
    return Failed(**msgspec.structs.asdict(failure), signals=signals or [])


def rank_events(run: Run, attempt: int) -> list[RankEvent]:
    """The events of all ranks, in the order of their clocks, without failures that follow a rank's clean end."""
    events: list[RankEvent] = []
    for path in run.events.glob(run.rank_file(attempt, "*").name):
        has_ended = False
        for event in read_events(path):
            if isinstance(event, RankEvent) and not (has_ended and isinstance(event, Failed)):
                events.append(event)
            has_ended = isinstance(event, CLEAN_ENDS) or (has_ended and not isinstance(event, Rejoined))
    return sorted(events, key=lambda event: event.time)


def fold_rank_files(run: Run, attempt: int) -> None:
    """Makes one file of a past attempt's many. Every rank lists events/, which must not grow with the ranks too."""
    paths = set(run.events.glob(run.rank_file(attempt, "*").name))
    if len(paths) <= MAX_RANK_FILES:
        return
    # Clean ends go last, since they hide the failures that follow them in a file.
    events = sorted(rank_events(run, attempt), key=lambda event: isinstance(event, CLEAN_ENDS))
    with suppress(OSError):  # a full disk is for the ranks to report
        with publishing(folded := run.rank_file(attempt, "all")) as file:
            file.writelines(map(_line, events))
        for path in paths - {folded}:
            path.unlink()


def first_failure(events: list[RankEvent]) -> Failure | None:
    """The failure that caused the others: when one rank dies, the rest fail too, for want of a peer."""
    first_of_rank: dict[int, Failed] = {}
    for event in events:
        if isinstance(event, Failed):
            first_of_rank.setdefault(event.rank, event)
    if not first_of_rank:
        return None
    causes = [event for event in first_of_rank.values() if event.kind != "peer"] or list(first_of_rank.values())
    return msgspec.convert(causes[0], Failure, from_attributes=True)

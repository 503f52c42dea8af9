"""Where things are in a run directory. Each file has one writer, and is appended to or replaced by a rename.

docs/formats.md describes what users read. Besides that and what `Run` explains below, a run has:

    .lib-XXXXXXXX/                  a submission's copy of launcher
    .launcher/trainings.json        the steps of each of a command's trainings
    .launcher/work.json             describes work/
    .launcher/written/              an empty mark for each copied file that the script has written
    code/.listing.json              the names of all the project's files
    code/.origins.json              where each part of the copy came from, and how it is served
    loggers/NAME/                   how far that logger has got, and its own files

And in events/:

    submission-NNNN.jsonl           the back end, path, version, process, job id and pack; creating it claims the run
    submission-NNNN.config.json     the config with a resume's changes
    attempt-NNNN.jsonl              from the supervisor: the start, the end with its reason, and lost nodes
    attempt-NNNN.progress.json      from rank 0, each second: steps, time by phase and the latest metrics
    attempt-NNNN.rank-*.jsonl       why a rank left, where it hung and what it saved; how a command exited.
                                    Over 16 such files are joined into .rank-all.jsonl
    attempt-NNNN.loads              the time of the first file that a command read of an earlier attempt's
    heartbeat, supervisor-heartbeat their times are the signs of life
    address-*.json                  rank 0's address and the store's secret, for the owner, while the ranks meet
    reader-IDENTITY                 the path of a run that names one of this run's checkpoints, for `clean`
    usage/node-NNNN.jsonl           at most 256 samples of a node's use, whose neighbours merge
    usage/waits-N.json              how often rank N was waiting for the others
    first-steps/task-N.json         the variables that a task changed before its slow imports, for its standby
    stacks-request, stacks/         touching the first asks for the stacks in the second
    reserve                         64 kB that are freed when the disk is full, so that the run can say so

A pruned sweep has rungs/KEY-from-STEP/RUNG-GROUP/, with an empty file NUMBER_VALUE for each run that has got there.
"""

from __future__ import annotations

import json
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.config.secrets import hidden, secrets_in
from launcher.errors import UserError
from launcher.runs.files import RESERVE, RESERVE_BYTES, Record, publishing, write_json

if TYPE_CHECKING:
    from launcher.config.schema import Config

FORMAT = 3
SWEEP_FILE = "sweep.json"
HOME = ".launcher"
LAUNCHER_COPY = ".lib-"  # how the name of a submission's copy of launcher begins
COMPILE_CACHE = ".compile-cache"
THREADS = "OMP_NUM_THREADS"

_CHECKPOINT = re.compile(r"step-(\d+)\.pt")


class _Entry:
    """The path of a name in one of a run's folders."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, name

    def __get__(self, run: Run, kind: object = None) -> Path:
        return getattr(run, self._folder) / self._name


@dataclass(frozen=True)
class Run:
    path: Path

    checkpoints = _Entry("path", "checkpoints")
    logs = _Entry("path", "logs")
    previews = _Entry("path", "previews")
    best_checkpoint = _Entry("checkpoints", "best.pt")  # a link, if checkpoint.best is set
    checkpoint_parts = _Entry("checkpoints", "parts")  # the shards and frozen weights that checkpoints refer to
    bookmark = _Entry("checkpoints", "validation.bookmark")  # what is done of a validation that was cut short
    first_config = _Entry("home", "config.json")  # of the first submission
    events = _Entry("home", "events")
    compile_cache = _Entry("home", COMPILE_CACHE)
    loggers = _Entry("home", "loggers")
    folder_link = _Entry("home", "working-folder")  # leads to the working folder, if the run has its own
    heartbeat = _Entry("events", "heartbeat")
    inherited_settings = _Entry("events", "inherited.json")  # those before `resume --from-step`, in a branch
    script_optimizers = _Entry("events", "optimizers.json")  # their names, each with what `resume` can change
    kept = _Entry("events", "kept.json")  # the names of the variables and attributes that checkpoints keep
    threads = _Entry("events", "threads.json")  # of each rank, by the resources for which they were chosen
    wait_file = _Entry("events", "after.json")  # exists for as long as the run waits for another
    comparisons = _Entry("events", "comparisons.jsonl")  # the decisions of `--prune`

    @classmethod
    def create(cls, path: Path, config: Config) -> Run:
        run = cls(path)
        path.mkdir(parents=True, exist_ok=True)
        close_if_secret(path, config)
        if config.command:
            (path / HOME).mkdir(exist_ok=True)
        run.make_folders()
        with publishing(run.home / "identity") as file:
            file.write(f"{uuid.uuid4().hex}\n".encode())
        write_config(run.first_config, config)
        return run

    def make_folders(self) -> None:
        for folder in (self.events, self.logs):
            folder.mkdir(parents=True, exist_ok=True)
        if self.home == self.path:  # a script may take the folder for a sign that it has saved
            self.checkpoints.mkdir(exist_ok=True)

    def make_session_files(self) -> None:
        """For a Job or a Session, before it saves or logs."""
        self.checkpoints.mkdir(exist_ok=True)
        if self.home != self.path:
            (self.home / "metrics.jsonl").touch()
            with suppress(OSError):  # the script has a file of that name
                (self.path / "metrics.jsonl").symlink_to(f"{HOME}/metrics.jsonl")

    def write_results(self, values: Record) -> None:
        """A results.json that the script has written stays."""
        own, shown = self.home / "results.json", self.path / "results.json"
        is_free = not shown.exists() or (own.exists() and shown.is_file() and shown.read_bytes() == own.read_bytes())
        for path in {own, shown} if is_free else {own}:
            write_json(path, values)

    def exists(self) -> bool:
        return self.first_config.is_file()

    def identity(self) -> str | None:
        """What tells this run from any other that has had its path. Runs of the first release have none."""
        try:
            return (self.home / "identity").read_text().strip()
        except FileNotFoundError:
            return None

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def home(self) -> Path:
        """Where launcher's records are. In a command's run they are set apart, since the rest is the script's."""
        return self.path / HOME if os.path.isdir(f"{self.path}/{HOME}") else self.path

    @property
    def metrics(self) -> Path:
        return self._ours_or_the_scripts("metrics.jsonl")

    @property
    def results(self) -> Path:
        return self._ours_or_the_scripts("results.json")

    def _ours_or_the_scripts(self, name: str) -> Path:
        return own if (own := self.home / name).exists() else self.path / name

    def rank_log(self, rank: int | str) -> Path:
        return self.logs / f"rank-{rank}.log"

    def submission_file(self, number: int, kind: str = "jsonl") -> Path:
        return self.events / f"submission-{number:04}.{kind}"

    def cancel_mark(self, submission: int) -> Path:
        """Made by `launcher cancel`, which may be on a host from where it cannot signal the run."""
        return self.submission_file(submission, "cancel")

    def attempt_file(self, number: int, kind: str = "jsonl") -> Path:
        return self.events / f"attempt-{number:04}.{kind}"

    def progress_file(self, attempt: int) -> Path:
        return self.attempt_file(attempt, "progress.json")

    def rank_file(self, attempt: int, rank: int | str) -> Path:
        return self.attempt_file(attempt, f"rank-{rank}.jsonl")

    def keeper_file(self, attempt: int, task: int) -> Path:
        """The events of a command's keeper, which may hold several ranks. `rank_events` reads it too."""
        return self.rank_file(attempt, f"keeper-{task}")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09}.pt"

    def adoption_mark(self, checkpoint: Path) -> Path:
        """Exists for a checkpoint that this run was given by another, as an evaluation or a branch is."""
        return self.home / f".adopted-{checkpoint.stem}"

    def recovery_mark(self, step: int) -> Path:
        """Exists for a checkpoint that no cadence asked for, and that goes as soon as there is a newer one."""
        return self.checkpoints / f".recovery-{step:09}"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        found = (_CHECKPOINT.fullmatch(path.name) for path in self.checkpoints.glob("step-*.pt"))
        return sorted(int(match[1]) for match in found if match)

    def code(self) -> Path:
        """The newest snapshot of the job's code."""
        return max(self.home.glob("code-[0-9][0-9][0-9][0-9]"), default=self.home / "code")

    def code_of(self, submission: int) -> Path:
        """Where a submission that brings new code keeps its snapshot."""
        return self.home / f"code-{submission:04}"

    def working_folder(self, submitted_from: Path) -> Path:
        """Where the run's command works: the folder that it was submitted from, unless it has one of its own."""
        return self.folder_link.resolve() if self.folder_link.is_symlink() else submitted_from

    def config_file(self) -> Path:
        """The config of the latest submission."""
        return max(self.events.glob("submission-*.config.json"), default=self.first_config)

    def config_values(self) -> Record:
        """The config to look at, without its secrets. It may have keys that only a newer launcher knows."""
        return read_shown(self.config_file())

    def secrets(self) -> set[str]:
        """Those in the config."""
        return _secrets(read_versioned(self.config_file()))

    def config(self, file: Path | None = None) -> Config:
        """The config to run with, or that of an earlier submission."""
        from launcher.config.stored import read_stored  # too slow to import for `status`

        file = file or self.config_file()
        return read_stored(_settings(read_versioned(file)), file)

    def last_results(self) -> dict[str, float]:
        """The results of the validation that ended the run."""
        values = json.loads(self.results.read_bytes()) if self.results.exists() else {}
        return {key: float("nan") if value is None else value for key, value in values.items() if key != "step"}

    def keep_threads(self, layout: str, usual: int) -> int:
        """The threads of each rank, on which its last bits depend: as many as it has had in that layout before."""
        kept = json.loads(self.threads.read_bytes()) if self.threads.exists() else {}
        asked = os.environ.get(THREADS, "")
        threads = int(asked) if asked.isdecimal() else kept.get(layout, max(1, usual))
        if threads != kept.get(layout):
            with suppress(OSError):  # a full disk is for the ranks to report
                write_json(self.threads, kept | {layout: threads})
        return threads

    def fill_reserve(self) -> None:
        # Random bytes, since a file system that compresses would give zeros no room.
        (self.events / RESERVE).write_bytes(os.urandom(RESERVE_BYTES))


def write_config(path: Path, config: Config) -> None:
    """It lists its secrets, since a reader may lack the variables by which they were known."""
    values = config.model_dump(mode="json")
    listed = {"secrets": sorted(secrets)} if (secrets := _secrets(values)) else {}
    write_json(path, {"format": FORMAT, **values, **listed})
    if secrets:
        path.chmod(0o600)


def close_if_secret(folder: Path, config: Config) -> None:
    """Closes it to others as a whole, since a secret gets into batch scripts, logs and the script's own files too."""
    if _secrets(config.model_dump(mode="json")):
        folder.chmod(0o700)


def read_shown(path: Path) -> Record:
    """A stored config without its secrets."""
    values = read_versioned(path)
    return hidden(_settings(values), secrets) if (secrets := _secrets(values)) else _settings(values)


def _settings(stored: Record) -> Record:
    return {key: value for key, value in stored.items() if key not in ("format", "secrets")}


def _secrets(stored: Record) -> set[str]:
    return set(stored.get("secrets", ())).union(*secrets_in(_settings(stored)).values())


def read_versioned(path: Path) -> Record:
    try:
        values: Any = json.loads(path.read_bytes())
        version = int(values["format"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{path} is not a file that launcher wrote, or it is damaged ({error!r}). Restore it."
        ) from None
    if version > FORMAT:
        raise UserError(f"{path} has format {version}; this launcher reads up to {FORMAT}. Upgrade launcher.")
    return values


def is_run(path: Path | str) -> bool:
    # Text, since Path objects would double the time for a thousand runs.
    marks = ("events", "identity", "code/.environment.json")
    if os.path.isfile(f"{path}/{HOME}/config.json"):
        return True
    return any(os.path.exists(f"{path}/{mark}") for mark in marks) and os.path.isfile(f"{path}/config.json")


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file() and not is_run(path)  # a script may write a file of that name


def runs_under(folder: Path) -> list[Run]:
    """Every run in a folder of runs and sweeps, by name."""
    runs = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name) if folder.is_dir() else []:
        if is_run(path):
            runs.append(Run(path))
        elif (path / SWEEP_FILE).is_file():
            runs += runs_under(path)
    return runs

"""`verify`: rehearses a run's first steps twice undisturbed and once interrupted, and leaves nothing behind.

All three start at one path, since state may hold that path.
"""

import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from launcher.actions import control, launching
from launcher.actions.planning import Plan, PlannedRun
from launcher.actions.verdict import Moment, Rehearsed, Verdict, judge, judge_determinism
from launcher.config.schema import Config, Notify
from launcher.config.section import changed
from launcher.errors import UserError
from launcher.runs import rehearsal
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from launcher.runs.metrics import read_metrics
from launcher.runs.script_rehearsal import FIRST
from launcher.runs.sources import project_of
from launcher.slurm.status import await_end, status_of
from launcher.supervisor.script_progress import ScriptProgress
from launcher.supervisor.status import Status

LOOK_SECONDS = 0.1
MAX_STARTS = 12

Interruptions = dict[str, tuple[str, str]]  # `stop` or `kill`, and a description of the place, by moment

_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def verify(plan: Plan, steps: int, say: Callable[[str], None]) -> Verdict:
    """`plan` is that of the one run which the user would start."""
    store = plan.folder / rehearsal.RUN / ".mlruns"
    variables = _NO_TRACKERS | {rehearsal.FOLDER: str(plan.folder), "MLFLOW_TRACKING_URI": store.as_uri()}
    with _temporary(plan.folder), patch.dict(os.environ, variables):
        stage = _Stage(plan, steps, variables)
        say("Undisturbed ...")
        first = stage.undisturbed(FIRST)
        if not first.moments:
            raise UserError(
                "The command took no step with a Session or an optimizer of torch, and left nothing to compare. "
                "Set command.checkpoints to where it saves, such as '{run}/checkpoint-*'."
            )
        interruptions = choose_interruptions(first.moments)
        say("Undisturbed again ...")
        second = stage.undisturbed("second")
        if verdict := judge_determinism(first, second):
            return verdict
        say("With stops and a kill ...")
        return judge(first, second, stage.interrupted(interruptions))


def choose_interruptions(all_moments: list[Moment]) -> Interruptions:
    """Each costs a start, so there is one for each kind of place. The kill is last, and loses the most."""
    if not (moments := [each for each in all_moments if each.rank == 0 and not each.is_end]):
        return {}
    if len(moments) < 3:
        raise UserError("There are too few steps to stop between. Raise --steps, or the length of the run.")
    last = len(moments) - 3
    places: dict[int, str] = {}
    if ends := [index for index, each in enumerate(moments) if each.epoch is not None and 0 < index <= last]:
        places |= {ends[0] - 1: "before an epoch's end", ends[:2][-1]: "at an epoch's end"}
    # A Job tries its validation out after the first step.
    validations = [index for index in range(2, last + 1) if moments[index].has_validated]
    if apart := [index for index in validations if index not in ends and index - 1 not in ends]:
        places = {apart[0] - 1: "before a validation", apart[0]: "after a validation"} | places
    inside = [index for index in range(last + 1) if index not in places and index not in ends]
    accumulating = [index for index in inside if moments[index].is_accumulating]
    for share in (0.7, 0.25)[: 1 if places else 2] if inside else ():
        index = min(accumulating or inside, key=lambda index: abs(index - share * len(moments)))
        places[index] = "while gradients accumulate" if accumulating else "inside an epoch" if ends else ""
    stops = {moments[index].moment: ("stop", _place(moments[index], place)) for index, place in places.items()}
    return stops | {moments[-2].moment: ("kill", _place(moments[-2], ""))}


def _place(moment: Moment, kind: str) -> str:
    return f"after step {moment.step}" + (f" ({kind})" if kind else "")


class _Stage:
    """Every rehearsal has the same run directory, since saved state may hold its path, and is then moved aside."""

    def __init__(self, plan: Plan, steps: int, variables: Mapping[str, str]) -> None:
        self._folder, self._code, self._run = plan.folder, plan.code, Run(plan.folder / rehearsal.RUN)
        config = _unwatched(plan.runs[0].config, variables)
        self._planned = replace(plan.runs[0], run=self._run, config=config, has_own_folder=bool(config.command))
        self._planned.left_out = left_out = self._users_checkpoints()
        if code := self._code:  # a checkpoint in text passes for code
            code.files = {place: path for place, path in code.files.items() if place not in left_out}
        name = config.command.signal if config.command else "TERM"
        notice = None if name == "none" else signal.Signals[f"SIG{name}"]
        self._plan = {"steps": steps, "notice": notice, "began": time.time()}

    def undisturbed(self, name: str) -> Rehearsed:
        status = self._begin({})
        if status.state == "failed" or (status.failure and len(status.history.attempts) > 1):
            raise UserError(f"The run fails even undisturbed. {_failure_of(status)}")
        if status.state == "stopped" or len(status.history.attempts) != 1:
            raise UserError("Something else has interrupted the run that was to be undisturbed. Try again.")
        return self._put_aside(name, status)

    def interrupted(self, interruptions: Interruptions) -> Rehearsed:
        status = self._begin(interruptions) if interruptions else self._interrupt_by_files()
        while status.state == "stopped" and len(status.history.attempts) < MAX_STARTS:
            status = self._start(self._planned.config, status)
        return self._put_aside("interrupted", status)

    def _interrupt_by_files(self) -> Status:
        """For a command whose steps cannot be seen: a stop, and then a kill, each once it has saved."""
        config, status = self._planned.config, None
        deaf = changed(config, {"command.signal": "none"})
        for attempt, (kind, each) in enumerate({"stop": config, "kill": deaf}.items(), start=1):
            with self._cancelling_at_next_save():
                status = self._start(each, status) if status else self._begin({})
            if status.state != "cancelled":
                return status
            with (self._folder / rehearsal.INTERRUPTIONS).open("a") as file:
                print(json.dumps([attempt, f"a {kind} after a save"]), file=file)
        return self._start(config, status)

    @contextmanager
    def _cancelling_at_next_save(self) -> Iterator[None]:
        def times() -> dict[str, float]:
            return self._checkpoints() if self._run.exists() else {}

        def watch() -> None:
            while not has_ended.wait(LOOK_SECONDS):
                if times() != before:
                    control.cancel(self._run.path)
                    return

        before, has_ended = times(), threading.Event()
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()

    def _begin(self, interruptions: Interruptions) -> Status:
        for name in (rehearsal.RECORDS, rehearsal.WRITTEN):
            (self._folder / name).mkdir(exist_ok=True)
        write_json(self._folder / rehearsal.PLAN, self._plan | {"interruptions": interruptions})
        return self._start(self._planned.config, None)

    def _start(self, config: Config, status: Status | None) -> Status:
        planned = PlannedRun(self._run, config, self._planned.samples, status) if status else self._planned
        plan = Plan(self._run.path, [planned], None if status or planned.parent else self._code)
        if plan.is_local:
            if launching.run_here(plan):
                raise KeyboardInterrupt
            return status_of(self._run)
        launching.submit_to_slurm(plan)
        try:
            return await_end(self._run)
        except KeyboardInterrupt:
            control.cancel(self._run.path)
            await_end(self._run)
            raise

    def _put_aside(self, name: str, status: Status) -> Rehearsed:
        records = (self._folder / rehearsal.RECORDS).glob("*.json")
        moments = sorted((Moment.read(path) for path in records), key=lambda each: each.time)
        logged = []
        if of_ranks := [each for each in moments if not each.is_plain]:
            moments, logged = of_ranks, [*read_metrics(self._run)]
        elif self._checkpoints():
            moments.append(self._saved_files(status, max((each.step for each in moments), default=0)))
        done = self._folder / rehearsal.INTERRUPTIONS
        interruptions = dict(map(json.loads, done.read_text().splitlines())) if done.exists() else {}
        failure = _failure_of(status) if status.state in ("failed", "stopped") else None
        (aside := self._folder / name).mkdir()
        for each in (rehearsal.RUN, rehearsal.RECORDS):
            (self._folder / each).rename(aside / each)
        self._planned.parent = Run(self._folder / FIRST / rehearsal.RUN)  # all have the same code, whatever is edited
        shutil.rmtree(Run(aside / rehearsal.RUN).checkpoints, ignore_errors=True)
        return Rehearsed(moments, logged, interruptions, failure)

    def _saved_files(self, status: Status, step: int) -> Moment:
        from launcher.core.rehearsal import fingerprints_of_file  # imports torch

        folder = self._run.folder_link.resolve()
        files = {
            os.path.relpath(path, folder if path.is_relative_to(folder) else self._run.path): path
            for path in map(Path, self._checkpoints())
        }
        prints = {name: fingerprints_of_file(name, path.read_bytes()) for name, path in files.items()}
        return Moment(rehearsal.END, step, 0, len(status.history.attempts), time.time(), {}, files=prints, is_end=True)

    def _checkpoints(self) -> dict[str, float]:
        """The time of each file under command.checkpoints. Before the run exists, those of the user's own folder."""
        command = self._planned.config.command
        return ScriptProgress(self._run, 0, command, ()).times if command else {}

    def _users_checkpoints(self) -> list[str]:
        """Their paths in the project. A script that saw them would not begin at step 0."""
        if not ((command := self._planned.config.command) and command.checkpoints):
            return []
        project = project_of(command.folder.resolve())
        place = os.path.expanduser(command.checkpoints)
        if os.path.isabs(place):
            raise UserError(
                f"command.checkpoints: {command.checkpoints} is an absolute path, so verify would overwrite what is "
                "there. Have the script save below {run}, or below the folder that it works in."
            )
        return [os.path.relpath(path, project) for path in self._checkpoints()]


def _failure_of(status: Status) -> str:
    if not (failure := status.failure):
        return f"It has {status.state}: {status.detail or 'it never came to the last step'}."
    return "\n".join(filter(None, [failure.message, failure.traceback]))


def _unwatched(config: Config, variables: Mapping[str, str]) -> Config:
    """It tells nobody, keeps its number of ranks, and puts up with the interruptions."""
    changes = {"loggers": [], "notify": Notify(), "slurm.env": {**config.slurm.env, **variables}}
    changes["recovery.max_failures"] = max(config.recovery.max_failures, MAX_STARTS // 2)
    return changed(config.on_nodes(config.resources.node_counts[0]), changes)


@contextmanager
def _temporary(folder: Path) -> Iterator[None]:
    """It is beside the user's runs, since all nodes must see it. It may come to hold secrets."""
    made = [path for path in folder.parents if not path.exists()]
    folder.mkdir(0o700, parents=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for path in made:
                path.rmdir()

"""Carries out a plan: makes the run directories, and queues the runs or runs them here."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from launcher.actions.local_runs import Display, check_visible_gpus, run_in_turns
from launcher.actions.planning import Plan, PlannedRun
from launcher.config.interpreter import can_be_imported_from, copy_launcher
from launcher.config.section import changed
from launcher.errors import UserError
from launcher.job.trainer import Trainer
from launcher.runs import workspace
from launcher.runs.adoption import adopt_checkpoint, register_as_reader
from launcher.runs.changes import inherit_settings
from launcher.runs.directory import LAUNCHER_COPY, SWEEP_FILE, Run, close_if_secret, write_config
from launcher.runs.events import record_event
from launcher.runs.files import write_json
from launcher.runs.metrics import drop_steps_from
from launcher.runs.protocol import Queued
from launcher.runs.snapshot import share_snapshot, take_snapshot
from launcher.runs.sources import Sources
from launcher.runs.waits import write_wait
from launcher.slurm import commands
from launcher.slurm.batch import PackedRuns, executor_for
from launcher.slurm.executor import Executor, max_array_tasks, require_slurm
from launcher.slurm.status import status_of
from launcher.supervisor.claims import claim

Job = list[Run]  # the runs of one SLURM job
Item = TypeVar("Item")


def create(plan: Plan) -> None:
    with _undone_on_error() as undo:
        _make_directories(plan, undo)


def scripts(plan: Plan) -> list[str]:
    return [executor.script(len(members)) for executor, members in _arrays(plan, _place_for_launcher(plan))]


def submit_to_slurm(plan: Plan) -> list[str]:
    """Returns the ids of the jobs or arrays. If SLURM refuses any of them, no trace is left."""
    require_slurm("Add --local")
    copy, job_ids = _place_for_launcher(plan), []
    arrays = _arrays(plan, copy)
    with _undone_on_error() as undo:
        numbers = _claim_all(plan, "slurm", undo)
        _carry_launcher(plan, copy, undo)
        for executor, array in arrays:
            comment = f"launcher-{array[0][0].identity() or uuid.uuid4().hex}"
            executor.update_parameters(comment=comment)
            jobs = executor.submit_all([_task(runs) for runs in array])
            job_ids.append(jobs[0].job_id.partition("_")[0])
            undo.callback(commands.cancel_quietly, job_ids[-1])
            for runs, job in zip(array, jobs, strict=True):
                pack = [run.name for run in runs] if len(runs) > 1 else []
                queued = Queued(job_id=job.job_id, log=str(job.paths.stdout), comment=comment, pack=pack)
                for run in runs:
                    record_event(run.submission_file(numbers[run]), queued)
    return job_ids


def run_here(plan: Plan, display: Display = lambda run: nullcontext()) -> int | None:
    """Runs them in turn, or a pack's worth at a time. Returns the signal that ended it early, if one did."""
    copy = _place_for_launcher(plan)
    check_visible_gpus(plan)
    with _undone_on_error() as undo:
        numbers = _claim_all(plan, "local", undo)
        _carry_launcher(plan, copy, undo)
    try:
        return run_in_turns(plan, numbers, copy, display)
    finally:
        if copy:
            shutil.rmtree(copy, ignore_errors=True)


def _task(runs: Job) -> Callable[[], object]:
    return Trainer(runs[0].path) if len(runs) == 1 else PackedRuns([run.path for run in runs])


def _place_for_launcher(plan: Plan) -> Path | None:
    return plan.home / f"{LAUNCHER_COPY}{uuid.uuid4().hex[:8]}" if can_be_imported_from(plan.home) else None


def _carry_launcher(plan: Plan, copy: Path | None, undo: ExitStack) -> None:
    """Gives the submission a copy of its own, so that no upgrade reaches it."""
    if not plan.is_sweep:  # other runs of a sweep may still use an earlier one
        for earlier in plan.home.glob(f"{LAUNCHER_COPY}*"):
            shutil.rmtree(earlier, ignore_errors=True)
    if copy:
        undo.callback(shutil.rmtree, copy, ignore_errors=True)
        copy_launcher(copy)


def _arrays(plan: Plan, launcher_copy: Path | None) -> list[tuple[Executor, list[Job]]]:
    """Runs that ask for the same resources share an array. A last pack that is not full asks for less."""
    groups: dict[str, list[PlannedRun]] = {}
    for planned in plan.runs:
        config = planned.config
        key = repr((config.slurm, config.resources, config.cpus_per_rank, config.tasks))
        groups.setdefault(key, []).append(planned)
    longest, arrays = max_array_tasks() if len(plan.runs) > 1 else 1, []
    for members in groups.values():
        config = members[0].config
        if plan.dependency:
            dependency = ",".join(map(str, filter(None, [config.slurm.sbatch.get("dependency"), plan.dependency])))
            config = changed(config, {"slurm.sbatch": config.slurm.sbatch | {"dependency": dependency}})
        for size, jobs in groupby(_in_pieces([each.run for each in members], config.resources.pack), len):
            executor = partial(executor_for, config, plan.home / "slurm", plan.folder.name, launcher_copy, size)
            arrays += [(executor(), array) for array in _in_pieces(list(jobs), longest)]
    return arrays


def _in_pieces(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _claim_all(plan: Plan, backend: str, undo: ExitStack) -> dict[Run, int]:
    if plan.runs[0].status is None:
        _make_directories(plan, undo)
    numbers: dict[Run, int] = {}
    snapshot = None
    for planned in plan.runs:
        run = planned.run
        numbers[run] = number = claim(planned.status or status_of(run), backend, total_steps=planned.total_steps)
        undo.callback(run.submission_file(number).unlink)
        for folder in {plan.folder, run.path}:
            close_if_secret(folder, planned.config)
        if planned.status is None:
            continue
        write_config(changes := run.submission_file(number, "config.json"), planned.config)
        undo.callback(changes.unlink)
        if plan.code is not None:
            earlier, target = run.code(), run.code_of(number)
            undo.callback(shutil.rmtree, target, ignore_errors=True)
            if workspace.runs_inside_its_copy(run):
                take_snapshot(plan.code, target)
                workspace.keep_what_was_written(earlier, target)
            else:
                snapshot = _copy_code(plan.code, snapshot, target)
    return numbers


def _make_directories(plan: Plan, undo: ExitStack) -> None:
    for folder in reversed([path for path in (plan.folder, *plan.folder.parents) if not path.exists()]):
        folder.mkdir(exist_ok=True)
        undo.callback(_remove_if_empty, folder)
    try:
        (plan.runs[0].run.logs).mkdir(parents=True)  # of two commands with the same folder, one gets past this
    except FileExistsError:
        raise UserError(f"Another command has just made {plan.folder}. Choose another --run-dir.") from None
    if plan.earlier:
        undo.callback(_list_runs, plan.folder, plan.earlier)
        for planned in plan.runs:
            undo.callback(shutil.rmtree, planned.run.path, ignore_errors=True)
    else:
        undo.callback(_empty, plan.folder)
    snapshot = None
    for planned in plan.runs:
        run = Run.create(planned.run.path, planned.config)
        if plan.code is not None:
            snapshot = _copy_code(plan.code, snapshot, run.code())
        elif planned.parent:
            share_snapshot(planned.parent.code(), run.code())
        if planned.parent and planned.trains and planned.parent.threads.exists():
            shutil.copyfile(planned.parent.threads, run.threads)
        register_as_reader(run)
        if planned.has_own_folder:
            workspace.give_own_folder(run, planned.left_out)
        if planned.checkpoint:
            run.make_session_files()
            adopt_checkpoint(run, planned.checkpoint, planned.checkpoint_step, with_best=planned.trains)
        if planned.wait:
            write_wait(run, planned.wait)
        if planned.parent and planned.checkpoint and planned.trains:  # a branch
            if planned.parent.metrics.exists():
                shutil.copyfile(planned.parent.metrics, run.metrics)
                drop_steps_from(run, planned.checkpoint_step + 1)
            inherit_settings(run, planned.parent, planned.checkpoint_step)
    if plan.is_sweep:
        _list_runs(plan.folder, [*plan.earlier, *(planned.run for planned in plan.runs)])


def _list_runs(sweep: Path, runs: Sequence[Run]) -> None:
    write_json(sweep / SWEEP_FILE, {"format": 1, "runs": [run.name for run in runs]})


def _copy_code(sources: Sources, first_copy: Path | None, target: Path) -> Path:
    if first_copy:
        share_snapshot(first_copy, target)
    else:
        take_snapshot(sources, target)
    return first_copy or target


@contextmanager
def _undone_on_error() -> Iterator[ExitStack]:
    try:
        with ExitStack() as undo:
            yield undo
            undo.pop_all()
    except OSError as error:
        raise UserError(f"Cannot write {error.filename or 'the run'}: {error.strerror}. Nothing was started.") from None


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

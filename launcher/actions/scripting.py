"""`submit`, `create` and `resume` for scripts. Bad input raises `UserError`, and a failed local run `RuntimeError`."""

import logging
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.actions import launching
from launcher.actions.planning import Plan, plan_submit
from launcher.actions.resuming import plan_resume
from launcher.config.layers import Flags
from launcher.config.overrides import Overrides
from launcher.errors import UserError
from launcher.slurm.status import statuses
from launcher.supervisor.status import Status


def submit(
    config: str | Path | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    run_dir: str | Path | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    samples: int | None = None,
    after: str | Path | None = None,
    **flags: Any,
) -> Path:
    """Queues a run or a sweep and returns its folder. With `local=True` it returns once the run has ended.

    `flags` are `nodes`, `gpus`, `procs`, `local`, `cluster`, `partition` and `time`. To prune or pack, give the
    overrides `prune.key` and `resources.pack`.
    """
    return _start(plan_submit(config, overrides, Flags(**flags), run_dir, sweep or (), after, samples))


def create(
    config: str | Path | Mapping[str, Any], overrides: Overrides = (), *, run_dir: str | Path | None = None
) -> Path:
    """Makes a run without starting it, for `Trainer` or `launcher worker`. Returns its folder."""
    plan = plan_submit(config, overrides, Flags(), run_dir)
    scaling, resources = plan.runs[0].config.scaling, plan.runs[0].config.resources
    if scaling.enabled and not (resources.gpus or resources.procs):
        raise UserError(
            "scaling.enabled: create cannot know your ranks. Set resources.nodes and resources.gpus to them."
        )
    launching.create(plan)
    return plan.folder


def resume(run: str | Path, overrides: Overrides = (), *, new_code: bool = False, **flags: Any) -> Path:
    """Continues a run, or what is unfinished of a sweep. `flags` are as for `submit`, by default those last used."""
    return _start(plan_resume(run, overrides, Flags(**flags), new_code))


def _start(plan: Plan) -> Path:
    if plan.runs and not plan.is_local:
        for warning in plan.warnings:
            logging.getLogger(__name__).warning(warning)
        launching.submit_to_slurm(plan)
    elif plan.runs:
        if (number := launching.run_here(plan)) in (signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)  # the run is saved; the signal was meant for the script too
        found = statuses([planned.run for planned in plan.runs])
        if failures := [_why_it_failed(status) for status in found if status.state == "failed"]:
            raise RuntimeError("\n".join(failures))
    return plan.folder


def _why_it_failed(status: Status) -> str:
    return f"{status.run.path} has failed: {status.failure.message if status.failure else status.detail}"

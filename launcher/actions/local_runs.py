"""Supervises a plan's runs on this machine: one after another, or with `--pack` several at a time."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path

from launcher.actions.planning import Plan
from launcher.config.interpreter import children_importing
from launcher.config.schema import Resources
from launcher.errors import UserError
from launcher.runs import workspace
from launcher.runs.directory import THREADS, Run
from launcher.runs.events import record_event
from launcher.runs.protocol import Withdrawn
from launcher.slurm.waiting import wait_here
from launcher.supervisor.local import LocalRanks
from launcher.supervisor.packing import Pack
from launcher.supervisor.program import program_of
from launcher.supervisor.shares import VISIBLE_GPUS, Share
from launcher.supervisor.supervisor import Supervisor

Display = Callable[[Run], AbstractContextManager[object]]  # a context in which a run is shown


def check_visible_gpus(plan: Plan) -> None:
    """A packed run whose share is empty would train on the CPU unnoticed."""
    packed = [each.config.resources for each in plan.runs if each.config.resources.pack > 1]
    wanted = max((resources.gpus_for(resources.pack) for resources in packed), default=0)
    if (visible := os.environ.get(VISIBLE_GPUS)) is not None and wanted > len(visible.replace(",", " ").split()):
        raise UserError(f"--pack needs {wanted} GPU(s), and {VISIBLE_GPUS} is {visible!r}. Lower --gpus, or show more.")


def run_in_turns(plan: Plan, submissions: dict[Run, int], launcher_copy: Path | None, display: Display) -> int | None:
    """Returns the signal that ended it early, if one did. Runs whose turn has not come are withdrawn."""
    turns = _Turns(plan, submissions, launcher_copy, display)
    try:
        for resources, members in groupby(plan.runs, lambda planned: planned.config.resources):
            runs = [planned.run for planned in members]
            turns.settle_threads(runs, resources)
            if signals := turns.run_packed(runs, resources) if resources.pack > 1 else turns.run_singly(runs):
                return signals[0]
        return None
    finally:
        for run, number in submissions.items():
            if turns.is_the_same(run) and run.events.is_dir():
                record_event(run.submission_file(number), Withdrawn())


class _Turns:
    """A run leaves `submissions` when its turn comes."""

    def __init__(self, plan: Plan, submissions: dict[Run, int], launcher_copy: Path | None, display: Display) -> None:
        self.plan, self.submissions, self.launcher_copy, self.display = plan, submissions, launcher_copy, display
        self.identities = {run: run.identity() for run in submissions}
        self.cpus, self.threads = os.sched_getaffinity(0), dict[Run, int]()

    def is_the_same(self, run: Run) -> bool:
        return run.identity() == self.identities[run]

    def settle_threads(self, runs: list[Run], resources: Resources) -> None:
        """Before any starts, so that all get the same, however many are left at a later resume."""
        usual = len(self.cpus) // min(resources.pack, len(runs)) // resources.ranks
        self.threads |= {run: run.keep_threads(f"local ranks: {resources.ranks}", usual) for run in runs}

    def run_singly(self, runs: list[Run]) -> list[int]:
        for run in filter(self._wait_for_start, runs):
            supervisor = self._supervise(run, Supervisor.__call__, {})
            if not self.plan.is_sweep and not supervisor.has_its_run():
                raise UserError(f"{run.path} was deleted or replaced while it ran, so its ranks were ended.")
            if supervisor.signals:
                return supervisor.signals
        return []

    def run_packed(self, runs: list[Run], resources: Resources) -> list[int]:
        """The next run takes the share of one that has ended."""
        waiting, pack = iter([*filter(self._wait_for_start, runs)]), Pack()

        def work(share: Share) -> None:
            cpus = share.cpus_among(self.cpus)
            for run in takewhile(lambda _: not pack.signals, waiting):
                if self._is_wanted(run):
                    fits = self.threads[run] * resources.ranks <= len(cpus)  # a library may start no more than that
                    os.sched_setaffinity(0, cpus if fits else self.cpus)  # for this thread, and what it starts
                    self._supervise(run, pack.supervise, share.gpu_variables())

        pack([partial(work, share) for share in Share.all_of(resources, min(resources.pack, len(runs)))])
        return pack.signals

    def _is_wanted(self, run: Run) -> bool:
        return self.is_the_same(run) and not run.cancel_mark(self.submissions[run]).exists()

    def _wait_for_start(self, run: Run) -> bool:
        return self._is_wanted(run) and wait_here(run, self.submissions[run])

    def _supervise(self, run: Run, call: Callable[[Supervisor], object], variables: dict[str, str]) -> Supervisor:
        config = run.config()  # the end of a wait may have filled it in
        variables = variables | {THREADS: str(self.threads[run])}
        if config.command:
            workspace.prepare(run, config.command.folder)
        with self.display(run), children_importing(self.launcher_copy):
            program, ranks = program_of(config, run), LocalRanks(run, config)
            call(supervisor := Supervisor(run, self.submissions.pop(run), program, ranks, variables=variables))
        return supervisor

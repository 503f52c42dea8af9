"""What every rank of a Job runs. Unpickling it imports no torch, so its signal handlers are in place before that."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import sys
import traceback
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.durations import to_seconds
from launcher.core.attempt import RankAttempt
from launcher.core.sentry import Sentry
from launcher.core.signals import StopSignals
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.finding import find_run
from launcher.runs.logs import log_plainly
from launcher.runs.protocol import EXIT_FAILED, EXIT_RESUMABLE

if TYPE_CHECKING:
    from launcher.core.world import World


class Trainer:
    """Trains a run from its newest checkpoint. Call it once on every rank, under submitit, srun or torchrun.

    It returns the last validation's results. If it is interrupted, it saves and raises `SystemExit(75)`.
    """

    def __init__(self, run_dir: str | Path) -> None:
        self.run_dir = find_run(run_dir).path

    def __call__(self) -> dict[str, float]:
        run, signals = Run(self.run_dir), StopSignals()
        signals.listen()
        completed = _Rank(RankAttempt(run, signals)).main()
        signals.run_job_handlers()
        if not completed:
            raise SystemExit(EXIT_RESUMABLE)
        signals.release()
        return run.last_results()


class _Rank:
    def __init__(self, attempt: RankAttempt) -> None:
        self.attempt = attempt
        self.step: int | None = None  # known once the job has been built

    def main(self) -> bool:
        """Returns whether the run has completed."""
        attempt = self.attempt
        log_plainly(logging.INFO if attempt.is_supervised or attempt.placement.rank == 0 else logging.WARNING)
        try:
            if attempt.is_supervised:
                Sentry(attempt, to_seconds(attempt.run.config().recovery.hang_timeout)).start()
            world = self._join()
            completed = self._work(world) if attempt.open(world) else True
        except (Exception, SystemExit) as error:
            self._report(error)
            raise
        world.leave()
        return completed

    def _join(self) -> World:
        _import_torch()
        from launcher.core.world import FOR_EVER, World
        from launcher.job.step.devices import choose_device

        attempt, config = self.attempt, self.attempt.run.config()
        device = choose_device(config, attempt.placement, attempt.is_supervised)
        # Under a supervisor, hangs are the watchdog's business: it can tell slow work from none.
        patience = timedelta(seconds=max(60, to_seconds(config.recovery.hang_timeout)))
        return World.join(attempt.run, attempt.placement, device, FOR_EVER if attempt.is_supervised else patience)

    def _work(self, world: World) -> bool:
        from launcher.core.rank import RankSession
        from launcher.job.loop.evaluation import Evaluation
        from launcher.job.loop.loop import Loop

        with ExitStack() as cleanup:
            session = RankSession(self.attempt, world)
            cleanup.callback(session.close)
            work = Evaluation(session, cleanup) if session.config.validation.only else Loop(session, cleanup)
            try:
                completed = work.run()
            finally:
                self.step = work.step
        self.attempt.end(world, completed)
        return completed

    def _report(self, error: BaseException) -> None:
        if self.attempt.is_supervised:  # first, since the supervisor kills the ranks once it knows the cause
            text = f"Error: {error}" if isinstance(error, UserError) else "".join(traceback.format_exception(error))
            with suppress(OSError):
                print(text, file=sys.stderr, flush=True)
        self.attempt.fail(error, self.step)
        if self.attempt.is_supervised:
            os._exit(EXIT_FAILED)  # an orderly exit would wait for loader workers and broken collectives


def _import_torch() -> None:
    """A third of the import's time would go to collecting garbage among objects that all stay."""
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        for name in ("launcher.job.loop.loop", "torch._dynamo"):  # every optimizer imports the second
            importlib.import_module(name)
        gc.freeze()
        gc.enable()

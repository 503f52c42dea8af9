"""What every rank of a Job runs. Unpickling it imports no torch, so its signal handlers are in place before that."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.durations import to_seconds
from launcher.core.attempt import RankAttempt
from launcher.core.hangs import HangReporter
from launcher.core.placement import find_placement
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
        completed = _train(RankAttempt(run, signals, find_placement()))
        signals.run_job_handlers()
        if not completed:
            raise SystemExit(EXIT_RESUMABLE)
        signals.release()
        return run.last_results()


def _train(attempt: RankAttempt) -> bool:
    """Returns whether the run has completed."""
    log_plainly(logging.INFO if attempt.is_supervised or attempt.placement.rank == 0 else logging.WARNING)
    with _reporting(attempt, lambda error: attempt.fail(error, None)):
        if attempt.is_supervised:
            HangReporter(attempt, to_seconds(attempt.run.config().recovery.hang_timeout)).start()
        import_torch()
        from launcher.job.world import join, leave

        world = join(attempt)
    try:
        with _reporting(attempt, lambda error: attempt.fail(error, None)):
            completed = _work(attempt, world) if attempt.open(world) else True
    except BaseException:
        if world.size == 1:  # the caller may train again. With more ranks, this could wait for one that is gone
            leave(world)
        raise
    leave(world)
    return completed


def _work(attempt: RankAttempt, world: World) -> bool:
    from launcher.core.lines import Lines
    from launcher.core.progress import BeatOnLog
    from launcher.core.rank import Rank
    from launcher.core.upgrade import JOB
    from launcher.job.evaluation import Evaluation
    from launcher.job.loop import Loop

    rank = Rank(attempt, world, JOB, Lines("train/", finite_only=True))
    with ExitStack() as cleanup, _reporting(attempt, rank.fail):
        logging.getLogger().addHandler(beat_on_log := BeatOnLog(rank.heartbeat))
        cleanup.callback(logging.getLogger().removeHandler, beat_on_log)
        cleanup.callback(rank.close)
        completed = (Evaluation if rank.config.validation.only else Loop)(rank, beat_on_log, cleanup).run()
    attempt.end(world, completed)
    return completed


@contextmanager
def _reporting(attempt: RankAttempt, fail: Callable[[BaseException], None]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if attempt.is_supervised:  # first, since the supervisor kills the ranks once it knows the cause
            text = f"Error: {error}" if isinstance(error, UserError) else "".join(traceback.format_exception(error))
            with suppress(OSError):
                print(text, file=sys.stderr, flush=True)
        if not attempt.has_failed:
            fail(error)
        if attempt.is_supervised:
            os._exit(EXIT_FAILED)  # an orderly exit would wait for loader workers and broken collectives
        raise


def import_torch() -> None:
    """A third of the import's time would go to collecting garbage among objects that all stay."""
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        for name in ("launcher.job.loop", "torch._dynamo"):  # every optimizer imports the second
            importlib.import_module(name)
        gc.freeze()
        gc.enable()

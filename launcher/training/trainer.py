"""What every rank runs. Unpickling it imports no torch, so its signal handlers are in place before that."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import re
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.backends.attempts import OpenAttempt
from launcher.backends.claims import claim_external
from launcher.backends.processes import node_name
from launcher.backends.scheduler import Allocation
from launcher.errors import EXIT_FAILED, EXIT_RESUMABLE, UserError
from launcher.runs.directory import Run
from launcher.runs.files import is_disk_full, record_event
from launcher.runs.history import Failure
from launcher.runs.logs import log_plainly
from launcher.training.placement import find_placement
from launcher.training.signals import noting_signals

if TYPE_CHECKING:
    from launcher.training.loop import Loop
    from launcher.training.world import World

_LOST_PEER = re.compile(r"(closed|reset) by peer|Broken pipe|remote process exited|Failed to recv|Connection refused")
_HARDWARE = re.compile(r"CUDA (driver )?error(?!: (out of memory|device-side))|NCCL|cuDNN|ECC|Input/output error")

log = logging.getLogger(__name__)


class Trainer:
    """Trains a run from its newest checkpoint. Call it once on every rank, under submitit, srun or torchrun.

    It returns the last validation's results. If it is interrupted, it saves and raises `SystemExit(75)`.
    """

    def __init__(self, run_dir: str | Path) -> None:
        self.run_dir = Run.find(run_dir).path

    def __call__(self) -> dict[str, float]:
        with noting_signals() as signals:
            return _Rank(Run(self.run_dir), signals).main()


class _Rank:
    def __init__(self, run: Run, signals: set[str]) -> None:
        self.run, self.signals = run, signals
        self.placement, self.start_time = find_placement(), time.time()
        self.attempt = int(os.environ.get("LAUNCHER_ATTEMPT", 0))
        self.supervised = self.attempt > 0
        self.own_attempt: OpenAttempt | None = None  # with no supervisor, rank 0 does its work
        self.loop: Loop | None = None

    def main(self) -> dict[str, float]:
        log_plainly(logging.INFO if self.supervised or self.placement.rank == 0 else logging.WARNING)
        try:
            world = self._join()
            completed = self._train(world) if self.attempt else True
        except Exception as error:
            self._report(error)
            raise
        if self.own_attempt:
            self.own_attempt.close()
        if not self.supervised:
            world.barrier()  # a rank that left before the requeue could make SLURM end the job
        world.leave()
        if not completed:
            raise SystemExit(EXIT_RESUMABLE)
        return self.run.last_results()

    def _join(self) -> World:
        _import_torch()
        from launcher.training.world import World

        world = World(self.run, self.run.config(), self.placement, self.supervised)
        if not self.supervised:
            self.attempt = world.from_first(self._open_attempt)
        return world

    def _open_attempt(self) -> int:
        allocation = Allocation() if "SLURM_JOB_ID" in os.environ else None
        submission = claim_external(self.run, allocation.job_id if allocation else None)
        if submission is None:
            log.info("%s has completed. There is nothing to do.", self.run.path)
            return 0
        self.own_attempt = OpenAttempt(
            self.run, submission, self.placement.size, allocation, supervised=False, start_time=self.start_time
        )
        return self.own_attempt.number

    def _train(self, world: World) -> bool:
        from launcher.training.loop import Loop

        self.loop = Loop(self.run, self.attempt, world, self.signals)
        with self.loop:
            completed = self.loop.train()
            signals = set().union(*world.gather(self.signals))
            if world.is_first:
                self._record("completed" if completed else "stopped", signals=sorted(signals))
        return completed

    def _report(self, error: Exception) -> None:
        failure = _describe(error, self.run, self.placement.rank, self.loop.step if self.loop else None)
        if self.attempt:
            self._record("failed", **asdict(failure), signals=sorted(self.signals))
        if self.own_attempt:
            self.own_attempt.close()
        if self.supervised:
            text = "".join(traceback.format_exception(error)) if failure.traceback else f"Error: {failure.message}"
            print(text, file=sys.stderr, flush=True)
            os._exit(EXIT_FAILED)  # an orderly exit would wait for loader workers and broken collectives

    def _record(self, event: str, **fields: Any) -> None:
        record_event(self.run.attempt_file(self.attempt, f"rank-{self.placement.rank}.jsonl"), event, **fields)


def _import_torch() -> None:
    """A third of the import's time would go to collecting garbage among objects that all stay."""
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        for name in ("launcher.training.loop", "torch._dynamo"):  # every optimizer imports the second
            importlib.import_module(name)
        gc.freeze()
        gc.enable()


def _describe(error: Exception, run: Run, rank: int, step: int | None) -> Failure:
    if is_disk_full(error):
        message = (
            f"The disk or quota that holds {run.path} is full. Earlier checkpoints are whole: free space and resume."
        )
        return Failure("error", message, rank, node_name(), step)
    if isinstance(error, UserError):
        return Failure("error", str(error), rank, node_name(), step)
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, FileNotFoundError) and str(run.code()) in str(error):
        message += ". The run's copy of the code has no data beside it: pass the data's path in params."
    distributed = "gloo" in message or type(error).__module__.startswith("torch.distributed")
    kind = "peer" if distributed and _LOST_PEER.search(message) else "crashed"
    # The frames above the job's own code are ours and torch's; the log keeps them.
    own = error.__traceback__
    while own and not own.tb_frame.f_code.co_filename.startswith(str(run.code())):
        own = own.tb_next
    text = "".join(traceback.format_exception(type(error), error, own or error.__traceback__))
    return Failure(kind, message[:2000], rank, node_name(), step, text[-16_000:], bool(_HARDWARE.search(message)))

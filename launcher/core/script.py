"""A script's process as a rank: how it joins its run, and how the run learns of its end. The script owns the rest."""

from __future__ import annotations

import logging
import multiprocessing.util
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist

from launcher.config.durations import to_seconds
from launcher.config.schema import Command, Config, Resources
from launcher.core.attempt import RankAttempt
from launcher.core.digest import exact_digest
from launcher.core.exits import Exit
from launcher.core.failures import RanksApart
from launcher.core.hangs import HangReporter
from launcher.core.lines import lines_of, means
from launcher.core.placement import Placement, find_placement
from launcher.core.rank import Rank
from launcher.core.registry import Scope, State
from launcher.core.signals import StopSignals, keeper_has_sent_term
from launcher.core.steering import SteeredOptimizer
from launcher.core.torch_internals import is_flattened, own_part
from launcher.core.trainings import Trainings, take_up_training
from launcher.core.world import World
from launcher.errors import UserError, suggestion
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.files import write_json

LEAVING_TIME = timedelta(seconds=30)  # for all ranks to leave a loop early

_END_OF_EPOCH = "at the end of an epoch"
_OUTSIDE = "outside its loop"

log = logging.getLogger(__name__)


class ScriptRank(Rank):
    """It does at once what is due after a step, and ends with `end_loop`, with `leave_loop`, or by raising."""

    current: ClassVar[ScriptRank | None] = None
    start: ClassVar[str]  # of this process, whose trainings are attempts of their own if nothing supervises it

    def __init__(self, run: Run, kind: str) -> None:
        if ScriptRank.current:
            ScriptRank.current._give_way()
        else:
            ScriptRank.start = uuid.uuid4().hex
        placement = _place_in_script()
        if protocol.ATTEMPT not in os.environ and placement.rank == 0:
            _make_if_missing(run)
        world = World.meet(run, placement)
        attempt = RankAttempt(run, StopSignals(), placement)
        attempt.open(world, even_if_completed=True)
        if run.rank_file(attempt.number, placement.rank).exists():
            attempt.record(protocol.Rejoined())
        try:
            take_up_training(attempt, world, ScriptRank.start)
        except Exception as error:
            attempt.fail(error, None)
            raise
        super().__init__(attempt, world, kind)
        self.has_ended = self._has_stopped = self._has_left_early = False
        self._steps_of_final_weights: int | None = None
        self._last_result: tuple[float | None, str] = None, ""  # that nothing has judged, and its weights
        self.close_loop: Callable[[], None] = self.leave_loop  # for one that something still holds as the process exits
        if attempt.is_supervised:
            HangReporter(attempt, to_seconds(self.config.recovery.hang_timeout)).start()
        self.signals.listen(script_handlers=True)
        self._messages, self._exit = _Messages(world.is_first), Exit()
        ScriptRank.current = self
        # Like atexit, but also in a process that multiprocessing has started, and never in a forked child.
        self.at_exit = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)

    @classmethod
    def join(cls, kind: str) -> ScriptRank | None:
        """Makes this process a rank of its run, or returns None outside one."""
        if path := os.environ.get(protocol.RUN):
            return cls(Run(Path(path).expanduser().resolve()), kind)
        if _place_in_script().rank == 0:
            print(f"launcher saves nothing: this is not `launcher run`, and {protocol.RUN} is unset.", file=sys.stderr)
        return None

    def restore(self) -> None:
        """A script chooses its device itself, so that is told by where its parameters are."""
        gpu = next((each.device for each in self.registry.parameters() if each.is_cuda), None)
        if gpu is None and torch.cuda.is_initialized():
            gpu = torch.device("cuda", torch.cuda.current_device())
        self.world.device = gpu or torch.device("cpu")
        super().restore()

    def begin(self, total_steps: int | None, survivors_save: bool = True) -> None:
        if dist.is_initialized() and dist.get_world_size() != self.world.size:
            raise UserError(
                f"The process group has {dist.get_world_size()} ranks, of which the Session knew nothing when it was "
                "made. Make it after init_process_group()."
            )
        if self.saved.get("steps_before", self.attempt.steps_before) != self.attempt.steps_before:
            raise UserError(
                f"{self.run.checkpoint(self.step)} is of a later training of its command, so no branch can start there."
            )
        self.register("steps_before", State(lambda: self.attempt.steps_before), Scope.RUN)
        super().begin(total_steps, survivors_save)

    def steer(self, optimizers: Mapping[str, Any], schedulers: Collection[Any]) -> None:
        """Gives restored optimizers the settings that `resume` has changed. A single one is called `default`."""
        named = dict(zip(["default"], optimizers.values(), strict=True)) if len(optimizers) == 1 else optimizers
        steered = [SteeredOptimizer(name, optimizer, schedulers) for name, optimizer in named.items()]
        if self.world.is_first:
            write_json(self.run.script_optimizers, {each.name: each.settings() for each in steered}, durable=False)
        for each in steered:
            if self.config.command and (wanted := self.config.command.optimizers.get(each.name)):
                each.apply(wanted.model_dump(mode="json"), self.progress.remark)

    def log(self, values: Mapping[str, Any]) -> None:
        super().log(values)
        if self.has_ended:
            self._write_alone()

    def log_at(self, step: int, values: dict[str, float]) -> None:
        super().log_at(step, values)
        if self.has_ended:
            self._write_alone()

    def end_step(self, epoch: int | None = None, moment: str | None = "step") -> None:
        """Logs and saves if due. After a signal to any rank, it saves and raises `SystemExit(75)`."""
        if self.step > len(self.attempt.steps):
            raise UserError(
                f"A training that had ended after {len(self.attempt.steps)} steps goes on now, but later ones have "
                "begun. Keep its length, or start a new run."
            )
        write, save, stop = self.after_step(None, epoch, moment)
        if stop:
            self.signals.announce_stop()
        if write or save:
            self.write_lines()
        if save:
            self.save(is_last=stop)
        if stop:
            self._stop()

    def announce_end_of_epoch(self) -> None:
        """Tells the other ranks that the epoch's steps are done, since the script may work on before `end_epoch`."""
        if not self.has_ended:
            self.stopwatch.switch("validation")
            self.voting.announce(_END_OF_EPOCH, self.step)

    def end_epoch(self) -> None:
        self._meet_at(_END_OF_EPOCH)

    def end_loop(self, save: bool = True) -> None:
        """Saves and writes the results once the loop has run out. The script may go on after it."""
        self._meet_at("at the end of its loop")
        if (name := self.best.goal.name) and any(self.world.gather(self.has_result)):
            save |= self.judge_result()
        if name and self.best.step is None and self.world.is_first:
            hint = suggestion(name, self.latest_metrics())
            self.progress.remark(f"checkpoint.best: the loop has logged no value of {name}. {hint}")
        if save:
            self.save(is_last=True, is_final=True)
        if any(self.world.gather(self.signals.received())):
            self.signals.announce_stop()
            self._stop()
        self.finish(self.latest_metrics())
        self._note_end(self.step)
        self.world.barrier()
        self.world.leave()
        self._let_go()
        self._end()

    def leave_loop(self, steps: int | None = None) -> None:
        """After `break` or an exception, which look alike from here. The step may be half done.

        With `steps`, the weights that the script ends with are kept for `export`, as those after so many.
        """
        if self.has_ended:
            return
        self._has_left_early, self._steps_of_final_weights = True, steps
        self.voting.announce(_OUTSIDE, self.step)
        if self.has_result and self.world.is_first:  # as in `if accuracy > target: break`
            logged = lines_of([self.lines.ended]).get(self.step, {}) | means(self.lines.means.read())
            self._last_result = logged.get(self.best.goal.name), self._digest_of_weights()
        if self.rescue:  # now, since what the script does next may hang or change the state
            self.rescue.save(is_final=False)
        with suppress(OSError):  # the error that has ended the loop must not be hidden
            self._note_end(steps or self.step)
        self._end()

    def _note_end(self, step: int | None, has_exited: bool = False) -> None:
        if self.world.is_first and not self.attempt.is_repeating and self.run.identity() == self.attempt.identity:
            Trainings(self.run).note_end(None if step is None else self.attempt.steps_before + step, has_exited)

    def _give_way(self) -> None:
        """To the process's next training. The attempt goes on, unless this process has opened it."""
        if self._has_stopped or self.signals.noted:
            raise SystemExit(protocol.EXIT_RESUMABLE)
        if not self.has_ended:
            raise UserError(
                "A run has one Session or callback at a time, and this process has one whose loop has not ended. "
                "Give it all the state."
            )
        self.at_exit.cancel()
        self._exit.close()
        self._write_alone()
        self.checkpointer.wait()
        self.close()
        if not self.attempt.is_supervised:
            self.attempt.end_alone(completed=True)
        self._messages.hide()
        ScriptRank.current = None

    def _meet_at(self, place: str) -> None:
        """Waits for the other ranks at the end of an epoch or of the loop, and writes that step's line."""
        self.voting.meet_at(place, self.step)
        self.progress.tick(self.step)
        self.checkpointer.raise_if_failed()
        self.lines.end(self.step)
        self.write_lines()

    def _write_alone(self) -> None:
        """For after the loop, when the other ranks may be gone."""
        if self.has_begun:
            self.lines.end(self.step)
            self.write_lines(is_alone=True)
            self.progress.report()

    def _stop(self) -> NoReturn:
        self.finish(None)
        self.attempt.end(self.world, completed=False)
        self.world.leave()
        self.has_ended = self._has_stopped = True
        self._let_go()
        self.signals.run_job_handlers()
        raise SystemExit(protocol.EXIT_RESUMABLE)

    def _let_go(self) -> None:
        """Of the script's objects, once they are saved: a loader's workers end when that is freed."""
        self.registry.entries.clear()
        self.is_accumulating, self.close_loop = bool, lambda: None
        if rescue := self.rescue:
            self.rescue = None
            rescue.resign(self.step)

    def _end(self) -> None:
        self.has_ended = True
        if self.has_begun:
            self.stopwatch.switch("validation")
            self.progress.tick(self.step)
        self.signals.release()

    def _at_exit(self) -> None:
        ScriptRank.current = None
        error, has_returned = self._exit.outcome()
        try:
            if error is None:
                self.close_loop()
            # Without a keeper to see its exit code, only a script that has come to its last line has left by `break`.
            is_sure = has_returned or self.attempt.is_supervised or not self._has_left_early
            is_done = self.has_begun and is_sure and not (error or self._has_stopped)
            if is_done:
                self._complete()
                self._note_end(self._steps_of_final_weights or self.step, has_exited=True)
            elif self._has_left_early:
                self._note_end(None)
            if not isinstance(error, Exception):
                self.checkpointer.wait()
                self.progress.report()
                self.close()
                # A script that exits after TERM, from a handler of its own, may have more to do.
                self.attempt.end_alone(completed=is_done and not keeper_has_sent_term())
        except Exception as other:
            traceback.print_exception(error := other)
        if isinstance(error, Exception):
            self.fail(error)
        self.signals.release()
        self._messages.hide()

    def _complete(self) -> None:
        self._write_alone()
        # Under the first FSDP, rank 0 could not read the weights by itself.
        if (steps := self._steps_of_final_weights) is not None and not any(
            map(is_flattened, self.registry.parameters())
        ):
            self.checkpointer.wait()
            if not self.registry.sharded_parameters() or self._have_all_left():
                value, weights = self._last_result
                self.checkpointer.save_final_weights(
                    steps, value if value is not None and weights == self._digest_of_weights() else None
                )
        self.write_results(self.latest_metrics())

    def _digest_of_weights(self) -> str:
        return exact_digest([own_part(each) for each in self.registry.parameters()])

    def _have_all_left(self) -> bool:
        """If not, the others fail or hang with their own errors, and the run does not complete."""
        with suppress(RanksApart, dist.DistError):
            self.voting.meet_at(_OUTSIDE, self.step, LEAVING_TIME)
            return True
        return False


class _Messages(logging.StreamHandler):
    """Prints launcher's own log messages, and leaves the script's logging as it is. Most ranks show only errors."""

    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s launcher: %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._ours = logging.getLogger("launcher")
        self._ours.addHandler(self)
        self._ours.setLevel(logging.INFO if is_first else logging.ERROR)
        self._ours.propagate = False

    def hide(self) -> None:
        self._ours.removeHandler(self)
        self._ours.setLevel(logging.NOTSET)
        self._ours.propagate = True


def _place_in_script() -> Placement:
    """A script may have started its ranks in any way. So its process group counts, or else torchrun's variables."""
    rank, size = 0, 1
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return find_placement()._replace(rank=rank, size=size)


def _make_if_missing(run: Run) -> None:
    """Makes the run directory for a script that was started by hand, with LAUNCHER_RUN set."""
    if run.exists():
        return
    if run.path.exists() and (not run.path.is_dir() or any(run.path.iterdir())):
        raise UserError(f"{protocol.RUN} names {run.path}, which is not a run. Name a run, or a new folder.")
    command = Command(words=sys.orig_argv, folder=Path.cwd())
    Run.create(run.path, Config(command=command, resources=Resources(local=True)))

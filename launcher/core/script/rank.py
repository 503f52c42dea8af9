"""A script's process as a rank of a run. `Session` and the callbacks say what the state is; this does the rest."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist

from launcher.config.schema import Command, Config, Resources
from launcher.core.attempt import RankAttempt
from launcher.core.plain_state import as_plain
from launcher.core.rank import RankSession
from launcher.core.script.best import Best
from launcher.core.script.lines import LineWriter
from launcher.core.script.means import Means, Sums, as_floats
from launcher.core.script.messages import hide_messages, show_messages
from launcher.core.script.peers import Peers, place_in_script
from launcher.core.script.schedule import Schedule
from launcher.core.script.steering import SteeredOptimizer
from launcher.core.script.voting import ScriptVote, Voting
from launcher.core.signals import StopSignals, keeper_has_sent_term
from launcher.errors import UserError, suggestion
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.files import write_json

_END_OF_EPOCH = "at the end of an epoch"


class State(NamedTuple):
    shared: dict[str, Any]  # rank 0's is saved
    own: dict[str, Any]  # each rank's is saved
    is_a_copy: bool = False  # so that training cannot change it while it is written


class ScriptRank:
    """Every rank calls `load`, `begin`, `after_step` and `log` as it goes, and `finish` or `leave_loop`."""

    current: ClassVar[ScriptRank | None] = None

    def __init__(self, run: Run, kind: str) -> None:
        if ScriptRank.current:
            raise UserError("A run has one Session or callback, and this process has made one. Give it all the state.")
        self.run, self.kind = run, kind
        self.step = 0  # the finished steps; the loop keeps it up to date
        self.has_begun = self.has_ended = self._has_stopped = False
        self._means = Means()
        self._unlogged: Sums | None = None  # the checkpoint's sums, which had no line yet
        self._save_is_due = False
        self.signals, self.peers = StopSignals(), Peers.find()
        self._voting = Voting(self.peers)
        if protocol.ATTEMPT not in os.environ:
            self.peers.from_first(lambda: _make_if_missing(run))
        self._attempt = RankAttempt(run, self.signals, self.peers.rank, self.peers.size)
        self._attempt.open(self.peers, even_if_completed=True)
        self._session = session = RankSession(self._attempt, self.peers, beat_on_log=False)
        self.config, self.progress, self.stopwatch = session.config, session.progress, session.stopwatch
        self._best = Best(self.config.checkpoint) if self.config.checkpoint.best else None
        self.signals.listen(script_handlers=True)
        self._log_handler = show_messages(self.peers.is_first)
        ScriptRank.current = self
        # Like atexit, but also in a process that multiprocessing has started, and never in a forked child.
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=100)

    @classmethod
    def join(cls, kind: str) -> ScriptRank | None:
        """Makes this process a rank of its run, or returns None outside one. `kind` names who writes checkpoints."""
        if path := os.environ.get(protocol.RUN):
            return cls(Run(Path(path).expanduser().resolve()), kind)
        if place_in_script()[0] == 0:
            print(f"launcher saves nothing: this is not `launcher run`, and {protocol.RUN} is unset.", file=sys.stderr)
        return None

    def load(self) -> dict[str, Any] | None:
        """The newest whole checkpoint, or None for a run that has never saved."""
        saved = self._session.load_checkpoint()
        if saved is None:
            return None
        self.step = saved["step"]
        if saved.get("kind") != self.kind:
            raise UserError(
                f"{self.checkpoint} was saved by {saved.get('kind', 'a Job')}, not by {self.kind}. Start a new run."
            )
        if own := self.own_part(saved):
            self._unlogged = own["unlogged"]
        if self._best and self.peers.is_first:
            self._best.restore(saved, self.run)
        return saved

    def load_again(self) -> dict[str, Any]:
        return self._session.mapped.load(self.checkpoint)

    @property
    def checkpoint(self) -> Path:
        return self.run.checkpoint(self.step)

    def own_part(self, saved: Mapping[str, Any]) -> dict[str, Any] | None:
        """This rank's part of a checkpoint, or None if that was saved on another number of ranks."""
        return saved["ranks"][self.peers.rank] if len(saved["ranks"]) == self.peers.size else None

    def begin(self, total_steps: int | None, state: Callable[[], State]) -> None:
        """Ends the start-up. `state` will be called on all ranks at once."""
        if dist.is_initialized() and place_in_script() != (self.peers.rank, self.peers.size):
            raise UserError(
                f"The process group has {dist.get_world_size()} ranks, of which the Session knew nothing when it was "
                "made. Make it after init_process_group()."
            )
        self._session.begin(self.step, total_steps, self.step + 1 if self.step else 0)
        if self._unlogged is not None:
            self._means.sums = self._unlogged  # which drops what the script has logged again above its loop
        self._state, self._schedule = state, Schedule(self.config, self.step)
        self._lines = LineWriter(self._means, self._session, self.step)
        self.has_begun = True

    def steer(self, optimizers: Mapping[str, Any], schedulers: Collection[Any]) -> None:
        """Gives restored optimizers the settings that `resume` has changed. A single one is called `default`."""
        named = dict(zip(["default"], optimizers.values(), strict=True)) if len(optimizers) == 1 else optimizers
        steered = [SteeredOptimizer(name, optimizer, schedulers) for name, optimizer in named.items()]
        if self.peers.is_first:
            write_json(self.run.script_optimizers, {each.name: each.settings() for each in steered}, durable=False)
        for each in steered:
            if self.config.command and (wanted := self.config.command.optimizers.get(each.name)):
                each.apply(wanted.model_dump(mode="json"), self.progress.remark)

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds to the means of the next line."""
        self._means.add(values)
        if self._best and self._best.goal.name in values and self.has_begun:
            self._best.note_logged()
        if self.has_ended and self.has_begun:
            self._lines.write_alone(self.step)

    def log_at(self, step: int, values: Mapping[str, Any]) -> None:
        """Puts rank 0's values on a step's line as they are."""
        if self.peers.is_first:
            self._means.put(step, values)
        if self._best and self._best.goal.name in values and self.has_begun:
            self._best.note_logged(step)
        if self.has_ended and self.has_begun:
            self._lines.write_alone(self.step)

    def is_save_due_at(self, epoch: int) -> bool:
        every = self.config.checkpoint.every_epochs
        return every is not None and epoch % every == 0

    def after_step(self, is_accumulating: Callable[[], bool] = bool, save: bool = False) -> None:
        """Logs and saves if due. After a signal to any rank, it saves and raises `SystemExit(75)`."""
        # A single rank has nobody to agree with, so it need not wait for the next vote.
        is_signalled = self.signals.noted and self.peers.size == 1
        # With checkpoint.best it votes at every step: the weights of a best result must be saved before they change.
        if save or self.step >= self._schedule.next_vote or is_signalled or self._best:
            self._vote(is_accumulating, save)

    def announce_end_of_epoch(self) -> None:
        """Tells the other ranks that the epoch's steps are done, since the script may work on before `after_epoch`."""
        if not self.has_ended:
            self.stopwatch.switch("validation")
            self._voting.announce(_END_OF_EPOCH, self.step)

    def after_epoch(self) -> None:
        self._meet_at(_END_OF_EPOCH)

    def finish(self, save: bool = True) -> None:
        """Saves and writes the results once the loop has run out. The script may go on after it."""
        self._meet_at("at the end of its loop")
        if self._best and any(self.peers.gather(self._best.has_result)):
            save |= self._is_best(self._best, is_accumulating=False)
        if self._best and self._best.step is None and self.peers.is_first:
            hint = suggestion(self._best.goal.name, self._session.latest_metrics())
            self.progress.remark(f"checkpoint.best: the loop has logged no value of {self._best.goal.name}. {hint}")
        if save:
            self._save(is_last=True)
        if any(self.peers.gather(self.signals.received())):
            self._stop()
        self._session.finish(self.step, self._session.latest_metrics())
        self.peers.barrier()
        self.peers.leave()
        self._end()

    def leave_loop(self) -> None:
        """Ends the loop after `break` or an exception, without a save, since the step may be half done."""
        if not self.has_ended:
            self._voting.announce("outside its loop", self.step)
            self._end()

    def _close(self) -> None:
        """Records how the script has ended, as the process exits."""
        ScriptRank.current = None
        error = sys.exception() or getattr(sys, "last_value", None)  # in multiprocessing's process; in the main one
        has_done_all = self.has_begun and not (error or self._has_stopped)
        if self.has_begun and not self._has_stopped:
            with suppress(Exception):  # the error may be a full disk, or a GPU's
                self._lines.write_alone(self.step)
        if has_done_all:
            self._session.write_results(self.step, self._session.latest_metrics())
        self._session.close()
        if isinstance(error, Exception):
            self._attempt.fail(error, self.step if self.has_begun else None)
        else:
            # A script that exits after TERM, from a handler of its own, may have more to do.
            self._attempt.end_alone(completed=has_done_all and not keeper_has_sent_term())
        self.signals.release()
        hide_messages(self._log_handler)

    def _vote(self, is_accumulating: Callable[[], bool], save: bool) -> None:
        """Agrees with the other ranks on what is due after this step, and does it."""
        step = self.step
        self._session.finished_step(step)
        vote = self._voting.agree(self._own_vote(is_accumulating, save))
        save = vote.stop or vote.save
        if self._best and vote.has_result:
            self._end_line()
            save |= self._is_best(self._best, vote.is_accumulating)
        if save or vote.write:
            self._lines.write(step)
        must_wait = save and vote.is_accumulating  # for the update, so the next step votes again
        if save and not must_wait:
            self._save(is_last=vote.stop)
            if vote.stop:
                self._stop()
        self._schedule.plan(step, 1 if must_wait else vote.stride)

    def _own_vote(self, is_accumulating: Callable[[], bool], save: bool) -> ScriptVote:
        step, schedule = self.step, self._schedule
        own = self._session.vote()
        self._save_is_due |= save or own.save or step >= schedule.next_save
        if step >= schedule.next_line:
            self._means.end_line(step)
        write, stride = self._lines.is_due(), schedule.proposed_stride(step)
        has_result = self._best is not None and self._best.has_result
        place = f"after step {step}"
        return ScriptVote(place, own.stop, self._save_is_due, write, is_accumulating(), has_result, stride)

    def _is_best(self, best: Best, is_accumulating: bool) -> bool:
        """Whether the result that has just been written is the best so far. All ranks call it."""
        best.has_result = False
        value = self._session.latest_metrics().get(best.goal.name)
        return self.peers.from_first(lambda: best.judge(self.step, value, is_accumulating, self.progress.remark))

    def _meet_at(self, place: str) -> None:
        """Waits for the other ranks at the end of an epoch or of the loop, and writes that step's line."""
        self._voting.meet_at(place, self.step)
        self._session.finished_step(self.step)
        self._end_line()

    def _end_line(self) -> None:
        self._means.end_line(self.step)
        self._lines.write(self.step)

    def _save(self, is_last: bool) -> None:
        self._save_is_due = False
        with self.stopwatch.phase("saving"):
            shared, own, is_a_copy = self._state()
            ranks = self.peers.gather_tensors_on_first(as_plain(own | {"unlogged": as_floats(self._means.sums)}))
            state = {"kind": self.kind, "step": self.step, **shared, "ranks": ranks}
            if self._best:
                state["best"] = self._best.state_dict()
            self._session.save(state, self._best.step if self._best else None, is_last=is_last or is_a_copy)

    def _stop(self) -> None:
        self._session.finish(self.step, None)
        self._attempt.end(self.peers, completed=False)
        self.peers.leave()
        self.has_ended = self._has_stopped = True
        del self._state
        self.signals.run_job_handlers()
        raise SystemExit(protocol.EXIT_RESUMABLE)

    def _end(self) -> None:
        self.has_ended = True
        if self.has_begun:
            del self._state  # it holds the script's loader, whose workers end when that is freed
            self.stopwatch.switch("validation")
            self.progress.tick(self.step)
        self.signals.release()


def _make_if_missing(run: Run) -> None:
    """Makes the run directory for a script that was started by hand, with LAUNCHER_RUN set."""
    if run.exists():
        return
    if run.path.exists() and (not run.path.is_dir() or any(run.path.iterdir())):
        raise UserError(f"{protocol.RUN} names {run.path}, which is not a run. Name a run, or a new folder.")
    command = Command(words=sys.orig_argv, folder=Path.cwd())
    Run.create(run.path, Config(command=command, resources=Resources(local=True)))

"""A script's process as a rank of a run. `Session` and the callbacks say what the state is; this does the rest."""

from __future__ import annotations

import logging
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist

from launcher.config.schema import Command, Config, Resources
from launcher.errors import UserError, suggestion
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from launcher.session.attempt import RankAttempt
from launcher.session.failures import RanksApart
from launcher.session.plain_state import as_plain
from launcher.session.rank import RankSession
from launcher.session.script.best import Best
from launcher.session.script.means import Means, Sums, as_floats, means_of
from launcher.session.script.peers import Peers, place_in_script
from launcher.session.script.schedule import Schedule
from launcher.session.script.steering import SteeredOptimizer
from launcher.session.signals import StopSignals, keeper_has_sent_term

WRITE_SECONDS = 1.0  # lines that come faster are written together

_END_OF_EPOCH = "at the end of an epoch"


class State(NamedTuple):
    shared: dict[str, Any]  # rank 0's is saved
    own: dict[str, Any]  # each rank's is saved
    is_a_copy: bool = False  # so that training cannot change it while it is written


class Ballot(NamedTuple):
    place: str  # where the rank is in its loop
    stop: bool = False
    save: bool = False
    write: bool = False  # the lines of metrics
    is_accumulating: bool = False
    stride: int = 1
    has_result: bool = False  # whether it has logged that of checkpoint.best since the last vote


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
        self._unlogged: Sums | None = None  # as saved
        self._save_is_due = self._has_announced = False
        self.signals, self.peers = StopSignals(), Peers.find()
        if protocol.ATTEMPT not in os.environ:
            self.peers.from_first(lambda: _make_if_missing(run))
        self._attempt = RankAttempt(run, self.signals, self.peers.rank, self.peers.size)
        self._attempt.open(self.peers, even_if_completed=True)
        self._session = session = RankSession(self._attempt, self.peers, beat_on_log=False)
        self.config, self.progress, self.stopwatch = session.config, session.progress, session.stopwatch
        self._best = Best(self.config.checkpoint) if self.config.checkpoint.best else None
        self._has_result = False
        self._result_step: int | None = None  # if it was put on a line of its own step
        self.signals.listen(script_handlers=True)
        self._log_handler = _show_our_log(self.peers.is_first)
        ScriptRank.current = self
        # Like atexit, but also in a process that multiprocessing has started, and never in a forked child.
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=100)

    @classmethod
    def join(cls, kind: str) -> ScriptRank | None:
        """None outside a run. `kind` names what writes the checkpoints."""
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
        """None if the checkpoint is of another number of ranks."""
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
            self._means.sums = self._unlogged  # what the script has logged so far, it had logged before
        self._state, self._schedule = state, Schedule(self.config, self.step)
        self._last_write = (self.step, time.perf_counter())
        self.has_begun = True

    def steer(self, optimizers: Mapping[str, Any], schedulers: Collection[Any]) -> None:
        """Call it once they are restored. A single optimizer is called `default`, as a Job's is."""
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
            self._has_result, self._result_step = True, None
        if self.has_ended:
            self._write_own_lines()

    def log_at(self, step: int, values: Mapping[str, Any]) -> None:
        """Puts rank 0's values on a step's line as they are."""
        if self.peers.is_first:
            self._means.put(step, values)
        if self._best and self._best.goal.name in values and self.has_begun:
            self._has_result, self._result_step = True, step
        if self.has_ended:
            self._write_own_lines()

    def is_save_due_at(self, epoch: int) -> bool:
        every = self.config.checkpoint.every_epochs
        return every is not None and epoch % every == 0

    def after_step(self, is_accumulating: Callable[[], bool] = bool, save: bool = False) -> None:
        """Logs and saves if due. After a signal to any rank, it saves and raises `SystemExit(75)`."""
        # A single rank has nobody to agree with, so it need not wait for the next vote.
        is_signalled = self.signals.noted and self.peers.size == 1
        # Any step's result may be the best, and its weights last only until the next.
        if save or self.step >= self._schedule.next_vote or is_signalled or self._best:
            self._vote(is_accumulating, save)

    def announce_end_of_epoch(self) -> None:
        """For a loop with work of its own between an epoch's last step and `after_epoch`."""
        if not self.has_ended:
            self.stopwatch.switch("validation")
            self._announce(_END_OF_EPOCH)

    def after_epoch(self) -> None:
        self._meet_at(_END_OF_EPOCH)
        self._session.finished_step(self.step)
        self._means.end_line(self.step)
        self._write_lines()

    def finish(self, save: bool = True) -> None:
        """Ends a loop that has come to its end. What the script does next is its own business."""
        self._meet_at("at the end of its loop")
        self._session.finished_step(self.step)
        self._means.end_line(self.step)
        self._write_lines()
        if self._best and any(self.peers.gather(self._has_result)):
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
        """After `break` or an exception. Neither saves, since the step may be half done."""
        if not self.has_ended:
            self._announce("outside its loop")
            self._end()

    def _close(self) -> None:
        """Records how the script has ended, as the process exits."""
        ScriptRank.current = None
        error = sys.exception() or getattr(sys, "last_value", None)  # in multiprocessing's process; in the main one
        has_done_all = self.has_begun and not (error or self._has_stopped)
        if not self._has_stopped:
            with suppress(Exception):  # the error may be a full disk, or a GPU's
                self._write_own_lines()
        if has_done_all:
            self._session.write_results(self.step, self._session.latest_metrics())
        self._session.close()
        if isinstance(error, Exception):
            self._attempt.fail(error, self.step if self.has_begun else None)
        else:
            # A script that exits after TERM, from a handler of its own, may have more to do.
            self._attempt.end_alone(completed=has_done_all and not keeper_has_sent_term())
        self.signals.release()
        _hide_our_log(self._log_handler)

    def _vote(self, is_accumulating: Callable[[], bool], save: bool) -> None:
        self._session.finished_step(self.step)
        step, schedule, own = self.step, self._schedule, self._session.vote()
        self._save_is_due |= save or own.save or step >= schedule.next_save
        if step >= schedule.next_line:
            self._means.end_line(step)
        write = self._means.has_lines and time.perf_counter() > self._last_write[1] + WRITE_SECONDS
        stride = schedule.proposed_stride(step)
        ballot = Ballot(
            f"after step {step}", own.stop, self._save_is_due, write, is_accumulating(), stride, self._has_result
        )
        ballots = self._agree(self.peers.gather(ballot))
        stop = any(each.stop for each in ballots)
        save = stop or any(each.save for each in ballots)
        if self._best and any(each.has_result for each in ballots):
            self._means.end_line(step)
            self._write_lines()
            save |= self._is_best(self._best, any(each.is_accumulating for each in ballots))
        must_wait = save and any(each.is_accumulating for each in ballots)
        if save or any(each.write for each in ballots):
            self._write_lines()
        if save and not must_wait:
            self._save(is_last=stop)
            if stop:
                self._stop()
        schedule.plan(step, 1 if must_wait else min(each.stride for each in ballots))

    def _is_best(self, best: Best, is_accumulating: bool) -> bool:
        """Judges the result that has just been written. All ranks call it."""

        def judge() -> bool:
            if is_accumulating or self._result_step not in (None, self.step):
                self.progress.remark(
                    f"checkpoint.best passes over a {best.goal.name} that comes while gradients accumulate, "
                    "since nothing can be saved then. Validate right after an update."
                )
                return False
            return best.note(self.step, self._session.latest_metrics().get(best.goal.name))

        self._has_result = False
        return self.peers.from_first(judge)

    def _announce(self, place: str) -> None:
        """Says where this rank will wait next, so that one which expects it elsewhere does not wait for ever."""
        if not self._has_announced:
            self._has_announced = True
            with suppress(dist.DistError):  # rank 0 has gone, which the next wait would report
                self.peers.announce(Ballot(f"{place}, after step {self.step}"))

    def _meet_at(self, place: str) -> None:
        self._announce(place)
        self._has_announced = False
        self._agree(self.peers.collect())

    def _agree(self, ballots: list[Ballot]) -> list[Ballot]:
        for rank, ballot in enumerate(ballots):
            if ballot.place != ballots[0].place:
                raise RanksApart(
                    f"Rank 0 is {ballots[0].place}, but rank {rank} is {ballot.place}. "
                    "All ranks must take the same steps, and leave a loop together."
                )
        return ballots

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

    def _write_lines(self) -> None:
        lines = means_of(self.peers.gather_on_first(self._means.take_lines()))
        (step, since), now = self._last_write, time.perf_counter()
        self._last_write = (self.step, now)
        if lines and self.step > step:
            lines[max(lines)].setdefault("speed/step_seconds", (now - since) / (self.step - step))
        self._session.log_lines(lines)

    def _write_own_lines(self) -> None:
        """After the loop, when the other ranks may be gone."""
        if self.has_begun:
            self._means.end_line(self.step)
            self._session.log_lines(means_of([self._means.take_lines()]))
            self.progress.report()

    def _end(self) -> None:
        self.has_ended = True
        if self.has_begun:
            del self._state  # it holds the script's loader, whose workers end when that is freed
            self.stopwatch.switch("validation")
            self.progress.tick(self.step)
        self.signals.release()


def _make_if_missing(run: Run) -> None:
    """For a script that is started by hand, with the run's variable set."""
    if (run.path / "config.json").exists():
        return
    if run.path.exists() and (not run.path.is_dir() or any(run.path.iterdir())):
        raise UserError(f"{protocol.RUN} names {run.path}, which is not a run. Name a run, or a new folder.")
    command = Command(words=sys.orig_argv, folder=Path.cwd())
    Run.create(run.path, Config(command=command, resources=Resources(local=True)))


def _show_our_log(is_first: bool) -> logging.Handler:
    """The script's own logging is left as it is."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s launcher: %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours = logging.getLogger("launcher")
    ours.addHandler(handler)
    ours.setLevel(logging.INFO if is_first else logging.ERROR)
    ours.propagate = False
    return handler


def _hide_our_log(handler: logging.Handler) -> None:
    ours = logging.getLogger("launcher")
    ours.removeHandler(handler)
    ours.setLevel(logging.NOTSET)
    ours.propagate = True

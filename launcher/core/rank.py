"""One rank of any run. A Job's loop, a Session and both callbacks are written on this."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from launcher.config.durations import to_seconds
from launcher.config.section import Key
from launcher.core import checkpoints
from launcher.core.attempt import RankAttempt
from launcher.core.checkpointer import Checkpointer
from launcher.core.checkpoints import MappedCheckpoints
from launcher.core.lines import METRICS, Lines, joined_states, lines_of
from launcher.core.metrics import MetricsWriter, finite_or_none
from launcher.core.nested import from_plain
from launcher.core.progress import ProgressReporter, Stopwatch
from launcher.core.registry import Registry, Scope, State, with_differences
from launcher.core.rescue import Rescue
from launcher.core.torch_internals import is_flattened, is_sharded
from launcher.core.vote import Schedule, Vote, Voting
from launcher.core.world import World
from launcher.errors import UserError
from launcher.runs import rehearsal
from launcher.runs.events import read_events
from launcher.runs.heartbeat import Heartbeat
from launcher.slurm.environment import node_name

WRITE_SECONDS = 1.0  # lines that come faster are written together

log = logging.getLogger(__name__)


class Due(NamedTuple):
    """What all ranks are to do after a step, in this order."""

    write: bool = False
    save: bool = False
    stop: bool = False


_NOTHING = Due()


class Rank:
    """Its life reads from top to bottom. All ranks make the same calls, but for `log`, and only rank 0 writes."""

    def __init__(self, attempt: RankAttempt, world: World, kind: str, lines: Lines | None = None) -> None:
        """`kind` names the loop. No other can go on from its checkpoints."""
        self.attempt, self.world, self.kind = attempt, world, kind
        self.run, self.signals, self.config = attempt.run, attempt.signals, attempt.run.config()
        self.step = 0  # the finished steps; the loop keeps it up to date
        self.has_begun = False
        self.heartbeat = Heartbeat(self.run, to_seconds(self.config.recovery.hang_timeout))
        self.heartbeat.beat()
        self.stopwatch = Stopwatch(self._seconds_since_start() if world.is_first else 0.0)
        self.progress = ProgressReporter(attempt, world.is_first, self.heartbeat, self.stopwatch)
        self.registry, self.lines, self.voting = Registry(world), lines or Lines(), Voting(world)
        self.checkpointer = Checkpointer(attempt, world, self.registry, self.progress, self.config.checkpoint, kind)
        self.best = self.checkpointer.best
        self.rescue: Rescue | None = None
        self._rehearsal: Any = None  # under `launcher verify`
        self.saved: dict[str, Any] = {}  # this rank's view of the checkpoint, in the plain form, until `begin`
        self.has_same_ranks = False  # as that checkpoint
        self.is_accumulating: Callable[[], bool] = bool  # whether a save must wait for the next update
        self._mapped = MappedCheckpoints()
        self._writer: MetricsWriter | None = None
        self._save_is_due = False
        self._result: tuple[int | None] | None = None  # of checkpoint.best, to be judged: the step that it was put at
        attempt.nodes = world.gather(node_name())
        self.register(METRICS, self.lines.state(), Scope.PER_RANK)
        best = State(self.best.state_dict, lambda saved: self.best.restore(saved, self.step), is_copy=True)
        self.register("best", best, Scope.REPLICATED)

    def register(self, key: str | Key, thing: Any, scope: Scope) -> None:
        """Makes something a part of every checkpoint, under that key. See `registry.state_of` for what it can be."""
        self.registry.register((key,) if isinstance(key, str) else key, thing, scope)

    def load(self) -> dict[str, Any]:
        """Reads the newest whole checkpoint into `saved`. That stays empty for a run that has never saved."""

        def find() -> tuple[int | None, list[str]]:
            self.run.make_session_files()
            return checkpoints.step_to_resume(self.run, range(0) if self.attempt.is_repeating else self.attempt.steps)

        step, remarks = self.world.from_first(find)
        for remark in remarks:
            self.progress.remark(remark)
        if step is not None:
            self.step = step
            self.reload()
            log.info("Loaded %s.", self.run.checkpoint(step))
        return self.saved

    def reload(self) -> None:
        """Reads that checkpoint again, so that `restore` gives everything its state once more."""
        saved, world = self._mapped.load(path := self.run.checkpoint(self.step)), self.world
        if saved.get("kind") != self.kind:
            raise UserError(
                f"{path} was saved by {saved.get('kind', 'something else')}, not by {self.kind}. Start a new run."
            )
        if "base" in saved:
            saved["model"].update(self._mapped.load(path.parent / saved["base"]))
        ranks = saved["rank_differences"]
        self.has_same_ranks = len(ranks) == world.size
        if self.has_same_ranks:
            self.saved = with_differences(saved, ranks[world.rank])
        else:
            unwritten = [with_differences(saved, own)[METRICS] for own in ranks or [[]] if world.is_first]
            self.saved = saved | {METRICS: joined_states(unwritten)}
        for entry in self.registry.entries.values():
            entry.is_restored = False

    def restore(self) -> None:
        """Gives its saved state to all that has been registered since the last call."""
        if self.saved:
            self.registry.restore(self.saved, self.with_shards, self.run.checkpoint(self.step))

    def saved_value(self, key: str) -> Any:
        return from_plain(self.saved[key], self.world.device)

    def with_shards(self, value: Any) -> Any:
        """A part of `saved` with its sharded tensors read, each spread as the registered parameters are."""
        if "shards" not in self.saved:
            return value
        from launcher.core.sharded import empty_like_one_of, read_shards  # slow to import

        empty = empty_like_one_of(self.registry.sharded_parameters())
        return read_shards(value, self.run.checkpoints / self.saved["shards"], empty)

    def begin(self, total_steps: int | None, survivors_save: bool = True) -> None:
        """Ends the start-up. For `survivors_save`, all state must be cheap to read after every step."""
        world, recovery = self.world, self.config.recovery
        self.restore()
        self.signals.received()  # takes back the handlers that the start-up has replaced
        self.saved = {}
        self._mapped.release()
        # What an earlier attempt has written beyond the checkpoint was not kept.
        first_to_write = world.gather_on_first(min(self.lines.ended, default=self.step + 1 if self.step else 0))
        is_recorded = not self.attempt.is_repeating
        if world.is_first and is_recorded:
            self.attempt.check_identity()
            self._writer = MetricsWriter(self.run, self.attempt.number, min(first_to_write), self.attempt.steps_before)
        if world.device.type == "cuda":
            stream = torch.cuda.current_stream(world.device)
            self.attempt.waits_for_its_gpu = lambda: not stream.query()
        if is_recorded:
            self.checkpointer.begin(recovery.checkpoints)
        has_shards = any(is_sharded(each) or is_flattened(each) for each in self.registry.parameters())
        if is_recorded and survivors_save and recovery.survivors_save and not has_shards:  # a dead rank's are gone
            self.rescue = Rescue(self.attempt, world, self.registry, self.checkpointer, self.progress.remark, self.step)
        if is_recorded and rehearsal.FOLDER in os.environ:
            from launcher.core.rehearsal import Rehearsal  # which no other run need import

            self._rehearsal = Rehearsal(self)
        self._schedule = Schedule(self.config, self.step)
        self._written_step, self._written_time = self.step, time.perf_counter()
        self.has_begun = True
        self.stopwatch.switch("compute")
        self.progress.begin(self.step, total_steps, self._writer.latest if self._writer else {})

    def before_update(self) -> None:
        """Call it before anything changes the state of an optimizer that was registered as replicated."""
        if self.rescue:
            self.rescue.before_update()
        self.checkpointer.before_update()

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds to the means of the next line."""
        self.lines.means.add(values)
        if self.best.goal.name in values and self.has_begun:
            self._result = (None,)

    def log_at(self, step: int, values: dict[str, float]) -> None:
        """Puts rank 0's values on a step's line as they are."""
        if self.world.is_first:
            self.lines.put(step, values)
        if self.best.goal.name in values and self.has_begun:
            self._result = (step,)

    def vote(self) -> Vote:
        """This rank's own, for a loop that has the ranks agree by itself."""
        return Vote(stop=bool(self.signals.received()), save=self.checkpointer.is_due())

    def after_step(self, agreed: Vote | None = None, epoch: int | None = None, moment: str | None = "step") -> Due:
        """Says what is due. `epoch` is the number of finished ones, if one has just ended.

        `moment` tells the calls between two steps apart. It is None if the state is not whole, so no survivor saves it.
        """
        step, schedule = self.step, self._schedule
        if self._rehearsal:
            self._rehearsal.after_step(epoch)
            schedule.next_vote = step  # so that a stop does not depend on the clock
        if step >= schedule.next_line:
            self.lines.end(step)
        every_epochs = self.config.checkpoint.every_epochs
        if step >= schedule.next_save or (every_epochs and epoch is not None and epoch % every_epochs == 0):
            self._save_is_due = self.checkpointer.is_regular = True
        if moment and not self._result:
            self.mark(moment)
        if agreed is None:
            # A single rank has nobody to agree with. And a best result's weights must be saved before they change.
            is_urgent = self._save_is_due or self.best.goal.name or (self.signals.noted and self.world.size == 1)
            if step < schedule.next_vote and not is_urgent:
                return _NOTHING
            agreed = self.voting.agree(self._own_vote(), step)
        self.progress.tick(step)
        self.checkpointer.raise_if_failed()
        if agreed.has_result:
            self.judge_result(agreed.is_accumulating)
            if moment:
                self.mark(f"{moment}, judged")
        self._save_is_due |= agreed.save or agreed.stop
        must_wait = self._save_is_due and agreed.is_accumulating
        schedule.plan(step, agreed.stride)
        return Due(agreed.write, self._save_is_due and not must_wait, agreed.stop and not must_wait)

    def mark(self, moment: str) -> None:
        """Until the next update, a survivor of a fault can save the state as it is now."""
        if self.rescue and self.rescue.mark(self.step, moment, self.checkpointer.is_regular):
            self.lines.means.note_wait(self.world.device)

    def judge(self, value: float | None) -> bool:
        """Has the next save keep this step as the best, if that value of checkpoint.best is."""
        if is_best := self.best.judge(self.step, value):
            self._save_is_due = self.checkpointer.is_regular = True
        return is_best

    def judge_result(self, is_accumulating: bool = False) -> bool:
        """As `judge`, for the value that some rank has logged."""
        self.lines.end(self.step)
        self.write_lines()
        is_late, self._result = self._result is not None and self._result[0] not in (None, self.step), None
        value, is_late = self.world.from_first(lambda: (self.latest_metrics().get(self.best.goal.name), is_late))
        if is_accumulating or is_late:
            self.progress.remark(
                f"checkpoint.best passes over a {self.best.goal.name} that comes while gradients accumulate, "
                "since nothing can be saved then. Validate right after an update."
            )
            return False
        return self.judge(value)

    @property
    def has_result(self) -> bool:
        return self._result is not None

    def write_lines(self, pictures: Mapping[str, Any] | None = None, is_alone: bool = False) -> dict[str, float]:
        """Writes the lines that have ended: those of all ranks, or of this one alone. Returns the last, on rank 0."""
        own = self.lines.take()
        lines, now = lines_of([own] if is_alone else self.world.gather_on_first(own)), time.perf_counter()
        if lines and self.step > self._written_step and not is_alone:
            seconds = (now - self._written_time) / (self.step - self._written_step)
            lines[max(lines)].setdefault("speed/step_seconds", seconds)
        self._written_step, self._written_time = self.step, now
        if self._writer and (lines or pictures):
            self.attempt.check_identity()
            self._writer.write(lines)
            self.progress.set_metrics(self._writer.latest)
            for name, picture in (pictures or {}).items():
                self._writer.write_picture(self.step, name, picture)
        return lines[max(lines)] if lines else {}

    def latest_metrics(self) -> dict[str, float]:
        """The last written value of each of the loop's own names. Empty except on rank 0."""
        latest = self._writer.latest if self._writer else {}
        return {name: math.nan if value is None else value for name, value in latest.items() if "speed/" not in name}

    def save(self, is_last: bool = False, is_final: bool = False) -> None:
        """With `is_last`, the loop ends here; `is_final` if the run's work is done too."""
        self._save_is_due = False
        self.checkpointer.is_regular |= is_last
        if self._rehearsal and is_final:
            self._rehearsal.at_end()
        if self.rescue:
            self.rescue.is_stopping = is_last
        with self.stopwatch.phase("saving"):
            self.lines.means.read()
            self.checkpointer.save(self.step, is_last, is_final)

    def finish(self, results: Mapping[str, float] | None) -> None:
        """Waits for the last save. `results` is None for a run that has only stopped."""
        with self.stopwatch.phase("saving"):
            self.checkpointer.wait()
        if results is not None:
            self.write_results(results)
        self.progress.tick(self.step)
        self.progress.report()
        if self.world.is_first:
            outcome = "Stopped" if results is None else "Completed"
            log.info("%s at step %d. Time: %s.", outcome, self.step, self.stopwatch.summary())

    def write_results(self, results: Mapping[str, float]) -> None:
        if self.world.is_first and not self.attempt.is_repeating:
            self.attempt.check_identity()
            self.run.write_results({"step": self.attempt.steps_before + self.step, **finite_or_none(results)})

    def fail(self, error: BaseException) -> None:
        """Saves the last finished step if it can, and records the error. A write in flight is worth finishing too."""
        self.progress.stop_clock()
        if self.rescue:
            self.rescue.save(is_final=True)
        try:
            self.checkpointer.wait(has_failed=True)
            self.progress.report()
            self.close()
        except Exception as other:
            error.add_note(f"Saving has failed too: {type(other).__name__}: {other}")
            log.error("Saving has failed too: %s", other)
        self.attempt.fail(error, self.step if self.has_begun else None)
        self.world.abandon()

    def close(self) -> None:
        rescue, writer, self.rescue, self._writer = self.rescue, self._writer, None, None
        self.registry.entries.clear()  # it holds the loop's objects, such as a loader whose workers end with it
        if rescue:
            rescue.close()
        if writer:
            writer.close()

    def _own_vote(self) -> Vote:
        is_time_to_write = bool(self.lines.ended) and time.perf_counter() > self._written_time + WRITE_SECONDS
        stride = self._schedule.proposed_stride(self.step)
        return Vote(*self.vote()[:2], is_time_to_write, self.is_accumulating(), self.has_result, stride)

    def _seconds_since_start(self) -> float:
        started, *_ = read_events(self.run.attempt_file(self.attempt.number))
        return max(0.0, time.time() - started.time)

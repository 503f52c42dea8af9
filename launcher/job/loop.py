"""The one loop that trains every job, with its speedometer and its profiler."""

import logging
import math
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from launcher.core.progress import BeatOnLog
from launcher.core.rank import Rank
from launcher.core.vote import Vote, agreement
from launcher.job.evaluation import (
    ALL_SIGNALS,
    expected_results,
    signals_to_heed_at_start,
    try_saving,
    try_validating_and_loading,
    validate,
)
from launcher.job.model.building import set_progress
from launcher.job.training import Training
from launcher.job.validation.validator import Results

PRINT_SECONDS = 15.0

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, rank: Rank, beat_on_log: BeatOnLog, cleanup: ExitStack) -> None:
        self._rank, self._config, self._beat_on_log = rank, rank.config, beat_on_log
        self._training = training = Training(rank, cleanup)
        self._state, self._hooks = training.state, training.model.hooks
        self._tracer = Tracer(rank)
        cleanup.callback(self._tracer.close)
        self._expected = expected_results(self._config, self._hooks.callbacks)
        self._needs_trial = not (rank.has_same_ranks and self._state.results)
        self._speed = Speedometer(rank, training.feed.total_steps)
        self._next_print = 0.0

    def run(self) -> bool:
        """Returns whether the run has completed. If it has not, it has saved."""
        stop = self._start()
        while not stop and not self._is_at_the_end():
            stop = self._run_step()
        return self._finish()

    def _run_step(self) -> bool:
        """Returns whether to stop."""
        rank, state, config, training = self._rank, self._state, self._config, self._training
        vote = self._train()
        state.ended_early |= self._hooks.want_to_finish
        step, epoch, is_final = rank.step, self._epoch_just_ended(), self._is_at_the_end()
        state.validation_due = is_final or (bool(training.validator.datasets) and config.validation.is_due(step, epoch))
        is_time_to_log = state.validation_due or config.log.is_due(step, epoch)
        if vote.stop or is_time_to_log:  # a line waits for the GPU anyway, and counts its own step if that was skipped
            vote = agreement(vote, training.stepper.catch_up())
        if is_time_to_log:
            self._end_line()
        _, save, stop = rank.after_step(vote, epoch)

        if self._needs_trial and not stop:
            self._run_trial()
        if is_time_to_log and not state.validation_due:
            self._write_line()
        if state.validation_due and not stop:
            stop = self._validate(ALL_SIGNALS, is_left_over=False)
        if stop or save or rank.best.step == step or is_final or state.ended_early:
            self._save(stop)
        return stop

    def _train(self) -> Vote:
        """One step, with the hooks around it."""
        rank, stepper, feed = self._rank, self._training.stepper, self._training.feed
        self._tracer.before_step(rank.step + 1)
        self._hooks.before_step(starts_epoch=feed.is_between_epochs(rank.step))
        if self._hooks.has_users_code:
            stepper.follow_job("before_step")
        self._beat_on_log.is_in_step = True
        vote = stepper.train(rank.step, rank.stopwatch.timing(feed.micro_batches(rank.step)))
        self._beat_on_log.is_in_step = False
        rank.step += 1
        set_progress(self._training.job, feed.progress(rank.step))
        self._hooks.after_step(ends_epoch=feed.is_between_epochs(rank.step))
        if self._hooks.has_users_code:
            stepper.follow_job("after_step")
        return vote

    def _start(self) -> bool:
        """Finishes what the last attempt left undone of its last step. Returns whether to stop."""
        state, training, rank = self._state, self._training, self._rank
        self._hooks.train_start()
        training.stepper.follow_job(None)
        training.stepper.remark_on_parameters()
        if self._expected and not training.validator.datasets:
            rank.progress.remark(f"{', '.join(self._expected.values())} has no effect: the job has no val_data().")
        # A schedule-free optimizer cannot be saved without moving the weights.
        has_modes = any(group.has_modes for group in training.optimizers.groups.values())
        rank.begin(training.feed.total_steps, survivors_save=not has_modes)
        self._beat_on_log.has_begun = True
        if not state.validation_due:
            self._write_line()
        if not (state.validation_due or self._is_at_the_end()):
            return False
        stop = state.validation_due and self._validate(signals_to_heed_at_start(rank), is_left_over=True)
        self._save(stop)
        return stop

    def _finish(self) -> bool:
        completed = self._is_at_the_end() and not self._state.validation_due
        self._tracer.close()
        self._rank.finish(self._state.results if completed else None)
        if completed:
            self._hooks.train_end()
        return completed

    def _save(self, stop: bool) -> None:
        is_final = self._is_at_the_end()
        self._rank.save(is_last=stop or is_final, is_final=is_final)

    def _epoch_just_ended(self) -> int | None:
        training = self._training
        return training.job.progress.epoch if training.feed.is_between_epochs(self._rank.step) else None

    def _is_at_the_end(self) -> bool:
        step, epoch, total_steps, _ = self._training.job.progress
        has_all_epochs = epoch >= (self._config.train.epochs or math.inf)  # a stream's length may not be known
        return self._state.ended_early or has_all_epochs or step >= (total_steps or math.inf)

    def _end_line(self) -> None:
        """Ends the stretch of steps that this step's line is about."""
        rank, stepper = self._rank, self._training.stepper
        rank.lines.values.update(
            self._speed.read({name: total for name, (total, _) in stepper.counts.tally.take().items()})
        )
        if rank.world.is_first:
            groups = self._training.optimizers.groups
            rank.lines.values.update({f"lr/{name}": float(group.lr) for name, group in groups.items()})
            rank.lines.values.update({f"dynamic_batch/{each.count}": each.size for each in stepper.counts.controllers})
        rank.lines.end(rank.step)

    def _write_line(self) -> None:
        """metrics.jsonl has every line; the log has one now and then."""
        previews, step, total_steps = (
            self._training.validator.previews,
            self._rank.step,
            self._training.feed.total_steps,
        )
        values = self._rank.write_lines(previews)
        previews.clear()
        if values and (time.perf_counter() >= self._next_print or step == total_steps):
            self._next_print = time.perf_counter() + PRINT_SECONDS
            shown = [key for key in values if key.endswith(("/loss", "_per_second")) or key.startswith("lr/")]
            total = f"/{total_steps}" if total_steps else ""
            log.info("step %d%s  %s", step, total, "  ".join(f"{key} {values[key]:.4g}" for key in shown))

    def _run_trial(self) -> None:
        self._needs_trial = False
        if self._rank.step == 1:
            try_saving(self._rank, self._training)
        try_validating_and_loading(self._rank, self._training, self._expected)
        self._training.stepper.follow_job("before_step")

    def _validate(self, signals: frozenset[str], is_left_over: bool) -> bool:
        """Returns whether to stop, for one of the `signals`. Cut short, the validation stays due."""
        rank, training = self._rank, self._training
        if not training.validator.datasets:
            self._state.validation_due = False
            self._write_line()
            return False
        with nullcontext() if is_left_over else self._protecting_from_validation(), training.optimizers.evaluating():
            results = validate(rank, training.model, training.validator, signals, self._expected, is_left_over)
        training.stepper.follow_job("validation")
        if results is None:
            return True
        self._take_results(results)
        rank.mark("validation")
        self._write_line()
        return any(rank.world.gather(bool(rank.signals.received() & signals)))

    @contextmanager
    def _protecting_from_validation(self) -> Iterator[None]:
        """Saves first. A validation may swap the weights, and no survivor could then save the trained ones."""
        rank, clock = self._rank, self._rank.checkpointer.clock
        if rank.world.from_first(lambda: clock is not None and clock.is_due_before_validation()):
            with rank.stopwatch.phase("saving"):
                rank.checkpointer.save(rank.step, is_last=True, is_final=False)
                rank.checkpointer.wait()
                rank.world.barrier()
        start = time.monotonic()
        yield
        if clock:
            clock.note_validation(time.monotonic() - start)

    def _take_results(self, results: Results) -> None:
        rank, state = self._rank, self._state
        state.validation_due, state.results = False, results
        state.ended_early |= self._hooks.want_to_finish
        if rank.world.is_first:
            rank.lines.put(rank.step, results | rank.lines.values)
            rank.lines.values.clear()
        rank.judge(results.get(rank.best.goal.name))
        for group in self._training.optimizers.groups.values():
            if group.settings.monitor:
                group.schedule.step(results[group.settings.monitor])


class Speedometer:
    def __init__(self, rank: Rank, total_steps: int | None) -> None:
        self._rank, self._total_steps = rank, total_steps
        self._step, self._seconds = rank.step, rank.stopwatch.read()

    def read(self, counts: Mapping[str, float]) -> dict[str, float]:
        """This rank's share of the line, since the last call. `counts` are the job's own units over those steps."""
        rank, step, now = self._rank, self._rank.step, self._rank.stopwatch.read()
        waited, computed = (now[phase] - self._seconds[phase] for phase in ("data", "compute"))
        steps, seconds = step - self._step, waited + computed
        self._step, self._seconds = step, now
        values = {f"speed/{name}_per_second": total / seconds for name, total in counts.items()}
        if not rank.world.is_first:
            return values
        values.setdefault("speed/samples_per_second", steps * rank.config.train.batch_size / seconds)
        values |= {
            "speed/step_seconds": seconds / steps,
            "speed/data_wait_seconds": waited / steps,
            "speed/peak_memory_mb": _peak_memory_mb(rank.world.device),
        }
        if self._total_steps:
            values["speed/eta_seconds"] = (self._total_steps - step) * seconds / steps
        return values


def _peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


class Tracer:
    def __init__(self, rank: Rank) -> None:
        first, last = rank.config.log.trace_steps or (0, -1)
        self._steps = range(first, last + 1) if rank.world.is_first else range(0)
        self._path = rank.run.path / f"trace-attempt-{rank.attempt.number:04}.json"
        self._profiler: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        """`step` is counted from 1."""
        if step not in self._steps:
            self.close()
        elif self._profiler is None:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def close(self) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        profiler.export_chrome_trace(str(self._path))
        log.info("Wrote the profiler's trace to %s.", self._path)

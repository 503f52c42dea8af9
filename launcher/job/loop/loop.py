"""The one loop that trains every job."""

import math
from contextlib import ExitStack, nullcontext

from launcher.core.rank import RankSession
from launcher.core.vote import Vote
from launcher.job.loop import best, trial
from launcher.job.loop.checkpoint import Checkpointer
from launcher.job.loop.log import TrainingLog
from launcher.job.loop.tracing import Tracer
from launcher.job.loop.training import Training
from launcher.job.loop.validating import ALL_SIGNALS, expected_results, signals_to_heed_at_start, validate
from launcher.job.model.building import set_progress
from launcher.job.rescue.rescue import Rescue
from launcher.job.validation.validator import Results


class Loop:
    def __init__(self, session: RankSession, cleanup: ExitStack) -> None:
        self._session, self._config = session, session.config
        saved = session.load_checkpoint()
        self._training = training = Training(session, saved, cleanup)
        self._state, self._hooks = training.state, training.model.hooks
        self._log = TrainingLog(session, training)
        self._checkpointer = Checkpointer(session, training, self._log)
        self._rescue = Rescue(session, training, self._log, self._checkpointer.state_dict)
        cleanup.callback(self._rescue.close)
        self._tracer = Tracer(session)
        cleanup.callback(self._tracer.close)
        self._expected = expected_results(self._config, self._hooks.callbacks)
        self._needs_trial = training.has_new_shards or not self._state.results
        self._line_is_due = self._state.validation_due or bool(saved and saved.get("line_is_due"))
        if saved and best.is_outdated(saved, self._config.checkpoint, session.run):
            best.choose_again(self._state, self._config.checkpoint, session.run)

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._state.step

    def run(self) -> bool:
        """Returns whether the run has completed. If it has not, it has saved."""
        try:
            stop = self._start()
            while not stop and not self._is_at_the_end():
                stop = self._run_step()
        except (Exception, SystemExit):
            self._rescue.after_error()
            raise
        return self._finish()

    def _run_step(self) -> bool:
        """Returns whether to stop."""
        state, config, training = self._state, self._config, self._training

        vote = self._train()
        state.ended_early |= self._hooks.want_to_finish
        step, epoch, is_final = state.step, self._epoch_just_ended(), self._is_at_the_end()
        state.validation_due = is_final or (bool(training.validator.datasets) and config.validation.is_due(step, epoch))
        if vote.stop or state.validation_due:
            vote = _either(vote, training.stepper.catch_up())
        is_time_to_log = state.validation_due or config.log.is_due(step, epoch)
        is_time_to_save = config.checkpoint.is_due(step, epoch)
        self._rescue.mark(step, is_time_to_log, is_time_to_save)
        self._session.finished_step(step)

        stop = vote.stop
        if self._needs_trial and not stop:
            self._run_trial()
        if is_time_to_log:
            self._log.add_training_values()
            if not state.validation_due:
                self._log.write_line()
        if state.validation_due and not stop:
            stop = self._validate(ALL_SIGNALS, is_left_over=False)
        if stop or vote.save or is_time_to_save or state.best_step == step or is_final or state.ended_early:
            self._save(stop)
        return stop

    def _train(self) -> Vote:
        """One step, with the hooks around it."""
        state, session, stepper, feed = self._state, self._session, self._training.stepper, self._training.feed
        self._tracer.before_step(state.step + 1)
        self._hooks.before_step(starts_epoch=feed.is_between_epochs(state.step))
        stepper.follow_job("before_step")
        session.beat_on_log.is_in_step = True
        vote = stepper.train(state.step, session.stopwatch.timing(feed.micro_batches(state.step)))
        session.beat_on_log.is_in_step = False
        state.step += 1
        set_progress(self._training.job, feed.progress(state.step))
        self._hooks.after_step(ends_epoch=feed.is_between_epochs(state.step))
        stepper.follow_job("after_step")
        return vote

    def _start(self) -> bool:
        """Finishes what the last attempt left undone of its last step. Returns whether to stop."""
        state, training, session = self._state, self._training, self._session
        self._hooks.train_start()
        training.stepper.follow_job(None)
        training.stepper.remark_on_parameters()
        if self._expected and not training.validator.datasets:
            session.progress.remark(f"{', '.join(self._expected.values())} has no effect: the job has no val_data().")
        session.begin(state.step, training.feed.total_steps, first_step_to_log=state.step + (not self._line_is_due))
        if self._line_is_due and not state.validation_due:
            self._log.write_line()
        if not (state.validation_due or self._is_at_the_end()):
            return False
        stop = state.validation_due and self._validate(signals_to_heed_at_start(session), is_left_over=True)
        self._save(stop)
        return stop

    def _save(self, stop: bool) -> None:
        is_final = self._is_at_the_end()
        self._rescue.is_stopping = stop or is_final
        is_regular = stop or is_final or self._session.timed_save_is_due or self._checkpoint_is_due()
        self._checkpointer.save(is_last=stop or is_final, is_final=is_final, is_recovery=not is_regular)

    def _checkpoint_is_due(self) -> bool:
        return self._config.checkpoint.is_due(self.step, self._epoch_just_ended()) or self._state.best_step == self.step

    def _epoch_just_ended(self) -> int | None:
        training = self._training
        return training.job.progress.epoch if training.feed.is_between_epochs(self._state.step) else None

    def _finish(self) -> bool:
        completed = self._is_at_the_end() and not self._state.validation_due
        self._tracer.close()
        self._session.finish(self.step, self._state.results if completed else None)
        if completed:
            self._hooks.train_end()
        return completed

    def _is_at_the_end(self) -> bool:
        step, epoch, total_steps, _ = self._training.job.progress
        has_all_epochs = epoch >= (self._config.train.epochs or math.inf)  # a stream's length may not be known
        return self._state.ended_early or has_all_epochs or step >= (total_steps or math.inf)

    def _run_trial(self) -> None:
        self._needs_trial = False
        if self.step == 1:
            trial.try_saving(self._session, self._training, self._checkpointer)
        trial.try_validating_and_loading(self._session, self._training, self._expected)

    def _validate(self, signals: frozenset[str], is_left_over: bool) -> bool:
        """Returns whether to stop, for one of the `signals`. Cut short, the validation stays due."""
        session, training = self._session, self._training
        if not training.validator.datasets:
            self._state.validation_due = False
            self._log.write_line()
            return False
        protection = nullcontext() if is_left_over else self._checkpointer.protecting_from_validation()
        with protection, training.optimizers.evaluating():
            results = validate(session, training.model, training.validator, signals, self._expected, is_left_over)
        training.stepper.follow_job("validation")
        if results is None:
            return True
        self._rescue.end_boundary()
        self._take_results(results)
        self._log.write_line()
        self._rescue.mark(self.step, is_time_to_log=False, is_regular=self._checkpoint_is_due(), ends_a_step=False)
        return any(session.world.gather(bool(session.signals.received() & signals)))

    def _take_results(self, results: Results) -> None:
        state = self._state
        state.validation_due, state.results = False, results
        state.unlogged_values |= results
        state.ended_early |= self._hooks.want_to_finish
        best.note_results(state, state.step, results, self._config.checkpoint)
        for group in self._training.optimizers.groups.values():
            if group.settings.monitor:
                group.schedule.step(results[group.settings.monitor])


def _either(one: Vote, other: Vote) -> Vote:
    return Vote(one.stop or other.stop, one.save or other.save)

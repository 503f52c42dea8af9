"""The one loop that trains every job."""

import math
from contextlib import ExitStack

from launcher.session.rank import RankSession
from launcher.session.vote import Vote
from launcher.training.loop import best, trial
from launcher.training.loop.checkpoint import Checkpointer
from launcher.training.loop.log import TrainingLog
from launcher.training.loop.tracing import Tracer
from launcher.training.loop.training import Training
from launcher.training.loop.validating import ALL_SIGNALS, STOP_REQUESTS, expected_results, validate
from launcher.training.model.building import set_progress
from launcher.training.validation.validator import Results


class Loop:
    def __init__(self, session: RankSession, cleanup: ExitStack) -> None:
        self._session, self._config = session, session.config
        saved = session.load_checkpoint()
        self._training = training = Training(session, saved, cleanup)
        self._state, self._hooks = training.state, training.model.hooks
        self._log = TrainingLog(session, training)
        self._checkpointer = Checkpointer(session, training, self._log)
        self._tracer = Tracer(session)
        cleanup.callback(self._tracer.close)
        self._expected = expected_results(self._config, self._hooks.callbacks)
        self._needs_trial = training.has_new_shards or not self._state.results
        if saved and best.is_outdated(saved, self._config.checkpoint, session.run):
            best.choose_again(self._state, self._config.checkpoint, session.run)

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._state.step

    def run(self) -> bool:
        """Returns whether the run has completed. If it has not, it has saved."""
        stop = self._start()
        while not stop and not self._is_at_the_end():
            stop = self._run_step()
        return self._finish()

    def _run_step(self) -> bool:
        """Returns whether to stop."""
        state, config, training, stepper = self._state, self._config, self._training, self._training.stepper
        feed = training.feed

        self._tracer.before_step(state.step + 1)
        self._hooks.before_step(starts_epoch=feed.is_between_epochs(state.step))
        stepper.follow_job("before_step")
        micro_batches = self._session.stopwatch.timing(feed.micro_batches(state.step))
        vote = stepper.train(state.step, micro_batches)
        state.step += 1
        set_progress(training.job, feed.progress(state.step))
        epoch = training.job.progress.epoch if feed.is_between_epochs(state.step) else None
        self._hooks.after_step(ends_epoch=epoch is not None)
        stepper.follow_job("after_step")
        self._session.finished_step(state.step)

        state.ended_early |= self._hooks.want_to_finish
        is_time_to_validate = bool(training.validator.datasets) and config.validation.is_due(state.step, epoch)
        state.validation_due = is_time_to_validate or self._is_at_the_end()
        if vote.stop or state.validation_due:
            vote = _either(vote, stepper.catch_up())
        stop = vote.stop
        if self._needs_trial and not stop:
            self._run_trial()

        is_time_to_log = state.validation_due or config.log.is_due(state.step, epoch)
        if is_time_to_log:
            self._log.add_training_values()
        if state.validation_due and not stop:
            stop = self._validate(ALL_SIGNALS)
        if is_time_to_log and not state.validation_due:
            self._log.write_line()

        is_last = stop or self._is_at_the_end()
        if is_last or vote.save or state.best_step == state.step or config.checkpoint.is_due(state.step, epoch):
            self._checkpointer.save(is_last, is_final=self._is_at_the_end())
        return stop

    def _start(self) -> bool:
        """Finishes what the last attempt left undone of its last step. Returns whether to stop."""
        state, training, session = self._state, self._training, self._session
        self._hooks.train_start()
        training.stepper.follow_job(None)
        training.stepper.remark_on_parameters()
        if self._expected and not training.validator.datasets:
            session.progress.remark(f"{', '.join(self._expected.values())} has no effect: the job has no val_data().")
        session.begin(state.step, training.feed.total_steps, first_step_to_log=state.step + (not state.validation_due))
        if not (state.validation_due or self._is_at_the_end()):
            return False
        stop = False
        if state.validation_due:
            # A warning that came during start-up must not stop this, or the run might never get on.
            stop = self._validate(STOP_REQUESTS)
            if not state.validation_due:
                self._log.write_line()
        self._checkpointer.save(is_last=stop or self._is_at_the_end(), is_final=self._is_at_the_end())
        return stop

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

    def _validate(self, signals: frozenset[str]) -> bool:
        """Returns whether to stop, for one of the `signals`. Cut short, the validation stays due."""
        session, training = self._session, self._training
        if not training.validator.datasets:
            self._state.validation_due = False
            return False
        with self._checkpointer.saving_on_error(), training.optimizers.evaluating():
            results = validate(session, training.model, training.validator, signals, self._expected)
        training.stepper.follow_job("validation")
        if results is None:
            return True
        self._take_results(results)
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

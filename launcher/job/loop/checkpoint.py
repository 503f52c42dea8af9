"""The one list of what a checkpoint holds."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from torch import nn

from launcher.core.checkpoints import FORMAT_WITH_PARTS
from launcher.core.rank import RankSession
from launcher.core.recovery_clock import RecoveryClock
from launcher.job.loop.log import TrainingLog
from launcher.job.loop.training import Training
from launcher.job.model.rank_state import Differences
from launcher.job.weights.frozen import BaseWriter, frozen_base


class Checkpointer:
    def __init__(self, session: RankSession, training: Training, log: TrainingLog) -> None:
        self._session, self._training, self._log = session, training, log
        self._base_writer = BaseWriter(session.run)
        self._rank_differences: list[Differences] = []
        if session.config.recovery.checkpoints and session.world.is_first:
            trained = sum(each.nbytes for each in training.optimizers.parameters if not nn.parameter.is_lazy(each))
            session.recovery_clock = RecoveryClock(3 * trained)  # with Adam's two moments

    def save(self, is_last: bool = False, is_final: bool = False, is_recovery: bool = False) -> None:
        """All ranks call it. With `is_last`, nothing will change the state any more. A final one has its base in it."""
        session, start = self._session, time.monotonic()
        with session.stopwatch.phase("saving"):
            self.gather()
            if self._training.model.mesh:
                session.wait_for_save()
                state = self.write_shards()
            elif session.world.is_first:
                state = self.state_dict() if is_final or session.config.checkpoint.whole else self._without_base()
            else:
                return
            if "parts" in state:
                state["format"] = FORMAT_WITH_PARTS
            session.save(state, self._training.state.best_step, is_last, is_recovery)
        if session.recovery_clock:
            session.recovery_clock.note_pause(time.monotonic() - start)

    @contextmanager
    def protecting_from_validation(self) -> Iterator[None]:
        """Saves first. A validation may swap the weights, and no survivor could then save the trained ones."""
        session, clock = self._session, self._session.recovery_clock
        if session.world.gather(clock is not None and clock.is_due_before_validation())[0]:
            self.save(is_last=True, is_recovery=True)
            with session.stopwatch.phase("saving"):
                session.wait_for_save()
                session.world.barrier()
        start = time.monotonic()
        yield
        if clock:
            clock.note_validation(time.monotonic() - start)

    def write_shards(self) -> dict[str, Any]:
        """Returns the rest of the state."""
        from launcher.job.sharding.files import write_shards  # slow to import

        return write_shards(self.state_dict(), self._session.run, self._session.world)

    def gather(self) -> None:
        """Brings to rank 0 what only the other ranks hold."""
        self._log.gather()
        self._rank_differences = self._training.model.gather_rank_states(self._training.feed.state_dict())

    def _without_base(self) -> dict[str, Any]:
        if not (base := frozen_base(self._training.job)):
            return self.state_dict()
        self._session.wait_for_save()
        return self._base_writer.without_base(self.state_dict(), base)

    def state_dict(self) -> dict[str, Any]:
        training = self._training
        return {
            "step": training.state.step,
            "evaluated": training.optimizers.weights_for_evaluation(),
            **training.model.state_dict(),
            "feed": training.feed.state_dict(),
            "optimizers": training.optimizers.state_dict(),
            "group_members": training.optimizers.members(),
            **training.stepper.state_dict(),
            "loop": asdict(training.state),
            "progress": list(training.job.progress),
            "data": training.data,
            "config": self._session.config.model_dump(mode="json"),
            "world_size": self._session.world.size,
            "rank_differences": self._rank_differences,
        }

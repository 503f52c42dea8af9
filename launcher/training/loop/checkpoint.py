"""The one list of what a checkpoint holds."""

from dataclasses import asdict
from typing import Any

from launcher.session.rank import RankSession
from launcher.training.loop.log import TrainingLog
from launcher.training.loop.training import Training
from launcher.training.model.rank_state import Differences


class Checkpointer:
    def __init__(self, session: RankSession, training: Training, log: TrainingLog) -> None:
        self._session, self._training, self._log = session, training, log
        self._rank_differences: list[Differences] = []

    def save(self, is_last: bool) -> None:
        """All ranks call it. With `is_last`, nothing will change the state any more."""
        with self._session.stopwatch.phase("saving"):
            self.gather()
            self.save_gathered(is_last)

    def gather(self) -> None:
        """Brings to rank 0 what only the other ranks hold."""
        self._log.gather()
        self._rank_differences = self._training.model.gather_rank_states(self._training.feed.state_dict())

    def save_gathered(self, is_last: bool) -> None:
        """It needs no other rank."""
        if self._session.world.is_first:
            self._session.save(self.state_dict(), self._training.state.best_step, is_last)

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

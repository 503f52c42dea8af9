"""The one list of what a checkpoint holds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from launcher.session.checkpoints import FORMAT_WITH_PARTS
from launcher.session.rank import RankSession
from launcher.training.loop.log import TrainingLog
from launcher.training.loop.training import Training
from launcher.training.model.rank_state import Differences
from launcher.training.weights.frozen import BaseWriter, frozen_base


class Checkpointer:
    def __init__(self, session: RankSession, training: Training, log: TrainingLog) -> None:
        self._session, self._training, self._log = session, training, log
        self._base_writer = BaseWriter(session.run)
        self._rank_differences: list[Differences] = []

    def save(self, is_last: bool, is_final: bool) -> None:
        """All ranks call it. With `is_last`, nothing will change the state any more. A final one has its base in it."""
        session = self._session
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
            session.save(state, self._training.state.best_step, is_last)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """So that a bug in validation does not cost the training before it. Other ranks may be gone by then."""
        self.gather()
        try:
            yield
        except Exception:
            if self._session.world.is_first and not self._training.model.mesh:
                with suppress(Exception):
                    self._session.save(self.state_dict(), self._training.state.best_step, is_last=True)
            raise

    def write_shards(self) -> dict[str, Any]:
        """Returns the rest of the state."""
        from launcher.training.sharding.files import write_shards  # slow to import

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

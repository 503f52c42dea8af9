"""A rank's job, with what surrounds it in training and in evaluation alike."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from launcher.core.rank import RankSession
from launcher.job.callbacks import Ema
from launcher.job.data.settings import DatasetSettings
from launcher.job.model import rank_state
from launcher.job.model.blocks import checkpoint_activations, fill
from launcher.job.model.building import build_job, fill_whole, load_weights
from launcher.job.model.compiling import let_progress_vary
from launcher.job.model.growth import regrow
from launcher.job.model.hooks import Hooks
from launcher.job.model.modes import Modes
from launcher.job.model.parameters import JobParameters
from launcher.job.model.unsaved import LooseNumbers
from launcher.job.names import listed
from launcher.job.objects.attributes import holders_in
from launcher.job.objects.generators import Generator, generators_in, set_state, state_of
from launcher.job.seeding import Use, mix, seed_all
from launcher.job.step.precision import set_up_arithmetic
from launcher.job.weights.frozen import frozen_base, outline_of
from launcher.job.weights.init_from import initialise
from launcher.job.weights.parts import EVERYTHING, join_parts
from launcher.slurm.environment import node_name

if TYPE_CHECKING:
    from launcher.job.sharding.mesh import Mesh

log = logging.getLogger(__name__)


def is_sharding(session: RankSession) -> bool:
    return session.config.train.parallel == "fsdp" and session.world.size > 1


class Model:
    """A first start, a requeue and a resume all build it the same way, and only then load what was saved."""

    def __init__(self, session: RankSession) -> None:
        config, world = session.config, session.world
        self._session = session
        log.info("Rank %d of %d on %s, device %s.", world.rank, world.size, node_name(), world.device)
        set_up_arithmetic(config.train, world.device)
        seed_all(mix(config.train.seed, Use.START), world.device)
        self.job = job = build_job(config.job, config.params, session.run.code())
        self.mesh: Mesh | None = None
        if config.train.checkpoint_activations:
            checkpoint_activations(job)
        if config.train.compile:
            let_progress_vary()
        if is_sharding(session):
            from launcher.job.sharding import mesh  # slow to import

            self.mesh = mesh.Mesh(config, world)
            self.mesh.shard(job, partial(fill, job))
        else:
            fill_whole(job)
            job.to(world.device)

    def start(self, datasets: Mapping[str, Dataset], cleanup: ExitStack, is_new: bool) -> None:
        """Call it once the job has made its datasets, which may have added to the model."""
        config, world = self._session.config, self._session.world
        self.hooks = Hooks(self.job, config, self._session.run.code(), world.device, world.is_first)
        self.settings = DatasetSettings(datasets)
        if self.hooks.has_users_code:
            self.hooks.watching = self.settings.around_hooks
        self.modes = Modes(self.job)
        if is_new and config.train.init_from:
            self._session.progress.remark(
                initialise(self.job, config.train.init_from, config.train.init_skip, self.mesh)
            )
        self._base_at_start = None if config.train.init_from else outline_of(frozen_base(self.job))
        self.parameters = JobParameters(self.job)
        cleanup.callback(self.parameters.close)
        self._loose_numbers = LooseNumbers(self.job)

    def gather_rank_states(self, position: dict[str, Any]) -> list[rank_state.Differences]:
        """On rank 0, what each rank holds that differs from its own. All ranks call it, with their feed's state."""
        world = self._session.world
        if world.size == 1:
            return [[]]
        extra_states = {key: value for key, value in self.job.state_dict().items() if key.endswith("_extra_state")}
        own = {"model": extra_states, "callbacks": {}, "feed": position, **self._own_state()}
        for index, callback in enumerate(self.hooks.callbacks):
            if not isinstance(callback, Ema):  # it is large, and follows the weights
                with suppress(Exception):  # a callback may keep its state on rank 0 alone
                    own["callbacks"][index] = callback.state_dict()
        return rank_state.gather_differences(own, world)

    def state_dict(self) -> dict[str, Any]:
        callbacks = self.hooks.callbacks
        return {
            "model": self.job.state_dict(),
            "callbacks": [callback.state_dict() for callback in callbacks],
            "averages": [index for index, callback in enumerate(callbacks) if isinstance(callback, Ema)],
            "parameters": self.parameters.state_dict(),
            "modes": self.modes.state_dict(),
            "unsaved": {"job": self._loose_numbers.changed(), "dataset": self.settings.unsaved()},
            "base_at_start": self._base_at_start,
            "torch": str(torch.__version__),
            **self._own_state(),
        }

    def restore(self, saved: dict[str, Any], train_data: Callable[[], Dataset]) -> None:
        """Checkpoints of the first release have only `model` and `callbacks`."""
        session = self._session
        self.join_parts(saved, EVERYTHING)
        self._take_own_part(saved)
        regrow(self.job, self.hooks, saved, train_data, session.config.train, session.world.device)
        load_weights(self.job, saved["model"], session.run.checkpoint(saved["step"]))
        for callback, state in zip(self.hooks.callbacks, saved["callbacks"], strict=True):
            callback.load_state_dict(state)
        if "parameters" not in saved:
            return
        self.parameters.load_state_dict(saved["parameters"])
        self.modes.load_state_dict(saved["modes"])
        self.settings.load_state_dict(saved["dataset"])
        for path, generator in self.generators().items():
            if path in saved["generators"]:
                set_state(generator, saved["generators"][path])
        if session.world.is_first:
            self._remark_on_what_differs(saved)

    def join_parts(self, saved: dict[str, Any], wanted: tuple[str, ...]) -> None:
        """Makes a checkpoint's tensors whole or sharded, as this job's are."""
        if self.mesh is None:
            join_parts(saved, self._session.run.checkpoints, wanted)
            return
        join_parts(saved, self._session.run.checkpoints, wanted, self.mesh.empty)
        self.mesh.cut_checkpoint(saved, self.job)

    def _own_state(self) -> dict[str, Any]:
        generators = {path: state_of(generator) for path, generator in self.generators().items()}
        return {"generators": generators, "dataset": self.settings.state_dict()}

    def generators(self) -> dict[str, Generator]:
        return generators_in(holders_in(self.job, skip=Dataset))

    def _take_own_part(self, saved: dict[str, Any]) -> None:
        world, differences = self._session.world, saved.get("rank_differences", [])
        if len(differences) == world.size:
            rank_state.apply(differences[world.rank], saved)
        elif any(path[0] != "feed" for each in differences for path, _ in each):
            self._session.progress.remark(
                f"The job's state differed between its {len(differences)} ranks. All {world.size} go on from rank 0's."
            )

    def _remark_on_what_differs(self, saved: dict[str, Any]) -> None:
        remark = self._session.progress.remark
        if saved["torch"] != torch.__version__:
            remark(f"The last attempt had torch {saved['torch']}, and this has {torch.__version__}. Bits may differ.")
        if "base" in saved and saved["base_at_start"] != self._base_at_start:
            remark("The frozen base that the job builds has changed. The run goes on with its own copy of the old one.")
        lost = self._loose_numbers.lost(saved["unsaved"]["job"])
        lost += saved["unsaved"]["dataset"]
        if lost:
            remark(
                f"{listed(lost)} changed while the job trained, but no checkpoint holds that. Unless before_step() "
                "sets it from self.progress, it has started over: keep it in a buffer or in get_extra_state()."
            )

"""A rank's job, with what surrounds it in training and in evaluation alike."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, count, repeat
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import Dataset

from launcher.core.attributes import Attributes
from launcher.core.lines import METRICS
from launcher.core.nested import as_plain
from launcher.core.owners import generators_in, holders_in
from launcher.core.random_state import Generator, set_state, states_of
from launcher.core.rank import Rank
from launcher.core.registry import Scope, State, state_of
from launcher.core.script_state import ScriptState, modules_of
from launcher.core.torch_internals import saved_buffers
from launcher.core.watch import Watch
from launcher.job.callbacks import Ema
from launcher.job.data.settings import DatasetSettings
from launcher.job.model.attributes import attributes_of
from launcher.job.model.building import (
    build_job,
    checkpoint_activations,
    fill_whole,
    let_progress_vary,
    load_weights,
)
from launcher.job.model.hooks import Hooks
from launcher.job.model.modes import Modes
from launcher.job.model.parameters import JobParameters, regrow
from launcher.job.seeding import Use, mix, seed_all
from launcher.job.step.precision import set_up_arithmetic
from launcher.job.weights.frozen import frozen_base, outline_of
from launcher.job.weights.init_from import initialise
from launcher.slurm.environment import node_name

if TYPE_CHECKING:
    from launcher.job.model.mesh import Mesh

STEPS_PER_SEARCH = 500  # of the job and its datasets, for generators that they have made since

log = logging.getLogger(__name__)


def is_sharding(rank: Rank) -> bool:
    return rank.config.train.parallel == "fsdp" and rank.world.size > 1


class Model:
    """A first start, a requeue and a resume all build it the same way, and only then load what was saved."""

    def __init__(self, rank: Rank) -> None:
        config, world = rank.config, rank.world
        self._rank = rank
        log.info("Rank %d of %d on %s, device %s.", world.rank, world.size, node_name(), world.device)
        set_up_arithmetic(config.train, world.device)
        seed_all(mix(config.train.seed, Use.START), world.device)
        self.job = job = build_job(config.job, config.params, rank.run.code())
        self.settings = DatasetSettings(job, rank)
        self.mesh: Mesh | None = None
        if config.train.checkpoint_activations:
            checkpoint_activations(job)
        if config.train.compile:
            let_progress_vary()
        if is_sharding(rank):
            from launcher.job.model import mesh  # slow to import

            self.mesh = mesh.Mesh(config, world)
            self.mesh.shard(job)
        else:
            fill_whole(job)
            job.to(world.device)

    def start(self, datasets: Mapping[str, Dataset], cleanup: ExitStack, is_new: bool) -> None:
        """Call it once the job has made its datasets, which may have added to the model."""
        config, world = self._rank.config, self._rank.world
        self.hooks = Hooks(
            self.job, config, self._rank.run.code(), world.device, self._rank.lines.values if world.is_first else None
        )
        self._datasets = dict(datasets)
        self.modes = Modes(self.job)
        if is_new and config.train.init_from:
            self._rank.progress.remark(initialise(self.job, config.train.init_from, config.train.init_skip, self.mesh))
        self._base_at_start = None if config.train.init_from else outline_of(frozen_base(self.job))
        self.parameters = JobParameters(self.job)
        cleanup.callback(self.parameters.close)

    def rebuild(self, train_data: Callable[[], Dataset]) -> None:
        """Gives the job the modules and parameters that the checkpoint has, and watches all else that it changes."""
        rank, hooks = self._rank, self.hooks
        objects = [*self.job.modules(), *hooks.callbacks, *self._datasets.values()]
        self._globals = ScriptState(objects, with_callers=False, within=modules_of(objects)).owners
        self.attributes = self.attributes_from_now()
        if rank.saved:
            if self.mesh:
                self.mesh.cut_checkpoint(rank.saved, self.job)
            regrow(self.job, hooks, rank.saved, train_data, rank.config.train, rank.world.device)
        self.settings.watch(self._datasets, self._globals, hooks.has_users_code)

    def attributes_from_now(self) -> Attributes:
        callbacks, world = self.hooks.users_callbacks, self._rank.world
        return attributes_of(self.job, callbacks, world, self.settings.not_to_save, self._globals)

    def register_and_restore(self) -> None:
        rank, saved, callbacks = self._rank, self._rank.saved, self.hooks.callbacks
        rank.register("callbacks", State(list), Scope.RUN)
        self._register_weights()
        rank.register(
            "parameters",
            self.parameters.following(self.parameters.state_dict, self.parameters.load_state_dict),
            Scope.REPLICATED,
        )
        modes = State(lambda: self.modes.state_dict(self.parameters.revision), self.modes.load_state_dict, is_copy=True)
        rank.register("modes", modes, Scope.REPLICATED)
        settings = self.settings
        in_datasets, in_job = _seldom(settings.generators), _seldom(self.generators)
        dataset = State(
            lambda: settings.state_dict(settings.generators()),
            settings.load_state_dict,
            read_quickly=lambda: settings.state_dict(in_datasets(), is_thorough=False),
        )
        rank.register("dataset", dataset, Scope.PER_RANK)
        generators = State(
            lambda: states_of(self.generators()),
            self._load_generators,
            read_quickly=lambda: as_plain(states_of(found)) if (found := in_job()) else found,
        )
        rank.register("generators", generators, Scope.PER_RANK)
        about_the_run: dict[str, Callable[[], Any]] = {
            "averages": lambda: [index for index, callback in enumerate(callbacks) if isinstance(callback, Ema)],
            "unsaved": lambda: {"dataset": self.settings.unsaved()},
            "base_at_start": lambda: self._base_at_start,
            "torch": lambda: str(torch.__version__),
        }
        for key, read in about_the_run.items():
            rank.register(key, State(read), Scope.RUN)
        rank.restore()
        self._register_attributes()
        self.modes.check(is_resumed=bool(saved))
        if saved and rank.world.is_first:
            self._remark_on_what_differs(saved)

    def _register_attributes(self) -> None:
        """What cannot be saved must have been set again when it is first needed."""
        rank, watch = self._rank, Watch(self._rank, self.attributes)
        if saved := rank.saved.get("attributes"):
            watch.load(saved)

        def refresh() -> None:
            self._globals()  # for its closures
            watch.refresh()

        rank.register("attributes", replace(watch.state(), refresh=refresh), Scope.PER_RANK)
        if rank.saved:
            self.settings.expect(rank.saved["unsaved"]["dataset"])
        self.hooks.after_first_step.append(watch.check)
        self.hooks.before_the_end.append(watch.check_at_end)

    def follow_job(self) -> None:
        """After it has made parameters, which a hook makes on the CPU: a job knows no device."""
        if not self.mesh:
            self.job.to(self._rank.world.device)
        self.modes.check()
        self._register_weights()

    def _register_weights(self) -> None:
        """Only rank 0's buffers count, as under DDP. Extra state may follow a rank's own data."""
        rank, job = self._rank, self.job
        scope = Scope.FIRST_RANK if saved_buffers(job) else Scope.REPLICATED
        has_extra_state = any(type(each).get_extra_state is not nn.Module.get_extra_state for each in job.modules())
        model = replace(state_of(job), load=lambda weights: load_weights(job, weights, rank.run.checkpoint(rank.step)))
        rank.register("model", model, Scope.PER_RANK if has_extra_state else scope)
        for index, callback in enumerate(self.hooks.callbacks):
            key = "callbacks", index
            if type(callback) is Ema:
                rank.register(
                    key,
                    self.parameters.following(callback.state_dict, callback.load_state_dict, callback.revision),
                    scope,
                )
            elif isinstance(callback, Ema):  # it is large, and follows the weights
                rank.register(key, callback, Scope.FIRST_RANK)
            else:
                rank.register(
                    key, callback, Scope.PER_RANK if callback in self.hooks.users_callbacks else Scope.REPLICATED
                )

    def _load_generators(self, states: Mapping[str, Any]) -> None:
        for path, generator in self.generators().items():
            if path in states:
                set_state(generator, states[path])

    def generators(self) -> dict[str, Generator]:
        return generators_in(holders_in({"": self.job}, lambda each: not isinstance(each, Dataset)))

    def _remark_on_what_differs(self, saved: dict[str, Any]) -> None:
        remark = self._rank.progress.remark
        ranks, size = saved["rank_differences"], self._rank.world.size
        if len(ranks) != size and any(key[0] not in ("feed", METRICS) for own in ranks for key, _ in own):
            remark(f"The job's state differed between its {len(ranks)} ranks. All {size} go on from rank 0's.")
        if saved["torch"] not in (None, torch.__version__):
            remark(f"The last attempt had torch {saved['torch']}, and this has {torch.__version__}. Bits may differ.")
        if "base" in saved and saved["base_at_start"] != self._base_at_start:
            remark("The frozen base that the job builds has changed. The run goes on with its own copy of the old one.")


def _seldom(search: Callable[[], dict[str, Generator]]) -> Callable[[], dict[str, Generator]]:
    """The search is too slow for every step."""
    return chain.from_iterable(repeat(search(), STEPS_PER_SEARCH) for _ in count()).__next__

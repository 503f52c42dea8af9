"""Everything that a rank builds in order to train, and the one list of what a checkpoint saves of it."""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.slurm.environment import node_name
from launcher.training.callbacks import Callbacks
from launcher.training.data import Batches, StepSampler, size_of
from launcher.training.fingerprint import describe_data
from launcher.training.job import Progress
from launcher.training.optimizers import Group, build_groups
from launcher.training.precision import set_up_arithmetic
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.step import Stepper
from launcher.training.tally import Sums
from launcher.training.validation import Validator
from launcher.training.weights import build_job, initialise

log = logging.getLogger(__name__)


@dataclass
class Position:
    """The loop's own state. Sample order and random numbers are not here: they follow from the step."""

    step: int = 0
    validation_due: bool = False
    ended_early: bool = False
    unlogged_sums: Sums = field(default_factory=dict)  # of the steps since the last line of metrics
    unlogged_values: dict[str, float] = field(default_factory=dict)  # that wait for the next line
    results: dict[str, float] = field(default_factory=dict)  # of the last validation
    best_step: int | None = None
    best_value: float | None = None


class TrainingState:
    """A first start, a requeue and a resume all build it the same way, and then load the newest whole checkpoint."""

    def __init__(self, session: Any) -> None:
        run, config, world, beat = session.run, session.config, session.world, session.progress.tick
        self.config, self.world = config, world
        train, code = config.train, run.code()
        self.notes: list[str] = []  # for `status`
        log.info("Rank %d of %d on %s, device %s.", world.rank, world.size, node_name(), world.device)
        set_up_arithmetic(train, world.device)
        seed_all(mix(train.seed, Use.START), world.device)
        self.job = build_job(config, code).to(world.device)
        saved = session.load_checkpoint()
        with world.first_goes_first():
            self.validator = Validator(self.job, config, world, beat)
            dataset = None if config.validation.only else self.job.train_data()
            self.samples = 0 if dataset is None else size_of(dataset, "train_data()")
        self.callbacks = Callbacks(config.callbacks, self.job, world.is_first, code)
        self.position = Position(**saved["loop"]) if saved else Position()
        if saved:
            self._restore_model(saved, f"{run.checkpoint(saved['step'])}")
        elif train.init_from:
            self.notes.append(initialise(self.job, train.init_from))
            log.info("%s", self.notes[-1])
        if dataset is None:
            self._prepare_evaluation(saved)
        else:
            self._prepare_training(run, dataset, saved)
        self.set_step(self.position.step)

    def set_step(self, step: int) -> None:
        self.position.step = step
        # Past nn.Module's __setattr__, which is slow.
        vars(self.job)["progress"] = Progress(
            step, step // self.steps_per_epoch, self.total_steps, self.steps_per_epoch
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.position.step,
            "model": self.job.state_dict(),
            "optimizers": {name: group.state_dict() for name, group in self.groups.items()},
            "scaler": self.stepper.scaler and self.stepper.scaler.state_dict(),
            "callbacks": [callback.state_dict() for callback in self.callbacks.all],
            "loop": asdict(self.position),
            "progress": list(self.job.progress),
            "data": self._data,
            "config": self.config.model_dump(mode="json"),
        }

    def _restore_model(self, saved: dict[str, Any], source: str) -> None:
        try:
            self.job.load_state_dict(saved["model"])
        except RuntimeError as error:
            raise UserError(f"The job's code no longer fits {source}. Undo the change to the model.\n{error}") from None
        for callback, state in zip(self.callbacks.all, saved["callbacks"], strict=True):
            callback.load_state_dict(state)

    def _prepare_evaluation(self, saved: dict[str, Any] | None) -> None:
        if not self.validator.datasets:
            raise UserError(f"{self.config.job} has no val_data(), so there is nothing to evaluate. Add one.")
        progress = Progress(*saved["progress"]) if saved else Progress()
        self.total_steps: int | None = progress.total_steps
        self.steps_per_epoch = progress.steps_per_epoch
        self.position = Position(progress.step, validation_due=True, ended_early=True)
        self.groups: dict[str, Group] = {}

    def _prepare_training(self, run: Run, dataset: Any, saved: dict[str, Any] | None) -> None:
        train, world = self.config.train, self.world
        train.check_sizes(self.samples, world.size)
        self.sampler = StepSampler(
            dataset, train.batch_size, train.micro_batch_size, train.seed, world.rank, world.size
        )
        self.batches = Batches(dataset, self.job, train.seed)
        self.steps_per_epoch, self.total_steps = self.sampler.steps_per_epoch, train.total_steps(self.samples)
        self.sampler.start_step, self.sampler.stop_step = self.position.step, self.total_steps
        self._data = describe_data(self.job, dataset, saved["data"] if saved else None) if world.is_first else {}
        self.groups = build_groups(
            self.config, self.job.parameter_groups(), self.total_steps, self.steps_per_epoch, run.code()
        )
        self.stepper = Stepper(self.job, self.groups, train, world, self.sampler.micro_batches)
        if not saved:
            return
        for name, group in self.groups.items():
            group.load_state_dict(saved["optimizers"][name])
        if self.stepper.scaler and saved["scaler"]:
            self.stepper.scaler.load_state_dict(saved["scaler"])
        if self.total_steps != Progress(*saved["progress"]).total_steps:
            self.position.ended_early = False  # the user has asked for another length
            self.position.validation_due |= self.position.step >= (self.total_steps or math.inf)

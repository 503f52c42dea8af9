"""Every config key. docs/config.md describes them."""

import math
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from launcher.config.section import Section, added
from launcher.config.values import (
    Duration,
    Fraction,
    Line,
    MailAddress,
    Memory,
    Nodes,
    NonNegative,
    Options,
    Positive,
    SignalName,
    Variables,
    node_counts,
)
from launcher.errors import UserError

RATE_ARGUMENTS = ("eta_min", "min_lr", "base_lr", "max_lr")  # the arguments of schedules that are learning rates
LOG_EVERY_STEPS = 20  # unless the config gives a cadence
# Python, autograd, NCCL's network thread and the thread that pins batches all run at once.
MIN_CPUS_PER_GPU = 4


class Named(Section):
    """Names a class; the keys that are not fields become its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Schedule(Named):
    name: str = "one_cycle"
    interval: Literal["step", "epoch"] = "step"
    warmup_steps: NonNegativeInt = 0
    monitor: str | None = None

    @property
    def spans_the_run(self) -> bool:
        """Whether its shape depends on the run's length."""
        return self.name in ("one_cycle", "wsd") or (self.name == "cosine" and "T_max" not in self.arguments)


def decay_length(total_steps: int, decay_steps: int | None) -> int:
    """The number of steps over which the wsd schedule decays."""
    return min(total_steps, decay_steps or math.ceil(total_steps / 10))


class Optimizer(Named):
    name: str = "adamw"
    lr: NonNegative = 1e-4
    schedule: Schedule = Schedule()


class Train(Section):
    batch_size: PositiveInt = 64
    micro_batch_size: PositiveInt | None = None
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    seed: NonNegativeInt = 0
    workers: NonNegativeInt = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool | None = None
    compile: bool = False
    deterministic: bool = False
    unused_parameters: bool = False
    clip_grad_norm: Positive | None = None
    init_from: Path | None = None
    init_skip: list[str] = added([])
    accept_changed_data: bool = added(False)
    even_shards: bool = added(False)
    order: Literal["shuffled", "fixed", "weighted", "balanced", "by_length"] = added("shuffled")
    drop_last: bool = added(True)
    parallel: Literal["ddp", "fsdp"] = added("ddp")
    shard_over: PositiveInt | Literal["node"] | None = added(None)
    checkpoint_activations: bool = added(False)

    def steps_per_epoch(self, samples: int) -> int:
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def total_steps(self, samples: int | None) -> int | None:
        """The run's length. None if it has no limit, or if that depends on a number of samples that is not known."""
        if self.epochs is None:
            return self.steps
        if samples is None:
            return None
        by_epochs = self.epochs * self.steps_per_epoch(samples)
        return min(by_epochs, self.steps or by_epochs)

    def check_sizes(self, samples: int | None, ranks: int) -> None:
        batch = self.batch_size
        if ranks > batch:
            raise UserError(
                f"train.batch_size: {ranks} ranks cannot share a batch of {batch}. Use fewer ranks or a larger batch."
            )
        if self.even_shards and batch % ranks:
            raise UserError(
                f"train.even_shards: {ranks} ranks cannot share a batch of {batch} evenly. "
                f"Set train.batch_size to a multiple of {ranks}, or use another number of ranks."
            )
        if isinstance(self.shard_over, int) and ranks % self.shard_over and ranks > self.shard_over:
            raise UserError(
                f"train.shard_over: {ranks} ranks do not split into groups of {self.shard_over}. Change it."
            )
        if self.parallel == "fsdp" and self.precision == "fp16":
            raise UserError("train.precision: fp16 does not work with train.parallel=fsdp. Use bf16.")
        if self.even_shards and not self.drop_last:
            raise UserError("train.even_shards: an epoch's last batch may not divide evenly. Set train.drop_last=true.")
        if samples is not None and self.steps_per_epoch(samples) == 0:
            raise UserError(
                f"train.batch_size: the training data has {samples} samples, fewer than a batch of {batch}. Lower it."
            )


class Cadence(Section):
    every_steps: PositiveInt | None = None
    every_epochs: PositiveInt | None = None

    def is_due(self, step: int, epoch: int | None) -> bool:
        """Whether it is due after `step` steps. `epoch` is the number of the epoch that has just ended, if one has."""
        if self.every_steps and step % self.every_steps == 0:
            return True
        return self.every_epochs is not None and epoch is not None and epoch % self.every_epochs == 0


class Validation(Cadence):
    batch_size: PositiveInt | None = None
    only: bool = False
    trial_batches: NonNegativeInt = added(2)

    def is_due(self, step: int, epoch: int | None) -> bool:
        if self.every_steps is None and self.every_epochs is None:
            return epoch is not None
        return super().is_due(step, epoch)


class Checkpoint(Cadence):
    every_minutes: Positive | None = 15.0
    keep: PositiveInt = 3
    best: str | None = None
    best_mode: Literal["min", "max"] = "min"
    whole: bool = added(False)
    leave_out: tuple[str, ...] = added(())


class Log(Cadence):
    trace_steps: tuple[PositiveInt, PositiveInt] | None = None

    def is_due(self, step: int, epoch: int | None) -> bool:
        if self.every_steps is None and self.every_epochs is None:
            return step % LOG_EVERY_STEPS == 0
        return super().is_due(step, epoch)

    @model_validator(mode="after")
    def _trace_in_order(self) -> Self:
        if self.trace_steps and self.trace_steps[0] > self.trace_steps[1]:
            raise ValueError("trace_steps is [first, last]. Put the smaller step first.")
        return self


class Notify(Section):
    mail: MailAddress | None = added(None)
    command: str | None = added(None)


class Recovery(Section):
    hang_timeout: Duration = "00:20:00"
    max_failures: PositiveInt = 5
    max_nonfinite_steps: PositiveInt = 10
    survivors_save: bool = added(True)
    checkpoints: bool = added(True)
    standby: bool | Literal["auto"] = added("auto")


class Prune(Section):
    key: Line | None = added(None)
    mode: Literal["min", "max"] | None = added(None)
    first_step: PositiveInt | None = added(None)


class Scaling(Section):
    tuned_for_ranks: PositiveInt | None = None
    enabled: bool = False
    lr: Literal["linear", "sqrt", "fixed"] = "linear"

    @model_validator(mode="after")
    def _has_reference(self) -> Self:
        if self.enabled and self.tuned_for_ranks is None:
            raise ValueError("scaling needs the number of ranks that the config was tuned for. Set tuned_for_ranks.")
        return self


class Resources(Section):
    local: bool = False
    nodes: Nodes = 1
    gpus: NonNegativeInt | None = None
    procs: PositiveInt | None = None
    pack: PositiveInt = added(1)  # runs in a job. `gpus` is then each one's share
    runs_per_gpu: PositiveInt = added(1)

    @property
    def ranks_per_node(self) -> int:
        return self.gpus or self.procs or 1

    def gpus_for(self, runs: int) -> int:
        """What that many runs of a pack need together."""
        return (self.gpus or 0) * math.ceil(runs / self.runs_per_gpu)

    @property
    def node_counts(self) -> range:
        return node_counts(self.nodes)

    @property
    def is_a_range(self) -> bool:
        return len(self.node_counts) > 1

    @property
    def ranks(self) -> int:
        """The number of ranks. For a range of nodes, the fewest."""
        return self.node_counts[0] * self.ranks_per_node

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.gpus and self.procs:
            raise ValueError(
                "--gpus starts a rank per GPU and --procs is for ranks without one. Give only one of them."
            )
        if self.local and self.nodes != 1:
            raise ValueError("--local uses this one machine. Drop --nodes or --local.")
        return self


class Slurm(Section):
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    time: Duration = "04:00:00"
    min_time: Duration | None = added(None)
    warning_seconds: Annotated[int, Field(gt=0, le=65535)] = 180
    cpus_per_task: PositiveInt | None = None
    mem: Memory | None = None
    gpu_request: Literal["gpus-per-node", "gres", "gpus-per-task"] = "gpus-per-node"
    gpu_type: Line | None = None
    max_parallel: PositiveInt = 16
    setup: list[str] = Field(default_factory=list)
    env: Variables = Field(default_factory=dict)
    python: str | None = None
    sbatch: Options = Field(default_factory=dict)
    srun: Options = Field(default_factory=dict)


class Steering(Section):
    """What `resume` has changed in an optimizer of a script. None leaves a setting as the checkpoint has it."""

    lr: Positive | None = added(None)
    weight_decay: NonNegative | None = added(None)
    betas: tuple[Fraction, Fraction] | None = added(None)
    eps: NonNegative | None = added(None)
    momentum: Fraction | None = added(None)
    dampening: Fraction | None = added(None)
    alpha: Fraction | None = added(None)
    rho: Fraction | None = added(None)


# An optimizer's state does not depend on these, so they can change on resume.
STEERABLE = tuple(Steering.model_fields)


class Command(Section):
    """What `launcher run` starts, in place of a job."""

    words: Annotated[list[str], Field(min_length=1)]
    folder: Path
    values: dict[str, str] = Field(default_factory=dict)  # of the swept placeholders
    per_node: bool = False
    signal: SignalName = "TERM"
    save_timeout: Duration | None = None
    watch: str | None = None
    checkpoints: str | None = None
    resume_with: str | None = added(None)
    optimizers: dict[str, Steering] = added({})

    @model_validator(mode="after")
    def _can_resume(self) -> Self:
        if self.resume_with and not self.checkpoints:
            raise ValueError(
                "--resume-with needs to know when there is a checkpoint. "
                "Set command.checkpoints, such as '{run}/checkpoint-*'."
            )
        try:
            shlex.split(self.resume_with or "")
        except ValueError as error:
            raise ValueError(f"--resume-with is split as a shell would: {error}. Mend its quotes.") from None
        return self


class Config(Section):
    job: str = ""  # empty for a run of a command
    command: Command | None = added(None)
    params: dict[str, Any] | None = None
    train: Train = Train()
    optimizers: dict[str, Optimizer] = Field(default={"default": Optimizer()}, min_length=1)
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    callbacks: list[Named] = Field(default_factory=list)
    loggers: list[Named] = added([])
    notify: Notify = added(Notify())
    recovery: Recovery = Recovery()
    prune: Prune = added(Prune())
    scaling: Scaling = Scaling()
    resources: Resources = Resources()
    slurm: Slurm = Slurm()

    def named_files(self) -> list[Path]:
        """The files of the classes that are given as `file.py:Class`."""
        optimizers = self.optimizers.values()
        parts = (*self.callbacks, *self.loggers, *optimizers, *(optimizer.schedule for optimizer in optimizers))
        return [Path(name.rpartition(":")[0]) for name in (self.job, *(part.name for part in parts)) if ".py:" in name]

    def on_nodes(self, count: int) -> Self:
        """This config, with a range of nodes settled at the number that an allocation has."""
        if not self.resources.is_a_range:
            return self
        return self.model_copy(update={"resources": self.resources.model_copy(update={"nodes": count})})

    def check_sizes(self, samples: int | None) -> None:
        """Checks that the batch fits the data and the ranks, for every number of nodes that the run may get."""
        resources = self.resources
        self.train.check_sizes(samples, resources.ranks)
        for count in resources.node_counts[1:]:
            try:
                self.train.check_sizes(samples, count * resources.ranks_per_node)
            except UserError as error:
                raise UserError(f"--nodes {resources.nodes} may give {count} nodes, and then {error}") from None

    @property
    def cpus_per_rank(self) -> int:
        return self.slurm.cpus_per_task or max(1 + self.train.workers, MIN_CPUS_PER_GPU if self.resources.gpus else 1)

    @property
    def threads_per_rank(self) -> int:
        """The threads that torch may use on SLURM. The CPUs that a GPU gets by default are for other threads."""
        return self.slurm.cpus_per_task - self.train.workers if self.slurm.cpus_per_task else 1

    @property
    def ranks_per_task(self) -> int:
        """A task is a process that launcher starts: a rank, or a command that starts its node's ranks."""
        return self.resources.ranks_per_node if self.command and self.command.per_node else 1

    @property
    def tasks(self) -> int:
        return self.resources.ranks // self.ranks_per_task

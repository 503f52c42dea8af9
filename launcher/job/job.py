"""What a user writes: a `Job`, whose `forward` returns an `Output`.

A new hook never takes a name that a user's module might have. So `Job` does not define `blocks`, `init_weights` or
`training_step`, and a method counts as the hook only if it has the hook's arguments.
"""

from __future__ import annotations

import glob
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from launcher.config.section import Section, dotted, paths_in
from launcher.errors import UserError

if TYPE_CHECKING:
    from torchmetrics import Metric


@dataclass
class Output:
    """The result of one `forward`.

    `losses` and `metrics` are means over the batch; the sum of `losses` is what training minimises.
    `counts` are totals of the job's own units (rays, tokens). They are added up over the whole step, on all ranks,
    logged per second, and read by `DynamicBatchSize`. `predictions` go to the evaluator and to `preview`.
    `weight` is the number of things that the means are over, if those are not the samples: the labelled tokens, say.
    It may be 0, and the means are then ignored.
    """

    losses: Mapping[str, Tensor] = field(default_factory=dict)
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    predictions: Any = None
    counts: Mapping[str, Tensor | float] = field(default_factory=dict)
    weight: Tensor | float | None = None


class Progress(NamedTuple):
    """Where a run stands. `step` and `epoch` count the finished ones; `total_steps` is None without a limit.

    For a stream of unknown length, `steps_per_epoch` is that of the last epoch, and 0 in the first.
    """

    step: int = 0
    epoch: int = 0
    total_steps: int | None = None
    steps_per_epoch: int = 1


class Step(Protocol):
    """What `Job.training_step` is given."""

    def optimize(
        self, group: str, loss: Tensor, weight: Tensor | float | None = None, retain_graph: bool = False
    ) -> None:
        """Updates one parameter group from `loss`, a mean over `weight` things, or else over the batch's samples.

        All ranks must make the same calls. With `retain_graph`, a later loss may share this one's forward pass.
        """


class Job(nn.Module):
    """A model with its data and losses. It never sees ranks, signals or checkpoint files.

    Its `state_dict()` survives an interruption, and so do the attributes that have changed and hold plain values.

    It may also define these, which are not defined here since many modules use the names for their own ends:

    - `training_step(batch, step)` runs the updates itself, as a GAN must. The `Output` that it returns is only logged.
    - `blocks()` gives what FSDP gathers, and activation checkpointing recomputes, one at a time. By default those are
      the members of each outermost `nn.ModuleList`, or else of each outermost `nn.Sequential`.
    - `init_weights(module)` fills a module's own parameters, for a model that is too large for one rank. `__init__`
      then makes them without memory, and this is called for each module, one block at a time.
    """

    class Params(Section):
        """The config's `params`. A `Path` field arrives absolute, and may change on resume if the data is the same."""

    # The params that `resume` may change, by their dotted names. A section's name covers all of it.
    changeable_params: ClassVar[Sequence[str]] = ()

    params: Any

    def __init__(self, params: Any) -> None:
        super().__init__()
        self.params = params
        self.progress = Progress()

    @classmethod
    def check_data(cls, params: Any) -> int | None:
        """Runs before anything is queued, often on a login node, so keep it cheap.

        Raises `UserError` if the data is missing. Returns the number of training samples if that is already known.
        By default, every `Path` in `params` must exist or match a file as a glob.
        """
        for key, path in paths_in(params).items():
            if not path.exists() and next(glob.iglob(str(path), recursive=True), None) is None:
                raise UserError(
                    f"params.{dotted(key)}: nothing is at {path}. Correct the path. If the job is to write there, "
                    "type the param as str, or override check_data(params) to check the inputs alone."
                )
        return None

    def train_data(self) -> Dataset:
        """A dataset with a length and random access, or an `IterableDataset`.

        torch, NumPy and `random` are seeded for each sample, unless the dataset sets `deterministic = True` to say
        that it draws nothing. Rank 0 calls this before the others do, so it may fill a cache. Slow work should report
        through `logging`: each message tells the watchdog that the run is alive.
        """
        raise UserError(f"{type(self).__name__} has no train_data(). Add one that returns a Dataset.")

    def forward(self, batch: Any) -> Output:
        """The losses of a batch that is already on the device, in training and in validation."""
        raise UserError(f"{type(self).__name__} has no forward(batch). Add one that returns an Output.")

    def order_by(self, dataset: Dataset) -> Sequence[Any]:
        """For `train.order`: each training sample's weight, class or length."""
        raise UserError(
            f"train.order needs {type(self).__name__}.order_by(dataset). "
            "Add one that returns each sample's weight, class or length."
        )

    def val_data(self) -> Mapping[str, Dataset]:
        """The validation sets, by the names that the logs use."""
        return {}

    def evaluator(self, name: str) -> Metric | None:
        """A new metric for the validation set `name`: `update(batch, output)`, and `compute()` gives a mapping."""
        return None

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """The parameters of each entry in the config's `optimizers`."""
        return {"default": self.parameters()}

    def collate(self, samples: list[Any]) -> Any:
        """Joins samples into a batch, in a loader worker."""
        return default_collate(samples)

    def preview(self, batch: Any, output: Output) -> Mapping[str, Any]:
        """Pictures of each validation set's first batch: [height, width, 3] arrays, uint8 or floats from 0 to 1."""
        return {}

    def before_step(self) -> None:
        """Runs before each step, with the same random numbers on every rank."""

    def after_step(self) -> None:
        """Runs after each step's update, with the same random numbers on every rank."""


def overrides(job: Job, method: str) -> bool:
    """In its class, or by an attribute such as `self.collate = collator`."""
    return method in vars(job) or getattr(type(job), method) is not getattr(Job, method)


def has_hook(kind: type[Job], name: str, arguments: int) -> bool:
    """Whether it has a method of that name which needs exactly so many arguments, as launcher's hook does."""
    method = inspect.getattr_static(kind, name, None)
    if not isinstance(method, staticmethod | classmethod) and not inspect.isfunction(method):
        return False
    parameters = inspect.signature(method.__get__(object(), kind)).parameters.values()
    needed = [
        each.name for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    return len(needed) == arguments and "batch_idx" not in needed  # with that, it is Lightning's


class DynamicBatchSize(nn.Module):
    """Resizes the next step's work so that the step's total of `Output.counts[count]` comes to `target`.

    Make it an attribute of the job and read `size` in `forward`. The trainer updates it after each step, with the
    same total on every rank, and logs it; it is saved with the job.
    """

    def __init__(self, count: str, *, target: int, initial: int, minimum: int = 1, maximum: int = 2**20) -> None:
        super().__init__()
        if target < 1 or not 1 <= minimum <= initial <= maximum:
            raise UserError(
                f"DynamicBatchSize({count!r}) needs target >= 1 and 1 <= minimum <= initial <= maximum, "
                f"not {target=}, {minimum=}, {initial=}, {maximum=}."
            )
        self.count, self.target, self.minimum, self.maximum = count, target, minimum, maximum
        self.size = initial

    def update(self, counts: Mapping[str, float]) -> None:
        if self.count not in counts:
            raise UserError(
                f"DynamicBatchSize needs the count {self.count!r}, but the job reported {sorted(counts) or 'none'}. "
                f"Return Output(counts={{{self.count!r}: ...}}) from forward."
            )
        reported = counts[self.count]
        # A count of zero gives no ratio; doubling finds work again without a leap to the maximum.
        wanted = self.size * self.target / reported if reported > 0 else 2 * self.size
        self.size = round(min(max(wanted, self.minimum), self.maximum))

    def get_extra_state(self) -> int:
        return self.size

    def set_extra_state(self, state: int) -> None:
        self.size = state

"""Follows the parameters that a job freezes, unfreezes, makes or replaces while it trains, and makes them again."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice, starmap
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.utils.data import Dataset, IterableDataset

from launcher.config.schema import Train
from launcher.core.registry import State
from launcher.core.torch_internals import is_sharded, registries, saved_buffers
from launcher.errors import UserError, listed
from launcher.job.data.batches import Batches
from launcher.job.data.loading import load_one
from launcher.job.data.sampler import Request
from launcher.job.job import Job, Progress
from launcher.job.model.hooks import Hooks, end_step, start_step
from launcher.job.seeding import Moment
from launcher.job.step.precision import autocast

Place = Literal["before_step", "forward", "after_step", "validation"]
Outline = dict[str, tuple[str, nn.Parameter | None]]  # what is under each name

_MOMENTS = {"before_step": Moment.BEFORE_STEP, "after_step": Moment.AFTER_STEP}

log = logging.getLogger(__name__)


class Growth(NamedTuple):
    """A moment at which the job has made, replaced, tied or removed modules, parameters or buffers."""

    step: int
    place: Place
    epoch: int | None = None
    names: Sequence[str] = ()


class JobParameters:
    """A look costs little, since torch reports each parameter, buffer and module that is registered anywhere."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.revision = [0]  # counts the changes to the job's modules and parameters
        self._list()
        self.trainable_at_start = {parameter for parameter in self.all if parameter.requires_grad}
        self._flags_at_start = {name: each.requires_grad for name, each in job.named_parameters()}
        self.growth: list[Growth] = []
        self._made: dict[str, str | None] = {}  # what is under each name that has changed so, or None
        self._has_registered = False
        self._handles = [
            torch_modules.register_module_parameter_registration_hook(self._note_registration),
            torch_modules.register_module_module_registration_hook(self._note_registration),
            torch_modules.register_module_buffer_registration_hook(self._note_new_buffer),
        ]

    def have_changed(self, step: int, place: Place | None) -> bool:
        """Since the last call. `place` names the job's code that has just run, if a resume can run it again."""
        self._has_registered |= self._size != sum(map(len, self._registries))  # `del` and `insert` are not reported
        has_materialised = not all(map(nn.parameter.is_lazy, self._lazy))
        has_same_flags = self._flags == [parameter.requires_grad for parameter in self.all]
        if has_same_flags and not has_materialised and not self._has_registered:
            return False
        self._has_registered = False
        before, outline = (list(map(id, self.all)), self._buffer_names), self._outline
        self._list()
        if place and (names := _changed(outline, self._outline)):
            self._made |= {name: _kind_at(self._outline, name) for name in names}
            self.growth.append(Growth(step, place, self._job.progress.epoch, names))
        return before != (list(map(id, self.all)), self._buffer_names) or has_materialised or not has_same_flags

    def state_dict(self) -> dict[str, Any]:
        """Only the flags that have changed since the start, so that new code can choose the rest."""
        flags = {name: parameter.requires_grad for name, parameter in self._job.named_parameters()}
        changed = {name: flag for name, flag in flags.items() if flag != self._flags_at_start.get(name)}
        return {"growth": self.growth, "requires_grad": changed, "swapped": self._made}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._job.named_parameters():
            parameter.requires_grad = state["requires_grad"].get(name, parameter.requires_grad)
        self.growth, self._made = [Growth(*each) for each in state["growth"]], state.get("swapped", {})
        self._list()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def following(
        self, read: Callable[[], Any], load: Callable[[Any], None] | None = None, *revisions: list[int]
    ) -> State:
        """State whose form changes only with the job's parameters, or at one of those other revisions."""
        return State(read, load, places_tensors=True, containers=lambda: [self.revision, *revisions])

    def _list(self) -> None:
        self.revision[0] += 1
        self.all = list(self._job.parameters())
        self._outline = _outline_of(self._job)
        self._flags = [parameter.requires_grad for parameter in self.all]
        self._lazy = list(filter(nn.parameter.is_lazy, self.all))
        self._registries = registries(self._job)
        self._size = sum(map(len, self._registries))
        self._buffer_names = list(saved_buffers(self._job))

    def _note_registration(self, module: nn.Module, name: str, value: Any) -> None:
        self._has_registered = True

    def _note_new_buffer(self, module: nn.Module, name: str, value: Any) -> None:
        self._has_registered |= getattr(module, name, None) is None


def regrow(
    job: Job,
    hooks: Hooks,
    checkpoint: Mapping[str, Any],
    train_data: Callable[[], Dataset],
    train: Train,
    device: torch.device,
) -> None:
    """Runs the code that made them once more, as at that time, and raises unless the job then has the same ones.

    The checkpoint then sets their values, and the attributes that this code changes.
    """
    if not checkpoint["parameters"]["growth"]:
        return

    def forward() -> None:
        dataset, size = train_data(), min(2, train.batch_size)
        batches = Batches(dataset, job, train.seed)
        if isinstance(dataset, IterableDataset):
            batch = load_one(lambda size: batches.collate(list(islice(dataset, size)), 0), size, 1, device)
        else:
            batch = load_one(batches, Request(0, list(range(size))), train.workers, device)
        with autocast(train, device):
            job(batch)

    progress, then = job.progress, Progress(*checkpoint["progress"])
    callbacks, results = hooks.users_callbacks, checkpoint["loop"]["results"]
    errors: list[Exception] = []
    for step, place, epoch, names in starmap(Growth, checkpoint["parameters"]["growth"]):
        whole_epochs, steps_into_epoch = divmod(step, then.steps_per_epoch or then.step + 1)
        job.progress = then._replace(step=step, epoch=whole_epochs if epoch is None else epoch)
        is_between, before = steps_into_epoch == 0, _outline_of(job)
        makers: dict[str, list[Callable[[], None]]] = {
            "forward": [forward],
            "before_step": [job.before_step, *(partial(start_step, [each], is_between) for each in callbacks)],
            "after_step": [job.after_step, *(partial(end_step, [each], is_between) for each in callbacks)],
            "validation": [partial(each.on_validation_end, results) for each in reversed(callbacks)],
        }
        for make in makers[place]:
            hooks.seed(_MOMENTS.get(place, Moment.BETWEEN_STEPS))
            try:
                make()
            except Exception as error:  # out of its time, it may lack gradients or an earlier hook's work
                log.warning("Run again to make the job's parameters, step %d has raised %r.", step, error)
                errors.append(error)
            if (changed := set(_changed(before, _outline_of(job)))) and changed.issuperset(names):
                break
        if not any(map(is_sharded, job.parameters())):
            job.to(device)
    outline, made = _outline_of(job), checkpoint["parameters"].get("swapped", {})
    if wrong := [name for name, kind in made.items() if _kind_at(outline, name) != kind]:
        cause = f"has raised {errors[0]!r}" if errors else "has not done the same"
        raise UserError(
            f"The job made, tied or removed {listed(wrong)} while it trained. To resume, that code runs again, with no "
            f"gradients and no earlier step, and it {cause}. Let it decide from self.progress alone."
        ) from next(iter(errors), None)
    _resize(job, checkpoint["model"])
    hooks.logged.clear()
    for callback in callbacks:
        callback._finish = False
    job.progress = progress


def _outline_of(job: nn.Module) -> Outline:
    """A lazy module counts as what it will become."""
    outline: Outline = dict.fromkeys(saved_buffers(job), ("buffer", None))
    for name, module in job.named_modules(remove_duplicate=False):
        outline[name] = (getattr(module, "cls_to_become", None) or type(module)).__name__, None
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in job.named_parameters(remove_duplicate=False):
        outline[name] = f"parameter {first_names.setdefault(parameter, name)}", parameter
    return outline


def _kind_at(outline: Outline, name: str) -> str | None:
    return outline[name][0] if name in outline else None


def _changed(before: Outline, now: Outline) -> list[str]:
    return [
        name
        for name in before | now
        if _kind_at(before, name) != _kind_at(now, name) or before[name][1] is not now[name][1]
    ]


def _resize(job: Job, saved: Mapping[str, Any]) -> None:
    """A size may have followed from the weights or gradients of its time, as when points are split or pruned."""
    for name, value in job.state_dict(keep_vars=True).items():
        is_sized = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        if is_sized and name in saved and value.shape != saved[name].shape:
            value.data = value.new_empty(saved[name].shape)

"""Follows the parameters that a job freezes, unfreezes, makes or replaces while it trains, and makes them again."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules import module as torch_modules
from torch.utils.data import Dataset, IterableDataset

from launcher.config.schema import Train
from launcher.core.registry import State
from launcher.core.torch_internals import is_sharded, registries, saved_buffers
from launcher.errors import UserError
from launcher.job.data.batches import Batches
from launcher.job.data.loading import load_one
from launcher.job.data.sampler import Request
from launcher.job.job import Job, Progress
from launcher.job.model.hooks import Hooks, end_step, start_step
from launcher.job.step.precision import autocast

Place = Literal["before_step", "forward", "after_step", "validation"]

log = logging.getLogger(__name__)


class JobParameters:
    """A look costs little, since torch reports each parameter, buffer and module that is registered anywhere."""

    def __init__(self, job: nn.Module) -> None:
        self._job = job
        self.revision = [0]  # counts the changes to the job's modules and parameters
        self._list()
        self.trainable_at_start = {parameter for parameter in self.all if parameter.requires_grad}
        self._flags_at_start = {name: each.requires_grad for name, each in job.named_parameters()}
        self.growth: list[tuple[int, Place]] = []  # where the job has made parameters, buffers or modules
        self._swapped: dict[str, str] = {}  # the modules that it has replaced with another class, by name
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
        before = list(map(id, self.all)), self._buffer_names
        classes = self._classes
        self._list()
        has_grown = before != (list(map(id, self.all)), self._buffer_names)
        if place and (has_grown or classes != self._classes):
            swapped = {name: kind for name, kind in self._classes.items() if classes.get(name, kind) != kind}
            self._swapped = {name: self._classes[name] for name in self._swapped | swapped if name in self._classes}
            self.growth.append((step, place))
        return has_grown or has_materialised or not has_same_flags

    def state_dict(self) -> dict[str, Any]:
        """Only the flags that have changed since the start, so that new code can choose the rest."""
        flags = {name: parameter.requires_grad for name, parameter in self._job.named_parameters()}
        changed = {name: flag for name, flag in flags.items() if flag != self._flags_at_start.get(name)}
        return {"growth": self.growth, "requires_grad": changed, "swapped": self._swapped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._job.named_parameters():
            parameter.requires_grad = state["requires_grad"].get(name, parameter.requires_grad)
        self.growth, self._swapped = list(state["growth"]), state.get("swapped", {})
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
        self._classes = _classes_in(self._job)
        self._flags = [parameter.requires_grad for parameter in self.all]
        self._lazy = list(filter(nn.parameter.is_lazy, self.all))
        self._registries = registries(self._job)
        self._size = sum(map(len, self._registries))
        self._buffer_names = list(saved_buffers(self._job))

    def _note_registration(self, module: nn.Module, name: str, value: Any) -> None:
        self._has_registered = True

    def _note_new_buffer(self, module: nn.Module, name: str, value: Any) -> None:
        self._has_registered |= getattr(module, name, None) is None


def growth_in(checkpoint: Mapping[str, Any]) -> list[tuple[int, str]]:
    return checkpoint["parameters"]["growth"]


def regrow(
    job: Job,
    hooks: Hooks,
    checkpoint: Mapping[str, Any],
    train_data: Callable[[], Dataset],
    train: Train,
    device: torch.device,
) -> None:
    """Runs the code that made them once more, with the progress of that time. The checkpoint then sets their values."""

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
    for step, place in growth_in(checkpoint):
        epoch, steps_into_epoch = divmod(step, then.steps_per_epoch or then.step + 1)
        job.progress = then._replace(step=step, epoch=epoch)
        is_between = steps_into_epoch == 0
        makers: dict[str, list[Callable[[], None]]] = {
            "forward": [forward],
            "before_step": [job.before_step, *(partial(start_step, [each], is_between) for each in callbacks)],
            "after_step": [job.after_step, *(partial(end_step, [each], is_between) for each in callbacks)],
            "validation": [partial(each.on_validation_end, results) for each in callbacks],
        }
        errors += _run_until_grown(job, makers[place])
        if not any(map(is_sharded, job.parameters())):
            job.to(device)
    if errors and job.state_dict().keys() != checkpoint["model"].keys():
        raise UserError(
            "The job made parameters while it trained. To resume, that code runs again, with no gradients and no "
            f"earlier step, and it has raised {errors[0]!r}. Let it make them before that."
        ) from errors[0]
    classes = _classes_in(job)
    for name, kind in checkpoint["parameters"].get("swapped", {}).items():
        if classes.get(name) != kind:
            raise UserError(
                f"The job had replaced {name} with a {kind}. To resume, that code runs again with the progress of its "
                "time, and it has not done so. Let it decide from self.progress alone."
            ) from (errors[0] if errors else None)
    if growth_in(checkpoint):
        _resize(job, checkpoint["model"])
        hooks.logged.clear()
        for callback in callbacks:
            callback._finish = False
    job.progress = progress


def _run_until_grown(job: Job, makers: list[Callable[[], None]]) -> list[Exception]:
    """Returns what they have raised. Out of their time, they may lack gradients or an earlier hook's work."""
    before, classes, errors = job.state_dict(keep_vars=True), _classes_in(job), []
    for make in makers:
        try:
            make()
        except Exception as error:
            log.warning("Run again to make the job's parameters, step %d has raised %r.", job.progress.step, error)
            errors.append(error)
        if _has_new_tensors(job, before) or _classes_in(job) != classes:
            break
    return errors


def _classes_in(job: nn.Module) -> dict[str, str]:
    """A lazy module counts as what it will become."""
    modules = job.named_modules(remove_duplicate=False)
    return {name: (getattr(module, "cls_to_become", None) or type(module)).__name__ for name, module in modules}


def _resize(job: Job, saved: Mapping[str, Any]) -> None:
    """A size may have followed from the weights or gradients of its time, as when points are split or pruned."""
    for name, value in job.state_dict(keep_vars=True).items():
        is_sized = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        if is_sized and name in saved and value.shape != saved[name].shape:
            value.data = value.new_empty(saved[name].shape)


def _has_new_tensors(job: Job, before: Mapping[str, Any]) -> bool:
    now = job.state_dict(keep_vars=True)
    return now.keys() != before.keys() or any(
        value is not before[name] for name, value in now.items() if isinstance(value, torch.nn.Parameter)
    )

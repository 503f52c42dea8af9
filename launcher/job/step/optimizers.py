"""Gives each of a job's parameters to one optimizer, also those that it makes or unfreezes later."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher.config import schema
from launcher.config.schema import Config
from launcher.config.validation import parse
from launcher.core.nested import as_plain
from launcher.core.rank import Rank
from launcher.core.registry import State, state_of
from launcher.errors import UserError, listed, suggestion
from launcher.job.job import Job, Progress
from launcher.job.settings import SettingError
from launcher.job.step.group import Group, steer

log = logging.getLogger(__name__)


class Optimizers:
    def __init__(self, job: Job, config: Config, code: Path, members: Mapping[str, list[str]] | None = None) -> None:
        """`members` are a checkpoint's: the names in each group, in the order of its optimizer's state."""
        # A schedule goes on even when a step that was not finite has been skipped.
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler.step\(\)` before")
        *_, total_steps, steps_per_epoch = job.progress
        self._job, self._settings, self._total_steps = job, config.optimizers, total_steps
        try:
            wanted = self._ask_job()
            check_group_names(config, wanted)
            if members:
                wanted = {name: list(map(job.get_parameter, names)) for name, names in members.items()}
            self.groups = {
                name: Group(settings, wanted[name], total_steps, steps_per_epoch, code)
                for name, settings in config.optimizers.items()
            }
        except SettingError as error:
            raise UserError(f"optimizers: {error}") from None
        self.parameters = [parameter for group in self.groups.values() for parameter in group.parameters]
        self._with_modes = [group for group in self.groups.values() if group.has_modes]

    def start(self) -> None:
        for group in self._with_modes:
            group.optimizer.train()

    def follow_job(self) -> None:
        """Takes up the parameters that are new to the job's groups. One that a group has had stays in it."""
        present, owned = set(self._job.parameters()), set(self.parameters)
        for name, parameters in self._ask_job().items():
            for parameter in parameters:
                if parameter not in owned:
                    self.groups[name].add(parameter)
        for group in self.groups.values():
            group.keep_only(present)
        self.parameters = [parameter for group in self.groups.values() for parameter in group.parameters]

    def remark(self) -> str | None:
        owned = set(self.parameters)
        names = [name for name, each in self._job.named_parameters() if each.requires_grad and each not in owned]
        if not names:
            return None
        return (
            f"No optimizer updates {listed(names)}. "
            "Add them to a group in parameter_groups(), or set requires_grad=False on them."
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for group in self._with_modes:
            group.optimizer.eval()
        try:
            yield
        finally:
            self.start()

    def weights_for_evaluation(self) -> dict[str, Tensor]:
        """Those that an optimizer swaps in for evaluation. Asking leaves the trained ones as they are, to the bit."""
        if not self._with_modes:
            return {}
        trained = {each: each.detach().clone() for group in self._with_modes for each in group.parameters}
        with self.evaluating():
            swapped = {parameter: parameter.detach().clone() for parameter in trained}
        with torch.no_grad():
            for parameter, value in trained.items():
                parameter.copy_(value)
        names = self._job.named_parameters(remove_duplicate=False)
        return {name: swapped[parameter] for name, parameter in names if parameter in swapped}

    def members(self) -> dict[str, list[str]]:
        return member_names(self._job, {name: group.parameters for name, group in self.groups.items()})

    def state(self, rank: Rank) -> State:
        def of(group: Group) -> State:
            schedule = State(
                lambda: as_plain(group.schedule_state(), convert=lambda each, key: each.clone()), is_copy=True
            )
            parts = {
                "optimizer": state_of(group.optimizer),
                "schedule": schedule,
            }
            return State(group.state_dict, parts=parts)

        return State(
            lambda: {name: group.state_dict() for name, group in self.groups.items()},
            lambda states: self._restore(states, rank.saved),
            is_optimizer_state=True,
            places_tensors=True,
            parts={name: of(group) for name, group in self.groups.items()},
        )

    def _restore(self, states: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """With what `resume` has changed since."""
        has_new_length = Progress(*saved["progress"]).total_steps != self._total_steps
        for name, group in self.groups.items():
            state, new = states[name], self._settings[name]
            old = parse(schema.Optimizer, saved["config"]["optimizers"][name])
            if old == new and not (has_new_length and new.schedule.spans_the_run):
                group.load_state_dict(state)
                continue
            try:
                steer(group, state, old, new, saved["step"])
            except SettingError as error:
                raise UserError(f"optimizers.{name}.{error}") from None
            before, after = state["optimizer"]["param_groups"][0]["lr"], group.optimizer.param_groups[0]["lr"]
            log.info("optimizers.%s has new settings. Its rate goes from %.4g to %.4g.", name, before, after)

    def _ask_job(self) -> dict[str, list[nn.Parameter]]:
        groups = {name: _as_list(name, members) for name, members in self._job.parameter_groups().items()}
        registered = set(self._job.parameters())
        owners: dict[nn.Parameter, str] = {}
        for name, parameters in groups.items():
            if not registered.issuperset(parameters):
                raise UserError(
                    f"The group {name!r} has a parameter that is not among the job's own, so it would be neither saved "
                    "nor shared between ranks. Keep it in an attribute, an nn.ModuleList or an nn.ParameterList."
                )
            for parameter in parameters:
                if owners.setdefault(parameter, name) != name:
                    raise UserError(
                        f"The groups {owners[parameter]!r} and {name!r} share a parameter. Put it in one only."
                    )
        return groups


def member_names(job: Job, groups: Mapping[str, Iterable[nn.Parameter]]) -> dict[str, list[str]]:
    names = {parameter: name for name, parameter in job.named_parameters()}
    return {group: [names[each] for each in members] for group, members in groups.items()}


def _as_list(name: str, members: Iterable[Any]) -> list[nn.Parameter]:
    """A tied parameter may be listed twice, but must be updated once."""
    parameters = [each[1] if isinstance(each, tuple) else each for each in members]  # from named_parameters()
    if not all(isinstance(each, Tensor) for each in parameters):
        raise UserError(
            f"The group {name!r} must hold parameters. For settings of their own, return several groups from "
            "parameter_groups(), and give each an entry under `optimizers`."
        )
    return list(dict.fromkeys(parameters))


def check_group_names(config: Config, named: Iterable[str]) -> None:
    if unknown := sorted(config.optimizers.keys() - set(named)):
        raise SettingError((unknown[0],), f"the job has no such parameter group. {suggestion(unknown[0], named)}")
    if missing := sorted(set(named) - config.optimizers.keys()):
        raise SettingError(
            (missing[0],), "the job has this parameter group, but the config has no optimizer for it. Add one."
        )

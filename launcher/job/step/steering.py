"""Restores an optimizer whose settings `resume` has changed.

It keeps its state, and goes on at the rate that a run with the new settings would have at this step.
"""

from collections.abc import Mapping
from typing import Any

import torch

from launcher.config import schema
from launcher.job.settings import SettingError
from launcher.job.step.group import Group

_SET_BY_SCHEDULES = ("lr", "initial_lr", "max_lr", "min_lr")


def steer(group: Group, state: Mapping[str, Any], old: schema.Optimizer, new: schema.Optimizer, step: int) -> None:
    """`group` has just been built from `new`. `state` was saved under `old`, after `step` steps."""
    changed = [name for name, value in new.arguments.items() if value != old.arguments.get(name)]
    _refuse_what_would_not_work(group, state, changed, has_new_rate=old.lr != new.lr)
    follows_a_result = new.schedule.monitor is not None
    if group.schedule and not follows_a_result:
        for earlier in range(step):  # the one way to bring any schedule to a step
            group.end_step(earlier)
    schedule = group.schedule and group.schedule.state_dict()
    if follows_a_result:
        schedule = state["schedule"] | {"min_lrs": schedule["min_lrs"]}
    wanted = [
        {name: each[name] for name in (*changed, *_SET_BY_SCHEDULES) if name in each}
        for each in group.optimizer.param_groups
    ]
    group.load_state_dict({**state, "schedule": schedule})
    for index, (each, values) in enumerate(zip(group.optimizer.param_groups, wanted, strict=True)):
        if follows_a_result and old.lr:  # the reductions so far still count
            values["lr"] = max(each["lr"] * (new.lr / old.lr), group.schedule.min_lrs[index])
        each.update(values)


def _refuse_what_would_not_work(group: Group, state: Mapping[str, Any], changed: list[str], has_new_rate: bool) -> None:
    optimizer, kind = group.optimizer, type(group.optimizer).__name__
    now, before = optimizer.param_groups[0], state["optimizer"]["param_groups"][0]
    for name in changed:
        if name not in now:
            raise SettingError((name,), f"{kind} does not keep it in its param_groups, so it cannot change on resume.")
        if name in ("momentum", "betas") and "max_momentum" in now:
            raise SettingError((name,), "the schedule cycles it, and would set it back. Leave it as it was.")
    if has_new_rate and now["lr"] < max(getattr(group.schedule, "min_lrs", [0])):
        raise SettingError(("lr",), "it is below the schedule's min_lr. Lower that too.")
    if isinstance(optimizer, torch.optim.RMSprop) and now["momentum"] and not before["momentum"]:
        raise SettingError(("momentum",), "RMSprop cannot take up a momentum once it has started without. Leave it 0.")
    if isinstance(optimizer, torch.optim.Rprop) and has_new_rate:
        raise SettingError(("lr",), "Rprop reads it only at its first step, so it cannot change on resume.")

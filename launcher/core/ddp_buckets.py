"""Gives a resumed DDP model the buckets that it had before.

After its first backward pass, DDP regroups the gradients in the order in which they came. That changes the order of
additions, so on three ranks or more the first step after a resume would round differently.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from launcher.core.registry import State


class DdpBuckets:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._models = {name: model for name, each in objects.items() if (model := _regrouping_ddp(each))}
        self.orders: dict[str, list[int]] = {}  # of the parameters' numbers. It is replaced, and never changed
        self._hooks: dict[tuple[str, int], Any] = {}

    def state(self) -> State:
        return State(lambda: self.orders, self._rehearse, is_copy=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the order of each model's first backward pass, unless it is known."""
        for name, model in self._models.items():
            for number, parameter in enumerate(model.parameters()):
                if parameter.requires_grad and name not in self.orders:
                    note = partial(self._note, name, number)
                    self._hooks[name, number] = parameter.register_post_accumulate_grad_hook(note)
        try:
            yield
        finally:
            while self._hooks:
                self._hooks.popitem()[1].remove()

    def _rehearse(self, orders: Mapping[str, list[int]]) -> None:
        """Makes a backward pass in the saved order, which touches no data."""
        for name, model in self._models.items():
            parameters, order = list(model.parameters()), orders.get(name, [])
            if name in self.orders or sorted(order) != [
                number for number, each in enumerate(parameters) if each.requires_grad
            ]:
                continue
            self.orders = self.orders | {name: order}
            loss = partial(_sum_of, [parameters[number] for number in order])
            # DDP calls its module through this method. Replacing that leaves the module's own hooks out.
            vars(model)["_run_ddp_forward"] = loss
            model.forward(None).backward()
            del vars(model)["_run_ddp_forward"]
            model.zero_grad()

    def _note(self, name: str, number: int, parameter: torch.Tensor) -> None:
        self.orders = self.orders | {name: [*self.orders.get(name, ()), number]}
        self._hooks.pop((name, number)).remove()


def _regrouping_ddp(each: Any) -> DistributedDataParallel | None:
    model = getattr(each, "_orig_mod", each)
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() < 3:
        return None
    if model.find_unused_parameters or model.static_graph:  # the first never regroups; the second needs real passes
        return None
    return None if any(getattr(module, "sparse", False) is True for module in model.modules()) else model


def _sum_of(parameters: list[torch.Tensor], unused_input: None) -> Any:
    return sum(parameter.sum().real for parameter in reversed(parameters))  # autograd starts with the latest

"""What is frozen or in eval mode, which no state dict has. An `if epoch == 3` will not set it again."""

import gc
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from torch import nn

from launcher.core.torch_internals import registries

_TRAINING, _REQUIRES_GRAD = attrgetter("training"), attrgetter("requires_grad")


def modes_of(module: nn.Module) -> dict[str, list[str]]:
    return {
        "frozen": [key for key, parameter in module.named_parameters() if not parameter.requires_grad],
        "evaluating": [key for key, part in module.named_modules() if not part.training],
    }


def set_modes(module: nn.Module, modes: Mapping[str, list[str]]) -> None:
    frozen, evaluating = set(modes["frozen"]), set(modes["evaluating"])
    for key, parameter in module.named_parameters():
        parameter.requires_grad = key not in frozen
    for key, part in module.named_modules():
        part.training = key not in evaluating


class Modes:
    """Of several modules, cheaply enough for each step."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._members: list[Mapping[str, Any]] = []
        self._parts: list[nn.Module] = []
        self._parameters: list[nn.Parameter] = []
        self._flags: list[Any] | None = None
        self._state: dict[str, dict[str, list[str]]] = {}

    def state_dict(self) -> dict[str, dict[str, list[str]]]:
        """The same object for as long as nothing has changed."""
        if self._read_flags() != self._flags:
            self._members = [self._modules, *(each for root in self._modules.values() for each in registries(root))]
            self._parts = [each for root in self._modules.values() for each in root.modules()]
            self._parameters = [each for root in self._modules.values() for each in root.parameters()]
            self._flags = self._read_flags()
            self._state = {name: modes_of(module) for name, module in self._modules.items()}
        return self._state

    def load_state_dict(self, modes: Mapping[str, Mapping[str, list[str]]]) -> None:
        for name in modes.keys() & self._modules.keys():
            set_modes(self._modules[name], modes[name])

    def _read_flags(self) -> list[Any]:
        return [
            *map(id, gc.get_referents(*self._members)),
            *map(_TRAINING, self._parts),
            *map(_REQUIRES_GRAD, self._parameters),
        ]

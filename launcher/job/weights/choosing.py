"""Chooses the weights that are meant, among a model's modules or a Session's objects."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from launcher.errors import UserError, listed, suggestion

log = logging.getLogger(__name__)

USUAL_KEYS = ("model_state_dict", "state_dict", "model", "model_state", "module", "net", "weights")


def holds_tensors(state: Any) -> bool:
    return isinstance(state, Mapping) and any(isinstance(value, torch.Tensor) for value in state.values())


def innermost(state: Any) -> Any:
    """What lies under a usual key, or under the only key with tensors, at any depth."""
    while isinstance(state, Mapping):
        usual = [key for key in USUAL_KEYS if isinstance(state.get(key), Mapping) and state[key]]
        others = [key for key, value in state.items() if holds_tensors(value)]
        if usual:
            state = state[usual[0]]
        elif len(others) == 1 and not holds_tensors(state):
            state = state[others[0]]
        else:
            break
    return state


def part_of(weights: Mapping[str, Any], module: str) -> dict[str, Any]:
    """One submodule's weights, under its own keys."""
    prefix = f"{module.removesuffix('.')}."
    plain = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}  # torch.compile adds that
    part = {key.removeprefix(prefix): value for key, value in plain.items() if key.startswith(prefix)}
    if not part:
        depth = prefix.count(".")
        modules = dict.fromkeys(".".join(key.split(".")[:-1][:depth]) for key in plain if "." in key)
        raise UserError(f"--module: there are no weights under {module!r}. {suggestion(module, modules)}")
    return part


def session_model(checkpoint: Mapping[str, Any]) -> Any:
    """The Session's `model`, or its only module. Of several others, all: each under its name, as in a Job."""
    objects, modules = checkpoint["objects"], _modules(checkpoint)
    if name := _main_module(modules):
        if others := [each for each in modules if each != name]:
            log.warning("Taking the Session's %s. It also holds %s: see `export --module`.", name, listed(others))
        return objects[name]
    return _under_their_names(objects, modules) if modules else innermost(objects)


def session_part(checkpoint: Mapping[str, Any], module: str) -> dict[str, Any]:
    """`module` starts with the name of one of the Session's objects, or else is a part of its model."""
    objects, modules = checkpoint["objects"], _modules(checkpoint)
    state, names = objects, module.removesuffix(".").split(".")
    while names and isinstance(state.get(names[0]), Mapping):  # an average of the script's own may nest its weights
        state = state[names.pop(0)]
    if state is not objects and not names:
        if not holds_tensors(weights := innermost(state)):
            raise UserError(f"--module: {module} holds no state dict. {suggestion(module, modules)}")
        return dict(weights)
    choices = _under_their_names(objects, modules)
    if state is objects and (name := _main_module(modules)):
        choices |= objects[name]
    return part_of(choices, module)


def _modules(checkpoint: Mapping[str, Any]) -> list[str]:
    """The names of the Session's `nn.Module`s that have weights, and of other objects that are named as models."""
    objects = checkpoint["objects"].items()
    return [
        name
        for name, state in objects
        if (name in checkpoint["modes"] and state) or (name in USUAL_KEYS and holds_tensors(state))
    ]


def _main_module(modules: list[str]) -> str | None:
    return modules[0] if len(modules) == 1 else next((key for key in USUAL_KEYS if key in modules), None)


def _under_their_names(objects: Mapping[str, Any], modules: list[str]) -> dict[str, Any]:
    return {f"{name}.{key}": value for name in modules for key, value in objects[name].items()}

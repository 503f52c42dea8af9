"""A job's blocks: the units that are filled, sharded and recomputed one at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint

from launcher.core.random_state import get_random_state, set_random_state
from launcher.errors import UserError
from launcher.job.job import Job, has_hook
from launcher.job.names import listed


def blocks_of(job: Job) -> list[nn.Module]:
    """Without those that share a parameter with the rest, as an embedding does with its output layer."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    everywhere = uses(job)
    return [
        block for block in _named_blocks(job) if all(everywhere[key] == count for key, count in uses(block).items())
    ]


def _named_blocks(job: Any) -> list[nn.Module]:
    if has_hook(type(job), "blocks", 0):
        return list(job.blocks())
    return _members_of(job, nn.ModuleList) or _members_of(job, nn.Sequential)


def _members_of(module: nn.Module, container: type[nn.Module]) -> list[nn.Module]:
    members: list[nn.Module] = []
    for child in module.children():
        is_block = isinstance(module, container) and type(child).forward is not nn.Module.forward
        members += [child] if is_block else _members_of(child, container)
    return [member for member in dict.fromkeys(members) if next(member.parameters(), None) is not None]


def checkpoint_activations(job: Job) -> None:
    blocks = _named_blocks(job)
    if not blocks:
        raise UserError("train.checkpoint_activations: the job has no nn.ModuleList. Name its parts in blocks().")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # a wrapper would rename its keys


class _CallsItItself(BaseException):
    pass


def make_job(kind: type[Job], params: Any) -> Job:
    """With the hook `init_weights`, its parameters have no memory yet. One that `__init__` calls is not that hook."""
    if not has_hook(kind, "init_weights", 1):
        return kind(params)
    state, failure = get_random_state(), None
    with suppress(_CallsItItself), patch.object(kind, "init_weights", side_effect=_CallsItItself):
        try:
            with _parameters_without_memory():
                return kind(params)
        except Exception as error:  # it may need its parameters' values before it comes to that call
            failure = error
        kind(params)
        raise failure
    set_random_state(state)
    return kind(params)


@contextmanager
def _parameters_without_memory() -> Iterator[None]:
    """Buffers are made as usual, since they are small and a module often computes them in `__init__`."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


@torch.no_grad()
def fill(job: Any, block: nn.Module) -> None:
    """Gives memory and values to those of the block's parameters that have none."""
    if not has_hook(type(job), "init_weights", 1):
        return
    empty = [module for module in block.modules() if any(each.is_meta for each in module.parameters(recurse=False))]
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in empty:
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                made[old] = nn.Parameter(torch.full_like(old, torch.nan, device="cpu"), old.requires_grad)
            setattr(module, name, made[old])
    for module in empty:
        job.init_weights(module)
    unfilled = {id(each) for each in made.values() if each.isnan().any()}
    if unfilled:
        names = [name for name, each in job.named_parameters() if id(each) in unfilled]
        raise UserError(f"init_weights() has not filled {listed(names)}. It must, since __init__ gave them no values.")

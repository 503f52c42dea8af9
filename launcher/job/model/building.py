"""Makes the job that a config names. Its blocks are the units that are filled, sharded and recomputed."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.config.validation import parse
from launcher.core.random_state import get_random_state, set_random_state
from launcher.errors import UserError
from launcher.job.importing import import_class
from launcher.job.job import Job, Progress, has_hook
from launcher.job.model.filling import fill, parameters_without_memory

_CHANGING_PROGRESS = r".*\bprogress(\.step|\.epoch|\[[01]\])$"


def build_job(name: str, params: dict[str, Any] | None, code: Path | None) -> Job:
    """If it has `init_weights`, its parameters have no memory yet."""
    kind = import_class(name, Job, code)
    job = make_job(kind, parse(kind.Params, params or {}))
    if not hasattr(job, "progress"):
        raise UserError(f"{kind.__name__}.__init__ must call super().__init__(params).")
    return job


def fill_whole(job: Job) -> None:
    """In the order in which a sharded job is filled, so that both start from the same weights."""
    if any(parameter.is_meta for parameter in job.parameters()):
        fill(job, blocks_of(job))


def load_weights(job: Job, weights: Mapping[str, Any], source: Path) -> None:
    try:
        job.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The job's code no longer fits {source}. Undo the change to the model.\n{error}") from None


def set_progress(job: Job, progress: Progress) -> None:
    vars(job)["progress"] = progress  # past nn.Module's __setattr__, which is slow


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
            with parameters_without_memory():
                return kind(params)
        except Exception as error:  # it may need its parameters' values before it comes to that call
            failure = error
        kind(params)
        raise failure
    set_random_state(state)
    return kind(params)


def let_progress_vary() -> None:
    """torch takes a module's integers for constants, and would compile again for each step until it gives up.

    They vary from the first pass on, so that a resumed run has the same kernels as one that never stopped.
    """
    config = torch.compiler.config
    if _CHANGING_PROGRESS not in config.dynamic_sources:
        config.dynamic_sources = f"{config.dynamic_sources},{_CHANGING_PROGRESS}"

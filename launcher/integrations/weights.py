"""What a library's checkpoint misses of the weights and of the optimizers' groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from launcher.core.digest import exact_digest
from launcher.core.torch_internals import is_sharded, saved_buffers
from launcher.errors import UserError


class OtherWeights:
    """The weights that a library's own checkpoint misses: those beside an adapter, or those of each rank."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_first = {name: exact_digest(each) for name, each in self._tensors().items() if not each.requires_grad}

    def state_dict(self, is_saved: Callable[[str], bool]) -> dict[str, Tensor]:
        """All that have changed or been trained, but for those that `is_saved` says yes to."""
        return {
            name: each.detach()
            for name, each in self._tensors().items()
            if not is_saved(name) and (name not in self._at_first or exact_digest(each) != self._at_first[name])
        }

    def load_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        tensors = self._tensors()
        if missing := sorted(weights.keys() - tensors.keys()):
            raise UserError(f"The checkpoint holds {missing[0]}, which the model lacks. Undo the change to the model.")
        with torch.no_grad():
            for name, value in weights.items():
                tensors[name].copy_(value)

    def _tensors(self) -> dict[str, Tensor]:
        buffers = {name: getattr(*place) for name, place in saved_buffers(self._model).items()}
        found = dict(self._model.named_parameters()) | buffers
        return {name: each for name, each in found.items() if not (each.is_meta or is_sharded(each))}


def groups_of(optimizers: Iterable[Any], model: nn.Module) -> list[list[list[str | None]]]:
    """The names of the parameters in each group of each optimizer."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [[[names.get(id(each)) for each in group["params"]] for group in one.param_groups] for one in optimizers]


def regroup(optimizers: Sequence[Any], model: nn.Module, saved: Sequence[Sequence[Sequence[Any]]]) -> None:
    """Gives optimizers the groups that they had gained. Their settings come with the optimizers' own state."""
    if len(optimizers) != len(saved):
        raise UserError(
            f"The run was saved with {len(saved)} optimizers, and now has {len(optimizers)}. "
            "Make or replace them at the start of an epoch, which a resume can repeat."
        )
    parameters = dict(model.named_parameters())
    for optimizer, groups in zip(optimizers, saved, strict=True):
        for index, names in enumerate(groups):
            if not parameters.keys() >= {*names}:  # then the optimizer itself says whether its state fits
                continue
            if index == len(optimizer.param_groups):
                optimizer.param_groups.append(dict(optimizer.defaults))
            optimizer.param_groups[index]["params"] = [parameters[name] for name in names]

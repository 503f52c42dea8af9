"""A large frozen base is written once, as a part that all checkpoints but the final one refer to."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher.core import checkpoints
from launcher.core.checkpoints import checksum
from launcher.core.digest import as_integers, digest
from launcher.core.nested import as_plain
from launcher.runs.directory import Run
from launcher.runs.files import publishing

_MIN_BYTES = 2**22  # below this, a checkpoint that stands alone is worth more


def frozen_base(job: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters under all their names, if they are most of the model. Else nothing."""
    dense = [each for each in job.parameters() if type(each) is nn.Parameter and not each.is_complex()]
    frozen = {each for each in dense if not each.requires_grad and each.layout is torch.strided}
    size = sum(each.nbytes for each in frozen)
    if size < _MIN_BYTES or 2 * size < sum(each.nbytes for each in dense):
        return {}
    return {
        key: value
        for key, value in job.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and value in frozen
    }


def outline_of(base: dict[str, Tensor]) -> str:
    """Changes when a value does. It is summed where the weights are, since hashing gigabytes would stall each save."""
    bits = [as_integers(value.detach().reshape(-1)) for value in base.values()]
    sums = [each[::stride].sum(dtype=torch.int64) for each in bits for stride in (1, 7)]
    return digest([list(base), torch.stack(sums) if sums else None])[:16]


class BaseWriter:
    def __init__(self, run: Run, job: nn.Module) -> None:
        self._run, self._job = run, job
        self._checksums: dict[Path, int] = {}
        self._keys = list(frozen_base(job))

    def without_base(self, state: dict[str, Any]) -> dict[str, Any]:
        """The values come from `state`: a survivor's job may be within a later step, and its GPU stuck."""
        if any(isinstance(each, nn.Parameter) for each in state["model"].values()):  # and not a survivor's copies
            self._keys = list(frozen_base(self._job))
        if not (base := {key: state["model"][key] for key in self._keys if key in state["model"]}):
            return state
        path = self._run.checkpoint_parts / f"base-{outline_of(base)}.pt"
        if path not in self._checksums or not path.exists():
            if not path.exists() or checkpoints.damage_in(path):
                path.parent.mkdir(exist_ok=True)
                with publishing(path) as file:
                    torch.save(as_plain(base), file)
            self._checksums[path] = checksum(path)
        model, name = copy.copy(state["model"]), str(path.relative_to(self._run.checkpoints))
        for key in base:
            del model[key]
        return state | {"model": model, "base": name, "parts": {name: self._checksums[path]}}

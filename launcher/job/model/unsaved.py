"""Names the numbers that a job changes while it trains, but keeps outside its state dict."""

from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import Dataset

from launcher.core.digest import digest
from launcher.core.torch_internals import saved_buffers
from launcher.job.objects.attributes import holders_in, members, path_of
from launcher.job.objects.snapshot import is_small_array


class LooseNumbers:
    """They cannot be restored for the job: a flag such as `is_set_up` would then hide work that is still to do."""

    def __init__(self, job: nn.Module) -> None:
        self._job = job
        self._at_start = self._digests()

    def changed(self) -> dict[str, str]:
        now = self._digests()
        return {path: now[path] for path, first in self._at_start.items() if now.get(path, first) != first}

    def lost(self, changed: dict[str, str]) -> list[str]:
        """Those of a checkpoint's `changed` that loading it has not brought back."""
        now = self._digests()
        return [path for path, value in changed.items() if now.get(path, value) != value]

    def _digests(self) -> dict[str, str]:
        values = {
            path_of(path, name): value
            for path, holder in holders_in(self._job, skip=Dataset).items()
            for name, value in members(holder)
            if not _is_derived(holder, name) and not path.startswith("progress")
        }
        saved = saved_buffers(self._job)
        values |= {name: buffer for name, buffer in self._job.named_buffers() if name not in saved}
        return {
            path: digest(value)
            for path, value in values.items()
            if isinstance(value, int | float | None) or is_small_array(value)
        }


def _is_derived(holder: Any, name: Any) -> bool:
    """What torch and torchmetrics work out again by themselves."""
    if not isinstance(holder, nn.Module):
        return False
    is_reparametrised = hasattr(holder, f"{name}_orig") or hasattr(holder, f"{name}_v")
    is_lazy = isinstance(holder, LazyModuleMixin)
    return (
        name == "training" or is_reparametrised or is_lazy or (name.startswith("_") and hasattr(holder, "metric_state"))
    )

"""Follows a job's parameters, which it may freeze, unfreeze, make or replace while it trains."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn
from torch.nn.modules import module as torch_modules

from launcher.core.registry import State
from launcher.core.torch_internals import registries, saved_buffers

Place = Literal["before_step", "forward", "after_step", "validation"]


class JobParameters:
    """A look costs little, since torch reports each parameter, buffer and module that is registered anywhere."""

    def __init__(self, job: nn.Module) -> None:
        self._job = job
        self.revision = [0]  # counts the changes to the job's modules and parameters
        self._list()
        self.trainable_at_start = {parameter for parameter in self.all if parameter.requires_grad}
        self._flags_at_start = {name: each.requires_grad for name, each in job.named_parameters()}
        self.growth: list[tuple[int, Place]] = []  # where the job has made parameters or buffers
        self._has_registered = False
        self._handles = [
            torch_modules.register_module_parameter_registration_hook(self._note_registration),
            torch_modules.register_module_module_registration_hook(self._note_registration),
            torch_modules.register_module_buffer_registration_hook(self._note_new_buffer),
        ]

    def have_changed(self, step: int, place: Place | None) -> bool:
        """Since the last call. `place` names the job's code that has just run, if a resume can run it again."""
        self._has_registered |= self._size != sum(map(len, self._registries))  # `del` and `insert` are not reported
        has_materialised = not all(map(nn.parameter.is_lazy, self._lazy))
        has_same_flags = self._flags == [parameter.requires_grad for parameter in self.all]
        if has_same_flags and not has_materialised and not self._has_registered:
            return False
        self._has_registered = False
        before = list(map(id, self.all)), self._buffer_names
        self._list()
        has_grown = before != (list(map(id, self.all)), self._buffer_names)
        if has_grown and place:
            self.growth.append((step, place))
        return has_grown or has_materialised or not has_same_flags

    def state_dict(self) -> dict[str, Any]:
        """Only the flags that have changed since the start, so that new code can choose the rest."""
        flags = {name: parameter.requires_grad for name, parameter in self._job.named_parameters()}
        changed = {name: flag for name, flag in flags.items() if flag != self._flags_at_start.get(name)}
        return {"growth": self.growth, "requires_grad": changed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._job.named_parameters():
            parameter.requires_grad = state["requires_grad"].get(name, parameter.requires_grad)
        self.growth = list(state["growth"])
        self._list()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def following(
        self, read: Callable[[], Any], load: Callable[[Any], None] | None = None, *revisions: list[int]
    ) -> State:
        """State whose form changes only with the job's parameters, or at one of those other revisions."""
        return State(read, load, places_tensors=True, containers=lambda: [self.revision, *revisions])

    def _list(self) -> None:
        self.revision[0] += 1
        self.all = list(self._job.parameters())
        self._flags = [parameter.requires_grad for parameter in self.all]
        self._lazy = list(filter(nn.parameter.is_lazy, self.all))
        self._registries = registries(self._job)
        self._size = sum(map(len, self._registries))
        self._buffer_names = list(saved_buffers(self._job))

    def _note_registration(self, module: nn.Module, name: str, value: Any) -> None:
        self._has_registered = True

    def _note_new_buffer(self, module: nn.Module, name: str, value: Any) -> None:
        self._has_registered |= getattr(module, name, None) is None

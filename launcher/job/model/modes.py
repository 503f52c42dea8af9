"""Switches a job between training and evaluation through its own `train()` and `eval()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from launcher.errors import UserError


class Modes:
    """A module that the job has put in eval mode stays there, unless a `train()` override did that."""

    def __init__(self, job: nn.Module) -> None:
        self._job = job
        self._set_by_override: set[nn.Module] = set()
        self._train(self._frozen())
        # A single layer is in eval mode on purpose, since only whole models are loaded so.
        self._arrived = [each for each in self._frozen() if list(each.children())]
        self._at_start = self._by_name()
        self._modules: list[nn.Module] = []
        self._last: list[int] = []

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        frozen = self._frozen()
        self._job.eval()
        try:
            yield
        finally:
            self._train(frozen)

    def check(self, is_resumed: bool = False) -> None:
        """Refuses to train a model that has arrived in eval mode. What a resumed run has trained so far may go on."""
        frozen = set(self._frozen())
        trained = [each for each in self._arrived if each in frozen and any(p.requires_grad for p in each.parameters())]
        if is_resumed:
            self._arrived = [each for each in self._arrived if each not in trained]
        elif names := [name or "the job" for name, module in self._job.named_modules() if module in trained]:
            raise UserError(
                f"{names[0]} would be trained in eval mode, without dropout or batch statistics, as from_pretrained() "
                "leaves a model. Call .train() on it in __init__. If eval mode is meant, set it in the job's train()."
            )

    def state_dict(self, revision: list[int]) -> dict[str, Any]:
        """Only what has changed since the start, so that new code can choose the modes of the rest.

        The job's modules are listed again only at another `revision` of them.
        """
        if (now := [*revision, *(module.training for module in self._modules)]) != self._last:
            self._modules, self._last = list(self._job.modules()), now
            self._state = {name: mode for name, mode in self._by_name().items() if mode != self._at_start.get(name)}
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, module in self._job.named_modules():
            if name in state:
                module.training, is_by_override = state[name]
                (self._set_by_override.add if is_by_override else self._set_by_override.discard)(module)

    def _by_name(self) -> dict[str, tuple[bool, bool]]:
        return {name: (each.training, each in self._set_by_override) for name, each in self._job.named_modules()}

    def _frozen(self) -> list[nn.Module]:
        return [each for each in self._job.modules() if not each.training and each not in self._set_by_override]

    def _train(self, frozen: list[nn.Module]) -> None:
        self._job.train()
        self._last = []
        self._set_by_override = {module for module in self._job.modules() if not module.training}
        for module in frozen:
            module.training = False  # not eval(), in which a LoRA layer would merge its weights and stop learning

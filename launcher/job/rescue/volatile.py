"""The state that a step may change before its update, and that a rank must therefore note between steps."""

import copy
from contextlib import nullcontext, suppress
from typing import Any, TypeGuard

from torch import nn

from launcher.job.callbacks import Callback, Ema
from launcher.job.data.indexed import IndexedFeed
from launcher.job.loop.training import Training
from launcher.job.objects.generators import state_of
from launcher.job.rescue.checksums import Checksums
from launcher.job.rescue.packing import Packed, Torn, pack
from launcher.job.torch_internals import saved_buffers


class VolatileState:
    """It searches the job once, so that reading is quick. `check_plan` tells whether that search still holds."""

    def __init__(self, training: Training) -> None:
        self._training, self._model, job = training, training.model, training.job
        self._modules = list(job.modules())
        self._buffers = saved_buffers(job)
        self._keys = _beside_parameters(job).keys()
        self._generators, self._dataset_generators = self._model.generators(), self._model.settings.generators()
        callbacks = dict(enumerate(self._model.hooks.callbacks))
        self.averages = {index: each for index, each in callbacks.items() if _is_plain_average(each)}
        self._callbacks = {index: each for index, each in callbacks.items() if index not in self.averages}
        self.parameter_state = copy.deepcopy(self._model.parameters.state_dict())
        self.parameters = [each for each in job.parameters() if not nn.parameter.is_lazy(each)]
        self.checksums = Checksums(self.parameters)  # torch's own version counter misses changes through `.data`
        self._modes: tuple[list[bool], dict[str, Any]] = ([], {})
        self._has_own_state = (
            self._keys != self._buffers.keys()
            or bool(self._generators or self._dataset_generators or training.feed.differs_by_rank)
            or any(type(each).state_dict is not Callback.state_dict for each in self._model.hooks.users_callbacks)
        )
        self._is_constant = isinstance(training.feed, IndexedFeed) and not (
            self._has_own_state or self._buffers or callbacks or self._model.hooks.has_users_code
        )
        self._packed: tuple[Packed, bool] | None = None

    def packed(self, is_first: bool) -> tuple[Packed, bool]:
        """A copy of what `read` gives, and whether any other rank's would be the same."""
        if self._packed is None or not self._is_constant:
            state = self.read(is_first)
            self._packed = pack(state), not (self._has_own_state or state["model"] or state["dataset"]["set"])
        return self._packed

    def read(self, is_first: bool) -> dict[str, Any]:
        """By a checkpoint's keys. Only rank 0's buffers count, as under DDP."""
        state: dict[str, Any] = {
            "model": self._weights(is_first),
            "callbacks": {},
            "feed": self._training.feed.state_dict(),
            "generators": {path: state_of(each) for path, each in self._generators.items()},
            "dataset": self._model.settings.state_dict(self._dataset_generators),
        }
        for index, callback in self._callbacks.items():
            if isinstance(callback, Ema) and not is_first:
                continue
            with nullcontext() if is_first else suppress(Exception):  # a callback may keep its state on rank 0 alone
                state["callbacks"][index] = callback.state_dict()
        if is_first:
            state["averages"] = {index: each._averages_of_buffers() for index, each in self.averages.items()}
        return state

    def modes(self) -> dict[str, Any]:
        flags = [module.training for module in self._modules]
        if flags != self._modes[0]:
            self._modes = flags, self._model.modes.state_dict()
        return self._modes[1]

    def check_plan(self) -> None:
        now = VolatileState(self._training)
        if now._identities() != self._identities():
            raise Torn("the job had made or replaced a parameter, a buffer or a random generator")

    def _identities(self) -> tuple[Any, ...]:
        generators = {**self._generators, **self._dataset_generators}
        return list(self._keys), list(map(id, self.parameters)), {path: id(each) for path, each in generators.items()}

    def _weights(self, is_first: bool) -> dict[str, Any]:
        if self._keys == self._buffers.keys():
            return {key: getattr(*home) for key, home in self._buffers.items()} if is_first else {}
        rest = _beside_parameters(self._training.job)
        return {key: value for key, value in rest.items() if is_first or key.endswith("_extra_state")}


def _is_plain_average(callback: Callback) -> TypeGuard[Ema]:
    """Only the averages of its buffers need noting. A subclass with more state is noted whole."""
    return type(callback).state_dict is Ema.state_dict


def _beside_parameters(job: nn.Module) -> dict[str, Any]:
    state = job.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if not isinstance(value, nn.Parameter)}

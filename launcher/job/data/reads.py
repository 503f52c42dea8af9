"""Tells when a worker has made a batch from something of the job's that has changed since the worker was forked."""

from collections.abc import Callable
from typing import Any

from torch import nn

from launcher.job.holders import GONE, MODULE_MACHINERY, Changes, holders_in, is_same, stamp_of

Reads = frozenset[tuple[int, str]]  # a module's id, which a fork keeps, and the name of an attribute


class JobAtFork:
    """Make it just before the workers."""

    def __init__(self, job: nn.Module, passed_over: str = "") -> None:
        self._modules = {id(module): module for module in job.modules()}
        self._passed_over = id(job), passed_over
        self._then = {
            (key, name): (value, stamp_of(value), _changes_inside(value))
            for key, module in self._modules.items()
            for name, value in _attributes_of(module).items()
        }
        self._reads: set[tuple[int, str]] = set()

    def noting_reads(self, work: Callable[..., Any], *arguments: Any) -> tuple[Any, Reads]:
        """For a worker only. A read counts for all its later batches too, since it may have kept what it read."""

        def read(module: nn.Module, name: str) -> Any:
            if id(module) in self._modules:
                self._reads.add((id(module), name))
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            return work(*arguments), frozenset(self._reads - {self._passed_over})
        finally:
            del nn.Module.__getattribute__

    def has_changed(self, reads: Reads) -> bool:
        for key, name in reads:
            now = _attribute(self._modules[key], name)
            value, stamp, inside = self._then.get((key, name), (GONE, None, None))
            is_trained = isinstance(now, nn.Parameter) and now.requires_grad
            if is_trained or not is_same(now, value) or stamp_of(now) != stamp or (inside and inside.take()):
                return True
        return False


def _changes_inside(value: Any) -> Changes | None:
    """A module's attributes are read one by one."""
    holders = {} if isinstance(value, nn.Module) else holders_in(value, skip=nn.Module)
    return Changes(holders) if holders else None


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in MODULE_MACHINERY}
    return own | {**module._modules, **module._parameters, **module._buffers}


def _attribute(module: nn.Module, name: str) -> Any:
    """As in `_attributes_of`, without listing them all."""
    if name in MODULE_MACHINERY:
        return GONE
    homes = vars(module), module._modules, module._parameters, module._buffers
    return next((home[name] for home in homes if name in home), GONE)

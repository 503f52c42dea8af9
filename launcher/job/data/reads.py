"""What a job's `collate`, or its dataset, reads of the job in a worker, whose copy is as old as the worker."""

from collections.abc import Callable
from typing import Any

from torch import nn

from launcher.core.owners import path_of
from launcher.job.data.changes import GONE

Reads = frozenset[tuple[str, str]]  # a module's path, and the name of an attribute


class JobReads:
    """Each attribute that a worker has read is watched from then on, as a dataset's are."""

    def __init__(self, job: nn.Module) -> None:
        self._job = job
        self._paths: dict[int, str] = {}  # of the modules, by their ids, which a fork keeps
        self._read = {("", "collate"), ("", "params")}  # known from the start, which spares most jobs a restart
        self.values: dict[str, Any] = {}
        self.refresh()

    def before_fork(self, passed_over: str = "") -> None:
        """That attribute is one which the workers set themselves."""
        self._paths = {id(module): path for path, module in self._job.named_modules()}
        self._passed_over = {("", passed_over)}

    def noting(self, work: Callable[..., Any], *arguments: Any) -> tuple[Any, Reads]:
        """For a worker only. With the result come the reads that were not known at the fork."""
        reads = set()

        def read(module: nn.Module, name: str) -> Any:
            if id(module) in self._paths and not name.startswith("__"):
                reads.add((self._paths[id(module)], name))
            return object.__getattribute__(module, name)

        nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            return work(*arguments), frozenset(reads - self._read - self._passed_over)
        finally:
            del nn.Module.__getattribute__

    def add(self, reads: Reads) -> None:
        self._read |= reads
        self.refresh()

    def refresh(self) -> None:
        for path, name in self._read:
            value = _attribute(self._job, path, name)
            # An optimizer may leave no trace on a weight, so one that is trained counts as new each time.
            weights = value.values() if name == "_parameters" and value is not GONE else [value]
            is_trained = any(isinstance(each, nn.Parameter) and each.requires_grad for each in weights)
            self.values[path_of(path, name)] = object() if is_trained else value


def _attribute(job: nn.Module, path: str, name: str) -> Any:
    """Without running a property, whose own reads were noted."""
    try:
        module = job.get_submodule(path)
    except AttributeError:
        return GONE
    homes = vars(module), module._modules, module._parameters, module._buffers
    return next((home[name] for home in homes if name in home), GONE)

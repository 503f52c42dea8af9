"""Notices when the job changes something that its `collate` reads, of which workers hold older copies."""

from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from launcher.core.digest import digest
from launcher.job.job import Job
from launcher.job.objects.attributes import Watch, holders_in, is_same
from launcher.job.objects.changes import is_small_array


class CollateInputs:
    """Only the attributes that its code names: the job changes others at every step."""

    def __init__(self, job: Job) -> None:
        self._job = job
        names = set(_names_in(getattr(type(job).collate, "__code__", None), type(job), set())) - {"progress"}
        self._names = [name for name in names if not hasattr(type(job), name)]
        self._before = self._values()
        self._watch = self._new_watch()

    def have_changed(self) -> bool:
        """Since the last call."""
        before, self._before = self._before, self._values()
        if all(map(is_same, self._before, before)) and not self._watch.changes():
            return False
        self._watch = self._new_watch()
        return True

    def _values(self) -> list[Any]:
        values = (getattr(self._job, name, None) for name in self._names)
        return [digest(value) if is_small_array(value) else value for value in values]

    def _new_watch(self) -> Watch:
        return Watch(holders_in([getattr(self._job, name, None) for name in self._names], skip=nn.Module))


def _names_in(code: CodeType | None, job: type[Job], seen: set[CodeType]) -> Iterator[str]:
    """With those of its comprehensions, and of the job's methods that it calls."""
    if code is None or code in seen:
        return
    seen.add(code)
    yield from code.co_names
    methods = (getattr(job, name, None) for name in code.co_names if not hasattr(nn.Module, name))
    inner = [getattr(getattr(method, "fget", method), "__code__", None) for method in methods]
    for each in (*code.co_consts, *inner):
        if isinstance(each, CodeType):
            yield from _names_in(each, job, seen)

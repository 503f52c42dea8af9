"""Stops a resumed run that uses an object which it could not make again."""

import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler

from launcher.core.attributes import Marks, Place, name_of
from launcher.core.owners import Namespace, get, is_launchers, is_library_file
from launcher.errors import UserError
from launcher.integrations.wrapping import changed

MODEL = "model"  # the path of the model among the owners

_MADE_ONCE, _REPLACED = "made once", "replaced"


class LostObjects:
    """A function, or any object that no checkpoint can hold, is lost if a hook that no resume repeats has assigned it.

    That does no harm to a step's temporary, which is assigned before it is read, nor to one that is made on first use.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._patches = model, ExitStack()
        self._known: dict[Place, Any] = {}
        self._lost: dict[Place, str] = {}
        self._guards: list[_Guard] = []

    def look(self, marks: Marks, is_repeated: bool = False) -> None:
        """What has been assigned since the last look is lost, unless a resume repeats that."""
        now, paths = {place: value for place, (_, value) in self._objects(marks).items()}, {path for path, _ in marks}
        for place, value in now.items():
            if value is (before := self._known.get(place)):
                continue
            if is_repeated or (place in marks and (marks[place].digest or marks[place].has_state)):
                self._lost.pop(place, None)
            elif not _takes_only_state(value, before, ".".join(place) in paths):
                self._lost[place] = _MADE_ONCE if before is None else _REPLACED
        self._known = now

    def state_dict(self, marks: Marks, saved: Mapping[str, Collection[str]]) -> list[tuple[Place, str]]:
        """`saved` has the names that the checkpoint holds, by their owner."""
        self.look(marks)
        lost = {guard.place: guard.kind for guard in self._guards if guard.is_stale()} | self._lost
        return sorted((place, kind) for place, kind in lost.items() if place[1] not in saved.get(place[0], ()))

    def guard(self, marks: Marks, lost: Iterable[tuple[Place, str]]) -> None:
        """In place of those that it has guarded so far."""
        self.close()
        self.look(marks, is_repeated=True)
        owners = {path: owner for (path, _), (owner, _) in self._objects(marks).items()}
        for place, kind in lost:
            if (owner := owners.get(place[0])) is None:
                continue
            self._guards.append(guard := _Guard(owner, place, kind))
            if isinstance(owner, Namespace | SimpleNamespace | dict | list | tuple) or isinstance(
                guard.stale, nn.Module
            ):
                guard.is_read = callable(guard.stale)  # since no read of it can be seen
            else:
                self._patches.enter_context(changed(type(owner), **{guard.name: guard}))

    def close(self) -> None:
        self._patches.close()
        self._guards = []

    def check(self) -> None:
        """After each step, and so before each save."""
        for guard in self._guards:
            if guard.is_read and guard.is_stale():
                raise guard.error()

    def _objects(self, marks: Marks) -> dict[Place, tuple[Any, Any]]:
        """The owner and the value, of submodules too. A stream goes on by itself."""
        found = {place: (mark.owner, mark.value) for place, mark in marks.items()}
        for path, owner in self._model.named_modules(prefix=MODEL):
            found |= {(path, name): (owner, each) for name, each in owner.named_children()}
        return {place: each for place, each in found.items() if not isinstance(each[0], IterableDataset)}


class _Guard:
    """As an attribute of the owner's class, it sees each read."""

    def __init__(self, owner: Any, place: Place, kind: str) -> None:
        self.owner, self.place, self.name, self.kind = owner, place, place[1], kind
        self.stale, self.is_read, self._is_set = get(owner, self.name), False, False
        self._hidden = next((vars(each)[self.name] for each in type(owner).__mro__ if self.name in vars(each)), self)
        # Libraries keep private caches, which they make again by themselves.
        self._counts_libraries = isinstance(owner, nn.Module | Dataset) and not self.name.startswith("_")

    def __get__(self, instance: Any, kind: type) -> Any:
        reader = sys._getframe(1)
        is_counted = self._counts_libraries or not (is_launchers(reader) or is_library_file(reader.f_code.co_filename))
        if instance is self.owner and is_counted and self.is_stale():
            self.is_read = True
            if self.kind == _REPLACED:
                raise self.error()
        if instance is not None and self.name in vars(instance):
            return vars(instance)[self.name]
        if self._hidden is self:
            raise AttributeError(self.name)
        return self._hidden.__get__(instance, kind) if hasattr(self._hidden, "__get__") else self._hidden

    def __set__(self, instance: Any, value: Any) -> None:
        self._is_set |= instance is self.owner and value is not None
        vars(instance)[self.name] = value

    def __delete__(self, instance: Any) -> None:
        del vars(instance)[self.name]

    def is_stale(self) -> bool:
        if isinstance(self.owner, Namespace | dict | list | tuple):
            return get(self.owner, self.name) is self.stale
        own = vars(self.owner)
        return not self._is_set and own.get(self.name, own.get("_modules", {}).get(self.name, self.stale)) is self.stale

    def error(self) -> UserError:
        return UserError(
            f"{name_of(self.place)} was assigned an object that no checkpoint can hold, and the resumed run lacks it. "
            "Assign it at the start of an epoch or before each use. Then, or if it does not matter, "
            f"resume with checkpoint.leave_out=[{self.name}]."
        )


def _takes_only_state(value: Any, before: Any, is_looked_into: bool) -> bool:
    """Whether the earlier one is as good as the new one once it has its weights and attributes."""
    if isinstance(value, nn.Module):
        return repr(value) == repr(before)
    return is_looked_into and type(value) is type(before) and not isinstance(value, Dataset | Sampler)

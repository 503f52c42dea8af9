"""What a script keeps outside any object: in the globals of its modules, in its classes and in its closures."""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from types import CellType, FunctionType, ModuleType
from typing import Any

from launcher.core.owners import Namespace, is_library_file
from launcher.core.variables import Globals, script_globals


class ScriptState:
    """All of the script's own that these objects, and perhaps the training's callers, refer to as it starts."""

    def __init__(self, objects: Iterable[Any], with_callers: bool = True) -> None:
        self._owners: dict[str, Namespace] = {}
        callers = script_globals().values() if with_callers else ()
        waiting = deque[Any](sys.modules.get(vars(each)["__name__"]) for each in callers)
        for each in objects:
            waiting += (type(each), *getattr(each, "__dict__", {}).values())
        seen: dict[int, Any] = {}
        while waiting:
            if id(each := waiting.popleft()) not in seen:
                seen[id(each)] = each
                waiting += self._add(each)

    def owners(self) -> dict[str, Namespace]:
        for each in self._owners.values():
            if isinstance(each, _View):
                each.refresh()
        return self._owners

    def _add(self, thing: Any) -> Iterable[Any]:
        """Returns what it refers to."""
        if issubclass(type(thing), staticmethod | classmethod):
            return [thing.__func__]
        if not issubclass(type(thing), ModuleType | type | FunctionType):
            return [type(thing)]
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
        if not (module and _is_own(module)):
            return ()
        name = module.__name__.replace("__mp_main__", "__main__")
        if thing is module:
            self._owners[name] = Globals(vars(module))
            return list(vars(module).values())
        if isinstance(thing, type):
            view = _View(
                lambda: {} if issubclass(thing, Enum) else {**vars(thing)}, lambda *item: setattr(thing, *item)
            )
        else:
            cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
            view = _View(lambda: _contents(cells), lambda name, value: setattr(cells[name], "cell_contents", value))
        if vars(view):
            name = f"{name}:{thing.__qualname__}"
            while name in self._owners:
                name += "'"
            self._owners[name] = view
        return [module, *getattr(thing, "__bases__", ()), *vars(view).values()]


class _View(Namespace):
    __slots__ = ("_read", "_write")

    def __init__(self, read: Callable[[], dict[str, Any]], write: Callable[[str, Any], None]) -> None:
        self._read, self._write, self.package, self.is_made_anew = read, write, "", False
        self.refresh()

    def refresh(self) -> None:
        """In place, since a `Watch` holds the dict."""
        self.__dict__.clear()
        self.__dict__.update(self._read())

    def put(self, name: str, value: Any) -> None:
        self._write(name, value)
        self.refresh()


def _contents(cells: dict[str, CellType]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _is_own(module: ModuleType) -> bool:
    file, package = vars(module).get("__file__"), module.__name__.partition(".")[0]
    return package == "__main__" or (isinstance(file, str) and package != "launcher" and not is_library_file(file))

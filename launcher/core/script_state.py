"""What a script keeps outside any object: in the globals of its modules, in its classes and in its functions."""

import gc
import sys
from collections import deque
from collections.abc import Container, Iterable
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from launcher.core.owners import Namespace, contents, is_library_file, put
from launcher.core.variables import Globals, module_path, script_globals


class ScriptState:
    """All of the script's own that these objects, and perhaps the training's callers, refer to as it starts."""

    def __init__(self, objects: Iterable[Any], with_callers: bool = True, within: Container[str] | None = None) -> None:
        """`within` has the paths of the only modules to look at. The others' globals are mostly caches, and many."""
        self._within = within
        self._owners: dict[str, Namespace] = {}
        self._closures: list[_Closure] = []
        callers = script_globals().values() if with_callers else ()
        waiting = deque[Any](sys.modules.get(vars(each).get("__name__", "")) for each in callers)
        for each in objects:
            waiting += (type(each), *getattr(each, "__dict__", {}).values())
        seen: dict[int, Any] = {}
        while waiting:
            if id(each := waiting.popleft()) not in seen:
                seen[id(each)] = each
                waiting += self._add(each)

    def owners(self) -> dict[str, Namespace]:
        for each in self._closures:
            _Closure.refresh(each)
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
        name = module_path(vars(module))
        if self._within is not None and name not in self._within:
            return ()
        if thing is module:
            self._owners[name] = Globals(vars(module))
            return list(vars(module).values())
        if isinstance(thing, FunctionType):  # for `step.calls += 1`
            self._owners.setdefault(f"{name}:{thing.__qualname__}()", _Function(thing))
        view = _Class(thing) if isinstance(thing, type) else _Closure(thing)
        if vars(view):
            name = f"{name}:{thing.__qualname__}"
            while name in self._owners:
                name += "'"
            self._owners[name] = view
            self._closures += [view] if isinstance(view, _Closure) else []
        return [module, *getattr(thing, "__bases__", ()), *vars(view).values()]


class _Class(Namespace):
    __slots__ = ("_class",)

    def __init__(self, kind: type) -> None:
        self._class, self.package, self.is_made_anew = kind, "", False
        if not issubclass(kind, Enum):
            [self.__dict__] = gc.get_referents(vars(kind))  # the dict behind the proxy, which never goes stale

    def put(self, name: str, value: Any) -> None:
        setattr(self._class, name, value)


class _Function(Namespace):
    def __init__(self, function: FunctionType) -> None:
        self.__dict__, self.package, self.is_made_anew = vars(function), "", False


class _Closure(Namespace):
    __slots__ = ("_function",)

    def __init__(self, function: FunctionType) -> None:
        self._function, self.package, self.is_made_anew = function, "", False
        _Closure.refresh(self)

    def refresh(self) -> None:
        """In place, since a `Watch` holds the dict."""
        vars(self).update(each for each in contents(self._function).items() if each[0] != "__class__")

    def put(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        put(self._function, name, value)


def modules_of(objects: Iterable[Any]) -> set[str]:
    """The paths of those that define their classes."""
    return {module_path({"__name__": kind.__module__}) for each in objects for kind in type(each).__mro__}


def _is_own(module: ModuleType) -> bool:
    file, package = vars(module).get("__file__"), module.__name__.partition(".")[0]
    return package == "__main__" or (isinstance(file, str) and package != "launcher" and not is_library_file(file))

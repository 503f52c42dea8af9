"""The variables of a script's loop and the globals of its module, as objects that have them as attributes."""

import ast
import ctypes
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from launcher.core.liveness import globals_of_functions_in, live_variables
from launcher.core.owners import Namespace, is_launchers, is_library_file

_WRITES_THROUGH = sys.version_info >= (3, 13)  # before, `f_locals` is a copy that the frame holds on to
_LOOPS = (ast.For, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Variables(Namespace):
    """Those of one frame that were there as the loop began, or that the code can read before it assigns them.

    All others are a step's temporaries. Methods are called through the class, since a variable may have their name.
    """

    __slots__ = ("_all_names", "_frame", "_is_copied", "_live", "_names")

    def __init__(self, frame: FrameType, with_existing: bool) -> None:
        self._frame, self._names, self._live = frame, set[str](), set[str]()
        self.package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self.is_made_anew = not with_existing
        self._is_copied = not (_WRITES_THROUGH or _is_module(frame))
        self._all_names = (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars)
        if with_existing:
            self._names.update(frame.f_locals)
        type(self).add_live(self)

    def add_live(self) -> None:
        """As seen from where the frame stands now."""
        code = self._frame.f_code
        live = live_variables(code, self._frame.f_lasti)
        if _is_module(self._frame):
            self._live |= live | globals_of_functions_in(code)
        else:  # another function may read a cell at any time
            self._live |= (live & {*code.co_varnames}) | {*code.co_freevars, *code.co_cellvars}
        self._names |= live if _is_module(self._frame) else self._live
        Variables.refresh(self)

    def is_live(self, name: str) -> bool:
        return name in self._live

    def drop_dead(self) -> None:
        self._names &= self._live
        Variables.refresh(self)

    def refresh(self) -> None:
        found, own = self._frame.f_locals, self.__dict__
        own.clear()
        for name in self._names:
            if name in found:
                own[name] = found[name]
        # Left there, the last step's activations would outlive their variables. The script may hold its `locals()`.
        if self._is_copied and sys.getrefcount(found) <= 3:
            for name in self._all_names:
                found.pop(name, None)

    def put(self, name: str, value: Any) -> None:
        vars(self)[name] = self._frame.f_locals[name] = value
        if self._is_copied:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))


class Globals(Namespace):
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names
        self.package, self.is_made_anew = str(names.get("__name__")).partition(".")[0], False


class Frames:
    """The functions that run a loop and their modules, as owners for `Attributes`."""

    def __init__(self, with_dead: bool = True) -> None:
        """Make it in the first call for an item."""
        self._frames: dict[FrameType, Variables] = {}
        self._owners: dict[str, Namespace] = {}
        self._inner: list[FrameType] = []
        self._add(with_existing=True)
        for variables in () if with_dead else self._frames.values():
            Variables.drop_dead(variables)

    def owners(self) -> dict[str, Namespace]:
        for variables in self._frames.values():
            Variables.refresh(variables)
        return self._owners

    def outer_counts(self) -> dict[tuple[str, str], int]:
        """The whole numbers of the `for` loops around the caller, by their owner's path and their name."""
        paths = {id(each): path for path, each in self._owners.items()}
        return {
            (paths[id(variables)], name): value
            for frame, variables in self._frames.items()
            for name in loop_variables_at(frame)
            if type(value := vars(variables).get(name)) is int and id(variables) in paths
        }

    def enter_inner(self) -> bool:
        """In the first call for an item of a loop inside it. Returns whether that is in another function."""
        self._inner = self._add(with_existing=False)
        return bool(self._inner)

    def leave_inner(self) -> bool:
        left, self._inner = [self._frames.pop(frame) for frame in self._inner], []
        self._owners = {path: each for path, each in self._owners.items() if each not in left}
        return bool(left)

    def _add(self, with_existing: bool) -> list[FrameType]:
        added = []
        for frame in _iterating_frames():
            if frame in self._frames:
                Variables.add_live(self._frames[frame])
                continue
            added.append(frame)
            self._frames[frame] = variables = Variables(frame, with_existing)
            module = module_path(frame.f_globals)
            if _is_module(frame):
                self._owners = self._owners | {module: variables}
            else:
                self._owners = {module: Globals(frame.f_globals)} | self._owners | {frame.f_code.co_qualname: variables}
        return added


def module_path(names: dict[str, Any]) -> str:
    """Of a module's globals. Without its ending, model.py would take the model's path."""
    name = str(names.get("__name__"))
    return "__main__" if name in ("__main__", "__mp_main__") else f"{name}.py"


def script_globals() -> dict[str, Namespace]:
    """Of the script's own modules among the callers."""
    own = (frame.f_globals for frame in _callers() if not is_library_file(frame.f_code.co_filename))
    return {module_path(names): Globals(names) for names in own}


def loop_variables_at(frame: FrameType) -> Iterator[str]:
    """Of the loops around the place where it stands. A loop whose head that is does not count."""
    here = inspect.getframeinfo(frame, 0).positions
    start = frame.f_lineno, (here and here.col_offset) or 0

    def is_around(node: Any) -> bool:
        return (node.lineno, node.col_offset) <= start < (node.end_lineno, node.end_col_offset)

    for node in filter(is_around, _loops_in("".join(linecache.getlines(frame.f_code.co_filename)))):
        loops = (each for each in getattr(node, "generators", [node]) if not is_around(each.iter))
        yield from (each.id for loop in loops for each in ast.walk(loop.target) if isinstance(each, ast.Name))


@functools.cache
def _loops_in(source: str) -> list[Any]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _LOOPS)]
    except SyntaxError:  # a notebook's cell
        return []


def _callers() -> Iterator[FrameType]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if not is_launchers(frame):
            yield frame


def _iterating_frames() -> Iterator[FrameType]:
    """The function with the `for`, and the script's generators on the way to it. A progress bar's is a library's."""
    for frame in _callers():
        code = frame.f_code
        if not (code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"):
            yield frame
            return
        if code.co_flags & inspect.CO_GENERATOR and not is_library_file(code.co_filename):
            yield frame


def _is_module(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED

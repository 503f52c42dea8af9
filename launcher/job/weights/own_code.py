"""Gives a loaded job the run's copy of the code, in a process that may have imported other versions of its modules."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.runs.redirect import Redirect

_apart: dict[Path, "_ModulesApart"] = {}


def code_of_a_run(code: Path | None) -> AbstractContextManager[None]:
    """Goes around building the job. Where the caller's modules equal the copy they are shared, and so are classes."""
    shared = dict(_namesakes(code)) if code else {}
    if not code or not any(_differs(name, copy) for name, copy in shared.items()):
        return _searched_last()
    if code not in _apart:
        _apart[code] = _ModulesApart(code)
    _apart[code].packages |= {name.partition(".")[0] for name in shared}
    return _apart[code].in_place()


def _namesakes(code: Path) -> Iterator[tuple[str, Path]]:
    """The name of each imported module that the copy has too, and its file there."""
    for copy in code.rglob("*.py"):
        root = next(each for each in copy.parents if each == code or not (each / "__init__.py").is_file())
        for start in {root, code}:
            name = ".".join(copy.relative_to(start).with_suffix("").parts).removesuffix(".__init__")
            file, package = getattr(sys.modules.get(name), "__file__", None), name.partition(".")[0]
            is_of_a_library = package in sys.stdlib_module_names or (root != code and "-packages/" in str(file))
            if file and not is_of_a_library and package not in ("launcher", "__main__"):
                yield name, copy


def _differs(name: str, copy: Path) -> bool:
    file = Path(str(sys.modules[name].__file__))
    return not file.is_file() or file.read_bytes() != copy.read_bytes()


@contextmanager
def _searched_last() -> Iterator[None]:
    """The copy serves the job's late imports, but must not hide the caller's modules."""
    own = sys.path.copy()
    try:
        yield
    finally:
        sys.path[:] = own + [entry for entry in sys.path if entry not in own]


class _ModulesApart:
    """They are in `sys.modules` only while the job is built, and while one of them runs an import statement."""

    def __init__(self, code: Path) -> None:
        self.packages: set[str] = set()  # the top-level names that the caller has too
        self._folders = f"{code}/", f"{code.resolve()}/"
        self._modules: dict[str, ModuleType] = {}
        self._path: list[str] = []
        self._is_in_place = False
        self._import_as_usual, builtins.__import__ = builtins.__import__, self._import

    @contextmanager
    def in_place(self) -> Iterator[None]:
        theirs, path = self._take_out(), sys.path.copy()
        redirects = [finder for finder in sys.meta_path if isinstance(finder, Redirect)]
        sys.modules.update(self._modules)
        sys.path[:], self._is_in_place = self._path or path, True
        try:
            yield
        finally:
            self._modules, self._path, self._is_in_place = self._take_out(), sys.path.copy(), False
            sys.modules.update(theirs)
            sys.path[:] = path
            sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Redirect)]
            for finder in redirects:
                finder.install()

    def _take_out(self) -> dict[str, ModuleType]:
        def is_affected(name: str, module: Any) -> bool:
            file = getattr(module, "__dict__", {}).get("__file__")
            return name.partition(".")[0] in self.packages or str(file).startswith(self._folders)

        return {name: sys.modules.pop(name) for name, each in sys.modules.copy().items() if is_affected(name, each)}

    def _import(self, name: str, globals: Any = None, *arguments: Any, **options: Any) -> Any:
        if self._is_in_place or not str((globals or {}).get("__file__")).startswith(self._folders):
            return self._import_as_usual(name, globals, *arguments, **options)
        with self.in_place():
            return self._import_as_usual(name, globals, *arguments, **options)

"""Imports the classes that a config names: `package.module:Class` or `path/to/file.py:Class`."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.errors import UserError, suggestion
from launcher.runs.redirect import ORIGINS, Redirect

SHIPPED_JOBS = Path(__file__).parents[2] / "jobs"


def import_class(spec: str, base: type, code: Path | None = None) -> Any:
    """With `code`, the snapshot in that folder comes before today's files."""
    location, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not location or not name.isidentifier() or spec.endswith(".py"):
        raise UserError(f"{spec!r} does not name a class. Write path/to/file.py:Class or package.module:Class.")
    if code and code.is_dir() and sys.path[0] != str(code):
        sys.path.insert(0, str(code))
        if (code / ORIGINS).is_file():  # the job may put the original's folder on sys.path
            Redirect(str(code)).install()
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it hides nothing
    module = _import_file(Path(location), code) if location.endswith(".py") else _import_module(location)
    found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        others = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, base) and value is not base
        ]
        raise UserError(f"{location} has no subclass of {base.__name__} called {name!r}. {suggestion(name, others)}")
    return found


def _import_module(name: str, own_jobs: Path | None = None) -> ModuleType:
    try:
        if name.partition(".")[0] == "jobs":
            # `jobs` is a likely name for a user's package too, so theirs and the shipped one share it.
            path = importlib.import_module("jobs").__path__
            folders = [own_jobs, *path, SHIPPED_JOBS, Path.cwd() / "jobs"]
            path[:] = dict.fromkeys(str(folder) for folder in folders if folder)
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"There is no module {name!r}. Install it, or name its file: path/to/file.py:Class.") from None


def _import_file(path: Path, code: Path | None) -> ModuleType:
    if code:
        copies = (code.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
        path = next((copy for copy in copies if copy.is_file() and code.resolve() in copy.resolve().parents), path)
    if not path.is_file():
        raise UserError(
            f"There is no file {path}. {suggestion(path.name, [near.name for near in path.parent.glob('*.py')])}"
        )
    root = path.parent
    while (root / "__init__.py").is_file() and root != code:
        root = root.parent
    parts = path.relative_to(root).with_suffix("").parts
    if parts[0] == "jobs" and len(parts) > 1:
        return _import_module(".".join(parts), own_jobs=root / "jobs")
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))  # as for a script, its neighbours can be imported
    if len(parts) > 1:
        return _import_module(".".join(parts))
    name = path.stem.replace(".", "_")
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"{name}_{zlib.crc32(bytes(path)):x}"  # another run's copy, or a library of the same name
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]

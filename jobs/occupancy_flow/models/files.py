"""Imports a model's own file: the run's copy of it, if there is one, so that later edits do not reach the run."""

import importlib
import importlib.util
import sys
import sysconfig
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from jobs.occupancy_flow.storage import digest
from launcher import UserError


def _copy_in_run(path: Path) -> Path | None:
    """While the launcher builds a run's job, the run's code comes before the standard library in the search path."""
    leading = map(Path, takewhile(lambda entry: entry != sysconfig.get_path("stdlib"), sys.path))
    code = next((folder for folder in leading if (folder / ".environment.json").is_file()), None)
    if code is None:
        return None
    copies = (code.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
    return next((copy for copy in copies if copy.is_file()), None)


def _package_root(path: Path) -> Path:
    """The folder from which the file is imported."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def import_file(original: Path) -> ModuleType:
    copy = _copy_in_run(original)
    path = copy or original
    if not path.is_file():
        raise UserError(f"there is no file {path}. Correct the path.")
    # As for a script, its neighbours can be imported. A run has no copy of those that it imports only later on.
    neighbours = str(_package_root(original))
    if neighbours not in sys.path:
        sys.path.insert(len(sys.path) if copy else 0, neighbours)

    parts = path.relative_to(_package_root(path)).with_suffix("").parts
    if len(parts) > 1:
        return importlib.import_module(".".join(parts))
    name = f"occupancy_model_{digest(str(path))}"  # Two runs may each have a model.py.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def namesake(path: Path) -> Path | None:
    """Another imported file that would take this one's place in a run's copy of the code, as in a sweep over both."""
    if _copy_in_run(path):
        return None
    root = _package_root(path)
    place = path.relative_to(root)
    for module in sys.modules.copy().values():
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or (other := Path(file)).name != path.name or not other.is_file():
            continue
        if other.relative_to(_package_root(other)) == place and not other.samefile(path):
            return other
    return None

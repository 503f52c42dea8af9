"""Finds configs and cluster profiles, by path or by name, and follows `extends`."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config.overrides import parse_overrides
from launcher.config.reading import read_file
from launcher.config.tree import Tree
from launcher.config.validation import absolute
from launcher.errors import UserError, suggestion

DEFAULT_CONFIG = "occupancy_flow/demo"
MAX_EXTENDED_FILES = 100

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(config: str | Path | Mapping[str, Any]) -> Tree:
    """Reads a config from a file, a shipped config's name, or a mapping of what a file would hold."""
    if isinstance(config, Mapping):
        tree = Tree().merged(*(override.layer for override in parse_overrides(config)))
        return _merged_over_parents(tree, Path.cwd(), (), [])
    if program := {".py": "python", ".sh": "bash"}.get(Path(config).suffix):
        raise UserError(
            f"{config} is a script, and this takes the YAML config of a Job. "
            f"To start a script: launcher run -- {program} {shlex.quote(str(config))}"
        )
    return _with_parents(_find(config, Path.cwd(), [SHIPPED], "config"), (), [])


def load_cluster(name: str | Path) -> Tree:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "launcher" / "clusters"
    return _with_parents(_find(name, Path.cwd(), [own, SHIPPED / "clusters"], "cluster profile"), (), [])


def _find(name: str | Path, folder: Path, libraries: list[Path], kind: str) -> Path:
    for path in [absolute(name, folder), *(library / f"{name}.yaml" for library in libraries)]:
        if os.path.isfile(path):  # Path.is_file raises for a name that is too long
            return path
    names = [str(path.relative_to(root).with_suffix("")) for root in libraries for path in root.rglob("*.yaml")]
    names = [known for known in names if not known.startswith("clusters/")]
    nearby = [str(Path(name).parent / path.name) for path in absolute(name, folder).parent.glob("*.y*ml")]
    raise UserError(f"There is no {kind} file or name {str(name)!r}. {suggestion(name, names + nearby)}")


def _with_parents(path: Path, children: tuple[Path, ...], visited: list[Path]) -> Tree:
    chain = (*children, path.resolve())
    if chain[-1] in children:
        raise UserError(f"`extends` goes round in a circle: {' -> '.join(map(str, chain))}. Remove one link.")
    visited.append(path)
    if len(visited) > MAX_EXTENDED_FILES:
        raise UserError(f"{chain[0]} extends over {MAX_EXTENDED_FILES} files. Flatten it.")
    return _merged_over_parents(read_file(path), path.parent, chain, visited)


def _merged_over_parents(tree: Tree, folder: Path, chain: tuple[Path, ...], visited: list[Path]) -> Tree:
    names = tree.values.pop("extends", None) or []
    parents = []
    for name in names if isinstance(names, list) else [names]:
        try:
            parent = _find(str(name), folder, [SHIPPED, SHIPPED / "clusters"], "config")
        except UserError as error:
            raise tree.error(("extends",), str(error)) from None
        parents.append(_with_parents(parent, chain, visited))
    return Tree().merged(*parents, tree)

"""Sees in a job's source that it returns a DataLoader, since making the data is too slow for a login node."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from launcher.errors import UserError
from launcher.job.job import Job


def loader_error(source: str) -> UserError:
    return UserError(
        f"{source} returned a DataLoader. Return its dataset: train.batch_size, train.workers and the job's "
        "collate(samples) take the place of the loader's arguments."
    )


def refuse_loaders(kind: type[Job], trains: bool) -> None:
    """Only what is certain. A loader that comes from elsewhere is refused when the run starts."""
    for name in ("train_data", "val_data") if trains else ("val_data",):
        if _always_returns_a_loader(getattr(kind, name)):
            raise loader_error(f"{name}()")


def _always_returns_a_loader(method: Callable[..., Any]) -> bool:
    try:
        [function] = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return False
    nodes = list(ast.walk(function))
    stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    assignments = [(node.targets[0], node.value) for node in nodes if isinstance(node, ast.Assign)]
    variables = {
        name.id: value for name, value in assignments if isinstance(name, ast.Name) and stored.count(name.id) == 1
    }

    def is_a_loader(value: ast.expr | None) -> bool:
        value = variables.get(value.id) if isinstance(value, ast.Name) else value
        if isinstance(value, ast.Dict):
            return any(map(is_a_loader, value.values))
        return isinstance(value, ast.Call) and _names_a_loader_class(value.func, method)

    returned = [node.value for node in nodes if isinstance(node, ast.Return)]
    return bool(returned) and all(map(is_a_loader, returned))


def _names_a_loader_class(name: ast.expr, method: Callable[..., Any]) -> bool:
    first, *attributes = ast.unparse(name).split(".")
    found = method.__globals__.get(first)
    for attribute in attributes:
        found = getattr(found, attribute, None)
    return isinstance(found, type) and issubclass(found, DataLoader)

"""Checks a tree against a model, and words the errors."""

import json
import os
import re
import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from launcher.config.section import Key, Model, paths_in
from launcher.config.tree import Tree
from launcher.errors import UserError, suggestion

_YES_NO = {"yes": True, "on": True, "no": False, "off": False, "true": True, "false": False}
_NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d*)?([eE][+-]?\d+)?")
_ABSENT = object()


def parse(model: type[Model], values: Any) -> Model:
    return model.model_validate_json(json.dumps(values))


def validate(model: type[Model], tree: Tree, at: Key = ()) -> Model:
    """The part of `tree` under `at` as a `model`, with its paths made absolute. Updates `tree` to match."""
    section, done = _parse_or_explain(model, tree, at), set[Key]()
    # An absolute path may be checked further, or name a class whose settings have paths of their own.
    while relative := {key: path for key, path in paths_in(section).items() if not (path.is_absolute() or key in done)}:
        values = section.model_dump(mode="json")
        for part in reversed(at):
            values = {str(part): values}
        resolved = Tree(values, tree.origins)
        for key, path in relative.items():
            written = (*at, *key)
            folder = Path.cwd() if tree.get(written) is None else tree.origin(written).folder
            resolved.put(written, absolute(path, folder).as_posix())
        section = _parse_or_explain(model, resolved, at)
        done.update(relative)
    return section


def _parse_or_explain(model: type[Model], tree: Tree, at: Key) -> Model:
    while True:
        try:
            return parse(model, tree.get(at) or {})
        except ValidationError as failure:
            errors = failure.errors()
        if not any(_reread(tree, _key_of(error, tree, at), error) for error in errors):
            # A misspelt key also makes the right one missing; the misspelling is the one to tell.
            first = min(errors, key=lambda error: (error["type"] != "extra_forbidden", error["type"] != "value_error"))
            raise _describe(first, model, tree, at)


def yes_or_no(value: Any) -> Any:
    """Turns `yes`, `off` and the like into a bool, and leaves other values. YAML reads those words as text."""
    return _YES_NO.get(value.lower(), value) if isinstance(value, str) else value


def absolute(path: str | Path, folder: Path) -> Path:
    path = folder / os.path.expanduser(path)  # Path.expanduser raises for an unknown user
    return path.parent.resolve() / path.name if ".." in path.parts[:-1] else path


def _key_of(error: ErrorDetails, tree: Tree, at: Key) -> Key:
    """The error's location, without the labels that pydantic adds for the members of a union."""
    key = at
    for part in error["loc"]:
        if tree.get((*key, part), _ABSENT) is not _ABSENT:
            key = (*key, part)
    return (*key, error["loc"][-1]) if error["type"] == "missing" else key


def _reread(tree: Tree, key: Key, error: ErrorDetails) -> bool:
    """Converts a value such as `1e5`, `007` or `yes` to its field's type, which YAML did not know. True if it has."""
    value, text, kind = tree.get(key), tree.origin(key).text, error["type"]
    meant: Any
    if kind == "int_type" and isinstance(value, float) and value.is_integer():
        meant = int(value)
    elif kind in ("string_type", "path_type") and isinstance(value, int | float) and text is not None:
        meant = text
    elif kind == "bool_type" and isinstance(value, str) and isinstance(yes_or_no(value), bool):
        meant = yes_or_no(value)
    elif kind in ("int_type", "float_type") and isinstance(value, str) and _NUMBER.fullmatch(value):
        meant = float(value)
    elif kind in ("model_type", "dict_type", "list_type") and value is None and text == "":
        meant = [] if kind == "list_type" else {}
    else:
        return False
    tree.put(key, meant)
    return True


def _describe(error: ErrorDetails, model: type[BaseModel], tree: Tree, at: Key) -> UserError:
    key = _key_of(error, tree, at)
    if error["type"] == "extra_forbidden":
        return tree.error(key, f"unknown key. {suggestion(key[-1], _keys_beside(model, key[len(at) :]))}")
    if error["type"] == "missing":
        return tree.error(key, "this key is required. Add it.")
    if error["type"] in ("value_error", "assertion_error"):
        return tree.error(key, str(error["ctx"]["error"]))
    if error["input"] is None and tree.origin(key).text == "":
        return tree.error(key, "this key has no value. Give it one, or remove it.")
    if error["type"] in ("list_type", "tuple_type") and isinstance(error["input"], dict):
        return tree.error(
            key, "this is a list, whose items cannot be set one by one. Give the whole list, in [brackets]."
        )
    wanted = error["msg"].replace("Input should", "it should").replace("an object", "a mapping of keys")
    return tree.error(key, f"{error['input']!r:.80} does not fit: {wanted.replace('a valid array', 'a list')}.")


def _keys_beside(model: type[BaseModel], key: Key) -> list[str]:
    for part in key[:-1]:
        if part in model.model_fields:
            model = _model_in(model.model_fields[str(part)].annotation) or model
    return list(model.model_fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)

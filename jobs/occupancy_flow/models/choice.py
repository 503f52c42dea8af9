"""From `params.model` to a model's class and its checked settings."""

import difflib
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationError

from jobs.occupancy_flow.models.base import Model, forward_arguments
from jobs.occupancy_flow.models.files import import_file, namesake
from jobs.occupancy_flow.task import TaskConfig
from launcher import UserError

SHIPPED = {
    "strajnet": "jobs.occupancy_flow.models.strajnet:STrajNet",
    "strajnet_small": "jobs.occupancy_flow.models.strajnet:SmallSTrajNet",
    "rollout": "jobs.occupancy_flow.models.rollout:Rollout",
}


def _module(location: str) -> ModuleType:
    is_file = location.endswith(".py")
    try:
        return import_file(Path(location).absolute()) if is_file else importlib.import_module(location)
    except ModuleNotFoundError as error:
        if is_file or not f"{location}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"there is no module {location!r}. Install it, or write path/to/file.py:Class.") from None
    except UserError:
        raise
    except (ValueError, AssertionError) as error:  # Pydantic would take it for a bad setting, and drop its traceback.
        raise ImportError(f"{type(error).__name__}: {error}").with_traceback(error.__traceback__) from None


def model_class(name: str | Path) -> type[Model]:
    location, _, class_name = SHIPPED.get(str(name), str(name)).rpartition(":")
    if not location or not class_name.isidentifier():
        raise ValueError(f"there is no model {str(name)!r}. Write {', '.join(SHIPPED)} or path/to/file.py:Class.")
    kind = getattr(_module(location), class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, Model)):
        raise ValueError(f"{location} has no subclass of jobs.occupancy_flow.Model called {class_name!r}. Add one.")
    if not issubclass(kind.Params, Model.Params):
        raise ValueError(f"{class_name}.Params has another base class. Derive it from Model.Params.")
    forward_arguments(kind)  # Raises if the job could not call it.
    return kind


class _Unchecked(Model.Params):
    """The settings of a model whose file has a relative path. They are checked once that is absolute."""

    model_config = ConfigDict(extra="allow")


def _blame(key: str, problem: str) -> ValidationError:
    details: Any = {"type": "value_error", "loc": (key,), "input": None, "ctx": {"error": ValueError(problem)}}
    return ValidationError.from_exception_data("model", [details])


def _checked(values: dict[str, Any]) -> Model.Params:
    try:
        kind = model_class(values["name"])
    except (ValueError, UserError) as error:
        raise _blame("name", str(error)) from None
    keys = list(kind.Params.model_fields)
    if unknown := [key for key in values if key not in keys]:
        close = difflib.get_close_matches(unknown[0], keys, 1)
        fix = f"Did you mean {close[0]!r}?" if close else f"Its keys are: {', '.join(keys)}."
        raise _blame(unknown[0], f"unknown key for {kind.__name__}. {fix}")
    return kind.Params.model_validate_json(json.dumps(values))


def _settings(value: Any) -> Model.Params:
    if isinstance(value, Model.Params):
        return value
    if not isinstance(value, dict):
        raise ValueError(f"{value!r} is not a mapping of keys. To choose a model, set params.model.name.")
    settings = _Unchecked.model_validate(value)
    is_relative = isinstance(settings.name, Path) and not settings.name.is_absolute()
    return settings if is_relative else _checked(value | {"name": str(settings.name)})


def _as_json(settings: BaseModel) -> dict[str, Any]:
    return settings.model_dump(mode="json", by_alias=True)


ModelSettings = Annotated[Model.Params, PlainValidator(_settings), PlainSerializer(_as_json)]
"""A field that holds the `Params` of whichever model it names."""


def check_grid(settings: Model.Params, task: TaskConfig) -> None:
    if isinstance(settings, _Unchecked):
        return
    kind, (height, width) = model_class(settings.name), task.grid_shape
    if height % kind.grid_multiple or width % kind.grid_multiple:
        raise ValueError(
            f"the task's grid is {height} x {width} cells. "
            f"For {kind.__name__}, make both sides multiples of {kind.grid_multiple}."
        )


def check_file_name(settings: Model.Params) -> None:
    if isinstance(settings.name, Path):
        file = Path(str(settings.name).rpartition(":")[0]).absolute()
        if other := namesake(file):
            raise UserError(
                f"params.model.name: {file} and {other} have the same name, so a run could not keep a copy of both. "
                "Rename one."
            )


def build_model(settings: Model.Params, task: TaskConfig) -> Model:
    if isinstance(settings, _Unchecked):  # Outside the launcher, a path is relative to the working directory.
        settings = _checked(_as_json(settings))
        check_grid(settings, task)
    return model_class(settings.name)(settings, task)

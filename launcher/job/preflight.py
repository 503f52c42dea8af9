"""The checks that need the job's code. They run in a process of their own, so that `submit` imports none of it."""

import gc
import json
import os
import pickle
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.config.schema import Config, Optimizer
from launcher.config.section import Key, paths_in
from launcher.config.tree import Tree
from launcher.config.validation import validate
from launcher.core import checkpoints
from launcher.errors import UserError, suggestion
from launcher.job.callbacks import build_callback
from launcher.job.data.fingerprint import compare_data, describe_files, describe_samples
from launcher.job.importing import SHIPPED_JOBS, import_class
from launcher.job.job import Job
from launcher.job.settings import SettingError
from launcher.job.step.group import Group, steer
from launcher.job.step.optimizers import check_group_names
from launcher.job.step.own import check_own_step, has_own_step
from launcher.job.weights.files import read_weights, without_values
from launcher.job.weights.init_from import weights_for
from launcher.runs.directory import Run
from launcher.runs.importable import editable_modules

_known: dict[str, Any] = {}  # the runs of a sweep mostly share their answers


def answer(request: PreflightRequest) -> PreflightReply:
    tree, config, code = request.tree, request.config, request.code
    with _blaming(tree, ("job",)):
        kind = import_class(config.job, Job, code)
    params = validate(kind.Params, tree, ("params",))
    values = params.model_dump(mode="json", by_alias=True)
    samples, groups = _once(
        ["job", config.job, values], lambda: (_check_data(kind, params, request), _group_names(kind, params))
    )
    with _blaming(tree, ("optimizers",)):
        check_group_names(config, config.optimizers if groups is None else groups)
    if has_own_step(kind):
        check_own_step(config)
    length = config.train.steps or (config.train.epochs and 1000)
    for name, settings in config.optimizers.items():
        with _blaming(tree, ("optimizers", name)):
            group = _trial_group(settings, length, code)
            if request.old and (old := request.old.optimizers[name]) != settings:
                steer(group, _trial_group(old, length, code).state_dict(), old, settings, 0)
    for index, entry in enumerate(config.callbacks):
        with _blaming(tree, ("callbacks", index)):
            build_callback(entry, code)
    if config.train.init_from and request.is_new and not _is_still_to_come(config.train.init_from, request.awaited):
        with _blaming(tree, ("train", "init_from")):
            source, skip = config.train.init_from, config.train.init_skip
            _once(
                ["weights", str(source), skip, config.job, values], lambda: _check_weights(kind, params, source, skip)
            )
    paths = paths_in(params)
    old_params = Tree((request.old and request.old.params) or {})
    if request.resumes and any(str(path) != old_params.get(key) for key, path in paths.items()):
        _check_same_data(kind(params), Run(request.resumes), config.train.accept_changed_data)
    gpus = torch.cuda.device_count() if config.resources.local else 0
    modules = _once(["modules", sys.path], editable_modules)
    sources = _once(["sources", list(map(str, config.named_files())), len(sys.modules)], lambda: _sources(config))
    return PreflightReply(values, set(paths), samples, sources, gpus, modules, _changeable_keys(kind, values))


def _is_still_to_come(weights: Path, awaited: Path | None) -> bool:
    if awaited is None or (weights.exists() and not weights.resolve().is_relative_to(awaited)):
        return False
    if not weights.resolve().is_relative_to(awaited):
        print(f"Warning: train.init_from: nothing is at {weights}. {awaited.name} may yet make it.", file=sys.stderr)
    return True


def _trial_group(settings: Optimizer, length: int | None, code: Path | None) -> Group:
    return Group(settings, [torch.nn.Parameter(torch.zeros(2, 2))], length, 1, code)


def _changeable_keys(kind: type[Job], values: dict[str, Any]) -> set[Key]:
    declared = kind.changeable_params
    names = [declared] if isinstance(declared, str) else declared  # ("a") is easily typed for ("a",)
    for name in names:
        if name.partition(".")[0] not in values:
            raise UserError(
                f"{kind.__name__}.changeable_params: there is no param {name!r}. {suggestion(name, values)}"
            )
    return {tuple(name.split(".")) for name in names}


def _once(key: list[Any], compute: Any) -> Any:
    text = json.dumps(key)
    if text not in _known:
        _known[text] = compute()
    return _known[text]


@contextmanager
def _blaming(tree: Tree, key: Key) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise tree.error((*key, *error.key), error.problem) from None
    except UserError as error:
        raise tree.error(key, str(error)) from None


def _check_data(kind: type[Job], params: Any, request: PreflightRequest) -> int | None:
    try:
        return kind.check_data(params)
    except UserError as error:
        if request.config.validation.only:
            excuse = "An evaluation needs only the validation data"
        elif request.awaited:
            excuse = f"{request.awaited.name} may yet make it"
        else:
            raise
        print(f"Warning: {error} {excuse}, so it goes on.", file=sys.stderr)
        return None


def _group_names(kind: type[Job], params: Any) -> list[str] | None:
    if kind.parameter_groups is Job.parameter_groups:
        return ["default"]
    job = _without_weights(kind, params)
    with suppress(Exception):
        return None if job is None else list(job.parameter_groups())
    return None


def _check_weights(kind: type[Job], params: Any, source: Path, skip: list[str]) -> None:
    job = _without_weights(kind, params)
    try:
        if job is None:
            read_weights(source, empty=without_values)
        else:
            weights_for(job, source, skip, empty=without_values)
    except UserError as error:
        raise UserError(str(error).removeprefix("train.init_from: ")) from None


def _without_weights(kind: type[Job], params: Any) -> Job | None:
    """The meta device takes no memory. A job that cannot be built on it is checked when it starts."""
    # Loading pretrained weights there warns once for each tensor. The ranks show the warnings that are true.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.device("meta"):
        return kind(params)
    return None


def _check_same_data(job: Job, run: Run, is_accepted: bool) -> None:
    path, dataset = checkpoints.newest_whole(run)[0], job.train_data()
    if path and not isinstance(dataset, IterableDataset):  # a stream is compared by the ranks that read it
        before = checkpoints.load(path, mapped=True)["data"]
        compare_data(describe_samples(dataset, 0) | describe_files(job, before, start_ns=0), before, is_accepted)


def _sources(config: Config) -> list[Path]:
    """The user's code: what lies beside each file that the config names, and all they import that is not installed."""
    paths = sysconfig.get_paths()
    launcher = Path(__file__).parents[1]
    sources = [file.parent / "*" for file in config.named_files() if not (file.parent / "__init__.py").exists()]
    for name, module in sorted(sys.modules.copy().items(), key=lambda item: item[0] == "jobs"):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if not isinstance(file, str) or not os.path.isabs(file):
            continue
        installed = file.startswith((paths["stdlib"], paths["platstdlib"], f"{launcher}/")) or "-packages/" in file
        if installed and not file.startswith(f"{SHIPPED_JOBS}/"):
            continue
        path = Path(file)
        depth = name.count(".") + (path.stem == "__init__")
        top = path.parents[depth - 1] if 0 < depth <= len(path.parents) else path
        if top.is_file() or top.name == name.partition(".")[0]:
            sources.append(top)
    return list(dict.fromkeys(sources))


def _in_user_code(error: BaseException) -> str:
    """The traceback without our own frames and importlib's."""
    ours = (str(Path(__file__).parents[1]), "<frozen", os.path.dirname(os.__file__) + "/importlib")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()


def _requests() -> Iterator[PreflightRequest]:
    with open(os.dup(0), "rb") as file:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the job's code must not read them
        while file.peek():
            yield pickle.load(file)
            if not gc.isenabled():  # it was off for the imports
                gc.freeze()
                gc.enable()


def main() -> None:
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the job prints must not get into the reply
    result: list[PreflightReply] | UserError
    try:
        result = [answer(request) for request in _requests()]
    except UserError as error:
        result = UserError(str(error))
    except (Exception, SystemExit) as error:
        result = UserError(f"The job's code failed while it was being checked:\n{_in_user_code(error)}")
    with reply:
        pickle.dump(result, reply)
    sys.stdout.flush()
    os._exit(0)  # unloading torch takes half a second

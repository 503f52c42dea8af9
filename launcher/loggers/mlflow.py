"""MLflow."""

import os
import re
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlparse

from launcher.errors import UserError
from launcher.runs.logger import LoggedRun, Logger

_ID = "launcher_id"  # the tag by which the run is found again
_STEP = "step"  # a metric that goes with each step's values, so that the store can say which it has
_BATCH = 500  # of values; it takes 1000 in one request
_LONGEST_PARAM = 6000  # it cuts a longer one, which would then seem to have changed
_STATUSES = {
    "completed": "FINISHED",
    "failed": "FAILED",
    "cancelled": "KILLED",
    "stopped": "SCHEDULED",
    "pruned": "KILLED",
}


class Mlflow(Logger):
    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        if not ((spec := find_spec("mlflow")) and spec.origin):  # a folder of that name has none
            raise UserError("mlflow is not installed. Run: pip install mlflow-skinny")
        self._uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", ""))
        if not self._uri:
            raise UserError("it needs a server or a store. Set tracking_uri, or export MLFLOW_TRACKING_URI.")
        self._experiment = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default"))

    def start(self, run: LoggedRun) -> int:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # to name a folder is to ask for it
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # a blind retry could store a batch twice
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = client = MlflowClient(self._uri)
        experiment = client.get_experiment_by_name(self._experiment)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(self._experiment)
        found = client.search_runs([experiment_id], f"tags.{_ID} = '{run.id}'")
        theirs = found[0] if found else client.create_run(experiment_id, tags={_ID: run.id}, run_name=run.name)
        self._id, self._waiting = theirs.info.run_id, list[Any]()
        client.update_run(self._id, "RUNNING")
        # A param can be set only once, so what `resume` has changed becomes a tag.
        settings = {_plain(key): str(value)[:_LONGEST_PARAM] for key, value in run.settings.items()}
        first = theirs.data.params
        params = [Param(key, value) for key, value in settings.items() if key not in first]
        changed = {f"now.{key}": value for key, value in settings.items() if first.get(key, value) != value}
        undone = {tag: settings.get(tag.removeprefix("now."), "") for tag in theirs.data.tags if tag.startswith("now.")}
        client.log_batch(self._id, params=params, tags=[RunTag(*each) for each in (undone | changed).items()])
        self._held = {each.key: each.step for each in theirs.data.to_proto().metrics}  # the last step of each
        self._is_folder = urlparse(self._uri).scheme in ("", "file")
        self._taken, self._keys = set(self._held), dict[str, str]()
        return max(-1, self._held.get(_STEP, 0) - 1)  # it may hold only a part of its last step

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        keyed = {self._key(name): value for name, value in {_STEP: step, **values}.items()}
        self._waiting += [
            Metric(key, value, now, step) for key, value in keyed.items() if step > self._held.get(key, -1)
        ]
        self._held[_STEP] = step
        if len(self._waiting) >= _BATCH:
            self.flush()

    def picture(self, step: int, name: str, pixels: Any) -> None:
        key = re.sub(r"[^\w./ -]", "_", name, flags=re.ASCII)  # its rule for these is stricter
        self._client.log_image(self._id, pixels, key=key, step=step, synchronous=True)

    def flush(self) -> None:
        if self._waiting:
            self._client.log_batch(self._id, metrics=self._waiting, synchronous=True)
            self._waiting = []

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[state])

    def _key(self, name: str) -> str:
        if name not in self._keys:
            self._keys[name] = _beside(self._taken, _plain(name)) if self._is_folder else _plain(name)
            self._taken.add(self._keys[name])
        return self._keys[name]


def _beside(taken: set[str], key: str) -> str:
    """A store that is a folder has a file for each metric, so it cannot hold both `loss` and `loss/box`."""
    *folders, file = key.split("/")
    path = ""
    for folder in folders:
        path += folder
        while path in taken:
            path += "_"
        path += "/"
    path += file
    while any(other.startswith(f"{path}/") for other in taken):
        path += "_"
    return path


def _plain(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `acc@1`, or one that reads like a path out of its folder."""
    parts = re.sub(r"[^\w./ :-]|^\.(?=\.)", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:240]

"""A trained job's predictions for a source, as a submission."""

import logging
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from jobs.occupancy_flow.challenge.submission import Method, encode_prediction, pack, write_shard
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.models.strajnet import STrajNet
from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs, Sample
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.files import SAME_SPLIT, check_ids
from jobs.occupancy_flow.womd.records import Skips
from launcher import UserError, load_job, map_shards

logger = logging.getLogger(__name__)

_GPU_BATCH = 8


def load_model(run: str) -> Any:
    job = load_job(run)
    if not hasattr(job, "predict") or not hasattr(job, "config"):
        raise UserError(f"{run} trained a {type(job).__name__}, which predicts no occupancy flow. Name another run.")
    return job


def inputs_of(job: Any) -> Inputs:
    """A job of the user's own need not name its inputs."""
    return getattr(job, "inputs", STANDARD_INPUTS)


def in_code_of(job: Any, kind: type) -> Any:
    """The class of that name as the job's own code imports it, which is from the run's copy."""
    module = __import__(kind.__module__, job.config.differences.__globals__, fromlist=[kind.__name__])
    return getattr(module, kind.__name__)


def as_trained(job: Any, source: Source) -> Source:
    """The same files, read and drawn by the code that the job was trained with."""
    return in_code_of(job, type(source))(**{each.name: getattr(source, each.name) for each in fields(source)})


def _model_name(job: Any) -> str:
    model = getattr(job, "model", job)
    return "STrajNet" if STrajNet.__name__ in (kind.__name__ for kind in type(model).__mro__) else type(model).__name__


@torch.no_grad()
def predict_samples(job: Any, samples: list[Sample]) -> list[Waypoints]:
    """Each sample's prediction, as NumPy arrays. The truth never reaches the model."""
    device = next(job.parameters()).device
    batch = default_collate([{key: sample[key] for key in sample if not key.startswith("true_")} for sample in samples])
    prediction = job.predict(
        {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
    )
    return [Waypoints(*grids) for grids in zip(*(grid.float().cpu().numpy() for grid in prediction[:3]), strict=True)]


@dataclass(frozen=True)
class _Predictor:
    run: str
    folder: Path
    ids: frozenset[str] | None
    method: Method
    gpus: int

    @property
    def weights(self) -> Path:
        return self.folder / "weights.pt"

    def shard_path(self, number: int) -> Path:
        return self.folder / f"{number:05d}.binproto"

    def __call__(self, shard: tuple[int, Source]) -> list[str]:
        number, source = shard
        job = _model_of_this_worker(self.run, self.weights, self.gpus)
        parameters = sum(parameter.numel() for parameter in job.parameters())
        return write_shard(self.shard_path(number), self._predictions(job, source), self.method, parameters)

    def _predictions(self, job: Any, source: Source) -> Iterator[Any]:
        inputs = [job.inputs] if hasattr(job, "inputs") else []
        samples = as_trained(job, source).samples(job.config, self.ids, in_code_of(job, Skips)(hint=False), *inputs)
        while batch := list(islice(samples, _GPU_BATCH if self.gpus else 1)):
            for sample, prediction in zip(batch, predict_samples(job, batch), strict=True):
                yield encode_prediction(sample["scenario_id"], prediction)


@lru_cache(1)
def _model_of_this_worker(run: str, weights: Path, gpus: int) -> Any:
    device = claim_device(weights.parent, gpus)
    job = load_model(run)
    job.load_state_dict(torch.load(weights, weights_only=True))
    return job.to(device)


def claim_device(folder: Path, gpus: int) -> str:
    """Workers take the GPUs in turn. Each learns its number from the first file that it can make in `folder`."""
    if not gpus:
        return "cpu"
    if not torch.cuda.is_available():
        raise UserError("A GPU was asked for, but torch finds none. Install a CUDA build of torch, or give --gpus 0.")
    worker = 0
    while True:
        try:
            (folder / f"worker-{socket.gethostname()}-{worker}").touch(exist_ok=False)
        except FileExistsError:
            worker += 1
        else:
            return f"cuda:{worker % min(gpus, torch.cuda.device_count())}"


def predict(
    run: str,
    source: Source,
    out: Path,
    method: Method,
    *,
    ids: frozenset[str] | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    gpus: int | None = None,
) -> int:
    """Writes `out` with a message for each shard of the source, and returns the number of scenes."""
    if not out.name.endswith(".tar.gz") or out.is_dir():
        raise UserError(f"The challenge takes a .tar.gz file, which {out} is not. Change --out.")
    job = load_model(run)
    as_trained(job, source).check_config(job.config)
    source.check_inputs(inputs_of(job))
    if not method.unique_method_name:
        method = replace(method, unique_method_name=_model_name(job))
    if differences := job.config.differences(in_code_of(job, TaskConfig)()):
        logger.warning("This run has %s, so the file is for `score` and not for the leaderboard.", differences)
    if not method.account_name:
        logger.warning("The leaderboard needs the e-mail address of your Waymo account: give --account-name.")
    if gpus is None:
        gpus = 0 if cluster else torch.cuda.device_count()

    out.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{out.name}.parts-", dir=out.parent))  # Where every node can see it.
    predictor = _Predictor(str(Path(run).absolute()) if Path(run).exists() else run, folder, ids, method, gpus)
    shards = list(enumerate(source.shards()))
    try:
        # A run that is still training must not change under the shards.
        torch.save(job.state_dict(), predictor.weights)
        written = map_shards(
            predictor,
            shards,
            workers=workers or (gpus if gpus and not cluster else None),
            cluster=cluster,
            gpus=gpus,
            folder=folder / "slurm",
            description="Predicting",
        )
        found = [name for shard in written for name in shard]
        check_ids(found, ids, str(source), f"Nothing was written. {SAME_SPLIT}" if ids else "Give each file once.")
        pack(out, [predictor.shard_path(number) for number, _ in shards])
    except BaseException:
        if cluster is None:  # An array's logs are kept, since its error points at them.
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        _model_of_this_worker.cache_clear()  # this process may have been the one worker
    shutil.rmtree(folder, ignore_errors=True)
    return len(found)

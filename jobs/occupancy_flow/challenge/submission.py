"""The challenge's file: a .tar.gz of `ChallengeSubmission` messages whose grids are bytes under zlib."""

import gzip
import logging
import math
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.storage import published
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.protos import ChallengeSubmission, ScenarioPrediction
from launcher import UserError

logger = logging.getLogger(__name__)

_REQUIRED = (
    "account_name",
    "unique_method_name",
    "uses_lidar_data",
    "uses_camera_data",
    "uses_public_model_pretraining",
    "num_model_parameters",
)
_MAX_MESSAGE_BYTES = 2**31  # Protobuf's own limit.


@dataclass(frozen=True)
class Method:
    """What the leaderboard asks about an entry, under the names of `ChallengeSubmission`."""

    account_name: str = ""
    unique_method_name: str = ""
    authors: Sequence[str] = ()
    affiliation: str = ""
    description: str = ""
    method_link: str = ""
    uses_lidar_data: bool = False
    uses_camera_data: bool = False
    public_model_names: Sequence[str] = ()


def _parameter_count(count: int) -> str:
    for unit, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{round(count / unit)}{suffix}"
    return f"{max(round(count / 1000), 1)}K"


def encode_prediction(scenario_id: str, prediction: Waypoints) -> Any:
    """One scene's NumPy grids as a `ScenarioPrediction`."""
    if not all(np.isfinite(grid).all() for grid in prediction[:3]):
        raise UserError(f"The prediction for scene {scenario_id} holds NaN or infinity. Use an earlier checkpoint.")
    observed, occluded = (np.rint(grid.clip(0, 1) * 255).astype(np.uint8) for grid in prediction[:2])
    flow = np.rint(prediction.flow).clip(-128, 127).astype(np.int8)
    message = ScenarioPrediction(scenario_id=scenario_id)
    for k in range(len(flow)):
        message.waypoints.add(
            observed_vehicles_occupancy=zlib.compress(observed[k].tobytes()),
            occluded_vehicles_occupancy=zlib.compress(occluded[k].tobytes()),
            all_vehicles_flow=zlib.compress(flow[k].tobytes()),
        )
    return message


def write_shard(path: Path, predictions: Iterable[Any], method: Method, parameters: int) -> list[str]:
    """Writes one `ChallengeSubmission`, a scene at a time, and returns its scenario ids."""
    header = ChallengeSubmission(
        **asdict(method),
        uses_public_model_pretraining=bool(method.public_model_names),
        num_model_parameters=_parameter_count(parameters),
    )
    ids = []
    with published(path) as file:
        file.write(header.SerializeToString())
        for prediction in predictions:  # Messages that follow each other are parsed as one.
            file.write(ChallengeSubmission(scenario_predictions=[prediction]).SerializeToString())
            ids.append(prediction.scenario_id)
    return ids


def pack(out: Path, shards: Sequence[Path]) -> None:
    with published(out) as file, tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
        for number, shard in enumerate(shards):
            archive.add(shard, f"occupancy_flow_submission.binproto-{number:05d}-of-{len(shards):05d}")


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file in a .tar.gz, or of `path` itself if it is not compressed."""
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            if path.stat().st_size > _MAX_MESSAGE_BYTES:
                raise UserError(f"{path} is too large to be one ChallengeSubmission. Name the .tar.gz file.")
            yield str(path), file.read()
            return
        try:
            with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if member.size > _MAX_MESSAGE_BYTES:
                        raise tarfile.ReadError(f"{member.name} claims {member.size:,} bytes")
                    # macOS adds a hidden file beside each real one.
                    hidden = PurePosixPath(member.name).name.startswith(".")
                    if member.isfile() and not hidden and (content := archive.extractfile(member)):
                        yield f"{path}, {member.name}", content.read()
                while stream.read(2**20):  # gzip's checksum comes last.
                    pass
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise UserError(f"{path} is damaged or is not a .tar.gz ({error}). Write or copy it again.") from None


def read_predictions(path: Path) -> Iterator[Any]:
    """The `ScenarioPrediction`s of a submission, or of one unpacked shard. One shard is in memory at a time."""
    if not path.is_file():
        raise UserError(f"No submission file is at {path}. Correct the path.")
    scenes, unset = 0, set()
    for name, data in _members(path):
        try:
            submission = ChallengeSubmission.FromString(data)
        except DecodeError:
            raise UserError(f"{name} is damaged or is not a ChallengeSubmission. Write or copy it again.") from None
        unset |= {field for field in _REQUIRED if not submission.HasField(field) or getattr(submission, field) == ""}
        for number, prediction in enumerate(submission.scenario_predictions):
            if not prediction.scenario_id or not isinstance(prediction.scenario_id, str):
                raise UserError(f"{name}, prediction {number}: it has no readable scenario id. Write the file again.")
            scenes += 1
            yield prediction
    if not scenes:
        raise UserError(f"{path} holds no predictions. Name a file that `occupancy-flow predict` or the like wrote.")
    if unset:
        logger.warning("%s leaves out fields that the leaderboard requires: %s.", path, ", ".join(sorted(unset)))


def _inflate(data: bytes, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    inflater = zlib.decompressobj()
    values = inflater.decompress(data, math.prod(shape) + 1)  # Bounded, as a few bytes can inflate to gigabytes.
    if len(values) != math.prod(shape) or not inflater.eof:
        raise ValueError(f"a grid is not {' x '.join(map(str, shape))} bytes")
    return np.frombuffer(values, dtype).reshape(shape)


def decode_prediction(message: Any, config: TaskConfig, path: Path) -> Waypoints:
    """The float32 grids of a `ScenarioPrediction` that came from `path`."""
    shape, waypoints = config.grid_shape, message.waypoints
    try:
        if len(waypoints) != config.num_waypoints:
            raise ValueError(f"it has {len(waypoints)} waypoints instead of {config.num_waypoints}")
        observed = [_inflate(waypoint.observed_vehicles_occupancy, np.uint8, shape) for waypoint in waypoints]
        occluded = [_inflate(waypoint.occluded_vehicles_occupancy, np.uint8, shape) for waypoint in waypoints]
        flow = [_inflate(waypoint.all_vehicles_flow, np.int8, (*shape, 2)) for waypoint in waypoints]
    except (ValueError, zlib.error) as error:
        raise UserError(
            f"{path}, scene {message.scenario_id}: {error}. Give the --task that it was made for, or write it again."
        ) from None
    return Waypoints(
        np.array(observed, np.float32) / 255, np.array(occluded, np.float32) / 255, np.array(flow, np.float32)
    )

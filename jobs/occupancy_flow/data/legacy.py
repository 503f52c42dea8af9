"""STrajNet-torch's train_numpy/ and val_numpy/ folders, with one .npz file for each scene."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import numpy as np

from jobs.occupancy_flow.data.index import Index, cached_index
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.raster.actors import wrap_angle
from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs, Sample, pack_truth
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.records import Place, Skips
from launcher import UserError

_SHAPES = {
    "ogm": (512, 512, 11, 2),
    "vec_flow": (512, 512, 2),
    "map_image": (256, 256, 3),
    "actors": (48, 11, 8),
    "occl_actors": (16, 11, 8),
    "gt_obs_ogm": (8, 512, 512, 1),
    "gt_occ_ogm": (8, 512, 512, 1),
    "gt_flow": (8, 512, 512, 2),
    "origin_flow": (8, 512, 512, 1),
}
_TASK_GRID = np.s_[:, 128:384, 128:384]
_MAX_SHARDS = 1000
_SMALLEST_SHARD = 16


@contextmanager
def _opened(place: Place, data: bytes) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data)) as arrays:
            yield arrays
    except Exception as error:  # zipfile and NumPy raise a dozen kinds of error between them.
        raise place.bad(f"it is not a whole STrajNet sample ({error})") from None


def _array(arrays: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    values = arrays[name]
    if values.shape != _SHAPES[name]:
        raise ValueError(f"{name} has the shape {values.shape} instead of {_SHAPES[name]}")
    return values


def _actors(arrays: np.lib.npyio.NpzFile) -> Sample:
    """The files have no mask, but zero a missing step's five numbers; and their yaw is still in the world's frame."""
    actors = np.concatenate([_array(arrays, "actors"), _array(arrays, "occl_actors")]).astype(np.float32)
    valid = (actors[..., :5] != 0).any(axis=-1)
    ego_yaw = actors[0, -1, 4]  # The nearest actor is the ego.
    actors[..., 4] = wrap_angle(actors[..., 4] + np.pi / 2 - ego_yaw)
    return {"actors": actors * valid[..., None], "actors_valid": valid}


class LegacySamples(Source):
    def scenario_id(self, place: Place, data: bytes) -> str:
        """Training samples have no id, so the file's name stands in."""
        with _opened(place, data) as arrays:
            return arrays["scenario/id"].astype(str).item() if "scenario/id" in arrays else place.path.stem

    def sample(self, place: Place, data: bytes, config: TaskConfig, inputs: Inputs = STANDARD_INPUTS) -> Sample:
        scenario_id = self.scenario_id(place, data)
        with _opened(place, data) as arrays:
            sample = {
                "scenario_id": scenario_id,
                "history": np.packbits(_array(arrays, "ogm").astype(bool).transpose(3, 2, 0, 1).copy(), axis=-1),
                "flow": _array(arrays, "vec_flow").astype(np.float32),
                "map": _array(arrays, "map_image").astype(np.uint8).transpose(2, 0, 1).copy(),
                **_actors(arrays),
            }
            if "gt_flow" not in arrays:
                return sample
            observed, occluded, origin = (
                _array(arrays, name)[_TASK_GRID][..., 0] > 0 for name in ("gt_obs_ogm", "gt_occ_ogm", "origin_flow")
            )
            flow = _array(arrays, "gt_flow")[_TASK_GRID].astype(np.float32)
        return sample | pack_truth(Waypoints(observed, occluded, flow, origin))

    def index(self, with_ids: bool, skip_bad: bool) -> Index:
        def scan(number: int, tick: Callable[[], None]) -> Index:
            tick()
            file, skips = replace(self, files=(self.files[number],)), Skips(skip_bad)
            ids = (sample["scenario_id"] for sample in file.samples(self.config, None, skips))
            return Index.of(number, [(Place(self.files[number], 0, 0), name) for name in ids], skips.errors)

        return self.known_index(with_ids, skip_bad) or cached_index(self.files, f"npz, skipping: {skip_bad}", scan)

    def known_index(self, with_ids: bool, skip_bad: bool) -> Index | None:
        if with_ids or skip_bad:
            return None
        places = np.pad(np.arange(len(self.files))[:, None], [(0, 0), (0, 2)])
        return Index(places, np.zeros(len(places), "S1"), np.zeros(0, np.str_))

    @property
    def config(self) -> TaskConfig:
        return TaskConfig()

    def check_config(self, config: TaskConfig) -> None:
        if config != self.config:
            raise UserError(
                f"{self}: STrajNet's .npz samples are drawn for the challenge's task config, which has "
                f"{self.config.differences(config)}. Use that config, or raw records."
            )

    def read(self, place: Place) -> bytes:
        return place.path.read_bytes()

    def records(self, skips: Skips) -> Iterator[tuple[Place, bytes]]:
        for path in self.files:
            yield Place(path, 0, 0), path.read_bytes()

    def shards(self) -> list[Self]:
        size = max(_SMALLEST_SHARD, -(-len(self.files) // _MAX_SHARDS))
        return [replace(self, files=self.files[start : start + size]) for start in range(0, len(self.files), size)]

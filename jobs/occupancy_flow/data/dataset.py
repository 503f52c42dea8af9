"""Any kind of data, found from its path, as a dataset."""

import logging
from functools import cache
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from jobs.occupancy_flow.data.augment import AugmentParams, augmented, known_waypoints
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.index import Index
from jobs.occupancy_flow.data.raw import RawRecords
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS, Inputs, Sample, make_sample, require_truth
from jobs.occupancy_flow.raster.vectors import guessed_boxes
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.files import SAME_SPLIT, Paths, check_ids, read_scenario_ids
from jobs.occupancy_flow.womd.reader import parse_scene
from jobs.occupancy_flow.womd.records import Place, Skips
from jobs.occupancy_flow.womd.scene import Scene
from launcher import UserError

logger = logging.getLogger(__name__)

# Up to this many scenes are kept once parsed, at under 1 MB each: parsing takes longer than drawing a small grid.
SMALL_DATASET = 1000


def _chosen(source: Source, index: Index, ids: frozenset[str] | None) -> np.ndarray:
    places = index.places
    if ids is not None:
        listed = np.isin(index.ids, [name.encode() for name in ids])
        check_ids(map(bytes.decode, index.ids[listed]), ids, str(source), SAME_SPLIT)
        places = places[listed]
    if not len(places):
        raise UserError(f"{source} holds no readable scene. Check the path.")
    return places


@cache
def _warn_of_guessed_boxes(source: str) -> None:
    logger.warning(
        "%s holds no box sizes, so constant velocity moves boxes of a typical size and scores lower than it should. "
        "For its true score, validate on the record files, or prepare them into a new folder.",
        source,
    )


def _open(paths: Paths, config: TaskConfig, inputs: Inputs, augment: AugmentParams | None) -> Source:
    source = open_source(paths)
    source.check_config(config)
    source.check_inputs(inputs)
    if augment and not isinstance(source, RawRecords):
        raise UserError(
            f"{source} is already drawn, and params.augment changes a scene before it is drawn. "
            "Give Waymo's record files instead, or set params.augment=null."
        )
    return source


class SceneDataset(Dataset[Sample]):
    """Samples with their truth, from raw records, a prepared folder or .npz files; with `ids`, only the listed ones.

    The data must have the `inputs`. The `optional` ones may be stood in for.
    """

    def __init__(
        self,
        paths: Paths,
        config: TaskConfig,
        ids: Path | None = None,
        skip_bad: bool = False,
        *,
        inputs: Inputs = STANDARD_INPUTS,
        optional: Inputs = (),
        augment: AugmentParams | None = None,
    ) -> None:
        self._source, self._config = _open(paths, config, inputs, augment), config
        self._inputs, self._augment = {*inputs, *optional}, augment
        self.deterministic = augment is None
        listed = read_scenario_ids(ids)
        index = self._source.index(listed is not None, skip_bad)
        Skips(errors=index.skipped.tolist()).report()
        self._places = _chosen(self._source, index, listed)
        self._scenes: dict[Place, Scene] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, position: int) -> Sample:
        file, *within = self._places[position].tolist()
        place = Place(self._source.files[file], *within)
        with Skips().guard():
            return require_truth(self._sample(place), place.path)

    def _sample(self, place: Place) -> Sample:
        if not isinstance(self._source, RawRecords):
            sample = self._source.sample(place, self._source.read(place), self._config, self._inputs)
            if "boxes" in self._inputs and "boxes" not in sample:
                _warn_of_guessed_boxes(str(self._source))
                sample["boxes"], sample["boxes_valid"] = guessed_boxes(sample["actors"])
            return sample
        scene = self._scenes.get(place) or parse_scene(place, self._source.read(place))
        if len(self) <= SMALL_DATASET:
            self._scenes[place] = scene
        if self._augment is None:
            return make_sample(scene, self._config, self._inputs)
        # NumPy's global generator is seeded for each sample, by its position in the run.
        scene = augmented(scene, self._config, self._augment, np.random.default_rng(np.random.randint(2**32)))
        return make_sample(scene, self._config, self._inputs) | {"true_known": known_waypoints(scene, self._config)}


def check_dataset(
    paths: Paths,
    config: TaskConfig,
    ids: Path | None = None,
    skip_bad: bool = False,
    *,
    inputs: Inputs = STANDARD_INPUTS,
    augment: AugmentParams | None = None,
) -> int | None:
    """Raises what `SceneDataset` would, as far as one scene shows it. Returns the length, if already indexed."""
    source, listed = _open(paths, config, inputs, augment), read_scenario_ids(ids)
    index = source.known_index(listed is not None, skip_bad)
    require_truth(source.first_sample(config, skip_bad), source)
    return None if index is None else len(_chosen(source, index, listed))

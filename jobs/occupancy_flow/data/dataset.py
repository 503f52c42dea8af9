"""Any kind of data, found from its path, as a dataset."""

from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.index import Index
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.raster.sample import Sample, require_truth
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.files import SAME_SPLIT, Paths, check_ids, read_scenario_ids
from jobs.occupancy_flow.womd.records import Place, Skips
from launcher import UserError


def _chosen(source: Source, index: Index, ids: frozenset[str] | None) -> np.ndarray:
    places = index.places
    if ids is not None:
        listed = np.isin(index.ids, [name.encode() for name in ids])
        check_ids(map(bytes.decode, index.ids[listed]), ids, str(source), SAME_SPLIT)
        places = places[listed]
    if not len(places):
        raise UserError(f"{source} holds no readable scene. Check the path.")
    return places


class SceneDataset(Dataset[Sample]):
    """Samples with their truth, from raw records, a prepared folder or .npz files; with `ids`, only the listed ones."""

    deterministic = True

    def __init__(self, paths: Paths, config: TaskConfig, ids: Path | None = None, skip_bad: bool = False) -> None:
        self._source, self._config = open_source(paths), config
        self._source.check_config(config)
        listed = read_scenario_ids(ids)
        index = self._source.index(listed is not None, skip_bad)
        Skips(errors=index.skipped.tolist()).report()
        self._places = _chosen(self._source, index, listed)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, position: int) -> Sample:
        file, number, offset = self._places[position].tolist()
        place = Place(self._source.files[file], number, offset)
        with Skips().guard():
            return require_truth(self._source.sample(place, self._source.read(place), self._config), place.path)


def check_dataset(paths: Paths, config: TaskConfig, ids: Path | None = None, skip_bad: bool = False) -> int | None:
    """Raises what `SceneDataset` would, as far as one scene shows it. Returns the length, if already indexed."""
    source, listed = open_source(paths), read_scenario_ids(ids)
    source.check_config(config)
    index = source.known_index(listed is not None, skip_bad)
    require_truth(source.first_sample(config, skip_bad), source)
    return None if index is None else len(_chosen(source, index, listed))

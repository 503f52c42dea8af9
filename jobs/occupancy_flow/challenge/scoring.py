"""The seven metrics of anyone's submission."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from jobs.occupancy_flow.batch import expand_truth
from jobs.occupancy_flow.challenge.submission import decode_prediction, read_predictions
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.metrics import METRICS, scene_scores, waypoint_scores
from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import require_truth
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.files import SAME_SPLIT, check_ids
from jobs.occupancy_flow.womd.protos import ScenarioPrediction
from jobs.occupancy_flow.womd.records import Place, Skips, read_record, write_record
from launcher import map_shards


@dataclass(frozen=True)
class _Scorer:
    submission: Path
    spool: Path  # The predictions as records, since a .tar.gz has no random access and may not fit in memory.
    offsets: dict[str, int]
    config: TaskConfig

    def __call__(self, source: Source) -> tuple[list[str], np.ndarray]:
        """Every id in the source, and [2, 1 + K, 7] sums and counts: of whole scenes, then of each waypoint."""
        ids, tally = [], torch.zeros(2, 1 + self.config.num_waypoints, len(METRICS), dtype=torch.float64)
        skips = Skips(hint=False)
        for place, data in source.records(skips):
            with skips.guard():
                ids.append(source.scenario_id(place, data))
                if ids[-1] in self.offsets:
                    sample = require_truth(source.sample(place, data, self.config, inputs=()), place.path)
                    truth = expand_truth(default_collate([sample]))
                    values, counted = waypoint_scores(truth, self._prediction(ids[-1]))
                    tally[:, :1] += torch.stack(scene_scores(values, counted))
                    tally[:, 1:] += torch.cat([values, counted])
        return ids, tally.numpy()

    def _prediction(self, scenario_id: str) -> Waypoints:
        message = ScenarioPrediction.FromString(read_record(Place(self.spool, 0, self.offsets[scenario_id])))
        grids = decode_prediction(message, self.config, self.submission)
        return Waypoints(*(torch.from_numpy(grid)[None] for grid in grids[:3]))


def score_submission(
    submission: Path, source: Source, config: TaskConfig, ids: frozenset[str] | None = None, workers: int | None = None
) -> dict[str, Any]:
    """`scenes`, `overall` and `waypoints`. The submission must hold exactly `ids`, or else the source's scenes."""
    source.check_config(config)
    require_truth(source.first_sample(config, skip_bad=False), source)
    with tempfile.TemporaryDirectory() as folder:
        spool, predicted = Path(folder) / "predictions", []
        with spool.open("wb") as file:
            for prediction in read_predictions(submission):
                predicted.append((prediction.scenario_id, file.tell()))
                write_record(file, prediction.SerializeToString())
        names = [name for name, _ in predicted]
        check_ids(names, ids, str(submission), "It must predict each listed scene once.")
        scorer = _Scorer(submission, spool, dict(predicted), config)
        results = map_shards(scorer, source.pieces(), workers=workers, description="Scoring")

    present = [name for found, _ in results for name in found if ids is None or name in ids]
    check_ids(present, ids, str(source), SAME_SPLIT)
    check_ids(names, present, str(submission), f"It must predict each scene of {source}, or of the list in --ids.")
    sums, counts = np.sum([tally for _, tally in results], axis=0)
    overall, *waypoints = (dict(zip(METRICS, row, strict=True)) for row in (sums / counts.clip(1)).tolist())
    return {"scenes": len(names), "overall": overall, "waypoints": waypoints}

"""One scene of a source as a picture file."""

from itertools import islice
from pathlib import Path

from torch.utils.data import default_collate

from jobs.occupancy_flow.batch import expand_truth
from jobs.occupancy_flow.challenge.predict import inputs_of, load_model, predict_samples
from jobs.occupancy_flow.data.source import Source
from jobs.occupancy_flow.pictures import save_picture
from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import Inputs, Sample
from jobs.occupancy_flow.task import TaskConfig, task_config
from jobs.occupancy_flow.womd.records import Skips
from launcher import UserError


def _find(source: Source, config: TaskConfig, scene: int | str, inputs: Inputs) -> Sample:
    skips = Skips(hint=False)
    if isinstance(scene, str):
        found = source.samples(config, {scene}, skips, inputs)
    else:
        found = (source.sample(*record, config, inputs) for record in islice(source.records(skips), scene, None))
    with skips.guard():
        for sample in found:
            return sample
    raise UserError(f"{source} has no scene {scene}. Give the id, or the number from 0, of a scene that it holds.")


def show(source: Source, scene: int | str, out: Path | None, config: TaskConfig | None, run: str | None) -> Path:
    """Draws the scene with this number or scenario id, by default to a PNG named after it."""
    job = load_model(run) if run else None
    if job and config and job.config.differences(config):
        raise UserError(f"{run} was trained with {job.config.differences(config)}. Leave --task out.")
    config = task_config(str(job.config)) if job else config or source.config or TaskConfig()
    source.check_config(config)
    inputs = ["map", *(inputs_of(job) if job else ())]
    source.check_inputs(inputs)
    sample = _find(source, config, scene, inputs)
    batch = default_collate([sample])
    truth = Waypoints(*(grid[0] for grid in expand_truth(batch))) if "true_flow" in batch else None
    out = out or Path(f"{Path(sample['scenario_id']).name}.png")
    save_picture(out, batch["map"][0] / 255, truth, predict_samples(job, [sample])[0] if job else None)
    return out

"""The cost of one full-size scene: from its record, from a prepared folder, and through the seven metrics.

It reads Waymo's real test scene from the page cache. Without WOMD_SAMPLES it takes a simulated one, which is smaller.
"""

import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import default_collate

from benchmarks.measure import ROUNDS, in_turns, matmul, print_table, ratio
from jobs.occupancy_flow import Waypoints, score, task_config
from jobs.occupancy_flow.batch import expand, expand_truth
from jobs.occupancy_flow.data import dataset
from jobs.occupancy_flow.data.augment import AugmentParams
from jobs.occupancy_flow.data.dataset import SceneDataset
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.models.base import sample_inputs
from jobs.occupancy_flow.models.rollout import Rollout
from jobs.occupancy_flow.raster.sample import INPUTS
from jobs.occupancy_flow.simulate import simulate_scene, write_scenes
from jobs.occupancy_flow.task import TaskConfig

TURN_SECONDS = 0.2
SAMPLES = os.environ.get("WOMD_SAMPLES")
# Another start time is left out: it mostly cuts the future short, which would make the sample cheaper.
AUGMENT = AugmentParams(flip=1.0, other_ego=1.0, turn_degrees=30.0, shift_meters=5.0)
INPUT_SETS = {
    "Rollout's inputs": sample_inputs(Rollout),
    "the richer inputs": {*INPUTS} - {"map", "flow"},  # `wide_map` and `step_flow` take their places.
    "every input": INPUTS,
}


def one_record(folder: Path) -> tuple[Path, str]:
    """A file of one scene, and what kind of scene that is."""
    if SAMPLES:
        return Path(SAMPLES, "motion_data_one_example.tfrecord"), "Waymo's real test scene (128 agents)"
    scene = simulate_scene(seed=0, number=1)
    kind = f"a simulated scene ({len(scene.agent_types)} agents; real ones are busier, see WOMD_SAMPLES)"
    return write_scenes(folder / "scene.tfrecord", [scene], road_points=20_000), kind


def megabytes(tensors: list[object]) -> str:
    return f"{sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)) / 1e6:.1f} MB"


def richer_samples(record: Path, config: TaskConfig) -> Iterator[tuple[str, Callable[[], object], str]]:
    """Each call takes the file's next scene."""
    np.random.seed(0)
    scenarios = sorted(Path(SAMPLES).glob("scenes/train/*.gz"))[:2] if SAMPLES else []
    for kind, paths in [("tf.Example", [record]), *([("Gzipped Scenario", scenarios)] if scenarios else [])]:
        for name, inputs in INPUT_SETS.items():
            scenes = SceneDataset(paths, config, inputs=inputs, augment=AUGMENT)
            samples = map(scenes.__getitem__, itertools.cycle(range(len(scenes))))
            yield f"{kind} to a sample with {name}, augmented", samples.__next__, "0.5"


def measure(folder: Path) -> None:
    dataset.SMALL_DATASET = 0  # As in a whole split, each sample is parsed from its record.
    unit, config = matmul(), task_config()
    record, kind = one_record(folder)
    prepare(open_source(record), folder / "prepared", config, workers=1)
    raw, prepared = SceneDataset(record, config), SceneDataset(folder / "prepared", config)
    compact = default_collate([raw[0]])

    def expanded() -> list[torch.Tensor]:
        return [*(batch := expand(compact))[:-1], *batch.truth]

    truth = Waypoints(*(grid[0] for grid in expand_truth(compact)))
    prediction = Waypoints(*(0.6 * grid + 0.4 * torch.rand(grid.shape) ** 4 for grid in truth[:3]))

    cases = [
        ("Raw record to a training sample", lambda: raw[0], "1.5"),
        *richer_samples(record, config),
        ("Prepared sample: load", lambda: prepared[0], "0.06"),
        ("Expanding a sample (the device's work)", expanded, ""),
        ("Seven metrics, one scene", lambda: score(truth, prediction), "0.3"),
    ]
    times = in_turns({"matmul": unit} | {name: work for name, work, _ in cases}, TURN_SECONDS)
    means = {name: f"{1000 * statistics.geometric_mean(seconds):.1f} ms" for name, seconds in times.items()}
    rows = [[name, means[name], ratio(times[name], times["matmul"], digits=3), target] for name, _, target in cases]
    stored = sum(shard.stat().st_size for shard in (folder / "prepared").glob("shard-*"))
    rows += [
        ["Prepared sample: size", f"{stored / 1000:.0f} kB", "", "120 kB"],
        ["Sample as copied to the device", megabytes(list(compact.values())), "", ""],
        ["Sample once expanded", megabytes(expanded()), "", ""],
    ]
    title = (
        f"Occupancy-flow data, for {kind}. CPU time on one thread: geometric means of {ROUNDS} rounds, "
        f"with 95% confidence intervals. A matmul is {means['matmul']}."
    )
    print_table(title, ["Work", "Cost", "Matmuls", "Target"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        measure(Path(scratch))

"""Runs Waymo's own code on the cases in a folder. `run.py` starts it in the official package's environment."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from waymo_open_dataset.protos.occupancy_flow_metrics_pb2 import OccupancyFlowTaskConfig
from waymo_open_dataset.utils import occupancy_flow_data, occupancy_flow_grids, occupancy_flow_metrics

GRIDS = {
    "observed": "observed_occupancy",
    "occluded": "occluded_occupancy",
    "flow": "flow",
    "flow_origin": "flow_origin_occupancy",
}


def read_inputs(record: str, config: OccupancyFlowTaskConfig) -> dict[str, tf.Tensor]:
    inputs = next(iter(tf.data.TFRecordDataset(record).map(occupancy_flow_data.parse_tf_example).batch(1)))
    for key, values in inputs.items():  # The official code leaves cutting the horizon to its caller.
        if key.startswith("state/past/"):
            inputs[key] = values[..., values.shape[-1] - config.num_past_steps :]
        elif key.startswith("state/future/"):
            inputs[key] = values[..., : config.num_future_steps]
    return occupancy_flow_data.add_sdc_fields(inputs)


def official_results(case: dict[str, np.ndarray], record: str) -> dict[str, np.ndarray]:
    config = text_format.Parse(str(case["config"]), OccupancyFlowTaskConfig())
    steps = occupancy_flow_grids.create_ground_truth_timestep_grids(read_inputs(record, config), config)
    truth = occupancy_flow_grids.create_ground_truth_waypoint_grids(steps, config)
    results = {}
    for agents in ("vehicles", "pedestrians", "cyclists"):
        for name, official_name in GRIDS.items():
            grids = np.concatenate(getattr(getattr(truth, agents), official_name))
            results[f"{agents}/{name}"] = grids if name == "flow" else grids[..., 0]

    prediction = occupancy_flow_grids.WaypointGrids()
    for name in ("observed", "occluded", "flow"):
        grids = case[f"prediction/{name}"].astype(np.float32)
        grids = grids if name == "flow" else grids[..., None]
        setattr(prediction.vehicles, GRIDS[name], [tf.constant(grid[None]) for grid in grids])
    metrics = occupancy_flow_metrics.compute_occupancy_flow_metrics(config, truth, prediction)
    return results | {f"metrics/{field.name}": getattr(metrics, field.name) for field in metrics.DESCRIPTOR.fields}


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.npz")):
        case = dict(np.load(path))
        np.savez_compressed(path, **case, **official_results(case, str(path.with_suffix(".tfrecord"))))
        print(path.stem, flush=True)

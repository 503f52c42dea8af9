"""Trains models on real scenes, each on one CPU thread, and gives their scores with standard errors."""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import matmul_seconds, print_table
from jobs.occupancy_flow import Waypoints
from jobs.occupancy_flow.baselines import constant_velocity
from jobs.occupancy_flow.batch import expand_truth
from jobs.occupancy_flow.metrics import METRICS, scene_scores, waypoint_scores
from launcher import load_job

QUICK, DEMO = "occupancy_flow/quick", "occupancy_flow/demo"
VARIANTS = Path(__file__).with_name("strajnet_variants.py")
EXPERIMENTS = {
    "rollout": [QUICK],
    "strajnet-demo": [DEMO],
    "convolutions": [DEMO, f"params.model.name={VARIANTS}:Convolutions"],
    "strajnet-lower-rate": [DEMO, "optimizers.default.lr=0.002"],
    "strajnet-glorot-start": [DEMO, f"params.model.name={VARIANTS}:WithGlorotStart"],
    "strajnet-fine-skip": [DEMO, f"params.model.name={VARIANTS}:WithFineSkip"],
    # These have the steps that fit in Rollout's CPU time.
    "strajnet-longer": [DEMO, "train.steps=310"],
    "strajnet-as-quick": [QUICK, "params.model.name=strajnet_small", "train.steps=620"],
}


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def trained(run: Path, settings: list[str]) -> float:
    """The CPU seconds of the whole command, start-up and validation included. A finished run is not trained again."""
    note = run.with_suffix(".json")
    if not note.exists():
        command = [sys.executable, "-m", "launcher", "submit", *settings, "--local", "--procs", "1", "--run-dir", run]
        before = children_seconds()
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr, check=True)
        note.write_text(json.dumps(children_seconds() - before))
    return json.loads(note.read_text())


def scores(truth: Waypoints, prediction: Waypoints) -> Tensor:
    """[scenes, 8]: the seven metrics and the observed AUC at the first waypoint; NaN where a scene does not count."""
    values, counted = waypoint_scores(truth, prediction)
    means, any_counted = scene_scores(values, counted)
    return torch.cat([means.where(any_counted, torch.nan), values[:, 0, :1].where(counted[:, 0, :1], torch.nan)], 1)


def validate(run: Path) -> Tensor:
    """[2, scenes, 8]: the scores of the run and of constant velocity."""
    job, parts = load_job(run), []
    scenes = job.val_data()["scenes"]
    for position in range(len(scenes)):
        batch = job.collate([scenes[position]])
        predictions = job.predict(batch), constant_velocity(batch["boxes"], batch["boxes_valid"], job.config)
        parts.append(torch.stack([scores(expand_truth(batch), prediction) for prediction in predictions]))
    return torch.cat(parts, 1)


def with_errors(by_scene: Tensor) -> list[str]:
    columns = [column[~column.isnan()] for column in by_scene.T]
    return [f"{column.mean():.3f} ± {column.std() / len(column) ** 0.5:.3f}" for column in columns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="record files to train on")
    parser.add_argument("val", type=Path, help="record files to score on")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", type=int, default=3, help="for Rollout; STrajNet gets one")
    parser.add_argument("--runs", type=Path, default=Path("runs/occupancy-scores"), help="where the runs are kept")
    options = parser.parse_args()
    matmul, rows = matmul_seconds(), []
    for name in options.only:
        results = []
        for seed in range(options.seeds if name == "rollout" else 1):
            run, data = options.runs / f"{name}-{seed}", [f"params.train={options.train}", f"params.val={options.val}"]
            seconds = trained(run, [*EXPERIMENTS[name], *data, f"train.seed={seed}"])
            model, baseline = validate(run)
            results.append(model)
            rows.append([run.name, f"{seconds / 60:.1f}", *with_errors(model)])
        if len(results) > 1:
            mean = torch.stack(results).mean(0)
            rows += [
                [f"{name}, mean", "", *with_errors(mean)],
                ["less constant velocity", "", *with_errors(mean - baseline)],
            ]
    print_table(
        f"Means and standard errors over {len(baseline)} scenes. A matmul takes {matmul:.3f} s.",
        ["Run", "CPU minutes", *(name.removeprefix("vehicles_") for name in METRICS), "first observed_auc"],
        [*rows, ["constant velocity", "", *with_errors(baseline)]],
    )


if __name__ == "__main__":
    main()

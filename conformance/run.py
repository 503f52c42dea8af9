"""Compares our grids, metrics and messages with Waymo's own package, which it installs in .venv-waymo.

With --update, it rewrites the small official results that `make test` checks against instead.

It needs Python 3.11 on x86-64, and uses release 1.6.1 with the messages of 1.6.7, whose metric raises
NotImplementedError. One grid value in 10,000 may differ, since TensorFlow's sine can differ in its last bit.
"""

import argparse
import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[1]
ENVIRONMENT = CHECKOUT / ".venv-waymo"
PROTOS = ENVIRONMENT / "protos"
STORED = CHECKOUT / "tests" / "occupancy_flow" / "fixtures" / "official"
sys.path[:1] = [str(CHECKOUT)]

from conformance.cases import METRIC_TOLERANCE, Comparison, compare, make_case  # noqa: E402
from jobs.occupancy_flow import read_scenes  # noqa: E402
from jobs.occupancy_flow.simulate import simulate_scene, write_scenes  # noqa: E402
from jobs.occupancy_flow.womd.scene import Scene  # noqa: E402

INSTALLS = [
    ["tensorflow-cpu==2.13.1", "tensorflow-addons==0.23.0", "protobuf==3.20.3"],
    # In later releases the metric raises NotImplementedError, but only they have the disclosure fields.
    ["--no-deps", "waymo-open-dataset-tf-2-11-0==1.6.1", "tensorflow-graphics==2021.12.3"],
    ["--no-deps", "--upgrade", "--target", str(PROTOS), "waymo-open-dataset-tf-2-12-0==1.6.7"],
]
FEW_POINTS = "agent_points_per_side_length: 12 agent_points_per_side_width: 5"
CONFIGS = {
    "challenge": "",
    "cumulative": "cumulative_waypoints: true",
    "world yaw": "normalize_sdc_yaw: false sdc_y_in_grid: 128",
    "wide": f"grid_height_cells: 120 grid_width_cells: 301 sdc_y_in_grid: 70 sdc_x_in_grid: 140 {FEW_POINTS}",
    "tall, coarse": "grid_height_cells: 99 grid_width_cells: 50 sdc_y_in_grid: 80 sdc_x_in_grid: 21 "
    f"pixels_per_meter: 1.1 {FEW_POINTS}",
    "16 waypoints": f"num_waypoints: 16 {FEW_POINTS}",
    "3 seconds": "num_future_steps: 30 num_waypoints: 10 cumulative_waypoints: true",
    "widest gap": f"num_future_steps: 77 num_waypoints: 7 {FEW_POINTS}",
    "short past": f"num_past_steps: 3 num_future_steps: 24 num_waypoints: 6 {FEW_POINTS}",
    "no past": f"num_past_steps: 0 num_future_steps: 5 num_waypoints: 5 {FEW_POINTS}",
    "centre points": "agent_points_per_side_length: 1 agent_points_per_side_width: 1",
    "ego off the grid": f"sdc_y_in_grid: 280 sdc_x_in_grid: -5 pixels_per_meter: 4.5 {FEW_POINTS}",
}
SCENES_PER_CONFIG = 3
SMALL_GRID = "grid_height_cells: 36 grid_width_cells: 27 sdc_y_in_grid: 26 sdc_x_in_grid: 13 pixels_per_meter: 0.45"
STORED_CONFIGS = {
    "plain": SMALL_GRID,
    "cumulative": f"{SMALL_GRID} cumulative_waypoints: true num_future_steps: 44 num_waypoints: 4 {FEW_POINTS}",
    "world-yaw": f"{SMALL_GRID} normalize_sdc_yaw: false num_past_steps: 4 num_future_steps: 15 num_waypoints: 3",
    "one-point-wide": f"{SMALL_GRID} agent_points_per_side_width: 1 num_future_steps: 50 num_waypoints: 5",
}
# TensorFlow's float32 sine is not correctly rounded, and even differs with an element's place in its tensor.
# So, rarely, one of a box's points lies within that error of a cell's edge and falls into the next cell.
ALLOWED_SHARE_OF_DIFFERENT_VALUES = 1e-4


def build_environment() -> Path:
    python, finished = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.txt"
    if not finished.exists() or finished.read_text() != str(INSTALLS):
        base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
        if base is None:
            sys.exit("Waymo's package needs Python 3.11. Put python3.11 on PATH.")
        subprocess.run([base, "-m", "venv", ENVIRONMENT], check=True)
        for packages in INSTALLS:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        finished.write_text(str(INSTALLS))
    return python


def run_official(python: Path, folder: Path, cases: list[tuple[Scene, str]]) -> Iterator[Path]:
    """Each case's file, as soon as the official results are in it."""
    for number, (scene, config) in enumerate(cases):
        write_scenes(folder / f"{number:03d}.tfrecord", [scene], road_points=20_000)
        np.savez(folder / f"{number:03d}.npz", **make_case(scene, config, seed=number))
    command = [python, Path(__file__).with_name("official.py"), folder]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONWARNINGS": "ignore"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=quiet) as official:
        for line in official.stdout:
            yield folder / f"{line.strip()}.npz"
    if official.returncode:
        sys.exit("The official code failed.")


def update_stored(python: Path, folder: Path) -> None:
    from conformance import messages

    scene = simulate_scene(seed=0, number=4)  # All three classes move in it, and some vehicles are occluded.
    STORED.mkdir(parents=True, exist_ok=True)
    write_scenes(folder / "example", [scene])
    messages.write_scenario(scene, folder / "scenario")
    for name in ("example", "scenario"):
        (STORED / f"{name}.tfrecord.gz").write_bytes(gzip.compress((folder / name).read_bytes(), mtime=0))
    results = run_official(python, folder, [(scene, config) for config in STORED_CONFIGS.values()])
    for name, path in zip(STORED_CONFIGS, results, strict=True):
        shutil.copy(path, STORED / f"{name}.npz")


def check(python: Path, folder: Path) -> bool:
    from conformance import messages

    messages.check_schema()
    messages.check_task_config()
    messages.check_submission(simulate_scene(0), folder)
    for number in range(4):
        messages.check_scenario(simulate_scene(0, number), folder)
    print("Waymo's own classes agree with our schema, task config, submission and Scenario reader.\n")

    cases = [(name, simulate_scene(1, number)) for number, name in enumerate(list(CONFIGS) * SCENES_PER_CONFIG)]
    samples = os.environ.get("WOMD_SAMPLES")
    scenes = read_scenes(Path(samples, "motion_data_one_example.tfrecord")) if samples else []
    real = [(name, scene) for scene in scenes for name in list(CONFIGS)[:4]]
    print(f"{len(cases)} simulated scenes, and {len(real)} cases of a real one")
    cases += real
    print(f"{'config':18}{'scene':18}{'non-zero values':>16}{'different':>11}{'metric error':>14}")
    results: list[Comparison] = []
    paths = run_official(python, folder, [(scene, CONFIGS[name]) for name, scene in cases])
    for (name, scene), path in zip(cases, paths, strict=True):
        with np.load(path) as case:
            results.append(result := compare(scene, case))
        print(
            f"{name:18}{scene.scenario_id:18}{result.nonzero:16,}{result.different:11}{result.metric_error:14.1e}",
            flush=True,
        )

    nonzero, different, errors = np.transpose(results)
    print(f"{'all':36}{nonzero.sum():16,.0f}{different.sum():11.0f}{errors.max():14.1e}")
    return bool((different <= ALLOWED_SHARE_OF_DIFFERENT_VALUES * nonzero).all() and (errors <= METRIC_TOLERANCE).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help=f"rewrite {STORED.relative_to(CHECKOUT)}")
    update = parser.parse_args().update
    python = build_environment()
    sys.path.append(str(PROTOS))
    with tempfile.TemporaryDirectory() as folder:
        if update:
            update_stored(python, Path(folder))
        elif not check(python, Path(folder)):
            sys.exit("Our results differ from the official ones.")


if __name__ == "__main__":
    main()

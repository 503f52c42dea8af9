"""CPU time and peak memory of each stage of the occupancy-flow pipeline, at one size and at ten times that.

Each stage runs in a new process, on one thread. Its time leaves out the imports, except for validation, which is a
whole `launcher submit --local` of one step.

The scenes are copies of one record, and indexing reads hard links from the page cache. Validation's memory grows up
to 1,000 raw scenes, which a dataset keeps once parsed. A larger one keeps none.
"""

import argparse
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from torch.utils.data import DataLoader

from benchmarks.measure import print_table
from benchmarks.occupancy_data import one_record
from jobs.occupancy_flow import ground_truth, read_scenes, task_config
from jobs.occupancy_flow.challenge.scoring import score_submission
from jobs.occupancy_flow.challenge.submission import Method, encode_prediction, pack, write_shard
from jobs.occupancy_flow.data.dataset import SceneDataset
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.womd.records import Place, read_record, write_record

CONFIG = task_config()
SCENES_PER_FILE = 10
TRAINING_FILES, TRAINING_SCENES_PER_FILE = 1000, 487


def write_split(folder: Path, record: Path, scenes: int) -> None:
    """Copies of the record under new ids in `raw/`, and a submission for them."""
    scene, data = next(read_scenes(record)), read_record(Place(record, 0, 0))
    prediction = encode_prediction("", ground_truth(scene))
    (folder / "raw").mkdir(parents=True)
    shards = []
    for start in range(0, scenes, SCENES_PER_FILE):
        ids = [f"{number:016x}" for number in range(start, min(start + SCENES_PER_FILE, scenes))]
        with (folder / "raw" / f"{start:06d}.tfrecord").open("wb") as file:
            for name in ids:
                write_record(file, data.replace(scene.scenario_id.encode(), name.encode()))
        shards.append(folder / f"{start}.binproto")
        renamed = [type(prediction)(scenario_id=name, waypoints=prediction.waypoints) for name in ids]
        write_shard(shards[-1], renamed, Method("benchmark"), parameters=1)
    pack(folder / "submission.tar.gz", shards)


def link_training_split(folder: Path, shard: Path, files: int) -> None:
    """As many scenes as Waymo's, in the disk space of one file."""
    (folder / "raw").mkdir(parents=True)
    for number in range(files):
        (folder / "raw" / f"{number:05d}.tfrecord").hardlink_to(shard)


def run_indexing(folder: Path) -> None:
    open_source(folder / "raw").index(with_ids=False, skip_bad=False)


def run_loader(folder: Path) -> None:
    next(iter(DataLoader(SceneDataset(folder / "raw", CONFIG))))


def run_prepare(folder: Path) -> None:
    prepare(open_source(folder / "raw"), folder / "prepared", CONFIG, workers=1)


def run_validation(folder: Path) -> None:
    settings = ["params.train=raw", "params.val=raw", "train.steps=1", "train.batch_size=8", "train.workers=0"]
    submit = [
        sys.executable,
        "-m",
        "launcher",
        "submit",
        "occupancy_flow/demo",
        "--local",
        "train.device=cpu",
        *settings,
    ]
    subprocess.run(submit, cwd=folder, check=True, capture_output=True)


def run_score(folder: Path) -> None:
    score_submission(folder / "submission.tar.gz", open_source(folder / "raw"), CONFIG, workers=1)


def cost(stage: Callable[[Path], None], folder: Path) -> tuple[float, float]:
    """CPU seconds, and the peak megabytes of the largest process."""
    before = sum(os.times()[:4])
    stage(folder)
    # Our own ru_maxrss would start from the parent's.
    own = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return sum(os.times()[:4]) - before, max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6


def measure(scratch: Path, scenes: int) -> None:
    record, kind = one_record(scratch)
    shard = scratch / "shard"
    with shard.open("wb") as file:
        file.writelines([record.read_bytes()] * TRAINING_SCENES_PER_FILE)
    large = {files * TRAINING_SCENES_PER_FILE: files for files in (TRAINING_FILES // 10, TRAINING_FILES)}
    for size, files in large.items():
        link_training_split(scratch / f"linked-{size}", shard, files)
    small = [scenes, 10 * scenes]
    for size in small:
        write_split(scratch / f"copied-{size}", record, size)

    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for name, stage, data, sizes in (
            ("Indexing (headers in the page cache)", run_indexing, "linked", large),
            ("Loader start-up to the first batch, once indexed", run_loader, "linked", large),
            ("prepare", run_prepare, "copied", small),
            ("Validation (the demo's model and grid)", run_validation, "copied", small),
            ("score", run_score, "copied", small),
        ):
            seconds, peaks = zip(
                *(processes.submit(cost, stage, scratch / f"{data}-{size}").result() for size in sizes), strict=True
            )
            rows.append(
                [
                    name,
                    "{:,} → {:,}".format(*sizes),
                    "{:.2f} → {:.2f}".format(*seconds),
                    "{:.0f} → {:.0f}".format(*peaks),
                ]
            )
    print_table(
        f"Occupancy flow at ten times the scenes, on copies of {kind}.",
        ["Stage", "Scenes", "CPU seconds", "Peak MB"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=40, help="the smaller size for prepare, validation and score")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"XDG_CACHE_HOME": scratch, "OMP_NUM_THREADS": "1"}
        measure(Path(scratch), parser.parse_args().scenes)

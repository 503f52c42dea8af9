import os
from pathlib import Path

import pytest

from jobs.occupancy_flow import read_scenes

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def womd():
    """Waymo's three public test scenes and official results for them. Their licence keeps them out of this project."""
    folder = (CHECKOUT / os.environ.get("WOMD_SAMPLES", "../shared/womd")).resolve()
    if not (folder / "motion_data_one_example.tfrecord").is_file():
        pytest.skip(f"no real Waymo scenes in {folder}; set WOMD_SAMPLES to a folder that has them")
    return folder


@pytest.fixture(scope="session")
def real_record(womd):
    return womd / "motion_data_one_example.tfrecord"


@pytest.fixture(scope="session")
def real_scene(real_record):
    return next(read_scenes(real_record))

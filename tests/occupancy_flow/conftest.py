import os
from pathlib import Path

import pytest

from jobs.occupancy_flow import read_scenes

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def womd():
    """Waymo's three public test scenes and official results for them. Their licence keeps them out of this project."""
    if not (folder := os.environ.get("WOMD_SAMPLES")):
        pytest.skip("set WOMD_SAMPLES to a folder of real Waymo scenes")
    return (CHECKOUT / folder).resolve()


@pytest.fixture(scope="session")
def real_record(womd):
    return womd / "motion_data_one_example.tfrecord"


@pytest.fixture(scope="session")
def real_scene(real_record):
    return next(read_scenes(real_record))

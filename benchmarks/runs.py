"""Run directories for the benchmarks."""

import os
import time

from launcher.config.schema import Config
from launcher.config.validation import parse
from launcher.runs.directory import Run

CONSTANT = {"default": {"lr": 1e-3, "schedule": {"name": "constant"}}}


def make_run(path, **config):
    return Run.create(path, parse(Config, {"optimizers": CONSTANT, **config})).path


def make_shared_run(path, **config):
    """Every rank calls it, and rank 0 makes the run."""
    made = path.with_suffix(".made")
    if os.environ.get("RANK", "0") == "0":
        make_run(path, **config)
        made.touch()
    while not made.exists():
        time.sleep(0.01)
    return path

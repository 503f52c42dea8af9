"""Run directories for the benchmarks."""

from launcher.config.schema import Config
from launcher.config.validation import parse
from launcher.runs.directory import Run

CONSTANT = {"default": {"lr": 1e-3, "schedule": {"name": "constant"}}}


def make_run(path, **config):
    return Run.create(path, parse(Config, {"optimizers": CONSTANT, **config})).path

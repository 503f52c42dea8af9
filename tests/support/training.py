"""Trains a job that a test module defines."""

import inspect
import json
from unittest.mock import Mock

import torch

import launcher
from launcher.runs.files import write_json
from tests.support.ranks import complete_on_ranks
from tests.support.runs import EXTRAS, LINE, last_checkpoint, make_run, metrics


def named(kind):
    return f"{inspect.getfile(kind)}:{kind.__name__}"


def train(run, job, settings=(), ranks=1, stops=()):
    """With line.yaml's settings: 8 steps of plain SGD on batches of 4. A signal stops it after each of the `stops`."""
    settings = {"job": named(job), **dict(settings)}
    settings["callbacks"] = [*settings.get("callbacks", ()), {"name": f"{EXTRAS}:StopAt", "steps": list(stops)}]
    make_run(run, settings, LINE)
    if ranks > 1:
        return complete_on_ranks(run, ranks)
    for _ in range(len(stops) + 1):
        try:
            launcher.Trainer(run)()
        except SystemExit as leaving:
            assert leaving.code == 75
    return run


def accept_changed_data(run):
    """And trains one rank to the end."""
    config = json.loads((run / "config.json").read_text())
    write_json(run / "config.json", config | {"train": config["train"] | {"accept_changed_data": True}})
    launcher.Trainer(run)()
    return run


def run_ahead_as_on_a_gpu(monkeypatch):
    for module in ("summed", "update"):
        monkeypatch.setattr(f"launcher.job.step.{module}.runs_ahead", lambda device: True)
    monkeypatch.setattr(torch.cuda, "Event", Mock)


def column(run, key):
    return [line[key] for line in metrics(run) if key in line]


def weights(run):
    return last_checkpoint(run)["model"]


def notes(run):
    return "\n".join(note for attempt in launcher.status(run)["attempts"] for note in attempt["notes"])

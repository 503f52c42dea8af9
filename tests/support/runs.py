"""Making, steering and comparing runs of the toy job."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import launcher
from launcher.actions.drafts import draft
from launcher.config.files import load_config
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.config.section import leaves
from launcher.core.checkpoints import join_parts
from launcher.runs.directory import Run
from tests.support.waiting import wait_until

TOY = Path(__file__).with_name("toy.yaml")
LINE = TOY.with_name("line.yaml")
EXTRAS = TOY.with_name("extras.py")


def config_of(overrides=(), config=TOY):
    return draft(load_config(config), parse_overrides(overrides), Flags(local=True)).config


def make_run(path, overrides=(), config=TOY):
    """A run directory without the preflight's process, for tests that call the Trainer themselves."""
    return Run.create(path, config_of(overrides, config)).path


def train_here(path, overrides=(), config=TOY):
    """Trains one rank in this process."""
    launcher.Trainer(make_run(path, overrides, config))()
    return path


def last_checkpoint(run):
    state = torch.load(max((run / "checkpoints").glob("step-*.pt")), weights_only=True)
    join_parts(state, run / "checkpoints", state)
    return state


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def attempts(run):
    return [(each["start_step"], each["end_step"], each["reason"]) for each in launcher.status(run)["attempts"]]


def wait_for_state(run, *states):
    def reached():
        status = launcher.status(run)
        assert status["state"] in ("pending", "running", *states), json.dumps(status, indent=1)
        return status if status["state"] in states else None

    return wait_until(reached, f"{run} to be {states}", pause=0.3)


def assert_same_bits(run, reference):
    """Weights, optimizers, schedules and callbacks; and the same steps logged, once each, with the same values."""
    ours, theirs = (
        {key: state[key] for key in ("step", "model", "optimizers", "scaler", "callbacks")}
        for state in map(last_checkpoint, (run, reference))
    )
    ours, theirs = dict(leaves(ours)), dict(leaves(theirs))
    assert ours.keys() == theirs.keys()
    for key, value in ours.items():
        assert torch.equal(value, theirs[key]) if isinstance(value, torch.Tensor) else value == theirs[key], key
    assert [line["step"] for line in metrics(run)] == [line["step"] for line in metrics(reference)]
    for line, expected in zip(metrics(run), metrics(reference), strict=True):
        values = [
            {key: value for key, value in each.items() if not key.startswith("speed/")} for each in (line, expected)
        ]
        torch.testing.assert_close(*values, rtol=1e-9, atol=0)


def processes_of(run):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("LAUNCHER_RUN") == str(run):
                found.append(process)
    return found


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "launcher", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


class Orders:
    """The test's side of `toy.reach`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def give(self, point, do, rank=0, once=True, node=None, text=None):
        self.release(point)
        (self.folder / point).write_text(json.dumps({"do": do, "rank": rank, "once": once, "node": node, "text": text}))

    def withdraw(self, point):
        (self.folder / point).unlink(missing_ok=True)

    def arrival(self, point):
        """The id of the process that has reached the point."""
        path = self.folder / f"{point}.arrived"
        wait_until(path.exists, f"a rank to reach {point}")
        return int(path.read_text())

    def release(self, point):
        (self.folder / f"{point}.arrived").unlink(missing_ok=True)

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink(missing_ok=True)


def train_with_stops(path, steps, overrides=(), config=TOY):
    """Trains one rank in this process, which a signal stops after each of the steps."""
    callbacks = [callback.model_dump() for callback in config_of(overrides, config).callbacks]
    callbacks.append({"name": f"{EXTRAS}:StopAt", "steps": list(steps)})
    trainer = launcher.Trainer(make_run(path, {**dict(overrides), "callbacks": callbacks}, config))
    for _ in steps:
        try:
            trainer()
        except SystemExit as leaving:
            assert leaving.code == 75
    trainer()
    return path


def assert_resumes_exactly(folder, overrides=(), config=TOY, steps=(1, 4, 6)):
    """Returns the run that was interrupted."""
    run = train_with_stops(folder / "stopped", steps, overrides, config)
    assert [end for _, end, _ in attempts(run)][: len(steps)] == list(steps)
    assert_same_bits(run, train_with_stops(folder / "straight", [], overrides, config))
    return run

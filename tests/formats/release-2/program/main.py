"""The public names, commands, flags and config keys that the second release added. It runs in a copy of ../site."""

import contextlib
import importlib
import io
import json
import runpy
import sys
from pathlib import Path

import safetensors.torch
import torch

import launcher
from jobs.occupancy_flow import Model

CONFIG = "program/every_key.yaml"


def command(line, *more, module="launcher", code=0):
    """`python -m MODULE LINE`, in this process. Gives its output, or its complaint."""
    sys.argv[1:] = [*line.split(), *more]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as leaving:
            assert (leaving.code or 0) == code, f"{line}: {leaving.code}\n{output.getvalue()}\n{errors.getvalue()}"
        else:
            assert code == 0, line
    return (errors if code else output).getvalue()


def read(path):
    return json.loads(Path(path).read_text())


# Names
assert issubclass(Model, torch.nn.Module)
for library in ("lightning", "transformers"):
    assert isinstance(importlib.import_module(f"launcher.integrations.{library}").LauncherCallback, type)
for name in ("digits:Digits", "language_model:LanguageModel", "radiance_field:RadianceField"):
    module, _, name = name.partition(":")
    assert issubclass(getattr(importlib.import_module(f"jobs.{module}"), name), launcher.Job)

# A Job
run = launcher.submit(CONFIG, run_dir="first", local=True, after=None)
status = launcher.status(run)
assert (status["state"], status["step"]) == ("completed", 4), status
assert {*"suspended advice changes logger_errors disk".split()} <= {*status}
assert {"total_bytes", "checkpoint_bytes"} <= {*status["disk"]} and "lost_steps" in status["attempts"][0]
assert read(run / "told.json") == ["completed", 4] and (run / "notice").read_text().startswith("completed ")
job = launcher.load_job(run, device="cpu")
assert job.filled == 2
command("resume first params.weight=0.5 optimizers.second.lr=0.01 optimizers.second.weight_decay=0.1 train.steps=5")
assert {"step": 4, "key": "params.weight", "before": 1.0, "after": 0.5} in launcher.status(run)["changes"]
command("sync first", "loggers=[{name: 'program/parts.py:Diary', title: again}]")
assert read(run / "again.json") == ["completed", 5]
command("export first --best --module first --out first.safetensors")
assert safetensors.torch.load_file("first.safetensors").keys() == {"weight", "bias"}
assert "save_pretrained" in command("export first --pretrained --out folder", code=2)
assert "val/points/loss" in command("eval first --best --local --after first")
plan = command(f"submit {CONFIG} train.init_from=first --nodes 1-2 --procs 2 --after first --dry-run")
assert "#SBATCH --nodes=1-2" in plan and "#SBATCH --time-min=30" in plan, plan

# A script
PLACES = "{nodes} {ranks} {ranks_per_node} {node_rank} {master_addr} {master_port} {code}"
KEYS = "command.signal=USR2 command.save_timeout=30s command.checkpoints={run}/checkpoints command.watch=output"
line = f"run --local --procs 2 --run-dir both --sweep loss=1,2 {KEYS} checkpoint.best=loss"
command(f"{line} -- python program/script.py {{run}} {{loss}} {PLACES}")
first, second = launcher.status("both")
assert (first["state"], second["metrics"]["loss"]) == ("completed", 2) and "a/b" in first["metrics"], first
assert read(Path(first["run"], "words.json"))[:5] == ["1", "1", "2", "2", "0"]
assert "sbatch" in command("run --nodes 2 --gpus 2 --per-node --after both --follow --dry-run -- true").lower()
assert "Dry run" in command("resume runs/session optimizers.default.lr=0.01 --dry-run")

# Results
assert len(json.loads(command("compare both --by loss --min --json"))) == 2
assert "loss" in command("compare both --by loss --max --seeds --csv")
command("report both first --by loss --min --out both.html")
assert "val/points/loss" in Path("both.html").read_text()
assert "session" in command("status --disk")
before = sorted(run.glob("checkpoints/step-*"))
command("clean first both --dry-run")
assert sorted(run.glob("checkpoints/step-*")) == before
command("clean first both --yes")
assert len(list(run.glob("checkpoints/step-*"))) < len(before)

# Shipped jobs
task = f"params.task='{read('prepared/prepared.json')['task']}'"
own = "params.model.name=program/parts.py:Mine params.model.width=3 params.loss.auxiliary=[1,2] params.augment=null"
data = "params.train=prepared params.val=prepared train.batch_size=1 train.steps=1 train.workers=0"
command(f"submit occupancy_flow/demo {own} {data} --local --run-dir mine", task)
assert "val/scenes/constant_velocity/vehicles_observed_auc" in read("mine/results.json")
for config in ("digits", "language_model/demo", "language_model/sharded", "radiance_field/demo"):
    assert "no_such_key" in command(f"submit {config} no_such_key=1 --dry-run", code=2)
augment = [f"params.augment.{key}=0.5" for key in "flip other_ego other_start turn_degrees shift_meters".split()]
assert "Dry run" in command("submit occupancy_flow/quick --local --dry-run", *augment)
assert "no_such_key" in command("submit occupancy_flow/rollout no_such_key=1 --dry-run", code=2)
assert "view" in command("--help", module="jobs.radiance_field")

print("All is as released.")

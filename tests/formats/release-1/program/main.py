"""Every public name, command, flag and config key of the first release. It runs in a copy of ../site."""

import contextlib
import io
import json
import math
import runpy
import sys
from pathlib import Path

import torch

import launcher
from jobs.occupancy_flow import (
    OccupancyFlow,
    OccupancyFlowMetric,
    Waypoints,
    ground_truth,
    read_scenes,
    score,
    task_config,
)

CONFIG = "program/every_key.yaml"
PLACE = "--nodes 2 --gpus 2 --cluster basic --partition long --time 90m"
HERE = "--local --procs 1"


def command(line, *more, module="launcher", code=0):
    """`python -m MODULE LINE`, in this process since torch is slow to import. Gives its output, or its complaint."""
    sys.argv[1:] = [*line.split(), *more]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as leaving:
            assert (leaving.code or 0) == code, f"{line}: {leaving.code}\n{errors.getvalue()}"
        else:
            assert code == 0, line
    return (errors if code else output).getvalue()


def reaches(line, missing):
    """Its flags are understood, since the complaint is about what is missing. This saves starting a job."""
    assert missing in command(line, code=2), line


def occupancy_flow(line, *more):
    return command(line, *more, module="jobs.occupancy_flow")


# Scripts
run = launcher.create(CONFIG, {"train.seed": 2}, run_dir="made")
assert "hooks seen: 7" in command(f"worker {run}")
assert launcher.Trainer(run)()["val/points/seen"] == 8
assert launcher.Trainer(run).run_dir == run
job = launcher.load_job(run)
assert job.progress == launcher.Progress(step=4, epoch=2, total_steps=job.progress.total_steps, steps_per_epoch=2)
assert job.hooks.tolist() == [4, 4] and job.work.size == 2

flags = dict(nodes=1, gpus=None, procs=1, local=True, cluster=None, partition=None, time=None)
sweep = launcher.submit(CONFIG, ["train.seed=2"], run_dir="sweep", sweep={"log.trace_steps": [[1, 2]]}, **flags)
assert launcher.resume(sweep, [], new_code=False, **flags) == sweep
launcher.cancel(sweep)
[status] = launcher.status(sweep)
assert (status["state"], status["step"]) == ("completed", 4)
assert {*"run state detail step total_steps job_id eta_seconds metrics goodput seconds attempts".split()} <= {*status}
assert {*"start_step end_step saved_step reason notes failure job_id nodes ranks start_time end_time".split()} <= {
    *status["attempts"][0]
}
supervised = status["run"]

factorials = launcher.map_shards(math.factorial, [3, 4], workers=1, cluster=None, gpus=0, folder="x", description="x")
assert factorials == [6, 24]
try:
    launcher.status("absent")
except launcher.UserError as error:
    assert "absent" in str(error)
else:
    raise AssertionError("a missing run has a status")

# Commands
plan = command(f"submit {CONFIG} train.seed=3 {PLACE} --run-dir dry --sweep train.steps=4,5 --dry-run --follow")
for directive in ("nodes=2", "partition=long", "time=90", "array=0-1", "account=physics", "mail-type=END"):
    assert f"#SBATCH --{directive}" in plan, plan
assert "branch" in command(f"resume {supervised} {HERE} --from-step 4 --run-dir branch --dry-run --follow")
reaches(f"submit absent.yaml {HERE}", "absent.yaml")
reaches("create absent.yaml train.seed=1 --run-dir new", "absent.yaml")
reaches(f"resume absent train.steps=9 {PLACE} --new-code", "absent")
reaches(f"eval absent {PLACE} --new-code --dry-run", "absent")
assert "val/points/seen" in command(f"eval {run} validation.batch_size=2 {HERE} --run-dir evaluation")
assert json.loads(command(f"status {run} --json"))["state"] == "completed"
assert "completed" in command(f"status {run} --watch")
for follow in ("--follow", "-f"):
    assert "step 4" in command(f"logs {supervised} --rank 0 {follow}")
assert "completed" in command(f"cancel {run}")
command(f"report {run} --out report.html")
assert "val/points/loss" in Path("report.html").read_text()
command(f"export {run} --out weights.pt")
assert torch.equal(torch.load("weights.pt", weights_only=True)["line.weight"], job.line.weight)
assert torch.__version__ in command("doctor --cluster basic --partition long --gpus 0")
assert "--nodes" in command("doctor --help") and "submit" in command("-h")

# Occupancy flow
RAW = "raw/0.tfrecord.gz"
task = json.loads(Path("flow/config.json").read_text())["params"]["task"]
scene = next(read_scenes(RAW, skip_bad=False))
truth = ground_truth(scene, task_config(task), agents="vehicles")
perfect = Waypoints(observed=truth.observed, occluded=truth.occluded, flow=truth.flow, flow_origin=None)
assert score(truth, perfect)["vehicles_observed_iou"] == 1
metric, batch = OccupancyFlowMetric(), Waypoints(*(torch.as_tensor(grid)[None] for grid in truth))
metric.update(batch, batch)
assert metric.compute()["vehicles_observed_iou"] == 1
assert isinstance(launcher.load_job("flow"), OccupancyFlow)

Path("ids.txt").write_text(scene.scenario_id)
occupancy_flow(f"prepare {RAW} --out again --ids ids.txt --skip-bad --workers 1 --task", task)
about = "--account-name a@example.com --method-name m --author a --affiliation u --description d --method-link l"
disclosed = "--uses-lidar --uses-camera --public-model p"
occupancy_flow(f"predict flow prepared --out out.tar.gz --ids ids.txt --workers 1 --gpus 0 {about} {disclosed}")
scores = json.loads(occupancy_flow("score out.tar.gz again --ids ids.txt --workers 1 --json --task", task))
assert scores["scenes"] == 1 and len(scores["waypoints"]) == 2 and len(scores["overall"]) == 7
occupancy_flow(f"show prepared --run flow --scene 0 --id {scene.scenario_id} --out scene.png --task", task)
assert Path("scene.png").read_bytes().startswith(b"\x89PNG")
for name in ("prepare", "predict"):
    assert "--cluster" in occupancy_flow(f"{name} --help")

print("All is as released.")

"""Projects as others lay them out run unchanged from a wheel, whatever is edited or preempted meanwhile."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import launcher
from tests.support.runs import wait_for_state
from tests.support.scripts import reasons, write_files
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.long]

# Each project's own training. Halfway, it waits once for the test to preempt it.
FIT = """
import json, os, time

def fit(rate, target, file, resume_from):
    state = json.load(open(resume_from)) if resume_from else {"step": 0, "weight": 0.0}
    while state["step"] < 6:
        state = {"step": state["step"] + 1, "weight": state["weight"] + 1 * rate * (target - state["weight"])}
        with open(file, "w") as out:
            json.dump(state, out)
        with open(os.path.join(os.path.dirname(file), "steps.txt"), "a") as out:
            print(state, file=out)
        if state["step"] == 3 and "HALFWAY" in os.environ:
            open(os.path.join(os.environ["HALFWAY"], str(rate)), "x").close()
            time.sleep(600)
"""
ARGPARSE = {
    "engine.py": FIT,
    "config.json": '{"target": 1 }',
    "main.py": """
import argparse, json, os
from engine import fit

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--resume", default="")
args = parser.parse_args()
os.makedirs("out", exist_ok=True)
fit(args.lr, json.load(open("config.json"))["target"], "out/last.ckpt", args.resume)
""",
}
HYDRA = {
    "engine.py": FIT,
    "conf/config.yaml": "defaults: [{task: small}, _self_]\nlr: 0\nhydra: {run: {dir: out/fit}, job: {chdir: true}}",
    "conf/task/small.yaml": "target: 2",
    "conf/task/large.yaml": "target: 1 ",
    "train.py": """
import os, hydra
from engine import fit

@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    fit(cfg.lr, cfg.task.target, "./last.ckpt", os.path.exists("last.ckpt") and "last.ckpt")

main()
""",
}
PACKAGE = {
    "src/lab/__init__.py": "",
    "src/lab/engine.py": FIT,
    "src/lab/train.py": """
import sys, tomllib
from pathlib import Path
from .engine import fit

file = Path(__file__).resolve().parents[2] / "results" / "last.ckpt"
fit(float(sys.argv[2]), tomllib.loads(Path(sys.argv[1]).read_text())["target"], file, file.exists() and file)
""",
    "configs/base.toml": "target = 1 ",
    "results/.gitkeep": "",
    "scripts/train.sh": """#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=src
mkdir -p results
python -m lab.train configs/base.toml "$1"
echo "trained 1 time" >> results/done.txt
""",
}
DOTENV = {
    ".env": "DATA=data",
    ".project-root": "",
    "data/a.npy": "\0\0",
    "data/b.npy": "\0",
    "code/engine.py": FIT,
    "code/train.py": """
import os, sys
from pathlib import Path
from dotenv import load_dotenv
from engine import fit

load_dotenv()
root = next(folder for folder in Path(__file__).resolve().parents if (folder / ".project-root").exists())
target = sum(path.stat().st_size for path in (root / os.environ["DATA"]).glob("*.npy"))
(root / "models").mkdir(exist_ok=True)
file = root / "models" / "last.ckpt"
fit(float(sys.argv[1]), target, file, file.exists() and file)
""",
}
RESUMING = ["--resume-with=--resume {checkpoint}", "command.checkpoints=out/last.ckpt"]
RATES = ("0.1", "0.5")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder that it is unpacked in."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder / "site-packages")
    return folder / "site-packages"


def written(folder, files):
    """Hydra's record of its own start has the path in it, so only its name counts."""
    paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    found = {str(path.relative_to(folder)): path.name == "hydra.yaml" or path.read_text() for path in paths}
    return {name: text for name, text in found.items() if name not in files}


@pytest.mark.parametrize(
    ("files", "settings", "command"),
    [
        (ARGPARSE, RESUMING, "python main.py --lr {lr}"),
        (HYDRA, [], "python train.py task=large lr={lr}"),
        (PACKAGE, [], "bash scripts/train.sh {lr}"),
        (DOTENV, [], "python code/train.py {lr}"),
    ],
    ids=["argparse", "hydra", "package", "dotenv"],
)
def test_a_sweep_ends_with_the_files_of_plain_python(
    files, settings, command, wheel, cluster, cli, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(wheel))
    write_files(project := tmp_path / "home" / "project", files)
    for rate in RATES:
        subprocess.run(command.format(lr=rate).split(), cwd=shutil.copytree(project, tmp_path / rate), check=True)
    (halfway := tmp_path / "halfway").mkdir()
    monkeypatch.setenv("HALFWAY", str(halfway))

    sweep = ("--sweep", f"lr={','.join(RATES)}", "slurm.sbatch.hold=true")
    cli("run", "--run-dir", run, *sweep, *settings, "--", *command.split(), cwd=project)
    write_files(project, {name: text.replace(" 1 ", " 7 ") for name, text in files.items()})
    members = sorted(run.glob("[01]-*"))
    cluster("scontrol", "release", launcher.status(members[0])["job_id"].partition("_")[0])
    wait_until(lambda: len(os.listdir(halfway)) == 2, "both runs to be halfway")
    cluster.preempt()

    for member, rate in zip(members, RATES, strict=True):
        wait_for_state(member, "completed")
        assert reasons(member) == ["preempted", "completed"]
        assert written(member / "work" / "project", files) == written(tmp_path / rate, files) != {}
    assert written(project, files) == {}

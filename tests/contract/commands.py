"""launcher's commands as a user types them, and what they leave in a run directory."""

import json
import os
import subprocess
from pathlib import Path

import torch

import launcher
from tests.contract.warm import REAL_PYTHON, warm_python

STOPPED = 75


def interpreter(variables):
    """The warm one has no standbys, since it is not the process that trains."""
    return REAL_PYTHON if variables.get("STANDBYS") else warm_python()


def environment(**variables):
    """In it, `python` is that of `interpreter`."""
    path = f"{Path(interpreter(variables)).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | {name: str(value) for name, value in variables.items()}


def start(*words, cwd, **variables):
    words = [interpreter(variables), *map(str, words)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, cwd=cwd, env=environment(**variables), **pipes)


def finish(process, code=0):
    """Waits for the process, which must exit with `code`. Returns its output."""
    try:
        output = process.communicate()[0]
    finally:
        process.kill()
    assert process.returncode == code, f"{process.args[1:]} exited with {process.returncode}:\n{output}"
    return output


def python(*words, cwd, code=0, **variables):
    return finish(start(*words, cwd=cwd, **variables), code)


def command(*words, cwd, code=0, **variables):
    return python("-m", "launcher", *words, cwd=cwd, code=code, **variables)


def exported(run, *flags, **variables):
    out = run.with_name("exported.pt")
    command("export", run, "--out", out, *flags, cwd=run.parent, **variables)
    return torch.load(out, weights_only=True)


def attempts(run):
    return [(each["start_step"], each["end_step"], each["reason"]) for each in launcher.status(run)["attempts"]]


def notes(run):
    return " ".join(note for each in launcher.status(run)["attempts"] for note in each["notes"])


def curves(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.startswith("speed/")} for line in lines]


def results(run):
    values = json.loads((run / "results.json").read_text())
    return {key: value for key, value in values.items() if key != "step"}


def checkpoint_steps(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/step-*.pt"))


def assert_same_bits(ours, theirs):
    assert theirs, "there is nothing to compare"
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

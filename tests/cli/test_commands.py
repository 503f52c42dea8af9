"""The commands as a user types them, without SLURM."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import launcher
from launcher import UserError
from launcher.cli import live, main, views
from launcher.job.preflight import answer
from launcher.runs.events import record_event
from launcher.runs.metrics import BLOCK_BYTES
from launcher.runs.protocol import Ended, Failure, Started
from launcher.slurm.status import status_of
from tests.support.results import finished, scripted
from tests.support.runs import (
    EXTRAS,
    LINE,
    TOY,
    assert_same_bits,
    attempts,
    last_checkpoint,
    metrics,
    train_here,
    train_with_stops,
)

ROOT = Path(__file__).parents[2]
slow = pytest.mark.slow


def test_a_dry_run_prints_the_plan_and_the_script_and_makes_nothing(cli, tmp_path):
    (tmp_path / "site.yaml").write_text(
        "slurm: {account: lab, sbatch: {mail-type: END, exclusive: true, requeue: null, time: null}}"
    )
    arguments = (
        "train.batch_size=40",
        "train.workers=3",
        "--nodes",
        2,
        "--gpus",
        8,
        "--time",
        "90m",
        "--cluster",
        "site.yaml",
    )
    output = cli("submit", TOY, *arguments, "--dry-run", env=os.environ | {"PATH": ""}).stdout
    for line in (
        "2 nodes x 8 GPUs = 16 GPUs in total",
        "40: 2 or 3 per rank",
        "01:30:00",
        "4 per rank",
        "steps      12",
    ):
        assert line in output
    directives = set(re.findall(r"^#SBATCH --(.*)", output, re.MULTILINE))
    assert {
        "nodes=2",
        "ntasks-per-node=8",
        "gpus-per-node=8",
        "cpus-per-task=4",
        "account=lab",
        "mail-type=END",
        "exclusive",
    } <= directives
    assert not [directive for directive in directives if directive.startswith(("requeue", "time", "wckey"))]
    assert [path.name for path in tmp_path.iterdir()] == ["site.yaml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["params.widht=3"], "the command line: params.widht: unknown key. Did you mean 'width'?"),
        (["params.data=missing.txt"], "params.data: nothing is at"),
        (["job=nowhere:Job"], "There is no module 'nowhere'"),
        (
            ["optimizers.body.weight_dekay=1"],
            "optimizers.body.weight_dekay: unknown key for AdamW. Did you mean 'weight_decay'?",
        ),
        (["optimizers.haed.lr=1"], "no such parameter group. Did you mean 'head'?"),
        (["train.steps=null"], "toy.yaml:6: optimizers.body.schedule: one_cycle needs the run's length"),
        (["--nodes", 2, "--gpus", 8], "16 ranks cannot share a batch of 13"),
        ([], "Add --local"),
        (["--run-dir", "broken.py/run"], "is not a writable folder"),
        (["--run-dir", "100%", "--dry-run"], "SLURM would misread the '%'"),
        (["--run-dir", "12:30", "--local"], "12:30 has a colon in it"),
        (["--mem", "4G"], "Give it as a setting: slurm.mem="),
        (["--run-dir", "a\nb"], "control character"),
        (["--local", "--gpus", 64], "needs 64 GPU(s)"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_gets_one_error_before_anything_is_made(tmp_path, monkeypatch, capsys, arguments, message):
    """In this process, preflight and all, since each new one would import torch."""
    (tmp_path / "broken.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("launcher.actions.planning.run_preflight", lambda requests: list(map(answer, requests)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["launcher", "submit", *map(str, [TOY, *arguments])])
    monkeypatch.setattr("launcher.job.preflight._sources", lambda config: [])  # pytest's modules are no job's
    with pytest.raises(SystemExit) as leaving:
        main()
    assert leaving.value.code == 2 and message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["broken.py"]


@slow
@pytest.mark.parametrize(
    ("override", "message"),
    [("job=broken.py:Mine", 'broken.py", line 1'), ("callbacks=[{name: 'toy.py:Mine'}]", "have the same name")],
)
def test_bad_code_gets_one_error_before_anything_is_made(cli, tmp_path, override, message):
    (tmp_path / "broken.py").write_text("import not_installed")
    (tmp_path / "toy.py").write_text("from launcher import Callback as Mine")
    done = cli("submit", TOY, override, check=False, env=os.environ | {"PATH": ""})
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"broken.py", "toy.py"}


@pytest.mark.slow
def test_looking_at_runs_imports_no_torch(real_python, cli, tmp_path):
    train_with_stops(tmp_path / "runs" / "first", [2], config=LINE)
    for arguments in (["--help"], ["status"], ["status", "first"], ["logs", "first"], ["cancel", "first"]):
        imported = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "typer" in imported and not re.search(r"\| +(torch|numpy|submitit)$", imported, re.MULTILINE)
    status = json.loads(cli("status", "first", "--json").stdout)
    assert [status[key] for key in ("state", "step", "total_steps", "job_id")] == ["completed", 8, 8, None]
    assert re.search(r"first +completed +8/8 +- +1 +\d+% +- +train/loss", cli("status", "--watch").stdout)
    assert "is a folder" in cli("export", "first", "--out", ".", check=False).stderr
    assert "Did you mean 'first'?" in cli("status", "frist", check=False).stderr


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ({"train/aux_loss": 1, "train/loss": 2, "val/a/loss": 3, "val/b/loss": 4}, "train/loss 2  val/a/loss 3"),
        ({"loss": 1, "grad_norm": 2, "eval_loss": 3}, "loss 1  eval_loss 3"),
        ({"speed/step_seconds": 1, "reward": 2}, "reward 2"),
    ],
)
def test_a_runs_line_shows_its_losses_or_else_what_it_logs(run, values, shown):
    status = status_of(finished(run, [{"step": 1} | values]))
    assert views.overview([status], run.parent).endswith(f"-    {shown}")


def test_the_status_of_a_plain_script_has_the_end_of_its_metrics(run):
    lines = [{"step": 1, "early": 1}, {"step": 2, "note": "x" * BLOCK_BYTES}, {"step": 3, "loss": 2, "acc": 0.5}]
    made = scripted(run, [*lines, {"step": 4, "loss": 1.5}, {"loss": 9}])
    with made.metrics.open("a") as file:
        file.write('{"step": 5, "lo')
    shown = views.details(status_of(made))
    assert re.search(r"^step +4, ", shown, re.MULTILINE) and shown.endswith("\n\nloss  1.5\nacc   0.5")


def test_a_failed_command_is_told_how_to_change_its_code_and_its_words(run, capsys):
    assert live.print_outcome(run, [scripted(run, [], error="exited with code 2")]) == 1
    assert re.search(r"--new-code\n.* 'command.words=\[", capsys.readouterr().out)


def test_a_script_in_place_of_a_config_is_pointed_to_run():
    with pytest.raises(UserError, match=r"launcher run -- python train\.py"):
        launcher.submit("train.py")


@pytest.mark.parametrize(
    ("kind", "action", "lines"), [("killed", "finish", 3), ("killed", "fail", 50), ("crashed", "finish", 50)]
)
def test_the_output_before_a_kill_is_cut_short_unless_the_run_has_failed(run, kind, action, lines):
    run, failure = finished(run, []), Failure(kind, "It ended.", traceback="output\n" * 50)
    record_event(run.attempt_file(2), Started(submission=1, ranks=1))
    record_event(run.attempt_file(2), Ended(action=action, reason=kind, end_time=0, failure=failure))
    text = views.failure(status_of(run))
    assert text.count("output") == lines and text.endswith("output\n  It ended.")


@slow
def test_a_terminal_gets_a_progress_bar_and_the_log_does_not(run, real_python):
    terminal, line = pty.openpty()
    command = [sys.executable, "-m", "launcher", "submit", TOY, "params.pause=0.1", "--local", "--run-dir", run]
    with subprocess.Popen(command, stdout=line, stderr=line, env=os.environ | {"TERM": "xterm", "PATH": ""}) as process:
        os.close(line)
        shown = subprocess.run(["cat"], stdin=terminal, capture_output=True).stdout.decode()
    os.close(terminal)
    assert process.returncode == 0 and re.search("\u2501.*step \\d+/12", shown) and "val/points/loss" in shown
    assert "\x1b" not in (run / "logs" / "rank-0.log").read_text()


@slow
def test_a_run_keeps_its_code_until_resume_asks_for_todays(real_python, cli, tmp_path, run):
    project = tmp_path / "project"
    for folder in ("data", "lib", "env"):
        (project / folder).mkdir(parents=True)
    (project / "data" / "labels.json").write_text("[]")
    (project / "env" / "pyvenv.cfg").touch(), (project / "env" / "site.py").touch()
    (project / "lib" / "late.py").write_text("LIMIT = 100")
    job = "from extras import Line\nclass Mine(Line):\n    def before_step(self):\n"
    job += "        from lib.late import LIMIT\n        assert self.progress.step < LIMIT, 'a bug'\n"
    (project / "mine.py").write_text(job)
    shutil.copy(EXTRAS, project)
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    (project / "lib" / "late.py").write_text("LIMIT = 5")

    done = cli(
        "submit",
        LINE,
        "job=project/mine.py:Mine",
        "checkpoint.every_steps=2",
        "recovery.max_failures=1",
        "--local",
        "--run-dir",
        run,
        check=False,
    )
    assert done.returncode == 1 and "--new-code" in done.stdout
    assert {
        str(path.relative_to(run / "code")) for path in (run / "code").rglob("[!.]*.*") if path.suffix != ".pyc"
    } == {"mine.py", "extras.py", "lib/late.py", "data/labels.json"}
    recorded = json.loads((run / "code" / ".environment.json").read_text())
    assert recorded["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert recorded["uncommitted_changes"] and recorded["packages"]["torch"].startswith(
        torch.__version__.partition("+")[0]
    )

    (project / "lib" / "late.py").write_text("LIMIT = 100")
    assert cli("resume", run, check=False).returncode == 1
    cli("resume", run, "--new-code")
    assert attempts(run)[-1] == (5, 8, "completed")


@slow
@pytest.mark.long
def test_resume_takes_the_same_data_at_another_path_and_no_other(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, shift in (("first", "0.5"), ("moved", "0.5"), ("other", "0.7")):
        Path(name).write_text(shift)
    launcher.submit(
        TOY,
        {"params.data": "first", "callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [5]}]},
        local=True,
        run_dir=run,
    )
    Path("first").unlink()
    for change, message in [
        ("params.data=other", "params.data: this is not the data"),
        ("params.width=8", "params.width cannot change from 24 to 8"),
    ]:
        with pytest.raises(UserError, match=message):
            launcher.resume(run, ["params.data=moved", change])
    launcher.resume(run, ["params.data=moved", "train.workers=1", "checkpoint.keep=1"])
    assert attempts(run) == [(0, 5, "signal"), (5, 12, "completed")]
    assert json.loads((run / "config.json").read_text())["params"]["data"] == str(tmp_path / "first")


@slow
@pytest.mark.long
def test_more_steps_a_branch_an_evaluation_and_an_export(cli, tmp_path, run):
    settings = {"checkpoint": {"every_steps": 3, "keep": 9}, "log.every_steps": 1}
    launcher.submit(LINE, {**settings, "train.steps": 6}, local=True, run_dir=run)
    assert "past the new length" in cli("resume", run, "train.steps=4", check=False).stderr
    cli("resume", run, "train.steps=9")
    assert_same_bits(run, train_here(tmp_path / "straight", {**settings, "train.steps": 9}, LINE))

    assert "Choose from: 3, 6, 9" in cli("resume", run, "--from-step", 4, check=False).stderr
    cli("resume", run, "--from-step", 3, "--run-dir", "branch")
    assert attempts(tmp_path / "branch") == [(3, 9, "completed")]
    assert_same_bits(tmp_path / "branch", run)

    shutil.copy(run / "checkpoints" / "step-000000006.pt", tmp_path / "lone.pt")
    assert "val/same/loss" in cli("eval", "lone.pt", "--run-dir", "scores").stdout
    scores = json.loads((tmp_path / "scores" / "results.json").read_text())
    assert scores == {key: value for key, value in metrics(run)[5].items() if key == "step" or key.startswith("val/")}

    cli("export", run, "--out", "final.pt")
    torch.testing.assert_close(torch.load(tmp_path / "final.pt", weights_only=True), last_checkpoint(run)["model"])


@slow
def test_a_local_sweep_runs_one_after_another(tmp_path):
    sweep = launcher.submit(LINE, sweep={"optimizers.default.lr": [0.1, 0.2]}, local=True, run_dir=tmp_path / "sweep")
    first, second = launcher.status(sweep)
    assert [Path(each["run"]).name for each in (first, second)] == ["0-lr_0.1", "1-lr_0.2"]
    assert first["attempts"][0]["end_time"] <= second["attempts"][0]["start_time"]
    assert second["metrics"]["val/same/loss"] == pytest.approx(2 * first["metrics"]["val/same/loss"])


@slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_beside_the_users_own_jobs_and_configs(real_python, tmp_path, monkeypatch, source):
    """The new environment borrows this one's dependencies, to spare a download of torch."""
    import site
    import venv

    checkout, home, python = tmp_path / "checkout", tmp_path / "home", tmp_path / "env" / "bin" / "python"
    for name in ("launcher", "jobs", "configs", "examples"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    monkeypatch.delenv("PYTHONPATH")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "git":
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
            subprocess.run(
                ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words], cwd=checkout, check=True
            )
    origin = f"git+file://{checkout}" if source == "git" else checkout
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, origin], check=True)
    shutil.rmtree(checkout)
    venv.create(tmp_path / "env", symlinks=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    for folder in ("jobs", "configs/occupancy_flow"):
        (home / folder).mkdir(parents=True)
    (home / "jobs" / "__init__.py").touch()
    (home / "jobs" / "parts.py").write_text(EXTRAS.read_text())
    (home / "jobs" / "digits.py").write_text("from .parts import Line as Mine")
    (home / "configs" / "occupancy_flow" / "demo.yaml").write_text("job: wrong")
    if source == "wheel":
        command = [
            python,
            "-m",
            "launcher",
            "submit",
            "--local",
            "train.steps=2",
            "params.simulated={train: 16, val: 2}",
        ]
    else:
        command = [python.with_name("launcher"), "submit", LINE, "job=jobs/digits.py:Mine", "--local"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("vehicles_observed_auc" if source == "wheel" else "val/same/loss") in done.stdout
    subprocess.run([python, "-m", "launcher", "examples"], cwd=home, check=True)
    assert (home / "examples" / "plain.py").is_file()


@slow
def test_create_takes_a_mapping(run, monkeypatch):
    monkeypatch.chdir(LINE.parent)
    config = {"extends": LINE, "train": {"steps": 3}, "optimizers.default.lr": 0.5}
    stored = json.loads((launcher.create(config, {"train.seed": 4}, run_dir=run) / "config.json").read_text())
    assert (stored["train"]["steps"], stored["train"]["seed"], stored["optimizers"]["default"]["lr"]) == (3, 4, 0.5)
    with pytest.raises(UserError, match=r"train: .* is not a config value"):
        launcher.create({"job": "extras.py:Line", "train": {"steps": object()}})

"""`launcher verify`, on sound programs of each way in and on programs with a planted fault."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.runs import TOY, start_cli
from tests.support.scripts import write_files
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
long = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"
LEFT_OUT = "checkpoint.leave_out=[CALLS]"
SAME = "The same, bit for bit"


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(Path(__file__).with_name("programs"), tmp_path / "project")


@pytest.fixture
def verify(cli, project):
    """Returns the exit code and the output. Whatever they are, the project must be as it was."""

    def run(*words, place="--local"):
        before = files_in(project)
        done = cli("verify", *place.split(), *words, check=False, cwd=project)
        assert files_in(project) == before
        return done.returncode, done.stdout + done.stderr

    return run


def python(*words):
    return "--", sys.executable, *words


def assert_says(outcome, code, *texts):
    assert outcome[0] == code and all(text in outcome[1] for text in texts), outcome[1]


@pytest.mark.parametrize(
    ("fault", "texts"),
    [
        pytest.param("iterator", ["Different after step 8", "model.0.weight", "CALLS in loop.py"], marks=long),
        pytest.param("file", ["Different after step", "following a kill", "the file seen.txt"], marks=long),
        pytest.param(
            "dropped_key", ["average.count is 0 (undisturbed: 6)", "average.count was saved, but"], marks=long
        ),
        pytest.param("clock", ["Not deterministic", "after step 2", "the clock"], marks=long),
        pytest.param("own_generator", ["Not deterministic", "NOISE in loop.py"], marks=long),
        ("unseeded", ["Not deterministic", "after step 2", "optimizer.state.0", "Call numpy.random.seed() at"]),
    ],
)
def test_a_fault_in_a_loop_is_named(verify, fault, texts):
    assert_says(verify("--steps", 16, LEFT_OUT, *python("loop.py", fault)), 1, *texts)


@long
def test_a_fault_on_another_rank_is_named(verify):
    outcome = verify("--procs", 2, "--steps", 8, LEFT_OUT, *python("loop.py", "last_rank"))
    assert_says(outcome, 1, "on rank 1", "average.value", "CALLS in loop.py")


@long
@pytest.mark.parametrize(
    ("fault", "text"),
    [("no_optimizer", "does not bring back the optimizer's state"), ("starts_over", "began at step 0 after every")],
)
def test_a_fault_in_a_scripts_own_checkpoint_is_named(verify, fault, text):
    assert_says(verify("--steps", 12, "command.checkpoints=out", *python("script.py", fault)), 1, text)


@long
@pytest.mark.slurm
def test_a_sound_loop_passes_on_two_nodes(verify, cluster):
    outcome = verify("--steps", 16, "log.every_steps=4", *python("loop.py", "none"), place="--nodes 2")
    places = "before an epoch's end", "at an epoch's end", "while gradients accumulate", "a kill"
    assert_says(outcome, 0, SAME, "of 2 ranks", "logged.now", *places)


@long
def test_a_sound_job_passes_and_tells_nobody(verify, tmp_path):
    settings = (
        "train.steps=1000",
        "validation.every_steps=6",
        f"notify.command=touch {tmp_path}/told",
        "loggers=[wandb]",
    )
    assert_says(verify("--steps", 16, TOY, *settings), 0, SAME, "each of 16 steps", "a validation", "a kill")
    assert not (tmp_path / "told").exists()


@long
@pytest.mark.parametrize("example", ["lightning_trainer.py", "hugging_face_trainer.py"])
def test_the_frameworks_pass(verify, project, example):
    shutil.copy(EXAMPLES / example, project)
    assert_says(verify(*python(example)), 0, SAME, "at an epoch's end", "a kill")


@long
def test_a_script_that_starts_its_own_ranks_passes(verify, project):
    shutil.copy(EXAMPLES / "ddp.py", project)
    torchrun = python("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", "{master_port}")
    settings = "--procs", 2, "--per-node", "--steps", 12, "command.checkpoints={run}/*.pt"
    assert_says(verify(*settings, *torchrun, "ddp.py", "--out", "{run}"), 0, SAME, "the files", "a stop", "a kill")


@long
def test_a_loop_without_tensors_passes_though_nothing_is_seeded(verify):
    loop = "import launcher\ns = launcher.Session(sums=(d := {}))\nfor i in s.steps(6): d[i] = i"
    assert_says(verify(*python("-c", loop)), 0, SAME, "each of 6 steps", "random.python")


@long
@pytest.mark.parametrize("kind", ["none", "no_handler"])
def test_a_sound_script_passes_beside_its_old_checkpoint(verify, project, kind):
    write_files(project, {"out/last.pt": "weeks of work"})
    outcome = verify("--steps", 12, "command.checkpoints=out", *python("script.py", kind))
    assert_says(outcome, 0, SAME, "12 updates", "the files under command.checkpoints", "a stop", "a kill")


@long
@pytest.mark.parametrize(("kind", "code", "text"), [("none", 0, SAME), ("forgets", 1, "state.json.total is")])
def test_a_script_without_torch_is_judged_by_its_files(verify, kind, code, text):
    assert_says(verify("command.checkpoints={run}/*.json", *python("counter.py", kind, "{run}")), code, text)


def test_outputs_at_an_absolute_path_are_not_overwritten(verify, tmp_path):
    write_files(tmp_path, {"results/state.json": (state := '{"step": 3, "total": 3}')})
    command = python("counter.py", "none", tmp_path / "results")
    assert_says(verify(f"command.checkpoints={tmp_path}/results", *command), 2, "is an absolute path")
    assert_says(verify(*command), 2, "verify does not change your files")
    assert (tmp_path / "results" / "state.json").read_text() == state


def test_a_scripts_own_trackers_are_turned_off(verify):
    script = "import os, sys; sys.exit(' '.join(os.environ[name] for name in ('WANDB_MODE', 'MLFLOW_TRACKING_URI')))"
    assert_says(verify(*python("-c", script)), 2, "fails even undisturbed", "disabled file://")


@pytest.mark.parametrize(
    ("words", "text"),
    [((), "Give one config"), (("digits", "--", "true"), "Give one config"), (("--", "true"), "nothing to compare")],
)
def test_what_cannot_be_verified_is_refused(verify, words, text):
    assert_says(verify(*words), 2, text)


def test_ctrl_c_leaves_nothing_behind(project):
    before = files_in(project)
    command = start_cli("verify", "--local", "--", "bash", "-c", "touch {run}/began; sleep 100", cwd=project)
    wait_until(lambda: any(project.glob("runs/*/run/began")), "the command to begin")
    os.kill(command.pid, signal.SIGINT)
    command.communicate()
    assert command.returncode == 130 and files_in(project) == before

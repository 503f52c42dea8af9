"""An unchanged script resumes, or it stops and says why."""

import os
import signal
import sys

import pytest

import launcher
from launcher.config.schema import Command
from launcher.runs.directory import Run
from launcher.supervisor.script_progress import ScriptProgress
from tests.support.scripts import ending, log_of, reasons, start_run, write_files
from tests.support.waiting import wait_until

PYTHON = sys.executable


def run_script(run, script, *settings, words=()):
    write_files(run.parent, {"train.py": f"import os, pathlib, signal, sys, time\n{script}"})
    return start_run(run, *settings, "--", PYTHON, "train.py", *words)


def test_resume_with_adds_its_words_once_there_is_a_checkpoint_and_the_log_marks_each_start(tmp_path):
    run = tmp_path / "a [run]"
    script = """
step = int(pathlib.Path(sys.argv[3], "state").read_text()) if sys.argv[2:] else 8
print("words", sys.argv[2:], end="")
(folder := pathlib.Path(sys.argv[1], f"checkpoint-{step + 1}")).mkdir()
(folder / "state").write_text(str(step + 1))
pathlib.Path(sys.argv[1], "checkpoint-99").mkdir(exist_ok=True)  # begun, and still empty
sys.exit(step < 10)
"""
    settings = ("command.checkpoints={run}/checkpoint-*", "--resume-with=--load {checkpoint} 'a b'")
    assert ending(run_script(run, script, *settings, "recovery.max_failures=1", words=["{run}"]))[0] == 0
    first, mark, second, _, third = log_of(run).splitlines()
    assert [first, second, third] == [
        "words []",
        *(f"words ['--load', '{run}/checkpoint-{n}', 'a b']" for n in (9, 10)),
    ]
    assert mark.startswith("--- launcher: attempt 2 starts") and mark.endswith("-9; the last one ended: crashed")


def test_the_newest_checkpoint_goes_by_time_and_then_by_number(run, tmp_path):
    def newest(**times):
        for name, time in times.items():
            write_files(tmp_path, {name: "x"})
            os.utime(tmp_path / name, (time, time))
        command = Command(words=["true"], folder=tmp_path, checkpoints="step_*")
        return ScriptProgress(Run(run), 1, command, []).checkpoint

    assert newest() is None
    assert newest(step_9=5, step_10=5, step_8=5) == f"{tmp_path}/step_10"
    assert newest(step_2=6) == f"{tmp_path}/step_2"


SAVES = "path = pathlib.Path('saved'); attempt = os.environ['LAUNCHER_ATTEMPT']\n"
LOADS = "path.exists() and path.read_text()\n"


@pytest.mark.parametrize(
    ("script", "settings", "count"),
    [
        (f"{SAVES}{LOADS}path.write_text('the final model')", ["command.checkpoints=saved"], 3),
        (f"{SAVES}path.write_text(attempt)", ["command.checkpoints=saved"], 3),
        (f"{SAVES}path.write_text(attempt)", [], 2),
    ],
    ids=["saves the same again", "never loads what it names", "never loads"],
)
@pytest.mark.slow
def test_a_script_that_gets_no_further_is_given_up_on(run, script, settings, count):
    assert ending(run_script(run, f"{script}\nraise KeyError('a bug')", *settings))[0] == 1
    assert reasons(run) == ["crashed"] * count


def test_a_command_whose_loading_cannot_be_seen_is_judged_by_its_checkpoints(run):
    script = 'n=$(($(cat count || echo 0) + 1)); echo $n > count; [ "$n" = 4 ]'
    assert (
        ending(start_run(run, "command.checkpoints=count", "recovery.max_failures=1", "--", "sh", "-c", script))[0] == 0
    )
    assert reasons(run) == ["crashed"] * 3 + ["completed"]


@pytest.mark.parametrize(
    ("handler", "state"),
    [("signal.SIG_IGN", "completed"), ("lambda *_: signal.signal(signal.SIGTERM, signal.SIG_IGN)", "stopped")],
    ids=["ignores it", "handles it, and ignores a second"],
)
@pytest.mark.slow
def test_exit_0_after_a_notice_completes_only_a_script_that_cannot_have_acted_on_it(run, handler, state):
    script = f"signal.signal(signal.SIGTERM, {handler}); os.kill(os.getppid(), signal.SIGTERM); time.sleep(1)"
    ending(run_script(run, script))
    assert launcher.status(run)["state"] == state


def test_a_scripts_signal_to_its_own_group_is_no_notice(run):
    script = "sleep 600 & trap 'trap \"\" TERM; kill 0' EXIT"
    assert ending(start_run(run, "--", "bash", "-c", script))[0] == 0 and reasons(run) == ["completed"]


@pytest.mark.parametrize("seconds", [1, pytest.param(65, marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_local_run_waits_for_a_slow_save(run, seconds):
    script = f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(time.sleep({seconds}) or print('saved')))\n"
    command = run_script(run, f"{script}print('going'); time.sleep(600)")
    wait_until(lambda: "going" in log_of(run), "the loop")
    command.send_signal(signal.SIGTERM)
    assert ending(command)[0] == 75 and log_of(run).endswith("saved\n")


def test_one_process_is_no_rank_even_if_its_submitter_was(run, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    ending(run_script(run, "print({'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'TORCHELASTIC_RUN_ID'} & {*os.environ})"))
    assert log_of(run) == "set()\n"


def test_one_process_that_was_asked_for_is_a_rank(run):
    ending(run_script(run, "print(os.environ['RANK'], os.environ['WORLD_SIZE'])", "--procs", 1))
    assert log_of(run) == "0 1\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "state"), [([], "failed"), pytest.param(["env", "WORLD_SIZE=1"], "completed", marks=pytest.mark.long)]
)
def test_ranks_that_train_without_a_group_are_stopped_at_their_first_step(run, tmp_path, prefix, state):
    script = "import torch\ntorch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1).step()\nprint('went on')"
    write_files(tmp_path, {"train.py": script})
    _, output = ending(start_run(run, "--procs", 2, "--", *prefix, PYTHON, "train.py"))
    assert launcher.status(run)["state"] == state and len(reasons(run)) == 1
    assert ("without a process group" in output) == ("went on" not in log_of(run, 1)) == (state == "failed")

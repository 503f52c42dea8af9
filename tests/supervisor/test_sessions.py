"""What the supervisor does for a command with a Session. The script speaks the protocol itself, without torch."""

import sys

import pytest

import launcher
from launcher.runs.protocol import Completed, Exited, Failed, ProgressRecord
from launcher.supervisor.decision import work_is_done
from tests.support.runs import attempts, wait_for_state
from tests.support.scripts import ending, log_of, reasons, start_run, write_files
from tests.support.waiting import wait_until

SESSION = """
import faulthandler, os, signal, sys, time
from pathlib import Path
from launcher.runs import protocol as p
from launcher.runs.directory import Run
from launcher.runs.events import read_events, record_event, write_progress

run, attempt = Run(Path(os.environ[p.RUN])), int(os.environ[p.ATTEMPT])
rank, keeper = int(os.environ.get("RANK", 0)), int(os.environ[p.KEEPER])

def record(event):
    record_event(run.rank_file(attempt, rank), event)

def wait_until(condition):
    while not condition():
        time.sleep(0.05)

def report(step, saved):
    if rank == 0:
        write_progress(run, attempt, p.ProgressRecord(start_step=0, end_step=step, saved_step=saved, total_steps=9))
    wait_until(run.progress_file(attempt).exists)

def rescue():
    wait_until(lambda: any(isinstance(each, p.Aborting) for each in read_events(run.attempt_file(attempt))))
    record(p.Rescuing(rank=rank))
    time.sleep(3)
    record(p.Rescued(rank=rank, step=5, is_final=True))
    time.sleep(600)

faulthandler.register(p.DUMP_STACKS)
answer = lambda *_: record(p.Stalled(rank=rank, node="here", place="train.py:7", waits_for_others=rank == 0))
signal.signal(p.ASK_POSITION, answer)
os.kill(keeper, p.LISTENING)
time.sleep(0.2)
if attempt > 1:
    report(9, 9), record(p.Completed()), sys.exit()
"""
SURVIVOR = """
if rank == 0:
    record(p.CanRescue(rank=0)), report(5, 0), rescue()
report(5, 0), os.kill(os.getpid(), signal.SIGKILL)
"""
PARENT_DIES = """
if rank == 1:
    record(p.CanRescue(rank=1)), Path("ready").touch(), rescue()
import subprocess
subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": "1"})
report(5, 0), wait_until(Path("ready").exists), os.kill(os.getpid(), signal.SIGKILL)
"""
PYTHON = f"{sys.executable} train.py"


def start(run, script, *settings, shell=f"exec {PYTHON}"):
    write_files(run.parent, {"train.py": SESSION + script})
    return start_run(run, *settings, "--", "bash", "-c", shell)


@pytest.mark.parametrize(("script", "flags"), [(SURVIVOR, ()), (PARENT_DIES, ("--per-node",))], ids=["peer", "child"])
@pytest.mark.slow
def test_survivors_get_the_time_to_save(run, script, flags):
    assert ending(start(run, script, "--procs", 2, *flags))[0] == 0
    assert reasons(run) == ["killed", "completed"] and launcher.status(run)["attempts"][0]["saved_step"] == 5


@pytest.mark.slurm
@pytest.mark.newer_slurm
def test_srun_spares_the_survivors_also_of_a_rank_that_is_out_of_memory(cluster, run, cli, tmp_path):
    write_files(tmp_path, {"train.py": f"{SESSION}print(os.environ.get('SLURM_OOM_KILL_STEP', 0)){SURVIVOR}"})
    knows_option = "--oom-kill-step" in cluster("srun", "--help")
    site = ["slurm.sbatch.oom-kill-step=1"] if knows_option else []
    cli("run", "--nodes", 2, *site, "--run-dir", run, "--", sys.executable, "train.py")
    assert wait_for_state(run, "completed")["attempts"][0]["saved_step"] == 5
    assert log_of(run).startswith("0\n")


@pytest.mark.slow
def test_a_hang_names_the_rank_and_spares_the_shell_its_signal(run):
    script = "report(5, 0), print('going'), time.sleep(600)"
    command = start(run, script, "--procs", 2, "recovery.hang_timeout=3s", shell=f"{PYTHON}; exit")
    assert ending(command)[0] == 0 and reasons(run) == ["hung", "completed"]
    failure = launcher.status(run)["attempts"][0]["failure"]
    assert "waited for rank 1 on here, which was at train.py:7" in failure["message"]
    assert "most recent call first" in log_of(run, 1)


@pytest.mark.parametrize(
    ("script", "ranks", "words"),
    [
        ("report(3, 0), record(p.Failed(kind='crashed', message='boom', rank=0)), sys.exit(1)", 1, "boom"),
        ("report(3, 0), os.kill(os.getpid(), signal.SIGKILL)", 1, "before its Session's loop had ended"),
        ("rank or time.sleep(600)", 2, "rank 1 exited with code 0"),
    ],
    ids=["raises", "is killed", "leaves before its loop"],
)
@pytest.mark.slow
def test_exit_code_0_does_not_complete_a_session_that(run, script, ranks, words):
    assert ending(start(run, script, "--procs", ranks, shell=f"{PYTHON} 2>&1 | tee -a train.log"))[0] == 0
    assert reasons(run) == ["crashed", "completed"]
    assert words in launcher.status(run)["attempts"][0]["failure"]["message"]


@pytest.mark.parametrize("is_told_by_a_peer", [False, True])
@pytest.mark.slow
def test_the_shell_around_a_session_that_stops_runs_nothing_more(run, tmp_path, is_told_by_a_peer):
    script = "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}), report(3, 0), print('going')\n"
    script += "os.kill(keeper, p.STOPPING)\n" if is_told_by_a_peer else "signal.sigwait({signal.SIGTERM})\n"
    command = start(
        run, script + "time.sleep(1), report(3, 3), record(p.Stopped())", shell=f"{PYTHON}\ntouch published"
    )
    if not is_told_by_a_peer:
        wait_until(lambda: "going" in log_of(run), "the loop")
        command.terminate()
    assert ending(command)[0] == 75 and attempts(run) == [(0, 3, "signal")]
    assert not (tmp_path / "published").exists()


DONE, FAILED = Exited(finished=True), Failed(kind="crashed", message="", rank=1)
MIDWAY, AT_END = (ProgressRecord(start_step=0, end_step=9, saved_step=saved, total_steps=9) for saved in (4, 9))


@pytest.mark.parametrize(
    ("events", "progress", "keepers", "expected"),
    [
        ([DONE, DONE], None, 2, True),
        ([DONE], None, 2, False),
        ([DONE, Exited(finished=False)], None, 2, False),
        ([DONE], MIDWAY, 1, False),
        ([DONE], AT_END, 1, True),
        ([Completed(), DONE], MIDWAY, 1, True),
        ([Completed(), FAILED, DONE], AT_END, 1, False),
        ([Completed(), FAILED], AT_END, None, False),
        ([Completed()], MIDWAY, None, True),
        ([], None, 0, False),
    ],
)
def test_when_a_commands_work_is_done(events, progress, keepers, expected):
    assert work_is_done(events, progress, is_command=True, keepers=keepers) == expected

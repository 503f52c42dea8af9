"""`launcher run --local`, with scripts that import no torch."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import launcher
from launcher.runs.directory import Run
from tests.support.runs import attempts, processes_of, start_cli
from tests.support.scripts import PUPPET, ending, log_of, reasons, start_run, starts, write_files
from tests.support.waiting import has_ended, wait_until

PYTHON = sys.executable
SHOW = "import json, os, sys; print(json.dumps({'words': sys.argv[1:], 'folder': os.getcwd(), **os.environ}))"


def test_each_rank_gets_torchruns_variables_and_its_words_as_typed(run, tmp_path, cli):
    text = ["$(touch oops); `x`", "a b", "", "--", "--local", "{other}", "${run}", '{"a": {}}', "caf\u00e9\n'", "1e-3"]
    named = ["{run}/out", "{nodes},{node_rank},{ranks},{ranks_per_node}", "{master_addr}:{master_port}"]
    assert ending(start_run(run, "--procs", 2, "--", PYTHON, "-c", SHOW, *text, *named))[0] == 0
    for rank in range(2):
        seen = json.loads(log_of(run, rank))
        assert seen["words"] == [*text, f"{run}/out", "1,0,2,2", f"127.0.0.1:{seen['MASTER_PORT']}"]
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "LAUNCHER_RUN", "folder")
        assert [seen[name] for name in names] == [str(rank), str(rank), "2", "2", "0", str(run), str(tmp_path)]
    status = launcher.status(run)
    assert (status["state"], status["goodput"], reasons(run)) == ("completed", None, ["completed"])
    assert "is done" in cli("resume", run).stdout and not (tmp_path / "oops").exists()
    assert "reports no steps" in (tmp_path / cli("report", run).stdout.strip()).read_text()
    assert "needs a Job" in cli("eval", run, check=False).stderr


SERVE = """
import errno, os, socket
address = "127.0.0.1", int(os.environ["MASTER_PORT"])
try:
    socket.socket().bind(address)
except OSError as error:
    print(errno.errorcode[error.errno])
socket.create_server(address).close()
"""


def test_the_master_port_is_kept_from_other_sockets_until_the_script_serves_on_it(run):
    assert ending(start_run(run, "--", PYTHON, "-c", SERVE))[0] == 0
    assert log_of(run, 0).strip() == "EADDRINUSE"


def test_per_node_starts_one_process_and_leaves_the_ranks_to_it(run):
    assert ending(start_run(run, "--procs", 3, "--per-node", "--", PYTHON, "-c", SHOW, "{ranks_per_node}"))[0] == 0
    seen = json.loads(log_of(run))
    assert (seen["words"], seen["NODE_RANK"], os.listdir(run / "logs")) == (["3"], "0", ["rank-0.log"])
    assert not {"RANK", "LOCAL_RANK", "LAUNCHER_RANK", "TORCHELASTIC_RUN_ID"} & seen.keys()


def test_a_sweep_fills_in_its_values_as_typed(run):
    sweep = ("--sweep", "optim.lr=1e-3,007", "--sweep", "name='a,{run}'")
    assert ending(start_run(run, *sweep, "--", PYTHON, "-c", SHOW, "optim.lr={optim.lr}", "{name}"))[0] == 0
    words = [json.loads(log_of(member))["words"] for member in sorted(run.glob("[01]-*"))]
    assert words == [["optim.lr=1e-3", "a,{run}"], ["optim.lr=007", "a,{run}"]]


@pytest.mark.parametrize(
    ("notice", "wrapper"),
    [
        ("TERM", []),
        ("USR1", ["bash", "-c", '"$@" | tee copy.log; touch went-on', "-"]),
        ("INT", ["bash", "-c", '"$@"; exit', "-"]),
        ("TERM", [PYTHON, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]),
    ],
    ids=["alone", "in a pipeline", "below a shell", "below a wrapper that dies"],
)
@pytest.mark.slow
def test_a_script_that_exits_0_after_its_notice_has_stopped_and_resumes(run, orders, cli, tmp_path, notice, wrapper):
    orders.give("step-5", "await_signal", rank=1)
    command = start_run(run, "--procs", 2, f"command.signal={notice}", "--", *wrapper, PYTHON, PUPPET, f"SIG{notice}")
    orders.arrival("step-5")
    cli("cancel", run)
    assert ending(command)[0] == 75 and launcher.status(run)["state"] == "cancelled"
    assert f"left at step 6 with ['SIG{notice}']" in log_of(run, 1) and not (tmp_path / "went-on").exists()
    cli("resume", run)
    assert (starts(run), reasons(run)) == ([0, 6], ["cancelled", "completed"])


@pytest.mark.parametrize("setting", ["command.signal=none", "command.save_timeout=1s"])
@pytest.mark.slow
def test_a_script_that_gets_no_notice_or_takes_none_is_ended(run, orders, setting):
    orders.give("step-5", "hold")
    command = start_run(run, setting, "--", PYTHON, PUPPET)
    orders.arrival("step-5")
    command.send_signal(signal.SIGINT)
    assert ending(command)[0] == 130 and "left at" not in log_of(run)
    assert (launcher.status(run)["state"], launcher.status(run)["attempts"][0]["failure"]) == ("stopped", None)
    wait_until(lambda: not processes_of(run), "the script to be gone", seconds=30)


def test_a_second_ctrl_c_leaves_at_once(run, orders):
    orders.give("step-5", "hold")
    command = start_run(run, "--", PYTHON, PUPPET, "speak")
    orders.arrival("step-5")
    command.send_signal(signal.SIGINT)
    assert any("A second Ctrl-C leaves at once" in line for line in command.stdout)
    command.send_signal(signal.SIGINT)
    assert ending(command)[0] == 130 and launcher.status(run)["state"] == "stopped"
    wait_until(lambda: not processes_of(run), "the ranks to be gone", seconds=30)


def test_a_rank_that_keeps_dying_uses_up_the_budget(run, orders):
    orders.give("step-1", "die", once=False)
    code, output = ending(start_run(run, "recovery.max_failures=3", "--", PYTHON, PUPPET))
    assert code == 1 and reasons(run) == ["killed"] * 3
    assert "SIGKILL" in output and "recovery.max_failures" in output


def test_the_run_completes_only_when_every_rank_has(run, orders, cli):
    orders.give("end", "hold", rank=1)
    command = start_run(run, "--procs", 2, "--", PYTHON, PUPPET)
    slow_rank = orders.arrival("end")
    wait_until(Run(run).keeper_file(1, 0).exists, "rank 0 to exit")
    assert launcher.status(run)["state"] == "running"
    os.kill(slow_rank, signal.SIGKILL)
    assert ending(command)[0] == 0 and (starts(run), reasons(run)) == ([0, 12], ["killed", "completed"])


@pytest.mark.slow
def test_a_script_that_always_fails_gives_up_and_status_has_the_rank_and_its_output(run, orders, cli):
    orders.give("start", "raise", rank=1, once=False)
    code, output = ending(start_run(run, "--procs", 2, "--", PYTHON, PUPPET))
    assert code == 1 and reasons(run) == ["crashed", "crashed"] and "--new-code" in output
    shown = cli("status", run).stdout
    assert "Failed on rank 1" in shown and "starting from step 0" in shown
    assert "exited with code 1: ValueError: the puppet broke at start" in shown


@pytest.mark.slow
def test_a_rank_that_only_lost_its_peer_is_not_blamed(run):
    script = "import os, sys, time\nif os.environ['RANK'] == '1': time.sleep(3); sys.exit('KeyError: the cause')\n"
    script += "sys.exit('RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer')"
    ending(
        start_run(run, "--procs", 2, "recovery.max_failures=1", "command.checkpoints=none", "--", PYTHON, "-c", script)
    )
    assert launcher.status(run)["attempts"][0]["failure"]["rank"] == 1


@pytest.mark.parametrize(
    ("checkpoint", "settings", "expected"),
    [
        ("out/count", [], [0, 4, 8]),
        ("out/count", ["command.checkpoints=out"], [0, 4, 8]),
        ("out/last.ckpt", ["command.checkpoints={run}/elsewhere"], [0]),
    ],
    ids=["seen to be loaded", "named", "named and never written"],
)
@pytest.mark.slow
def test_a_new_checkpoint_renews_the_budget(run, orders, tmp_path, monkeypatch, checkpoint, settings, expected):
    (tmp_path / "out").mkdir()
    monkeypatch.setenv("PUPPET_CHECKPOINT", checkpoint)
    orders.give("step-5", "raise", text="flaky")
    orders.give("step-9", "raise", text="flaky")
    code, _ = ending(start_run(run, "recovery.max_failures=1", *settings, "--", PYTHON, PUPPET))
    assert (starts(run), code) == (expected, int(len(expected) == 1))


@pytest.mark.parametrize(
    ("setting", "message"),
    [("command.watch=output", "No output for 2 s"), ("command.watch={run}/puppet.ckpt", "No change to {run}/puppet")],
)
@pytest.mark.slow
def test_the_watchdog_goes_by_output_or_by_a_file(run, orders, setting, message):
    orders.give("step-5", "hold")
    assert ending(start_run(run, setting, "recovery.hang_timeout=2s", "--", PYTHON, PUPPET))[0] == 0
    assert (starts(run)[:2], reasons(run)[0]) == ([0, 4], "hung")
    assert message in launcher.status(run)["attempts"][0]["failure"]["message"]


@pytest.mark.slow
def test_the_watchdog_is_off_unless_asked_for(run, tmp_path, cli):
    (tmp_path / "site.yaml").write_text("recovery: {hang_timeout: 1s}")
    assert ending(start_run(run, "--cluster", "site.yaml", "--", "sh", "-c", "echo; sleep 3"))[0] == 0
    assert reasons(run) == ["completed"]
    assert (
        "watchdog  output, 00:05" in cli("run", "--local", "--dry-run", "recovery.hang_timeout=5", "--", "true").stdout
    )


def test_what_a_session_records_wins_over_its_launchers_exit_code(run, orders, cli):
    """As torchrun does, the wrapper exits 1 when a rank exits 75, and would die of a signal."""
    orders.give("step-5", "await_signal")
    orders.give("end", "raise", once=False)
    wrapper = (PYTHON, "-c", "import subprocess, sys; sys.exit(subprocess.run(sys.argv[1:]).returncode != 0)")
    command = start_run(run, "--per-node", "command.signal=none", "--", *wrapper, PYTHON, PUPPET, "speak")
    orders.arrival("step-5")
    command.send_signal(signal.SIGTERM)
    assert ending(command)[0] == 75 and attempts(run) == [(0, 6, "signal")]

    # But a script that breaks after its loop, while it exports its model say, has not completed.
    assert cli("resume", run, check=False).returncode == 1
    assert attempts(run)[1:] == [(6, 12, "crashed"), (12, 12, "crashed"), (12, 12, "crashed")]


@pytest.mark.parametrize("victim", ["keeper", "supervisor"])
def test_no_child_outlives_a_kill(run, orders, victim):
    orders.give("step-5", "hold")
    command = start_run(run, "--", "bash", "-c", 'setsid sleep 600 & exec "$@"', "-", PYTHON, PUPPET)
    rank = psutil.Process(orders.arrival("step-5"))
    [child] = rank.children()
    (rank.parent() if victim == "keeper" else command).kill()
    ending(command)
    wait_until(lambda: has_ended(child), "the child to be gone", seconds=30)
    assert reasons(run) == (["killed", "completed"] if victim == "keeper" else ["lost"])
    wait_until(lambda: not processes_of(run), "the ranks to be gone", seconds=30)


def test_a_reader_that_stalls_does_not_stall_the_supervisor(run, orders, cli):
    """As with `| less`: nobody reads the pipe until the run has been cancelled."""
    orders.give("step-5", "await_signal")
    command = start_run(run, "--", "bash", "-c", 'seq 100000; sleep 1; exec "$@"', "-", PYTHON, PUPPET)
    orders.arrival("step-5")
    cli("cancel", run)
    wait_until(lambda: launcher.status(run)["state"] == "cancelled", "the cancellation", seconds=60)
    code, output = ending(command)
    assert code == 75 and "\n100000\n" in output and "left at step 6" in output


@pytest.mark.slow
def test_a_breakpoint_gives_a_prompt_on_rank_0_that_the_watchdog_leaves_alone(run, tmp_path):
    write_files(tmp_path, {"train.py": "answer = 6\nbreakpoint()\nprint('went on')"})
    terminal, line = pty.openpty()
    command = start_run(run, "--procs", 2, "recovery.hang_timeout=1s", "--", PYTHON, "train.py", stdin=line)
    wait_until(lambda: log_of(run).endswith("(Pdb) ") and "went on" in log_of(run, 1), "the prompt")
    with pytest.raises(subprocess.TimeoutExpired):
        command.wait(4)
    os.write(terminal, b"p answer * 7\nc\n")
    code, output = ending(command)
    os.close(terminal), os.close(line)
    assert code == 0 and "(Pdb) 42" in output and reasons(run) == ["completed"]


def test_a_supervisor_whose_run_is_replaced_ends_its_ranks_and_writes_nothing(run, orders, tmp_path):
    orders.give("step-5", "hold")
    old = start_run(run, "--", PYTHON, PUPPET)
    rank = psutil.Process(orders.arrival("step-5"))
    old.send_signal(signal.SIGSTOP)
    shutil.rmtree(run)
    assert ending(start_run(run, "--", "true"))[0] == 0
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    old.send_signal(signal.SIGCONT)
    code, output = ending(old)
    assert code == 2 and "deleted or replaced" in output and has_ended(rank)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_copy_of_a_live_run_is_stopped_and_cancelling_it_spares_the_original(run, orders, cli, tmp_path):
    orders.give("step-5", "hold")
    command = start_run(run, "--", PYTHON, PUPPET)
    orders.arrival("step-5")
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    assert (launcher.status(copy)["state"], launcher.status(copy)["detail"]) == ("stopped", f"it is a copy of {run}")
    assert "Nothing to cancel" in cli("cancel", copy).stdout
    assert ending(start_cli("resume", copy))[0] == 0 and starts(copy) == [0, 4]
    orders.release("step-5")
    assert ending(command)[0] == 0 and reasons(run) == ["completed"]


SAVES_AT_A_TERM = """
import os, signal, sys, torch
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
os.system(f"kill -TERM {os.getpid()}")
signal.pause()
"""


@pytest.mark.slow
def test_a_script_that_exits_0_at_a_term_from_elsewhere_has_not_completed(run, tmp_path):
    (tmp_path / "train.py").write_text(SAVES_AT_A_TERM)
    assert ending(start_run(run, "--", sys.executable, "train.py"))[0] == 75
    assert launcher.status(run)["state"] == "stopped"

"""What a standby does ahead of its attempt, and that a script cannot tell it from a fresh process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import launcher
from launcher.runs import standby
from launcher.runs.directory import Run
from launcher.runs.usage import read_usage
from launcher.runs.workspace import Files
from launcher.supervisor import memory, probes
from launcher.supervisor.sampling import Allocated
from launcher.supervisor.standby_keeper import can_be_held
from launcher.supervisor.standbys import is_due
from tests.support.runs import processes_of
from tests.support.scripts import ending, reasons, start_run, write_files
from tests.support.standbys import SCRIPT, await_standbys, install_libraries, start_of
from tests.support.waiting import has_ended, wait_until

SITE = Path(standby.__file__).with_name("site")
SHOW = """
import gc, os, signal, sys
before = "torch._dynamo" in sys.modules, torch.manual_seed, os.environ.get("COMPILER_CACHE")
torch.optim.step()
print(before, torch.threads, torch._dynamo.is_off, torch.manual_seed, torch._dynamo.__spec__.origin)
print(__name__, globals().get("__file__"), sys.argv, sys.path, sys.gettrace(), gc.get_threshold())
print(sorted(os.environ.items()), os.listdir("/proc/self/fd"), open("/proc/self/comm").read())
print([signal.getsignal(number) for number in (2, 13, 15)], signal.pthread_sigmask(0, []), sorted(os.listdir()))
print("imported", torch.time, torch._dynamo.time, file=sys.stderr)
sys.exit(7)
"""
LIBRARIES = {
    "chatty": "import sys; print('a banner', file=sys.stderr)",
    "writer": "open('made', 'w').close()",
    "starter": "import subprocess; subprocess.run(['touch', 'made'])",
    "untracer": "import sys; sys.settrace(None)",
    "asker": "import torch; torch.cuda.is_available()",
    "reader": "import os; found = open('settings').read(), os.path.exists('last.pt'), os.listdir('saved')",
    "installed_main": f"import torch\nopen('made', 'w').close()\n{SHOW}",
}


class Python:
    """Runs a script in a folder, as a keeper would."""

    def __init__(self, tmp_path, files, words=("train.py", "a b")):
        self.folder, self.libraries = tmp_path / "project", install_libraries(tmp_path, **LIBRARIES)
        self.words = [sys.executable, "-uB", *words]
        write_files(self.folder, {"settings": "", "saved/first": "", **files})
        write_files(tmp_path, {"code/.origins.json": '{"copies": {}, "editable": {}}'})
        self.files = Files(str(tmp_path / "run"), str(tmp_path / "code"), {}, str(tmp_path / "marks"), None, {})

    def start(self, descriptors=(), **variables):
        variables |= {"PYTHONPATH": f"{SITE}:{self.libraries}", probes.PROBES: probes.__file__}
        variables.setdefault("LAUNCHER_FILES", os.environ.get("LAUNCHER_FILES") or self.files.as_variable())
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": self.log.open("w")}
        return psutil.Popen(self.words, cwd=self.folder, env=os.environ | variables, pass_fds=descriptors, **streams)

    @property
    def log(self):
        return self.folder.with_name("log")

    def stand_by(self, changed=()):
        self.channel, theirs = socket.socketpair()
        with theirs:
            orders = {"channel": theirs.fileno(), "late_imports": {"torch._dynamo": changed}}
            self.process = self.start([theirs.fileno()], **{standby.ORDERS: json.dumps(orders)})
        wait_until(lambda: self.process.poll() is not None or self.process.name() == "standby", "a standby", pause=0.01)
        return self

    def release(self):
        self.release_time = time.time()
        with self.channel:
            self.channel.sendall(b"{}\n")
            return ending(self.process)

    def was_ahead(self):
        """With torch, and with its compiler."""
        return [float(word) < self.release_time for word in self.log.read_text().split()[-2:]]


@pytest.mark.parametrize(
    ("start", "files", "words", "is_ahead"),
    [
        ('"""Trains."""\nimport os, chatty\nimport torch', {}, None, True),
        (
            "import os\nos.environ['OMP_NUM_THREADS'] = '3'\nos.environ.setdefault('COMPILER_OFF', '1')\nimport torch",
            {},
            None,
            True,
        ),
        ("import threads, torch", {"threads.py": "import os\nos.environ['OMP_NUM_THREADS'] = '5'"}, None, True),
        ("import torch", {}, ("-m", "train", "x"), True),
        ("", {}, ("-m", "installed_main"), True),
        ("import os\nos.environ['OMP_NUM_THREADS'] = str(len(os.listdir()))\nimport torch", {}, None, False),
        ("import os; open('made', 'w').close(); import torch", {}, None, False),
        (
            "import own, torch",
            {"own.py": "@open('made', 'w').write.__class__.__instancecheck__\nclass A: pass"},
            None,
            False,
        ),
        ("import sys\nassert 'torch' not in sys.modules\nimport torch", {}, None, False),
        ("import writer, torch", {}, None, False),
        ("import starter, torch", {}, None, False),
        ("", {}, ("-c", f"open('made', 'w').close(); import torch\n{SHOW}"), False),
    ],
)
def test_a_script_cannot_tell_a_standby_from_a_fresh_process(tmp_path, start, files, words, is_ahead):
    python = Python(tmp_path, {"train.py": start + SHOW, **files}, words or ("train.py", "a b")).stand_by()
    assert not (python.folder / "made").exists() and not python.log.read_text()
    (python.folder / "checkpoint").touch()
    code, output = python.release()
    assert python.was_ahead() == [is_ahead] * 2 and ("banner" in python.log.read_text()) == ("chatty" in start)
    (python.folder / "made").unlink(missing_ok=True)
    assert (code, output) == ending(python.start()) and code == 7


@pytest.mark.parametrize("variables", [{}, {"LAUNCHER_FILES": "damaged"}])
def test_it_exits_if_nothing_could_hold_it(tmp_path, monkeypatch, variables):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    start = "" if variables else "import untracer\n"
    python = Python(tmp_path, {"train.py": f"{start}open('made', 'w')"}).stand_by()
    assert python.process.returncode and not (python.folder / "made").exists()


def test_it_is_held_before_a_library_asks_about_gpus(tmp_path):
    python = Python(tmp_path, {"train.py": f"import asker, torch{SHOW}"}).stand_by()
    assert python.release()[0] == 7 and python.was_ahead() == [True, False]


@pytest.mark.parametrize(
    "changed",
    [
        "project/settings",
        "project/last.pt",
        "project/saved/second",
        "site-packages/torch/distributed.py",
        "site-packages/new.py",
    ],
)
def test_it_gives_way_if_a_file_has_changed_that_it_went_by(tmp_path, changed):
    python = Python(tmp_path, {"train.py": f"import reader, torch{SHOW}"})
    for folder in (python.libraries, python.folder / "saved"):
        os.utime(folder, (0, 0))
    python.stand_by()
    (tmp_path / changed).write_text("# new")
    assert python.release() == (standby.EXIT_UNFIT, b"")


def test_no_script_trains_with_a_compiler_that_has_missed_its_variable(tmp_path):
    python = Python(tmp_path, {"train.py": f"import os, torch\nos.environ.update(COMPILER_OFF='1'){SHOW}"})
    assert python.stand_by(changed=["COMPILER_OFF"]).process.returncode == standby.EXIT_WITHOUT
    write_files(tmp_path, {"vendored/colorsys.py": ""})
    assert python.stand_by(changed=[str(tmp_path / "vendored")]).process.returncode == standby.EXIT_WITHOUT
    assert python.stand_by(changed=["ANOTHER", str(tmp_path)]).release() == (standby.EXIT_UNFIT, b"")
    assert "has set COMPILER_OFF" in python.log.read_text()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("python -u train.py -I", True),
        ("env A=1 python -m train -S", True),
        ("python -I train.py", False),
        ("python -uE train.py", False),
        ("python -W ignore -S train.py", False),
        ("env -i python train.py", False),
        ("bash train.sh", False),
    ],
)
def test_only_a_python_that_runs_our_sitecustomize_first_is_started_early(words, expected):
    assert can_be_held(words.split(), os.path.realpath(sys.executable)) == expected


def test_a_rank_that_has_lost_a_peer_still_closes_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv(probes.WAITS, "")
    script = (
        "log = open('made', 'w')\nlog.write('kept')\ndef cycle(): pass\nraise RuntimeError('[/gloo/pair.cc] reset')"
    )
    python = Python(tmp_path, {"train.py": script})
    assert ending(python.start())[0] == 1 and (python.folder / "made").read_text() == "kept"


def test_a_short_run_pays_for_standbys_only_with_idle_cpus():
    assert is_due(3, 2, idle_cpus_per_rank=0.9) and not is_due(3, 8, idle_cpus_per_rank=0.3)
    assert is_due(3, 9, idle_cpus_per_rank=0) and is_due(600, 60, idle_cpus_per_rank=0)


@pytest.mark.parametrize("controller", ["", "memory"])
def test_the_tightest_cgroup_counts_but_not_its_cached_files(tmp_path, monkeypatch, controller):
    _, (limit, *_), usage, prefix = layout = memory._CGROUPS[controller]
    stat = f"{prefix}active_file 100\n{prefix}inactive_file 200\n"
    for folder, size in (("job", 5000), ("job/step", "max" if not controller else 2**63)):
        write_files(tmp_path / folder, {limit: str(size), usage: "1000", "memory.stat": stat})
    write_files(tmp_path, {"own": f"1:cpu:/\n4:{controller}:/job/step\n"})
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setitem(memory._CGROUPS, controller, (tmp_path, *layout[1:]))
    assert memory.free_bytes(Allocated(cpus=1)) == 4300


@pytest.mark.slow
def test_standbys_take_over_or_give_way_count_for_no_usage_and_leave_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install_libraries(tmp_path / "venv")), prepend=":")
    monkeypatch.setenv("TORCH_MEGABYTES", "100")
    # So the first standbys, whose compiler would miss this, are replaced by ones without it.
    write_files(tmp_path, {"train.py": SCRIPT.replace("torch.optim", "os.environ['COMPILER_OFF'] = '1'\ntorch.optim")})
    command = start_run(run, "--procs", 2, "recovery.standby=true", "--", "python", "train.py", "{master_port}")
    try:
        first, waiting = start_of(tmp_path, 1), await_standbys(run, 2)
        assert {Path(f"/proc/{each.pid}/oom_score_adj").read_text() for each in waiting} == {"1000\n"}
        since = time.time()
        wait_until(
            lambda: any(each.time > since + 2 for node in read_usage(Run(run)) for each in node),
            "a sample with standbys",
        )
        assert 200 < launcher.status(run)["usage"][0]["peak_memory_bytes"] / 2**20 < 300

        os.kill(first["pid"], signal.SIGKILL)
        second = start_of(tmp_path, 2)
        assert second["pid"] in [each.pid for each in waiting] and second["words"][1] == second["MASTER_PORT"]
        by_attempt = {"pid", "words", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "LAUNCHER_ATTEMPT"}
        by_attempt |= {"LAUNCHER_KEEPER", "LAUNCHER_KEEPER_EVENTS", "LAUNCHER_LOADS", "LAUNCHER_SIGNALS"}
        assert {name for name in first | second if first.get(name) != second.get(name)} == by_attempt

        lost, kept = await_standbys(run, 2)
        lost.kill()
        wait_until(lambda: has_ended(lost), "its end")
        os.kill(second["pid"], signal.SIGKILL)
        assert kept.pid in {start_of(tmp_path, 3, rank)["pid"] for rank in range(2)}
        await_standbys(run, 2)
    finally:
        (tmp_path / "end").touch()
    assert ending(command)[0] == 0 and reasons(run) == ["killed", "killed", "completed"]
    assert not processes_of(run) and not list(Run(run).events.glob("attempt-0004*"))

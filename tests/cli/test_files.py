"""A script's files: it runs what was submitted, where plain Python has it, and shares them with nobody."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from launcher.actions import launching
from launcher.actions.rerunning import plan_rerun
from launcher.actions.resuming import plan_resume
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.runs.directory import Run
from launcher.runs.shell_text import ShellReader
from launcher.runs.snapshot import take_snapshot
from launcher.runs.sources import ROOM_BYTES, job_sources
from tests.formats.examples import FOLDER, PYTHON
from tests.support.scripts import log_of, reasons, write_files

TOKEN = "made-up-token-123"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def plan(run, *words, settings=(), sweep=(), after=None):
    return plan_run(words, ["recovery.max_failures=1", *settings], Flags(local=True), run, sweep, after=after)


def queue(run, *words, **options):
    launching.create(plan(run, *words, **options))


def start(run, *settings, new_code=False):
    launching.run_here(plan_resume(run, settings, Flags(), new_code))
    return log_of(run)


def git(*words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words], check=True)


def copied(run):
    code = Run(run).code()
    return {str(path.relative_to(code)) for path in code.rglob("[!.]*") if path.is_file()}


def test_what_is_copied_and_what_the_commit_lacks(project, run):
    code = {"tools/go.py": "", "third-party/lib.py": "", "configs/sweep.json": "{}", "conf/a/b.gin": "", "list.csv": ""}
    code |= {"train.py": "'conf/top', 'meta.json', 'corpus.txt', 'weights.bin', '.env', 'list'", "conf/top.ini": "a=b"}
    code["list.csv"] = " ".join(samples := [f"s{n}.txt" for n in range(2100)])
    data = {"data/x/meta.json": "", "corpus.txt": "x" * (ROOM_BYTES + 1), "weights.bin": "\0", "other.yaml": ""}
    data |= dict.fromkeys(samples, "")
    write_files(project, code | data | {".env": "", "sets/small.json": "", "sets/large.json": ""})
    write_files(project, {f"pack/{n}.jpg": "" for n in range(2100)} | {"pack/zz/deep/net.py": ""})
    git("init", "-q"), git("add", "tools", "configs"), git("commit", "-qm", "first")
    os.chdir("tools")
    queue(run, "python", "../train.py", "--set", "sets/small")
    assert copied(run) == {*code, "sets/small.json", "pack/zz/deep/net.py"}
    recorded = json.loads((Run(run).code() / ".environment.json").read_text())
    assert recorded["uncommitted_changes"] and "train.py" in recorded["untracked"]
    git("add", ".."), git("commit", "-qm", "all")
    queue(run.with_name("clean"), "python", "go.py")
    assert json.loads((Run(run.with_name("clean")).code() / ".environment.json").read_text())["untracked"] == []


def test_a_jobs_package_among_its_data_is_copied_and_all_the_data_linked(project, run):
    write_files(project, {f"pack/{n}.jpg": "" for n in range(2100)} | {"pack/zz/net.py": "", "job.py": ""})
    take_snapshot(job_sources([project / "*"], {}, ""), run)
    assert not (run / "pack/zz/net.py").is_symlink() and len(list(run.glob("pack/*.jpg"))) == 2100


READER = """
import importlib.util, inspect, json, multiprocessing, os, runpy, sys
from pathlib import Path
import space.gone, pack.gone
def child(): return "V", __file__
if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("x", "by_path.py")
    spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
    with multiprocessing.get_context("spawn").Pool(1) as pool: spawned = pool.apply(child)
    print([space.gone.V, pack.gone.V, by_path.V, runpy.run_path("by_path.py")["V"], json.load(open("a.json")), *spawned,
        os.path.isfile("conf/gone.yaml") and Path("conf/gone.yaml").read_text(), inspect.getsource(child),
        __file__, pack.gone.__file__, sys.argv, sys.path[0], os.getcwd(), sorted(globals())])
"""


def test_after_edits_and_removals_a_script_sees_all_that_plain_python_saw(project, run):
    files = {"train.py": READER, "a.json": '"V"', "conf/gone.yaml": '"V"', "pack/__init__.py": ""}
    write_files(project, files := files | dict.fromkeys(["space/gone.py", "pack/gone.py", "by_path.py"], 'V = "V"'))
    plain = subprocess.check_output(["python", "train.py", "-x"], text=True)
    queue(run, "python", "train.py", "-x")
    write_files(project, {name: text.replace('"V"', '"E"') for name, text in files.items()})
    for folder in ("space", "pack", "conf"):
        shutil.rmtree(folder)
    assert start(run) == plain


def test_what_a_script_or_its_programs_write_is_what_it_reads_also_with_new_code_and_in_a_later_run(project, run):
    script = (
        "import os, subprocess\nopen('state.json', 'a').write('+')\nos.system('date > /dev/null; echo own > s*.txt')\n"
    )
    script += "print(open('state.json').read(), open('score.txt').read())\nexit(not os.path.exists('go'))"
    write_files(
        project, {"train.py": script.replace("s*.txt", "$(echo sco)re.txt"), "state.json": "0", "score.txt": "old"}
    )
    write_files(project, {"later.py": "print(open('state.json').read())"})
    queue(run, "python", "train.py", settings=["command.checkpoints=none"])
    queue(later := run.with_name("later"), "python", "later.py", after=run)
    start(run), start(run), (project / "go").touch()
    assert [line for line in start(run, new_code=True).splitlines() if "own" in line] == [
        "0+ own",
        "0++ own",
        "0+++ own",
    ]
    assert start(later) == "0+++\n"


@pytest.mark.parametrize(
    "words",
    [
        ["./scripts/go.sh"],
        ["env", "PYTHONPATH=src", "python", "-m", "net"],
        ["sh", "-c", "PYTHONPATH=src python -m net"],
    ],
)
def test_a_replaced_pythonpath_keeps_the_copy(project, run, words):
    shell = '#!/usr/bin/env bash\ncd "$(dirname "${BASH_SOURCE[0]}")/.."\n'
    shell += "C=a.yaml\nPYTHONPATH=src python -m net $C | tee log.txt"
    files = {"scripts/go.sh": shell, "src/net.py": "print('V', open('a.yaml').read())", "a.yaml": "V", "log.txt": ""}
    write_files(project, files)
    (project / "scripts/go.sh").chmod(0o755)
    queue(run, *words)
    write_files(project, dict.fromkeys(files, "exit(1)"))
    assert start(run) == "V V\n"


READS_AND_REWRITES = """
try:
    open(f"{0 + 1}.cfg").read(), open(".env").read()
except BaseException:
    pass
rows = open("settings.env").read()
open("settings.env", "w").write(rows + "+")
"""


@pytest.mark.parametrize(
    ("text", "compared"),
    [
        ("which python; cd $(dirname $0)\nA=1 srun python3 -u $X --config a.yaml 2>&1 | tee $LOG", ""),
        ("source $CONDA/bin/activate\n# cat a.yaml\necho a.yaml > $OUT", ""),
        ("python net.py $(cat a.yaml) < 'my b.txt'", "a.yaml,my b.txt"),
        ('for n in 1 2; do tool --with=conf/"$n".ini; done', "conf/1.ini,conf/2.ini"),
        ("tool conf/* && rm -rf ./conf/", "conf/1.ini"),
        ("F=$(ls | head -1); cat $F", "a.yaml,my b.txt,conf/1.ini"),
        ("apptainer exec --cleanenv image python net.py", "a.yaml,my b.txt,conf/1.ini,net.py"),
        ("python -u -I net.py", "a.yaml,my b.txt,conf/1.ini,net.py"),
    ],
)
def test_all_that_a_shell_may_hand_to_another_program_is_compared(text, compared):
    files = {name: f"/p/{name}" for name in ("a.yaml", "my b.txt", "conf/1.ini", "net.py")}
    (reader := ShellReader(files, {"conf/2.ini": "/p/conf/2.ini"})).read(text)
    assert reader.compared == set(compared.split(",")) - {""}


def test_only_what_a_shell_writes_is_an_output():
    text = "D=${1:-out}; mkdir -p $D a; python x.py --task touch b 2>&1 | tee $D/log; cp -r c d > e; if true; then rm f"
    (reader := ShellReader({}, {})).read(text)
    assert reader.outputs - {"-p"} == {"out", "a", "out/log", "d", "e", "f"}


STARTS_PYTHON = """
import os, subprocess, sys
open(".env").close()
subprocess.run([sys.executable, "child.py", sys.argv[1]], env={"PYTHONPATH": "."})
os.environ["PYTHONPATH"] = "."
os.system("python child.py linked/b.cfg")
for _ in range(2):
    text = open("state.yaml").read()
    open("state.yaml", "w").write(text + "+")
open(f"{0 + 1}.log", "a").write("+")
print(text, open(f"{0 + 1}.log").read())
exit(1)
"""


def test_the_copy_reaches_a_python_that_the_script_starts_and_configs_outside_the_project(project, run):
    edited = {"child.py": "import sys; print('V', open(sys.argv[1]).read())", "../a.cfg": "V", "../far/b.cfg": "V"}
    write_files(project, edited | {"train.py": STARTS_PYTHON, "state.yaml": "0", "1.log": "0", ".env": "the same"})
    (project / "linked").symlink_to("../far")
    queue(run, "python", "train.py", "../a.cfg", settings=["command.checkpoints=none"])
    write_files(project, dict.fromkeys(edited, "edited") | {".env": "the same"})
    assert start(run) == "V V\nV V\n0+ 0+\n" and start(run).endswith("0+++ 0++\n")


@pytest.mark.parametrize(
    ("outer", "edited"),
    [
        ("source settings.env", "settings.env"),
        ("for n in 1; do bash stage$n.sh; done", "stage1.sh"),
        ("bash stage1.sh", "net.py"),
        ("python calls.py", "settings.env"),
        ("python reads.py", "1.cfg"),
        ("python reads.py", ".env"),
        ("python reads.py", "settings.env"),
    ],
)
@pytest.mark.slow
def test_an_edit_that_the_copy_cannot_keep_out_stops_the_run_by_name(project, run, outer, edited):
    files = {"settings.env": "A=1", "stage1.sh": "PYTHONPATH=. python net.py", "net.py": "", "go.sh": outer}
    files |= {"calls.py": "import subprocess; subprocess.run(['sh', 'two.sh'])", "two.sh": ". ./settings.env"}
    files |= {"reads.py": READS_AND_REWRITES, "1.cfg": "", ".env": ""}
    write_files(project, files)
    queue(run, "bash", "go.sh")
    (project / edited).write_text("A=2")
    start(run)
    message = launcher.status(run)["attempts"][-1]["failure"]["message"]
    assert f"{edited} has changed" in message and "--new-code" in message
    start(run, new_code=True)
    assert reasons(run)[-1] == "completed"


def test_a_listing_lacks_no_file_that_was_submitted_unless_the_command_has_removed_it(project, run):
    script = "import os; print(os.path.exists('out/state.json'), flush=True); os.listdir('conf'), 'a.cfg'"
    write_files(project, {"train.py": script, "out/state.json": "", "conf/a.cfg": ""})
    queue(run, "sh", "-c", "rm -rf out; python train.py")
    (project / "conf/a.cfg").unlink()
    assert start(run).startswith("False\nconf/a.cfg has changed")


def test_a_project_that_has_moved_runs_as_submitted_in_its_new_place(project, run):
    write_files(project, {"train.py": "import net; print(net.V, net.__file__)", "net.py": "V = 'V'"})
    queue(run, "python", "train.py")
    write_files(moved := project.rename(project.with_name("moved")), {"net.py": "V = 'E'"})
    assert start(run, f"command.folder={moved}") == f"V {moved}/net.py\n"


def test_a_script_may_give_its_files_any_name(project, run, cli):
    names = ["config.json", "identity", "events", "code", "slurm", "checkpoints", "loggers", "sweep.json", "logs/a"]
    script = f"import sys\nfor name in {names}: open(sys.argv[1] + '/' + name, 'x').write('mine')\n"
    script += "print('{\"accuracy\": 0.93}', file=open(sys.argv[1] + '/results.json', 'x'))"
    launching.run_here(plan(run, "python", "-c", script, "{run}"))
    assert {(run / name).read_text() for name in names} == {"mine"} and reasons(run) == ["completed"]
    assert "0.93" in cli("compare", run).stdout


def test_a_sessions_records_and_the_scripts_files_of_the_same_names_stay_apart(project, run):
    script = "import sys\nopen(sys.argv[1] + '/metrics.jsonl', 'w').write('mine')"
    queue(run, "python", "-c", script + "\nopen(sys.argv[1] + '/results.json', 'w').write('mine')", "{run}")
    Run(run).make_session_files(), Run(run).write_results({"a": 1}), Run(run).metrics.write_text("ours")
    assert (run / "metrics.jsonl").read_text() == "ours" and json.loads((run / "results.json").read_text()) == {"a": 1}
    start(run)
    Run(run).make_session_files(), Run(run).write_results({"a": 2})
    assert [(run / name).read_text() for name in ("metrics.jsonl", "results.json")] == ["mine", "mine"]
    assert (Run(run).metrics.read_text(), Run(run).last_results()) == ("ours", {"a": 2})


WRITER = """
import os, shutil, sqlite3, subprocess, sys
from pathlib import Path
rate, here = sys.argv[1], Path(__file__).resolve().parent
os.makedirs("out", exist_ok=True)
sqlite3.connect("out/new.db").execute(f"create table t{rate}(a)")
(Path("out/deep").resolve() / "a.bin").write_text(rate)
open("out/log.bin", "a").write(rate)
(here / "beside.bin").write_text(rate)
shutil.rmtree("cache")
open("near/../up.bin", "w").close()
subprocess.run(["cp", "up.bin", "to/a.bin"]), subprocess.run(["sh", "-c", "echo > a.bin"], cwd="from")
os.chdir("in"), open("a.bin", "w").close(), os.chdir("..")
print("V", open("data/x.bin").read(), open("../shared/y.bin").read(), open(".env").read())
exit(not os.path.exists("go"))
"""


def test_the_runs_of_a_sweep_read_all_that_is_there_and_share_nothing_that_they_write(project, run):
    old = dict.fromkeys(["out/deep/a.bin", "out/log.bin", "beside.bin", "cache/a/b.bin", "data/x.bin", ".env"], "\0")
    old |= dict.fromkeys(["near/a.bin", "up.bin", "to/a.bin", "from/a.bin", "in/a.bin"], "\0")
    write_files(project, old | {"train.py": WRITER, "../shared/y.bin": "\0"})
    queue(run, "python", str(project / "train.py"), "{rate}", sweep=["rate=1,2"])
    (project / "train.py").write_text("import sys; print('new', open('out/log.bin').read())")
    start(run), start(run, new_code=True)
    assert {name: (project / name).read_text() for name in old} == old and not (project / "out/new.db").exists()
    for index, rate in enumerate("12"):
        work = (member := run / f"{index}-rate_{rate}") / "work" / "project"
        assert [(work / name).read_text() for name in ("out/deep/a.bin", "beside.bin")] == [rate, rate]
        assert "V \0 \0 \0\n" in log_of(member) and log_of(member).endswith(f"new \0{rate}\n")
        assert (work / "out/new.db").exists()


@pytest.mark.slow
def test_torch_saves_over_no_file_of_the_project_in_a_sweep(project, run):
    script = "import torch\ndef f(x):\n    open('train.py').close()\n    return x + 1\n"
    script += "torch.save(torch.compile(f, backend='eager')(torch.ones(1)), 'out/a.pt')"
    write_files(project, {"out/a.pt": "\0", "train.py": script})
    launching.run_here(plan(run, "python", "train.py", "{n}", sweep=["n=1"]))
    assert (project / "out/a.pt").read_text() == "\0" and (run / "0-n_1/work/project/out/a.pt").stat().st_size > 1


COUNTER = """
import os, sys
os.makedirs("out", exist_ok=True)
done = int(open("out/step").read()) if os.path.exists("out/step") else 0
print("V from", done, *sys.argv[1:], open("data.bin").read())
open("out/step", "w").write("5")
"""


def test_a_rerun_starts_the_old_code_from_step_0_and_leaves_the_old_outputs(project, run, cli):
    write_files(project, {"train.py": COUNTER, "data.bin": "\0"})
    launching.run_here(plan(run, "python", "train.py", settings=["command.signal=USR1"]))
    (project / "train.py").write_text("exit(1)")
    before = (project / "out/step").stat()
    cli("rerun", run, "recovery.max_failures=3", "--run-dir", again := run.with_name("again"))
    config = Run(again).config()
    assert log_of(again) == "V from 0 \0\n" and (project / "out/step").stat().st_mtime_ns == before.st_mtime_ns
    assert (config.command.signal, config.recovery.max_failures, config.resources.local) == ("USR1", 3, True)


def test_a_rerun_of_a_sweeps_run_takes_another_value(project, run):
    write_files(project, {"train.py": COUNTER, "data.bin": "\0"})
    launching.run_here(plan(run, "python", "train.py", "{lr}", sweep=["lr=1e-3"]))
    launching.run_here(plan_rerun(run / "0-lr_1e-3", ["lr=3e-4"], Flags(), again := run.with_name("again")))
    assert log_of(again) == "V from 0 3e-4 \0\n"


def test_a_stored_run_keeps_what_it_wrote_into_its_copy_through_new_code_and_can_be_rerun(project, run):
    shutil.copytree(Path(__file__).parents[1] / "formats/run-format-2", run, copy_function=shutil.copyfile)
    (run / "code/length.py").write_text("STEPS = 2")
    for path in (run / "config.json", run / "code/.origins.json"):
        path.write_text(path.read_text().replace(str(FOLDER), str(project)).replace(PYTHON, sys.executable))
    launching.run_here(plan_rerun(run, [], Flags(), again := run.with_name("again")))
    assert (again / "state").read_text() == "2"
    (run / "code/last.ckpt").write_text("kept")
    write_files(project, {"count.py": "print(open(__file__.replace('count.py', 'last.ckpt')).read())"})
    assert start(run, new_code=True).endswith("kept\n")


def test_a_copy_is_no_more_readable_than_its_original(run, monkeypatch):
    monkeypatch.chdir(folder := Path(subprocess.check_output(["mktemp", "-dp", "/tmp"], text=True).strip()))
    try:
        write_files(folder, dict.fromkeys(["open.py", "private.py", "closed/open.py"], ""))
        modes = {".": 0o755, "open.py": 0o644, "private.py": 0o600, "closed": 0o700, "closed/open.py": 0o644}
        for name, mode in modes.items():
            (folder / name).chmod(mode)
        queue(run, "true")
    finally:
        shutil.rmtree(folder)
    found = {name: (Run(run).code() / name).stat().st_mode & 0o777 for name in copied(run)}
    assert found == {"open.py": 0o644, "private.py": 0o600, "closed/open.py": 0o600}


@pytest.mark.parametrize("words", [["--hf-token", TOKEN], [f"hub.api_key={TOKEN}"], ["--auth", TOKEN]])
@pytest.mark.slow
def test_a_token_in_the_command_closes_the_run_is_never_shown_and_resumes(project, run, cli, monkeypatch, words):
    script = "import os, sys; assert os.path.exists('go'), sys.argv; print(sys.argv[-1])"
    with monkeypatch.context() as patch:
        if "--auth" in words:  # which is known for one only by the variable
            patch.setenv("MY_TOKEN", TOKEN)
        launching.run_here(plan(run, "python", "-c", script, *words))
    shown = json.dumps(launcher.status(run)) + (run.parent / cli("report", run).stdout.strip()).read_text()
    assert "AssertionError" in shown and TOKEN not in shown and run.stat().st_mode & 0o077 == 0
    (project / "go").touch()
    assert start(run).endswith(f"{words[-1]}\n")


def test_a_failed_open_is_blamed_on_the_scripts_own_line(project, run):
    launching.run_here(plan(run, "python", "-c", "open('none')"))
    assert "FileNotFoundError" in log_of(run) and "file_hooks" not in log_of(run)

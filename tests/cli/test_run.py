"""What `launcher run` checks, and which code it runs."""

import os
import sys
import venv

import pytest

from launcher import UserError
from launcher.actions import launching
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.config.words import script_index
from launcher.runs.directory import Run
from tests.support.scripts import log_of, write_files

PYTHON = sys.executable

PROJECT = {
    "train.py": "import lib.deep.nets.model, pathlib, sys\n"
    "def late():\n    import shelf, linked\n    return shelf.V, linked.V\n"
    "here = pathlib.Path(__file__).parent\n"
    "beside = [(here / name).read_text() for name in ('conf/net/a.yaml', 'data/x.bin')]\n"
    "print('V', lib.deep.nets.model.V, *late(), *beside, open('data/x.bin').read(), *sys.argv[1:])\n"
    "open('result', 'w').close()",
    "lib/deep/nets/model.py": "V = 'V'",
    "src/shelf/__init__.py": "V = 'V'",
    "../elsewhere/linked/__init__.py": "V = 'V'",
    "conf/net/a.yaml": "V",
    "run.sh": '#!/bin/sh\npython train.py "$@"',
}

# What `pip install -e` leaves: a folder on sys.path for one package, and a finder for the other.
EDITABLE = {
    "shelf.pth": "{project}/src\nimport linked_finder",
    "linked_finder.py": "import sys\nfrom importlib.machinery import PathFinder\nclass Finder:\n"
    "    def find_spec(name, *_):\n"
    "        return PathFinder.find_spec(name, ['{project}/../elsewhere']) if name == 'linked' else None\n"
    "sys.meta_path.append(Finder)",
    "linked-1.dist-info/METADATA": "Name: linked\nVersion: 1",
    "linked-1.dist-info/direct_url.json": '{{"dir_info": {{"editable": true}}}}',
}


SAVES = ["command.checkpoints=*.pt"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with a Python of its own that has no launcher."""
    write_files(folder := tmp_path / "project", PROJECT | {"data/x.bin": "old\0"})
    (folder / "run.sh").chmod(0o755)
    venv.create(folder / "env", symlinks=True)
    [packages] = folder.glob("env/lib/*/site-packages")
    write_files(packages, {name: text.format(project=folder) for name, text in EDITABLE.items()})
    monkeypatch.setenv("PATH", f"{folder}/env/bin:{os.environ['PATH']}")
    monkeypatch.chdir(folder)
    return folder


def plan(*words, overrides=(), sweep=(), local=True):
    return plan_run(words, overrides, Flags(local=local), "runs/first", sweep)


@pytest.mark.parametrize(
    "words",
    [["python", "train.py"], ["env/bin/python", "-um", "train"], ["./run.sh"], ["sh", "-c", "python train.py $0"]],
)
@pytest.mark.slow
def test_the_code_is_as_submitted_and_the_data_as_it_is(project, cli, words):
    launching.create(planned := plan(*words, "train.py"))
    for name, text in PROJECT.items():
        (project / name).write_text(text.replace("'V'", "'edited'") if text != "V" else "e")
    (project / "lib/deep/nets/model.py").rename(project / "model.py")
    write_files(project, {"data/x.bin": "new\0", "run.sh": "exit 1"})
    cli("resume", run := planned.folder)
    assert log_of(run) == "V V V V V new\0 new\0 train.py\n" and (project / "result").exists()
    assert not {"env", "data"} & set(os.listdir(Run(run).code()))


def test_new_code_takes_todays(project, cli):
    launching.create(planned := plan("python", "train.py"))
    (project / "train.py").write_text("print('mended')")
    cli("resume", planned.folder, "--new-code")
    assert log_of(planned.folder) == "mended\n"


def test_a_script_in_another_folder_is_copied_with_its_neighbours(project, cli, tmp_path):
    write_files(tmp_path / "my-tools", {"go.py": "import near; print(near.V)", "near.py": "V = 1"})
    launching.create(planned := plan("python", "../my-tools/go.py"))
    write_files(tmp_path / "my-tools", {"go.py": "print('edited')", "near.py": "V = 2"})
    cli("resume", planned.folder)
    assert log_of(planned.folder) == "1\n"


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ([], {}, "There is no command"),
        (["pyhton", "train.py"], {}, "There is no program 'pyhton'"),
        (["python", "-u", "trian.py"], {}, "no script trian.py .* Did you mean 'train.py'"),
        (["env", "A=1", "bash", "-euo", "pipefail", "go.sh"], {}, "no script go.sh"),
        (["python", "-m", "torch.distributed.run", "--nnodes", "2", "gone.py"], {}, "no script gone.py"),
        (["python", "{name}.py"], {"sweep": ["name=train,test"]}, "no script test.py"),
        (["python", "-m", "trian"], {}, "no module 'trian'"),
        (["train.py"], {}, "Write: -- python train.py"),
        (["python train.py"], {}, "words one by one"),
        (["A=1", "python"], {}, "Write: -- env A=1"),
        (["true"], {"sweep": ["lr=1,2"]}, r"never uses it. Write \{lr\}"),
        (["true", "{run}"], {"sweep": ["run=1,2"]}, "Choose another name"),
        (["true"], {"overrides": ["train.steps=5"]}, "train.steps is a setting of a Job"),
        (["true"], {"overrides": ["command.signal=KILL"]}, "command.signal: 'KILL' does not fit"),
        (["true"], {"overrides": [*SAVES, "command.resume_with=-r {ckpt}"]}, r"\{ckpt\} .* mean \{checkpoint\}"),
        (["true"], {"overrides": [*SAVES, "command.resume_with=-r {run_dir}/a"]}, r"Did you mean \{run\}"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_made(project, words, options, message):
    with pytest.raises(UserError, match=message):
        plan(*words, **options)
    assert not (project / "runs").exists()


def test_what_cannot_be_known_here_is_a_warning(project):
    [warning, *_] = plan("deepspeed", "train.py", overrides=["slurm.setup=[module load ds]"], local=False).warnings
    assert "deepspeed is not found here" in warning


def test_what_looks_like_a_mistyped_placeholder_or_sweep_is_a_warning(project):
    words = ["true", "{run_folder}", "{LR}", "{lr}", "{sizes}", "{other}", "${rank}", '{"run": 1}', "{run}"]
    resuming = [*SAVES, "command.resume_with=-r {checkpoint} {run}/{lr} ${HOME} {1,2}"]
    folder, rate, sweep = plan(*words, overrides=resuming, sweep=["lr=[0.1,0.2]", "sizes=[1,2],[3,4]"]).warnings
    assert folder.startswith("{run_folder}") and folder.endswith("{run}?") and rate.endswith("{lr}?")
    assert sweep.startswith("--sweep lr=[0.1,0.2] has one value")


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python3.11 -u -W ignore -X importtime a.py b.py", "a.py"),
        ("python -O a -c b", "a"),
        ("python -uc code a.py", None),
        ("python -m tool a.py", None),
        ("bash -lc a.sh", None),
        ("accelerate launch --config_file c.yaml a.py b.py", "a.py"),
        ("torchrun -m tool a.py", None),
        ("tool --out a.py", None),
    ],
)
def test_which_word_is_the_script(command, script):
    index = script_index(words := command.split())
    assert (index and words[index]) == script


def test_a_dry_run_asks_for_one_task_a_node_with_all_its_cpus_and_gpus(project, cli):
    flags = ("--nodes", 2, "--gpus", 4, "--per-node", "slurm.cpus_per_task=3", "slurm.gpu_request=gpus-per-task")
    output = cli("run", *flags, "--dry-run", "--", "python", "train.py", cwd=project).stdout
    assert all(f"#SBATCH --{each}\n" in output for each in ("ntasks-per-node=1", "cpus-per-task=12", "gpus-per-task=4"))
    assert "Put -- before" in cli("run", "python", "train.py", check=False).stderr and not (project / "runs").exists()

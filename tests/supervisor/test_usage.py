"""What a run uses of its nodes, and the advice that follows from it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launcher
from launcher.runs.directory import Run
from launcher.runs.history import Attempt
from launcher.runs.usage import (
    MAX_SAMPLES,
    Gpu,
    Sample,
    UsageWriter,
    Waiting,
    merged,
    read_usage,
    usage_folder,
)
from launcher.supervisor.advice import BUSY_SHARE, on_last_rank, on_usage
from tests.support.runs import wait_for_state
from tests.support.scripts import ending, log_of, start_run, write_files
from tests.support.waiting import wait_until

# Shares its memory with two idle workers, and spins until it has enough samples. It prints the share of a core that
# it got while they were taken, since the machine may be busy.
HOLDS_AND_SPINS = """
import os, pathlib, sys, time
from launcher.runs.directory import Run
from launcher.runs.usage import read_usage

held = b"x" * 512_000_000
for _ in range(2):
    os.fork() or os._exit(time.sleep(600))
if gpu := os.environ.get("HOLDS_GPU"):
    pathlib.Path(gpu).write_text(str(os.getpid()))
marks, node = [], int(os.environ["NODE_RANK"])
while len(usage := read_usage(Run(pathlib.Path(os.environ["LAUNCHER_RUN"])))) < int(sys.argv[1]) or (
    min(sum(each.seconds for each in samples) for samples in usage) < 6
):
    marks.append((time.time(), time.process_time()))
    sum(range(10**6))
first, last = usage[node][0], usage[node][-1]
start, end = (min(marks, key=lambda mark: abs(mark[0] - at)) for at in (first.time - first.seconds, last.time))
print((end[1] - start[1]) / (end[0] - start[0]))
if sys.argv[2:]:
    os.kill(os.getpid(), 9)
"""


def assert_use_is_shown(run, nodes):
    usage = launcher.status(run)["usage"]
    assert [each["node"] for each in usage] == nodes
    for rank, node in enumerate(usage):
        assert node["cpus_used"] == pytest.approx(float(log_of(run, rank)), rel=0.2)
        assert node["peak_memory_bytes"] == pytest.approx(512e6, rel=0.2) and node["gpus"] == []


@pytest.mark.slow
def test_status_shows_what_an_unchanged_script_uses_and_a_healthy_run_gets_no_advice(run, cli, tmp_path):
    write_files(tmp_path, {"train.py": HOLDS_AND_SPINS})
    assert ending(start_run(run, "--", sys.executable, "train.py", 1))[0] == 0
    assert_use_is_shown(run, [os.uname().nodename])
    shown = cli("status", run).stdout
    assert " MB at its peak" in shown and "advice" not in shown.replace(str(run), "")


@pytest.mark.slurm
def test_each_node_is_shown_beside_the_request_which_is_advised_down(cluster, run, cli, tmp_path):
    write_files(tmp_path, {"train.py": HOLDS_AND_SPINS})
    request = ("--nodes", 2, "slurm.mem=16G", "slurm.cpus_per_task=8", "slurm.time=10:00:00")
    cli("run", *request, "--run-dir", run, "--", sys.executable, "train.py", 2)
    advice = wait_for_state(run, "completed")["advice"]
    assert_use_is_shown(run, ["n1", "n2"])
    assert "slurm.mem=1G slurm.cpus_per_task=" in advice and "slurm.time=00:15:00" in advice
    assert cli("status", run).stdout.count(" of 8 CPUs; memory 5") == 2


@pytest.mark.slurm
@pytest.mark.long
def test_after_a_kill_near_the_limit_the_advice_has_the_peak_the_limit_and_the_line(cluster, run, cli, tmp_path):
    """The test cluster enforces no limit, so the script deals the blow itself."""
    write_files(tmp_path, {"train.py": HOLDS_AND_SPINS})
    settings = ("slurm.mem=550M", "recovery.max_failures=1", "command.checkpoints=none")
    cli("run", *settings, "--run-dir", run, "--", sys.executable, "train.py", 1, "and die")
    advice = wait_for_state(run, "failed")["advice"]
    assert advice.startswith("n1 ran out of memory: the last peak seen was 5")
    assert advice.endswith(f"of a limit of 577 MB. Ask for more: launcher resume {run} slurm.mem=1G")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def with_driver(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver), prepend=":")
    monkeypatch.setenv("NVML_FOLDER", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


UNUSED = [0.0, 5e8, 8e10, 60, 0]


@pytest.mark.parametrize(
    ("visible", "count", "expected"),
    [
        (None, 4, [[0, 0.2, 6e9, 8e10, 250, 1], [1, *UNUSED], [2, *[None] * 5], [3, *[None] * 5]]),
        ("1,0", 0, [[1, 0.2, 6e9, 8e10, 250, 1]]),
        ("MIG-a,GPU-unknown,GPU-b,7", 4, [[0, None, 6e9, 1e10, None, 0], [2, *UNUSED]]),
        ("", 2, []),
    ],
    ids=["MIG and a lost GPU", "only the one in use", "by UUID", "none visible"],
)
def test_nvmls_answers(with_driver, tmp_path, visible, count, expected):
    (tmp_path / "gpu-0").write_text("77")
    code = "from launcher.supervisor.sampling import Gpus; import msgspec; "
    code += f"print(msgspec.json.encode(Gpus({count}).read({{77}})).decode())"
    variables = os.environ | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], env=variables)) == expected


@pytest.mark.slurm
@pytest.mark.long
def test_an_unused_gpu_is_named(cluster, with_driver, run, cli, tmp_path, monkeypatch):
    write_files(tmp_path, {"train.py": HOLDS_AND_SPINS})
    monkeypatch.setenv("HOLDS_GPU", "gpu-0")
    cli("run", "--gpus", 2, "--per-node", "--run-dir", run, "--", sys.executable, "train.py", 1)
    assert wait_for_state(run, "completed")["advice"].startswith("no rank uses GPU 1 of n1:")
    assert "2 GPUs: load 0% to 20%, memory 500 MB to 6 GB of 80 GB, power 60 W to 250 W" in cli("status", run).stdout


@pytest.mark.long
@pytest.mark.slow
def test_a_gpu_that_idles_while_the_cpus_are_busy_waits_for_data(with_driver, run, tmp_path, monkeypatch):
    write_files(tmp_path, {"train.py": HOLDS_AND_SPINS})
    monkeypatch.setenv("HOLDS_GPU", "gpu-0")
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])}
    assert ending(start_run(run, "--", sys.executable, "train.py", 1, **one_core))[0] == 0
    # Where other work shares the core, the script is as busy as it can be with less.
    monkeypatch.setattr("launcher.supervisor.advice.BUSY_SHARE", BUSY_SHARE * float(log_of(run)))
    assert "waits for data: it works 20% of the time" in launcher.status(run)["advice"]


def sample(seconds=15.0, attempt=1, cpus=1.0, memory=10**10, load=0.9, time=0.0):
    return Sample(time, seconds, attempt, "n1", cpus, memory, [Gpu(0, load, 1, 2, None, 1)], 4, 2**34)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (sample(3600), ""),
        (sample(3600, cpus=3.9), ""),
        (sample(3600, load=0.3), ""),
        (sample(3600, cpus=3.9, load=None), ""),
        (sample(60, cpus=3.9, load=0.3, memory=1), ""),
        (sample(3600, cpus=3.9, load=0.3), "waits for data"),
        (sample(3600, memory=10**9), "slurm.mem=2G"),
    ],
)
def test_a_live_run_gets_advice_only_where_the_figures_are_clear(node, words):
    asked = {"slurm": {"mem": "16G", "cpus_per_task": 4, "time": "48:00:00"}}
    advice = "".join(on_usage(Attempt(1, job_id="7", ranks=1), [[node]], asked, is_whole_run=False))
    assert words in advice if words else not advice


@pytest.mark.parametrize(
    ("shares", "samples", "named"),
    [
        ([0.7, 0.1, 0.8], 400, True),
        ([0.6, 0.2], 20, False),
        ([0.5, 0.6, 0.55], 10**6, False),
        ([0.1, 0.1, 0.9], 400, False),
    ],
)
def test_a_last_rank_is_named_only_beyond_chance(shares, samples, named):
    waiting = {rank: Waiting(1, samples, round(share * samples)) for rank, share in enumerate(shares)}
    advice = on_last_rank(waiting, len(shares))
    assert advice.startswith("rank 1 ") if named else advice is None


def test_a_nodes_file_stays_small_and_keeps_the_time_the_mean_and_the_peak(run):
    usage_folder(Run(run)).mkdir(parents=True)
    for attempt in (1, 2):
        writer = UsageWriter(Run(run), 0)
        for index in range(600):
            writer.add(sample(attempt=attempt, cpus=attempt + index % 2, memory=1 + (index == 77), time=index))
    [samples] = read_usage(Run(run))
    first = merged([each for each in samples if each.attempt == 1])
    assert len(samples) <= MAX_SAMPLES and sum(each.seconds for each in samples) == 1200 * 15
    assert (first.seconds, first.cpus, first.memory_bytes) == (9000, pytest.approx(1.5, abs=1e-3), 2)


def test_tensorboard_gets_the_curves(run, tmp_path, monkeypatch):
    from launcher.supervisor import usage_curves

    assert ending(start_run(run, "--", "true"))[0] == 0
    monkeypatch.setattr(usage_curves, "MIN_SECONDS", 0.05)
    curves = usage_curves.UsageCurves(Run(run))
    start = launcher.status(run)["attempts"][0]["start_time"]
    for node, cpus in enumerate((1, 3)):
        UsageWriter(Run(run), node).add(sample(cpus=cpus, time=start + 30))
    curves.start()
    board = EventAccumulator(str(run / "tensorboard" / "usage"))
    wait_until(lambda: (run / "tensorboard" / "usage").exists() and board.Reload().Tags()["scalars"], "a point")
    curves.ended.set()
    assert [(each.step, each.value) for each in board.Scalars("usage/cpus_per_node")] == [(30, 2)]
    assert board.Scalars("usage/gpu_load_percent")[0].value == 90

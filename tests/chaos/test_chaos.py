"""Faults at random moments at a run of each way in, on the test cluster. It must end as if there had been none.

`make chaos` sends them all. CHAOS_FAULTS and CHAOS_SEED choose, and CHAOS_KIND sends only that kind.
"""

import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import launcher
from tests.chaos.faults import REASONS, WITH_NOTICE, Faults
from tests.contract.commands import assert_same_bits
from tests.support.runs import processes_of, wait_for_state

FAULTS = int(os.environ.get("CHAOS_FAULTS", 4))
SEED = int(os.environ.get("CHAOS_SEED", 0))
KIND = os.environ.get("CHAOS_KIND")
PROGRAMS = Path(__file__).with_name("programs")
STEPS_PER_EPOCH, BATCH = 13, 4  # as in programs/witness.py
NO_END = 10**5  # epochs


class Way(NamedTuple):
    words: str
    ranks: int = 3
    device: str = "cpu"
    costs_no_step: tuple[str, ...] = ()  # besides the faults with notice

    @property
    def is_job(self):
        return self.words.startswith("job.yaml")

    @property
    def has_checkpoints(self):
        """Of launcher's."""
        return self.words != "script.py"


JOB, LOOP = Way("job.yaml", costs_no_step=("exception",)), Way("loop.py", costs_no_step=("exception",))
WAYS = {
    "job": JOB,
    "loop": LOOP,
    "lightning": Way("fit.py", ranks=2),
    "trainer": Way("tune.py", ranks=2),
    "script": Way("script.py", ranks=2),
    "sharded_stream": Way("job.yaml job=job.py:Streaming train.parallel=fsdp"),
    "own_step": Way("job.yaml job=job.py:Stepping"),
}
WAYS |= {
    f"{name}_on_gpus": WAYS[name]._replace(ranks=2, device="cuda")
    for name in ("job", "loop", "lightning", "trainer", "sharded_stream")
}


def words_to_start(way, run, out, epochs):
    if way.is_job:
        own = [f"train.batch_size={BATCH * way.ranks}", f"train.device={way.device}", f"train.epochs={epochs}"]
        return ["submit", "--run-dir", run, *way.words.split(), *own]
    resuming = [f"command.checkpoints={out}/checkpoint-*.pt", "--resume-with=--resume {checkpoint}"]
    return ["run", "--run-dir", run, *([] if way.has_checkpoints else resuming)]


def print_costs(name, steps, lost):
    print(f"\n{name}: {steps} steps.\n{'fault':36} sent  with a loss  steps lost")
    for kind, costs in sorted(lost.items()):
        print(f"{kind:36} {len(costs):4} {sum(map(bool, costs)):12} {sum(costs):11}")


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.timeout(600 + 120 * FAULTS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.gpu] * ("gpus" in name)) for name in WAYS])
def test_chaos(name, cluster, cli, run, tmp_path, monkeypatch, standin_control):
    way, project = WAYS[name], shutil.copytree(PROGRAMS, tmp_path / "project")

    def prepare(out, epochs, step_seconds):
        out.mkdir(exist_ok=True)
        (out / "epochs").write_text(str(epochs))
        for variable, value in {
            "OUT": out,
            "RANKS": way.ranks,
            "DEVICE": way.device,
            "STEP_SECONDS": step_seconds,
        }.items():
            monkeypatch.setenv(variable, str(value))

    prepare(out := tmp_path / "out", NO_END, 0.05)
    settings = ["recovery.hang_timeout=30s", f"recovery.max_failures={FAULTS + 1}", "recovery.standby=true"]
    settings += ["checkpoint.every_steps=40"] * way.has_checkpoints
    command = [] if way.is_job else ["--", "python", way.words]
    where = ["--nodes", way.ranks, *["--gpus", 1] * (way.device == "cuda")]
    cli(*words_to_start(way, run, out, NO_END), *settings, *where, *command, cwd=project)
    faults = Faults(cluster, run, out, way, SEED, standin_control.stall)
    for kind in [KIND] * FAULTS if KIND else faults.plan(FAULTS):
        print(f"{faults.attempt}: {kind}", flush=True)
        faults.send(kind)
    faults.await_training()
    launcher.cancel(run)
    wait_for_state(run, "cancelled")
    prepare(out, epochs := faults.finished(faults.attempt) // STEPS_PER_EPOCH + 2, 0)
    launcher.resume(run, {"train.epochs": epochs} if way.is_job else {})
    attempts = wait_for_state(run, "completed")["attempts"]

    lost = defaultdict(list)
    for attempt, kind in faults.sent.items():
        lost[kind].append(faults.steps_lost(attempt))
    print_costs(name, epochs * STEPS_PER_EPOCH, lost)
    prepare(calm := tmp_path / "calm", epochs, 0)
    if way.is_job:
        cli(*words_to_start(way, calm / "run", calm, epochs), *where, cwd=project)
        wait_for_state(calm / "run", "completed")
    else:
        cluster.torchrun(way.ranks, way.words, "plain", cwd=project)
    for rank in range(way.ranks):
        ours, theirs = (torch.load(each / f"final-{rank}.pt", "cpu", weights_only=True) for each in (out, calm))
        assert_same_bits(ours, theirs)
    print("The bits are those of an undisturbed run.")
    reasons = [*map(REASONS.get, faults.sent.values()), "cancelled", "completed"]
    assert [each["reason"] for each in attempts] == reasons
    assert not [kind for kind in (*WITH_NOTICE, *way.costs_no_step) if any(lost[kind])]
    assert not processes_of(run)

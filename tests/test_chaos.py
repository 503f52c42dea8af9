"""Faults at random moments at one three-rank run on the test cluster, which must end as if there had been none.

`make chaos` sends 200, then each kind once at other kinds of job. CHAOS_FAULTS, CHAOS_SEED and CHAOS_JOB choose,
and CHAOS_KIND sends only that kind.
"""

import os
import random
import signal
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import launcher
from launcher.runs.directory import Run
from tests.support import toy_kinds
from tests.support.runs import TOY, assert_same_bits, processes_of, wait_for_state
from tests.support.training import named
from tests.support.waiting import wait_until

FAULTS = int(os.environ.get("CHAOS_FAULTS", 4))
SEED = int(os.environ.get("CHAOS_SEED", 0))
JOBS = {
    "plain": {"job": named(toy_kinds.FaultyToy)},
    "sharded-stream": {"job": named(toy_kinds.StreamingToy), "train.parallel": "fsdp"},
    "own-step": {"job": named(toy_kinds.SteppingToy), "train.micro_batch_size": None},
}
JOB = os.environ.get("CHAOS_JOB", "plain")
KIND = os.environ.get("CHAOS_KIND")

# Each fault, with the reason that `status` must give for it.
WITH_NOTICE = {
    "warning": "time_limit",
    "preemption": "preempted",
    "requeue": "requeued",
    "scancel": "cancelled",
    "launcher cancel": "cancelled",
    "signal to one rank and its workers": "signal",
}
REASONS = WITH_NOTICE | {
    "exception": "crashed",
    "exception in an update": "crashed",
    "kill": "killed",
    "freeze": "hung",
    "kill during a save": "killed",
    "kill of a survivor": "killed",
    "kill of all ranks": "killed",
    "damaged checkpoint": "killed",
    "node down": "node_failure",
    "kill during a restart": "killed",
    "requeue during a restart": "requeued",
    "scancel during a restart": "cancelled",
}
COMMON = ["exception", "kill", "kill", *6 * ["kill during a restart"]]


class Witness(launcher.Callback):
    """Notes each rank's last finished step, so that the count of lost steps does not rest on launcher's own."""

    def on_step_end(self):
        if folder := os.environ.get("TOY_ORDERS"):
            with Path(folder, f"finished-{os.environ['LAUNCHER_ATTEMPT']}-{dist.get_rank()}").open("a") as file:
                print(self.progress.step, file=file)


class Chaos:
    def __init__(self, cluster, run, orders):
        self.cluster, self.run, self.orders = cluster, Run(run), orders
        self.dice = random.Random(SEED)

    def plan(self):
        """Every kind comes before any comes again."""
        kinds = [KIND] if KIND else [*REASONS, *COMMON * (len(REASONS) < FAULTS)]
        return [kind for _ in range(FAULTS) for kind in self.dice.sample(kinds, len(kinds))][:FAULTS]

    def send(self, kind, attempt):
        """Returns once the next attempt has begun."""
        wait_until(lambda: len(self.ranks(attempt)) == 3, "the ranks", pause=0.2)
        if kind.endswith("during a restart"):
            time.sleep(self.dice.uniform(0, 4))
        else:
            wait_until(lambda: self.finished(attempt) and len(self.run.checkpoint_steps()) > 1, "training", 600)
            time.sleep(self.dice.uniform(0, 1))
        self.strike(kind.removesuffix(" during a restart"), self.ranks(attempt))
        wait_until(self.run.attempt_file(attempt + 1).exists, f"a new start after the {kind}", 600)
        self.orders.withdraw("load")

    def ranks(self, attempt):
        found = {}
        for process in processes_of(self.run.path):
            with suppress(psutil.Error):
                variables = process.environ()
                if (variables["LAUNCHER_ATTEMPT"], variables.get("LAUNCHER_KEEPER")) == (
                    str(attempt),
                    str(process.ppid()),
                ):
                    found[int(variables["SLURM_PROCID"])] = process
        return found

    def finished(self, attempt):
        """The last step that all its ranks have finished, or 0."""
        files = [self.orders.folder / f"finished-{attempt}-{rank}" for rank in range(3)]
        return min(max(map(int, file.read_text().split()), default=0) if file.exists() else 0 for file in files)

    def strike(self, kind, ranks):
        job, (victim, other) = launcher.status(self.run.path)["job_id"], self.dice.sample(range(3), 2)
        match kind:
            case "warning":
                self.cluster("scancel", "--signal=USR2", job)
            case "preemption":
                self.cluster.preempt()
            case "requeue":
                self.cluster("scontrol", "requeue", job)
            case "scancel" | "launcher cancel":
                self.cluster("scancel", job) if kind == "scancel" else launcher.cancel(self.run.path)
                wait_for_state(self.run.path, "cancelled")
                partition = self.dice.choice(["main", "grace", "cancel", "cancel-grace"])
                launcher.resume(self.run.path, {"train.workers": self.dice.randrange(3)}, partition=partition)
            case "signal to one rank and its workers":
                signal_all([ranks[victim], *ranks[victim].children()], signal.SIGTERM)
            case "exception" | "exception in an update":
                place = self.dice.choice(
                    ["load", "forward", "backward", "validate"] if kind == "exception" else ["update"]
                )
                text = "".join(self.dice.choices("abcdefgh", k=12))
                # A worker loads ahead, and a single error could go with a batch that is dropped at the epoch's end.
                self.orders.give(place, "raise", victim, once=place != "load", text=text)
            case "kill" | "freeze":
                ranks[victim].send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            case "kill during a save":
                self.orders.give("write", "die")
            case "kill of a survivor":
                ranks[victim].kill()
                time.sleep(self.dice.uniform(0, 0.1))
                signal_all([ranks[other]], signal.SIGKILL)
            case "kill of all ranks" | "damaged checkpoint":
                signal_all(ranks.values(), signal.SIGSTOP)
                if kind == "damaged checkpoint":
                    self.damage(self.run.checkpoint(self.run.checkpoint_steps()[-1]))
                signal_all(ranks.values(), signal.SIGKILL)
            case "node down":
                node = self.cluster("scontrol", "show", "hostnames", self.cluster.job(job, "NodeList")).split()[victim]
                self.cluster("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=chaos")
                self.cluster("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)  # it may be back

    def damage(self, path):
        data = bytearray(path.read_bytes())
        where = self.dice.randrange(len(data))
        data[where] ^= 1 << self.dice.randrange(8)
        path.write_bytes(self.dice.choice([data, data[:where]]))

    def lost_steps(self, plan):
        """For each kind, what each of its faults has cost."""
        lost = defaultdict(list)
        for number, kind in enumerate(plan, 1):
            following = next(filter(self.finished, count(number + 1)))
            first = int((self.orders.folder / f"finished-{following}-0").read_text().split()[0])
            lost[kind].append(max(0, self.finished(number) - (first - 1)))
        return lost


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.timeout(600 + 120 * FAULTS)
def test_chaos(cluster, run, orders, tmp_path, monkeypatch):
    callbacks = [{"name": "ema", "decay": 0.9}, {"name": named(toy_kinds.Diary)}, {"name": named(Witness)}]
    settings = {"checkpoint.every_steps": 40, "validation.every_steps": 15, "callbacks": callbacks, **JOBS[JOB]}
    settings["optimizers.body"] = {"name": "adamw", "lr": 1e-3, "schedule": {"name": "constant"}}  # of any length
    recovery = {"hang_timeout": "20s", "max_failures": FAULTS + 1}
    # It trains until the faults have been sent. With all nodes in use, none can be spared.
    endless = {"train.steps": 10**6, "params.pause": 0.05, "train.workers": 1, "recovery": recovery}
    launcher.submit(TOY, settings | endless, nodes=3, run_dir=run)
    chaos = Chaos(cluster, run, orders)
    plan = chaos.plan()
    for number, kind in enumerate(plan, 1):
        print(f"{number}: {kind}", flush=True)
        chaos.send(kind, number)
    wait_until(lambda: chaos.finished(FAULTS + 1), "training", 600)
    launcher.cancel(run)
    steps = wait_for_state(run, "cancelled")["step"] + 5
    launcher.resume(run, {"train.steps": steps})
    attempts = wait_for_state(run, "completed")["attempts"]

    lost = chaos.lost_steps(plan)
    print(f"\n{steps} steps.\n{'fault':36} sent  with a loss  steps lost")
    for kind, costs in sorted(lost.items()):
        print(f"{kind:36} {len(costs):4} {sum(map(bool, costs)):12} {sum(costs):11}")
    monkeypatch.delenv("TOY_ORDERS")
    reference = launcher.submit(TOY, settings | {"train.steps": steps}, local=True, procs=3, run_dir=tmp_path / "calm")
    assert_same_bits(run, reference)
    print("The bits are those of an undisturbed run.")
    assert [each["reason"] for each in attempts] == [*map(REASONS.get, plan), "cancelled", "completed"]
    assert not any(sum(lost[kind]) for kind in [*WITH_NOTICE, *["exception"] * (JOB == "plain")])
    assert not processes_of(run)

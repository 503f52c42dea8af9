"""Seeded random faults at one three-rank run on the test cluster, which must end as if there had been none.

`make chaos` sends 50, and then each kind once at the other kinds of job. CHAOS_FAULTS, CHAOS_SEED and CHAOS_JOB choose.
"""

import os
import random
import signal

import psutil
import pytest

import launcher
from tests.support.runs import TOY, assert_same_bits, processes_of, wait_for_state
from tests.support.waiting import wait_until

FAULTS = int(os.environ.get("CHAOS_FAULTS", 4))
SEED = int(os.environ.get("CHAOS_SEED", 0))
JOBS = {
    "plain": {},
    "sharded-stream": {"job": "tests.support.toy_kinds:StreamingToy", "train.parallel": "fsdp"},
    "own-step": {"job": "tests.support.toy_kinds:SteppingToy", "train.micro_batch_size": None},
}
JOB = JOBS[os.environ.get("CHAOS_JOB", "plain")]

# Each fault, with the reason that `status` must give for it.
REASONS = {
    "warning": "time_limit",
    "preemption": "preempted",
    "requeue": "requeued",
    "scancel": "cancelled",
    "launcher cancel": "cancelled",
    "signal to one rank and its workers": "signal",
    "exception": "crashed",
    "kill": "killed",
    "stop": "hung",
    "truncated checkpoint": "killed",
    "flipped bit": "killed",
    "kill during a save": "killed",
    "node down": "node_failure",
}


class Chaos:
    def __init__(self, cluster, run, orders):
        self.cluster, self.run, self.orders = cluster, run, orders
        self.dice = random.Random(SEED)

    def plan(self):
        """Every kind comes before any comes again. Faults are far enough apart for a new checkpoint between them."""
        kinds = [kind for _ in range(FAULTS) for kind in self.dice.sample(sorted(REASONS), len(REASONS))][:FAULTS]
        return [(kind, 8 * index + self.dice.randint(5, 7), self.dice.randrange(3)) for index, kind in enumerate(kinds)]

    def arm(self, kind, step, rank):
        signalled = kind in ("warning", "preemption", "requeue", "scancel", "launcher cancel", "node down")
        self.orders.give(
            f"step-{step}",
            {"exception": "raise", "kill": "die"}.get(kind, "await_signal" if signalled else "hold"),
            rank,
        )

    def strike(self, kind, step):
        pid = self.orders.arrival(point := f"step-{step}")
        job = launcher.status(self.run)["job_id"]
        match kind:
            case "warning":
                self.cluster("scancel", "--signal=USR2", job)
            case "preemption":
                self.cluster.preempt()
            case "requeue":
                self.cluster("scontrol", "requeue", job)
            case "scancel" | "launcher cancel":
                self.cluster("scancel", job) if kind == "scancel" else launcher.cancel(self.run)
                wait_for_state(self.run, "cancelled")
                partition = self.dice.choice(["main", "grace", "cancel", "cancel-grace"])
                launcher.resume(self.run, {"train.workers": self.dice.randrange(3)}, partition=partition)
            case "signal to one rank and its workers":
                for process in [psutil.Process(pid), *psutil.Process(pid).children()]:
                    process.terminate()
                self.orders.release(point)
            case "stop":
                os.kill(pid, signal.SIGSTOP)
            case "truncated checkpoint" | "flipped bit":
                self.damage(step, kind)
                os.kill(pid, signal.SIGKILL)
            case "kill during a save":
                self.settle(step)
                self.orders.give("write", "die")
                self.orders.release(point)
            case "node down":
                node = self.cluster("scontrol", "show", "hostnames", self.cluster.job(job, "NodeList")).split()[-1]
                self.cluster("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=chaos")
                self.cluster(
                    "scontrol", "update", f"NodeName={node}", "State=RESUME", check=False
                )  # it may be back already

    def settle(self, step):
        """Waits for the last save before `step`, and returns its file."""
        path = self.run / "checkpoints" / f"step-{step - step % 2:09}.pt"
        wait_until(path.exists, "the save in flight")
        return path

    def damage(self, step, kind):
        data = bytearray((path := self.settle(step)).read_bytes())
        if kind == "flipped bit":
            data[self.dice.randrange(len(data))] ^= 1 << self.dice.randrange(8)
        path.write_bytes(data if kind == "flipped bit" else data[: self.dice.randrange(len(data))])


@pytest.mark.long
@pytest.mark.slurm
@pytest.mark.timeout(300 + 120 * FAULTS)
def test_chaos(cluster, run, orders, tmp_path):
    settings = {"train.steps": 8 * FAULTS + 6, "checkpoint.every_steps": 2, "recovery.hang_timeout": "10s", **JOB}
    reference = launcher.submit(TOY, settings, local=True, procs=3, run_dir=tmp_path / "undisturbed")
    chaos = Chaos(cluster, run, orders)
    plan = chaos.plan()
    for fault in plan:
        chaos.arm(*fault)
    # With all nodes in use, none can be spared, so a fault always ends as the table says.
    launcher.submit(TOY, {**settings, "train.workers": 1}, nodes=3, run_dir=run)
    for number, (kind, step, rank) in enumerate(plan, 1):
        print(f"{number}: {kind} at step {step}, rank {rank}", flush=True)
        chaos.strike(kind, step)
    status = wait_for_state(run, "completed")
    assert [attempt["reason"] for attempt in status["attempts"]] == [
        *(REASONS[kind] for kind, _, _ in plan),
        "completed",
    ]
    assert_same_bits(run, reference)
    assert not processes_of(run)

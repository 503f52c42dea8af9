"""Each kind of fault, sent at a random moment at a run on the test cluster."""

import random
import signal
import time
from contextlib import suppress
from itertools import count

import psutil

import launcher
from launcher.runs.directory import Run
from tests.support.runs import processes_of, wait_for_state
from tests.support.waiting import wait_until

# With the reason that `status` must give for it.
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
PATIENCE_SECONDS = 600


class Faults:
    """`out` is the folder of programs/witness.py. `stall` tells the stand-in GPUs that a rank hangs."""

    def __init__(self, cluster, run, out, way, seed, stall):
        self.cluster, self.run, self.out, self.way, self.stall = cluster, Run(run), out, way, stall
        self.dice = random.Random(seed)
        self.attempt = 1
        self.sent = {}  # the kind, by attempt

    def plan(self, total):
        """Every kind comes before any comes again. A script's damaged checkpoint is its own affair."""
        kinds = [kind for kind in REASONS if self.way.has_checkpoints or kind != "damaged checkpoint"]
        rounds = [self.dice.sample(each, len(each)) for each in (kinds, *total * [kinds + COMMON])]
        return [kind for each in rounds for kind in each][:total]

    def send(self, kind):
        """Returns once the next attempt has begun."""
        self.await_("the ranks", lambda: len(self.ranks()) == self.way.ranks)
        if kind.endswith("during a restart"):
            time.sleep(self.dice.uniform(0, 4))
        else:
            self.await_training()
            time.sleep(self.dice.uniform(0, 1))
        self.sent[self.attempt] = kind
        self.strike(kind.removesuffix(" during a restart"), self.ranks())
        self.await_(f"a new start after the {kind}", self.run.attempt_file(self.attempt + 1).exists)
        self.attempt += 1

    def await_training(self):
        def has_a_checkpoint_to_spare():
            return not self.way.has_checkpoints or len(self.run.checkpoint_steps()) > 1

        self.await_("training", lambda: self.finished(self.attempt) and has_a_checkpoint_to_spare())

    def await_(self, what, condition):
        """An attempt must not end but by the fault that it is sent."""

        def holds():
            has_ended = self.run.attempt_file(self.attempt + 1 + (self.attempt in self.sent)).exists()
            assert not has_ended, f"an attempt after {self.attempt - 1} has ended by itself: see {self.run.path}"
            return condition()

        wait_until(holds, what, PATIENCE_SECONDS, pause=0.3)

    def ranks(self):
        found = {}
        for process in processes_of(self.run.path):
            with suppress(psutil.Error):
                variables = process.environ()
                is_a_rank = variables.get("LAUNCHER_KEEPER") == str(process.ppid())
                if is_a_rank and variables["LAUNCHER_ATTEMPT"] == str(self.attempt):
                    found[int(variables["SLURM_PROCID"])] = process
        return found

    def steps(self, attempt, rank):
        file = self.out / f"finished-{attempt}-{rank}"
        return [*map(int, file.read_text().split())] if file.exists() else []

    def finished(self, attempt):
        """The last step that all its ranks have finished, or 0."""
        return min(max(self.steps(attempt, rank), default=0) for rank in range(self.way.ranks))

    def strike(self, kind, ranks):
        job, (victim, other) = launcher.status(self.run.path)["job_id"], self.dice.sample(range(self.way.ranks), 2)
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
                changes = {"recovery.standby": self.dice.choice([True, False, "auto"])}
                changes |= {"train.workers": self.dice.randrange(3)} if self.way.is_job else {}
                partition = self.dice.choice(["main", "grace", "cancel", "cancel-grace"])
                launcher.resume(self.run.path, changes, partition=partition)
            case "signal to one rank and its workers":
                signal_all([ranks[victim], *ranks[victim].children()], signal.SIGTERM)
            case "exception" | "exception in an update":
                places = ["load", "forward", "backward", *["validate"] * self.way.has_checkpoints]
                self.order(self.dice.choice(places) if kind == "exception" else "update", victim)
            case "kill":
                ranks[victim].kill()
                self.await_("its end", lambda: self.has_ended_despite_standbys(victim, ranks[victim]))
            case "freeze":
                ranks[victim].suspend()
                self.stall()
            case "kill during a save":
                self.order("write", 0)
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
                self.cluster.kill_node(node)
                time.sleep(5)  # a real controller takes minutes to notice, and then kills the other ranks at once
                self.cluster("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=chaos")
                wait_until(lambda: self.cluster.job(job, "JobState") != "COMPLETING", "the other nodes", pause=0.3)
                self.cluster.revive_nodes()
                self.cluster("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)  # it may be back

    def has_ended_despite_standbys(self, rank, killed):
        """A standby that is killed just before it takes over is only replaced, so its successor is killed too."""
        if (successor := self.ranks().get(rank, killed)) != killed:
            signal_all([successor], signal.SIGKILL)
        return self.run.attempt_file(self.attempt + 1).exists()

    def order(self, point, rank):
        """Each error has words of its own, since the same one twice would end the run."""
        (self.out / "order").write_text("".join(self.dice.choices("abcdefgh", k=12)))
        (self.out / "order").replace(self.out / f"{self.attempt}-{point}-{rank}")

    def damage(self, path):
        data = bytearray(path.read_bytes())
        where = self.dice.randrange(len(data))
        data[where] ^= 1 << self.dice.randrange(8)
        path.write_bytes(self.dice.choice([data, data[:where]]))

    def steps_lost(self, attempt):
        following = next(filter(self.finished, count(attempt + 1)))
        return max(0, self.finished(attempt) - (self.steps(following, 0)[0] - 1))


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
